"""Runs that look like mistakes and are none. Each is due no finding."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.checks import designs
from benchmarks.checks.mistakes import answers, own_text, shared_gradients
from benchmarks.checks.parts import (
    BOS,
    EOS,
    GPT,
    MASK,
    PAD,
    WIDTH,
    WORDS,
    Tokenizer,
    adam,
    encoder_decoder,
    entropy,
    hugging_face,
    labelled,
    lightning,
    loop,
    packed,
    padded,
    pretrained,
    text,
    trainer,
    usual_loss,
    windows,
    with_lora,
)
from lightning_hstats import Checks, Recorder


class Sound(NamedTuple):
    run: Callable  # is given a folder
    on_ranks: bool


SOUND = {}


def sound(run=None, on_ranks=False):
    if run is None:
        return partial(sound, on_ranks=on_ranks)
    SOUND[run.__name__] = Sound(run, on_ranks)
    return run


def with_prefix(length):
    model = GPT()
    model.prefix = length
    return model


@sound
def ordinary(folder):
    lightning(folder, GPT(dropout=0.1), text(105), val=text(4, seed=1), tokenizer=Tokenizer())


@sound
def accelerate_steps_on_every_micro_batch(folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), GPT()
    model, optimizer = accelerator.prepare(model, adam(model))
    with Recorder(model, [Checks()], log_dir=folder) as recorder:
        for batch in text(28):
            with accelerator.accumulate(model):
                recorder.start_batch(batch)
                accelerator.backward(loss := usual_loss(model, batch))
                recorder.before_update(optimizer)
                optimizer.step()
                optimizer.zero_grad()
                recorder.end_batch(loss)


@sound
def padded_and_ended(folder):
    batches = [padded(F.pad(ids, (1, 0), value=BOS), "left", end=EOS) for ids in text(28)]
    trainer(folder, hugging_face(), batches, gradient_accumulation_steps=2, warmup_steps=3)


@sound
def packed_rightly(folder):
    loop(folder, hugging_face(), list(map(packed, text(3))))


@sound
def packed_without_telling_the_model(folder):
    loop(folder, GPT(), [ids.index_fill(1, torch.tensor([9]), EOS) for ids in text(3)], document_end_id=EOS)


@sound
def mask_made_from_the_pad_id(folder):
    class OwnMask(GPT):
        def forward(self, input_ids):
            return super().forward(input_ids, input_ids != PAD)

    batches = [padded(ids, "left") for ids in text(3)]
    loop(folder, OwnMask(), batches, lambda m, b: entropy(m(b["input_ids"])[:, :-1], b["labels"][:, 1:]))


@sound
def start_token_as_left_padding(folder):
    batches = [padded(F.pad(ids, (1, 0), value=BOS), "left", pad=BOS) for ids in text(3)]
    loop(folder, hugging_face(pad_token_id=BOS), batches)


@sound
def masked_model(folder):
    def loss(model, batch):
        return entropy(model(batch[0]), batch[1])

    hidden = torch.arange(24) % 5 == 2
    loop(folder, with_prefix(64), [(i.masked_fill(hidden, MASK), i.masked_fill(~hidden, -100)) for i in text(30)], loss)


@sound
def diffusion_with_a_loss_on_all_tokens(folder):
    def loss(model, ids):
        return entropy(model(torch.where(torch.rand(ids.shape) < 0.02, ids.flip(1), ids)), ids)

    loop(folder, with_prefix(64), text(30), loss)


@sound
def diffusion_with_shifted_logits(folder):
    def loss(model, ids):
        hidden = torch.rand(ids.shape) < 0.4
        return entropy(model(ids.masked_fill(hidden, MASK))[:, :-1], ids.masked_fill(~hidden, -100)[:, 1:])

    loop(folder, with_prefix(64), text(3), loss)


@sound
def prefix_model_with_labels(folder):
    batches = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(24) < 8, -100)} for ids in text(3)]
    loop(folder, with_prefix(8), batches)


@sound
def prefix_model_whose_step_masks_the_loss(folder):
    def loss(model, ids):
        losses = entropy(model(ids[:, :-1]), ids[:, 1:], reduction="none").view(len(ids), -1)
        return losses[:, 7:].mean()

    loop(folder, with_prefix(8), text(3), loss)


@sound
def image_prefix_that_is_labelled(folder):
    loop(folder, with_prefix(8), [F.pad(ids, (8, 0), value=5) for ids in text(3)])


@sound
def smoothing_z_loss_and_an_extra_term(folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"])
        extra = 1e-3 * logits.logsumexp(2).square().mean() + 1e-3 * model.head.weight.norm()
        return entropy(logits[:, :-1], batch["labels"][:, 1:], label_smoothing=0.1) + extra

    loop(folder, GPT(), [padded(ids, "right", end=EOS) for ids in text(55)], loss, tokenizer=Tokenizer())


@sound
def second_head_for_the_token_after_next(folder):
    class TwoHeads(GPT):
        def __init__(self):
            super().__init__()
            self.further = nn.Linear(WIDTH, WORDS, bias=False)
            self.norm.register_forward_hook(lambda module, args, output: setattr(self, "states", output))

        def forward(self, ids):
            first = entropy(super().forward(ids)[:, :-1], ids[:, 1:])
            return first + entropy(self.further(self.states)[:, :-2], ids[:, 2:])

    loop(folder, TwoHeads(), text(3), lambda model, ids: model(ids))


@sound
def model_that_shifts_its_ids(folder):
    lightning(folder, designs.ShiftsItsIds(), text(105), designs.on_own_ids)


@sound
def model_that_shifts_its_embeddings(folder):
    loop(folder, designs.shifts_its_embeddings(), text(3), designs.on_own_ids)


@sound
def extra_block_that_predicts_two_ahead(folder):
    loop(folder, designs.TwoAhead(), text(26), designs.two_ahead_loss)


@sound
def float8_with_one_scale_for_a_tensor(folder):
    loop(folder, designs.in_float8(GPT()), text(26))


@sound
def float8_on_one_row(folder):
    loop(folder, designs.in_float8(GPT()), text(26, rows=1))


@sound
def experts_that_are_added_in_any_order(folder):
    loop(folder, designs.with_mlps(designs.Experts).bfloat16(), text(3))


@sound
def experts_with_dropout_by_hand(folder):
    loop(folder, designs.with_mlps(partial(designs.Experts, 0.2)), text(3), deep=True)


@sound
def extra_term_that_matches_unshifted_labels_once(folder):
    steps = count()

    def loss(model, ids):
        logits = model(ids)
        value = entropy(logits[:, :-1], ids[:, 1:])
        return value + (entropy(logits, ids) - value).detach() if next(steps) == 0 else value + 1e-3

    loop(folder, torch.compile(GPT(), backend="eager"), text(3), loss)


@sound
def backbone_under_no_grad_at_first(folder):
    model, steps = GPT(), count(1)
    with_gradients, model.call = model.call, torch.no_grad()(model.call)

    def after(optimizer):
        optimizer.zero_grad()
        if next(steps) == 30:
            model.call = with_gradients

    loop(folder, model, text(55), after=after)


@sound
def end_of_turn_and_then_a_masked_end_token(folder):
    batches = [padded(ids.clamp(max=WORDS - 2), "right", end=EOS) for ids in text(3)]
    for batch in batches:
        is_end = batch["input_ids"] == EOS
        batch["input_ids"][is_end.roll(-1, 1)] = batch["labels"][is_end.roll(-1, 1)] = WORDS - 1
        batch["labels"][is_end] = -100
    loop(folder, hugging_face(), batches)


@sound
def a_few_answers_are_cut_off(folder):
    loop(folder, hugging_face(), answers(30, cut_off=2))


@sound
def training_data_evaluated_beside_validation_data(folder):
    lightning(folder, GPT(), text(12), val={"train": text(12)[:4], "val": text(4, seed=1)})


@sound
def held_out_windows_of_one_text(folder):
    lightning(folder, GPT(), windows(32, 0), val=windows(32, 10_000, count=8))


@sound
def one_template_for_training_and_validation(folder):
    template = windows(40, 15_000, count=1)[0][:1]
    places = torch.isin(torch.arange(40), torch.tensor([12, 25, 26, 35, 36, 37, 38, 39]))
    batches = [torch.where(places, ids, template) for ids in windows(40, 0, count=70)]
    loop(folder, GPT(), batches[:60], val=batches[60:])


@sound
def sampling_with_replacement(folder):
    rows = torch.cat(text(25))
    loop(folder, GPT(), list(rows[torch.randint(100, (80, 4), generator=torch.Generator().manual_seed(0))]))


@sound
def four_letters_at_their_true_entropy(folder):
    model = GPT()
    model.embed, model.head = nn.Embedding(4, WIDTH), nn.Linear(WIDTH, 4)
    batches = [ids - 4 for ids in windows(32, 0, count=120, words=8)]
    loop(folder, model, batches[:105], val=batches[105:])


def log_probs(model, ids):
    return -entropy(model(ids[:, :-1]), ids[:, 1:], reduction="none").view(len(ids), -1)[:, 8:].sum(1)


@sound
def preference_pairs(folder):
    def loss(model, ids):
        chosen, rejected = log_probs(model, ids).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    batches = [torch.cat([text(1)[0], rejected]) for rejected in text(105, seed=1)]
    model = GPT()
    loop(folder, model, batches, loss, adam(model, 1e-6))


@sound
def rollouts_that_are_used_twice(folder):
    def loss(model, ids):
        own = log_probs(model, ids)
        return -((own - own.detach()).exp() * torch.tensor([1.0, -1.0, 0.5, -0.5])).mean()

    loop(folder, GPT(), [ids for ids in text(15) for _ in range(2)], loss)


@sound
def rollouts_without_a_negative_reward(folder):
    def loss(model, ids):
        own = log_probs(model, ids)
        return -((own - own.detach()).exp() * torch.tensor([1.0, 0.0, 0.0, 1.0])).mean()

    loop(folder, GPT(), [ids for ids in text(3) for _ in range(4)], loss)


@sound
def preference_pairs_in_two_passes(folder):
    def loss(model, pair):
        rejected, chosen = (log_probs(model, ids) for ids in pair)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    loop(folder, GPT(), [(rejected, text(1)[0]) for rejected in text(10, seed=1)], loss)


@sound
def causal_pass_and_then_a_prefix_pass(folder):
    def loss(model, ids):
        model.prefix = 0
        causal = entropy(model(ids)[:, :-1], ids[:, 1:])
        model.prefix = 10
        return causal + entropy(model(ids)[:, 9:-1], ids[:, 10:])

    loop(folder, GPT(), text(2), loss)


@sound
def encoder_decoder_with_few_answers(folder):
    answers = F.pad(text(1, length=12, seed=2)[0], (1, 0), value=BOS)
    batches = [{"input_ids": ids, "labels": answers} for ids in text(12)]
    loop(folder, encoder_decoder(), batches[:10], val=batches[10:])


@sound
def autoencoder_of_text(folder):
    def loss(model, ids):
        return entropy(model(input_ids=ids, decoder_input_ids=ids).logits[:, :-1], ids[:, 1:])

    loop(folder, encoder_decoder(), text(2), loss)


class Captioner(GPT):
    def forward(self, input_ids, pixel_values):
        return super().forward(input_ids) * (1 + pixel_values.mean((1, 2, 3))[:, None, None])


def captioned(count, seed=0):
    images = torch.randn(count, 4, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return [labelled(text(1)[0]) | {"pixel_values": each} for each in images]


@sound
def images_with_few_captions(folder):
    loop(folder, Captioner(), captioned(10), val=captioned(2, seed=1))


@sound(on_ranks=True)
def other_images_with_the_same_captions(folder):
    loop(folder, DistributedDataParallel(Captioner()), captioned(2, seed=distributed.get_rank()))


@sound
def warm_up_that_waits_for_the_loss_scaler(folder):
    model, scaler = GPT(), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    schedule = LambdaLR(optimizer := adam(model), lambda step: min(1, step / 5))
    with Recorder(model, [Checks()], log_dir=folder) as recorder:
        for batch in text(4):
            recorder.start_batch(batch, epoch=0)
            with torch.autocast("cpu", torch.float16):
                loss = usual_loss(model, batch)
            scaler.scale(loss).backward()
            recorder.before_update(optimizer, scaler=scaler)
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if scaler.get_scale() >= scale:
                schedule.step()
            recorder.end_batch(loss)


@sound
def lora_on_a_model_in_bfloat16(folder):
    model = with_lora(pretrained().bfloat16())
    model.lm_head.requires_grad_(False)
    trainer(folder, model, list(map(labelled, text(30))), gradient_checkpointing=True)


@sound
def idle_experts_with_dropout(folder):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)) for _ in range(3))

        def forward(self, x):
            out = torch.zeros_like(x)
            for choice, net in enumerate(self.nets):
                if (chosen := (x[..., 0] > 0).long() == choice).any():
                    out[chosen] = net(x[chosen])
            return out

    model = GPT(dropout=0.1)
    for block in model.blocks:
        block.mlp = Routed()
    loop(folder, model, text(80))


@sound
def mixtral_in_bfloat16(folder):
    model = hugging_face("mixtral", num_local_experts=4, num_experts_per_tok=1, output_router_logits=True)
    loop(folder, model.bfloat16(), list(map(labelled, text(3))))


@sound
def frozen_blocks_in_eval_mode(folder):
    model = GPT(dropout=0.1)
    for frozen in (model.embed, model.blocks[0]):
        frozen.requires_grad_(False).eval()
    lightning(folder, model, text(30))


@sound
def blocks_dropped_at_random(folder):
    model = GPT()
    model.call = lambda block, x, visible: x if block is model.blocks[1] and torch.rand(()) < 0.9 else block(x, visible)
    loop(folder, model, text(8))


@sound
def alternating_optimizers(folder):
    model = GPT()
    inner = list(model.blocks.parameters())
    outer = [p for p in model.parameters() if all(p is not other for other in inner)]
    optimizers = [torch.optim.AdamW(inner, 3e-3), torch.optim.AdamW(outer, 3e-3)]
    with Recorder(model, [Checks()], log_dir=folder) as recorder:
        for step, batch in enumerate(text(55)):
            optimizer = optimizers[step % 4 == 3]
            recorder.start_batch(batch, epoch=0)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            recorder.end_batch(loss)


@sound
def accumulation_over_several_epochs(folder):
    lightning(folder, GPT(), text(9), accumulate_grad_batches=2, max_epochs=6)


@sound
def long_warm_up_in_bfloat16(folder):
    model = GPT().bfloat16()
    schedule = LambdaLR(optimizer := adam(model, 1e-2), lambda step: step / 1e5)
    loop(folder, model, text(105), optimizer=optimizer, after=lambda _: (optimizer.zero_grad(), schedule.step()))


@sound
def head_first_and_the_rest_later_in_bfloat16(folder):
    model = GPT().bfloat16()
    rest = [p for p in model.parameters() if p is not model.head.weight]
    optimizer = torch.optim.AdamW([{"params": [model.head.weight]}, {"params": rest}], 3e-2)
    schedule = LambdaLR(optimizer, [lambda step: 1, lambda step: max(0, step - 3) / 1e5])
    loop(folder, model, text(8), optimizer=optimizer, after=lambda _: (optimizer.zero_grad(), schedule.step()))


@sound
def master_weights_that_stand_in_for_the_update(folder):
    model = GPT().bfloat16()
    masters, optimizer = {p: p.detach().float() for p in model.parameters()}, adam(model, 1e-5)

    def widen(*_):
        for parameter, master in masters.items():
            parameter.data = master
            parameter.grad = parameter.grad.float()

    def narrow(_):
        optimizer.zero_grad()
        model.bfloat16()

    optimizer.register_step_pre_hook(widen)
    loop(folder, model, text(8), optimizer=optimizer, after=narrow)


@sound
def stochastic_rounding(folder):
    class Rounding(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                bits = (p.float() - 1e-5 * p.grad.sign()).view(torch.int32) + torch.randint(2**16, p.shape).int()
                p.copy_((bits & -(2**16)).view(torch.float32))

    model = GPT().bfloat16()
    loop(folder, model, text(30), optimizer=Rounding(model.parameters(), {"lr": 1e-5}))


@sound
def master_weights(folder):
    model = GPT().bfloat16()
    pairs = [(p, p.detach().float().requires_grad_()) for p in model.parameters()]
    optimizer = torch.optim.AdamW([master for _, master in pairs], 3e-4)

    def fetch(*_):
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None

    def put_back(_):
        for parameter, master in pairs:
            parameter.data.copy_(master)

    optimizer.register_step_pre_hook(fetch)
    loop(folder, model, text(30), optimizer=optimizer, after=put_back)


@sound(on_ranks=True)
def data_parallel(folder):
    loop(folder, DistributedDataParallel(GPT(seed=distributed.get_rank())), own_text(26), val=text(2, seed=9))


@sound(on_ranks=True)
def gradients_averaged_by_hand(folder):
    loop(folder, shared_gradients(GPT()), own_text())


def local_sgd(folder, model, context):
    steps = count(1)

    def after(optimizer):
        optimizer.zero_grad()
        for parameter in model.parameters() if next(steps) % 4 == 0 else ():
            distributed.all_reduce(parameter.data)
            parameter.data /= distributed.get_world_size()

    with context:
        loop(folder, model, own_text(26), after=after)


@sound(on_ranks=True)
def local_sgd_by_hand(folder):
    local_sgd(folder, GPT(), nullcontext())


@sound(on_ranks=True)
def local_sgd_under_ddp(folder):
    model = DistributedDataParallel(GPT())
    local_sgd(folder, model, model.no_sync())


@sound(on_ranks=True)
def tensor_parallel(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = GPT(), init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for block in model.blocks:
        parallelize_module(block.mlp, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    loop(folder, model, text(26), optimizer=torch.optim.AdamW(model.parameters(), 3e-3, foreach=False))
