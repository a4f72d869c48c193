"""Runs with one mistake each, and the finding that each is due."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from benchmarks.checks import designs
from benchmarks.checks.parts import (
    BOS,
    EOS,
    GPT,
    WIDTH,
    WORDS,
    Tokenizer,
    adam,
    entropy,
    hugging_face,
    labelled,
    lightning,
    loop,
    packed,
    padded,
    text,
    trainer,
    usual_loss,
    windows,
    with_lora,
)


class Mistake(NamedTuple):
    run: Callable  # is given a folder
    check: str
    layer: int | None
    severity: str
    by_step: int
    on_ranks: bool


MISTAKES = {}


def mistake(check, layer=None, severity="error", by_step=0, on_ranks=False):
    def register(run):
        MISTAKES[run.__name__] = Mistake(run, check, layer, severity, by_step, on_ranks)
        return run

    return register


def seeing(block, sees, **settings):
    model = GPT(**settings)
    model.blocks[block].sees = sees
    return model


def everything(block, visible):
    return None


def earlier(block, visible):
    return torch.ones_like(visible).tril()


class OverTime(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.mT).mT


@mistake("future_leak", 1)
def one_block_without_a_mask(folder):
    loop(folder, seeing(1, everything), text(2))


@mistake("future_leak", 0)
def no_block_with_a_mask(folder):
    model = GPT()
    model.prefix = 64
    lightning(folder, model, text(2))


@mistake("future_leak", 2)
def mask_off_by_one(folder):
    loop(folder, seeing(2, lambda block, visible: torch.ones_like(visible).tril(1)), text(2))


@mistake("future_leak", 0)
def mask_transposed(folder):
    loop(folder, seeing(0, lambda block, visible: visible.mT), text(2))


@mistake("future_leak", 1)
def mask_of_floats_is_added(folder):
    loop(folder, seeing(1, lambda block, visible: visible.float()), text(2))


@mistake("future_leak", 1)
def mask_only_in_eval_mode(folder):
    model = seeing(1, lambda block, visible: None if block.training else visible, dropout=0.1)
    lightning(folder, model, text(2), deep=True, fast_dev_run=True)


@mistake("future_leak", 2)
def causal_only_between_windows(folder):
    def sees(block, visible):
        window = torch.arange(visible.shape[-1]) // 4
        return window[:, None] >= window

    loop(folder, seeing(2, sees), text(2))


@mistake("future_leak")
def centred_convolution_on_the_embeddings(folder):
    model = GPT()
    model.before = OverTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    loop(folder, model, text(2))


@mistake("future_leak")
def norm_over_time_before_the_head(folder):
    model = GPT()
    model.after = OverTime(nn.GroupNorm(1, WIDTH))
    loop(folder, model, text(2))


@mistake("future_leak", 1, "warning", by_step=1)
def batch_norm(folder):
    model = GPT()
    model.blocks[1].mixer = OverTime(nn.BatchNorm1d(WIDTH))
    loop(folder, model, text(2), deep=True)


@mistake("future_leak", 1)
def no_mask_in_bfloat16(folder):
    loop(folder, seeing(1, everything).bfloat16(), text(2))


@mistake("future_leak", 2, by_step=124)
def mask_lost_at_step_40(folder):
    model, steps = GPT(), count()

    def loss(model, batch):
        if next(steps) == 40:
            model.blocks[2].sees = everything
        return usual_loss(model, batch)

    loop(folder, model, text(130), loss)


@mistake("future_leak", 1)
def llama_block_that_is_not_causal(folder):
    model = hugging_face()
    model.model.layers[1].self_attn.is_causal = False
    trainer(folder, model, list(map(labelled, text(2))))


@mistake("future_leak", 1)
def mixtral_block_that_is_not_causal(folder):
    model = hugging_face("mixtral", num_local_experts=4, num_experts_per_tok=2)
    model.model.layers[1].self_attn.is_causal = False
    loop(folder, model, list(map(labelled, text(2))))


@mistake("future_leak", 0)
def bert_that_is_no_decoder(folder):
    loop(folder, hugging_face("bert", is_decoder=False), list(map(labelled, text(2))))


@mistake("future_leak", 2)
def no_mask_in_float8(folder):
    loop(folder, designs.in_float8(seeing(2, everything)), text(2, rows=1))


@mistake("future_leak", 1)
def no_mask_among_noisy_experts(folder):
    model = designs.with_mlps(designs.Experts)
    model.blocks[1].sees = everything
    loop(folder, model.bfloat16(), text(2))


@mistake("future_leak", 1)
def no_mask_under_a_head_for_two_ahead(folder):
    model = designs.TwoAhead()
    model.blocks[1].sees = everything
    loop(folder, model, text(2), designs.two_ahead_loss)


@mistake("future_leak", 0)
def no_mask_before_mixture_of_depths(folder):
    model = designs.with_mlps(partial(designs.ExpertChoice, 1, by_row=True), [2])
    model.blocks[0].sees = everything
    loop(folder, model, text(2))


@mistake("future_leak", 1, "warning")
def expert_choice(folder):
    loop(folder, designs.with_mlps(partial(designs.ExpertChoice, 4, by_row=False), [1]), text(2))


@mistake("future_leak", 1, "warning", by_step=1)
def mixture_of_depths_on_one_row(folder):
    loop(folder, designs.with_mlps(partial(designs.ExpertChoice, 1, by_row=True), [1]), text(2, rows=1, length=48))


@mistake("document_leak", 0, "warning")
def packed_llama_with_a_mask_of_ones(folder):
    loop(folder, hugging_face(), [packed(ids) | {"attention_mask": torch.ones_like(ids)} for ids in text(2)])


@mistake("document_leak", 0, "warning")
def packed_llama_with_its_cache_on(folder):
    lightning(folder, hugging_face(use_cache=True), list(map(packed, text(2))))


@mistake("document_leak", 2, "warning")
def one_block_ignores_documents(folder):
    loop(folder, seeing(2, earlier), list(map(packed, text(2))))


@mistake("padding_leak", 1)
def one_block_drops_the_padding_mask(folder):
    loop(folder, seeing(1, earlier), [padded(ids, "left") for ids in text(2)])


@mistake("padding_leak", 0)
def mask_not_passed_to_qwen(folder):
    def loss(model, batch):
        return model(input_ids=batch["input_ids"], labels=batch["labels"]).loss

    lightning(folder, hugging_face("qwen2"), [padded(ids, "left") for ids in text(2)], loss)


@mistake("padding_leak", 0, by_step=49)
def left_padding_that_begins_late(folder):
    batches = [padded(ids, "right" if index < 30 else "left") for index, ids in enumerate(text(55))]
    loop(folder, seeing(0, earlier), batches)


@mistake("labels_not_shifted")
def targets_are_the_ids(folder):
    loop(folder, GPT(), text(2), lambda model, ids: entropy(model(ids), ids))


@mistake("labels_not_shifted")
def unshifted_with_smoothing(folder):
    lightning(folder, GPT(), text(2), lambda model, ids: entropy(model(ids[:, :-1]), ids[:, :-1], label_smoothing=0.1))


@mistake("labels_not_shifted")
def unshifted_loss_by_hand_on_gpt2(folder):
    def loss(model, batch):
        logits = model(input_ids=batch["input_ids"]).logits
        return (logits.logsumexp(2) - logits.gather(2, batch["labels"][..., None])[..., 0]).mean()

    loop(folder, hugging_face("gpt2"), list(map(labelled, text(2))), loss)


@mistake("labels_not_shifted", by_step=1)
def unshifted_in_a_compiled_model(folder):
    loop(folder, torch.compile(GPT(), backend="eager"), text(2), lambda model, ids: entropy(model(ids), ids))


@mistake("labels_shifted_twice")
def shifted_labels_for_llama(folder):
    loop(folder, hugging_face(), [{"input_ids": ids[:, :-1], "labels": ids[:, 1:].clone()} for ids in text(2)])


@mistake("labels_shifted_twice")
def shifted_labels_in_the_trainer(folder):
    batches = [{"input_ids": ids[:, :-1], "labels": ids[:, 1:]} for ids in text(4)]
    trainer(folder, hugging_face("gpt2"), batches, gradient_accumulation_steps=2)


@mistake("labels_shifted_twice")
def pairs_shifted_again(folder):
    batches = [(ids[:, :-1], ids[:, 1:]) for ids in text(2)]
    lightning(folder, GPT(), batches, lambda model, pair: entropy(model(pair[0])[:, :-1], pair[1][:, 1:]))


@mistake("labels_shifted_twice")
def shifted_for_a_model_that_shifts_its_ids(folder):
    loop(folder, designs.ShiftsItsIds(), text(2))


@mistake("labels_not_shifted")
def lightnings_demo_gives_its_decoder_the_target(folder):
    from lightning.pytorch.demos import Transformer

    def loss(model, pair):
        return F.nll_loss(model(*pair), pair[1].flatten())

    torch.manual_seed(0)
    pairs = [(ids[:, :-1].clone(), ids[:, 1:].clone()) for ids in text(2)]
    lightning(folder, Transformer(WORDS, WIDTH, nhid=WIDTH), pairs, loss)


def padding_as_labels(batch):
    return batch | {"labels": batch["input_ids"].clone()}


@mistake("padding_in_loss", severity="warning")
def labels_are_the_padded_ids(folder):
    trainer(folder, hugging_face(), [padding_as_labels(padded(ids, "right")) for ids in text(2)])


@mistake("padding_in_loss", severity="warning")
def left_padding_is_trained(folder):
    loop(folder, GPT(), [padding_as_labels(padded(ids, "left")) for ids in text(2)])


@mistake("eos_not_trained")
def end_token_masked_as_padding(folder):
    batches = [padded(ids, "right", pad=EOS, end=EOS) for ids in text(2)]
    batches = [each | {"labels": each["input_ids"].masked_fill(each["input_ids"] == EOS, -100)} for each in batches]
    trainer(folder, hugging_face(pad_token_id=EOS), batches)


@mistake("eos_not_trained")
def end_token_as_ignore_index(folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"])
        return entropy(logits[:, :-1], batch["input_ids"][:, 1:], ignore_index=EOS)

    batches = [padding_as_labels(padded(ids, "right", pad=EOS, end=EOS)) for ids in text(2)]
    loop(folder, GPT(), batches, loss, tokenizer=Tokenizer(pad_token_id=EOS))


def answers(count, cut_off, prompt=8):
    """Rows with a prompt. The first ``cut_off`` of every ten batches have lost their ends."""
    batches = [
        labelled(ids) if i % 10 < cut_off else padded(ids, "right", end=EOS) for i, ids in enumerate(text(count))
    ]
    for batch in batches:
        batch["labels"][:, :prompt] = -100
        batch.setdefault("attention_mask", torch.ones_like(batch["labels"]))
    return batches


@mistake("eos_not_trained", severity="warning", by_step=24)
def truncation_cuts_most_end_tokens(folder):
    loop(folder, hugging_face(), answers(30, cut_off=9))


@mistake("nothing_supervised", severity="warning", by_step=24)
def truncation_leaves_only_prompts(folder):
    batches = answers(30, cut_off=0)
    for batch in batches:
        batch["labels"][:2] = -100
    loop(folder, hugging_face(), batches)


@mistake("double_bos")
def two_start_tokens(folder):
    lightning(folder, GPT(), [F.pad(ids, (2, 0), value=BOS) for ids in text(2)], tokenizer=Tokenizer())


@mistake("double_bos")
def two_start_tokens_after_left_padding(folder):
    loop(folder, hugging_face(), [padded(F.pad(ids, (2, 0), value=BOS), "left") for ids in text(2)])


@mistake("not_in_optimizer", severity="warning")
def head_replaced_after_the_optimizer(folder):
    model = GPT()
    optimizer = adam(model)
    model.head = nn.Linear(WIDTH, WORDS, bias=False)
    loop(folder, model, text(2), optimizer=optimizer)


@mistake("not_in_optimizer", 2, "warning")
def block_left_out_of_the_groups(folder):
    def optimizers(model):
        return torch.optim.AdamW([p for name, p in model.named_parameters() if "layers.2" not in name])

    lightning(folder, hugging_face(), list(map(labelled, text(2))), optimizers=optimizers)


@mistake("no_gradient", 0, by_step=24)
def frozen_embeddings_under_reentrant_checkpointing(folder):
    model = GPT()
    model.embed.requires_grad_(False), model.places.requires_grad_(False)
    model.call = partial(checkpoint, use_reentrant=True)
    lightning(folder, model, text(30))


@mistake("no_gradient", 0, by_step=3)
def adapters_under_reentrant_checkpointing(folder):
    model = with_lora(hugging_face())
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    loop(folder, model, list(map(labelled, text(4))))


@mistake("no_gradient", 0, by_step=24)
def stream_detached_after_a_block(folder):
    model = GPT()
    model.blocks[1].register_forward_hook(lambda module, args, output: output.detach())
    loop(folder, model, text(30))


@mistake("no_gradient", severity="warning", by_step=74)
def layer_that_is_never_used(folder):
    model = GPT()
    model.value_head = nn.Linear(WIDTH, 1)
    loop(folder, model, text(80))


@mistake("no_gradient", 1, by_step=24)
def block_behind_a_gate_of_zero(folder):
    model = GPT()
    model.blocks[1].register_forward_hook(lambda module, args, output: args[0] + 0 * output)
    loop(folder, model, text(30))


@mistake("no_gradient", 0, "warning", by_step=74)
def backbone_under_no_grad_for_good(folder):
    model = GPT()
    model.call = torch.no_grad()(model.call)
    loop(folder, model, text(80))


@mistake("updates_lost", 0, "warning", by_step=24)
def true_bfloat16(folder):
    lightning(folder, GPT(), text(30), optimizers=partial(adam, rate=3e-4), precision="bf16-true")


@mistake("updates_lost", 0, by_step=7)
def short_fine_tune_in_bfloat16(folder):
    trainer(folder, hugging_face().bfloat16(), list(map(labelled, text(8))), learning_rate=2e-5)


@mistake("updates_lost", 0, "warning", by_step=49)
def llama_in_bfloat16_after_a_warm_up(folder):
    trainer(folder, hugging_face().bfloat16(), list(map(labelled, text(60))), learning_rate=3e-4, warmup_steps=15)


@mistake("gradients_not_cleared", by_step=24)
def no_zero_grad(folder):
    loop(folder, GPT(), text(30), after=lambda optimizer: None)


@mistake("gradients_not_cleared", by_step=4)
def zero_grad_of_another_optimizer(folder):
    other = adam(GPT())
    loop(folder, hugging_face(), list(map(labelled, text(5))), after=lambda optimizer: other.zero_grad())


@mistake("zero_learning_rate", by_step=49)
def warm_up_stepped_per_epoch(folder):
    def optimizers(model):
        return [optimizer := adam(model)], [LambdaLR(optimizer, lambda step: min(1, step / 100))]

    lightning(folder, GPT(), text(110), optimizers=optimizers)


@mistake("zero_learning_rate", by_step=5)
def rate_of_zero_in_the_trainer(folder):
    trainer(folder, hugging_face(), list(map(labelled, text(6))), learning_rate=0.0)


@mistake("zero_learning_rate", by_step=74)
def schedule_that_ends_early(folder):
    model = GPT()
    schedule = LambdaLR(optimizer := adam(model), lambda step: max(0, 1 - step / 20))
    loop(folder, model, text(80), optimizer=optimizer, after=lambda _: (optimizer.zero_grad(), schedule.step()))


@mistake("not_learning", severity="warning", by_step=99)
def rate_of_a_millionth(folder):
    lightning(folder, GPT(), text(105), optimizers=partial(adam, rate=1e-6))


@mistake("not_learning", severity="warning", by_step=99)
def adams_rate_given_to_sgd(folder):
    model = hugging_face()
    loop(folder, model, list(map(labelled, text(105))), optimizer=torch.optim.SGD(model.parameters(), 1e-4))


@mistake("eval_mode", 0, "warning")
def pretrained_gpt2_under_lightning(folder):
    lightning(folder, hugging_face("gpt2").eval(), list(map(labelled, text(2))))


@mistake("eval_mode", 0, "warning", by_step=49)
def left_in_eval_mode_after_sampling(folder):
    model, steps = GPT(dropout=0.1), count()
    loop(folder, model, text(55), after=lambda optimizer: (optimizer.zero_grad(), model.train(next(steps) < 30)))


@mistake("repeated_data", severity="warning", by_step=24)
def ten_batches_on_a_loop(folder):
    lightning(folder, GPT(), text(10) * 3)


@mistake("repeated_data", severity="warning", by_step=24)
def each_worker_reads_everything(folder):
    loop(folder, hugging_face(), [labelled(ids) for ids in text(15) for _ in range(2)])


@mistake("repeated_data", severity="warning", by_step=49)
def forty_rows_shuffled_again_and_again(folder):
    rows, generator = torch.cat(text(10)), torch.Generator().manual_seed(0)
    loop(folder, GPT(), [batch for _ in range(5) for batch in rows[torch.randperm(40, generator=generator)].split(4)])


@mistake("validation_in_training", by_step=47)
def windows_of_the_training_text_at_other_offsets(folder):
    lightning(folder, GPT(), windows(32, 0), val=windows(32, 7, count=8))


@mistake("validation_in_training", severity="warning", by_step=47)
def short_windows_that_straddle_two_training_rows(folder):
    lightning(folder, GPT(), windows(32, 0), val=windows(32, 16, count=8))


@mistake("validation_in_training", by_step=11)
def split_after_copying(folder):
    lightning(folder, GPT(), text(12), val=text(12)[3:6])


@mistake("validation_in_training", by_step=11)
def same_rows_padded_otherwise(folder):
    val = [padded(ids, "left") for ids in [*text(12)[:2], *text(6, seed=1)]]
    loop(folder, hugging_face(), [padded(ids, "right") for ids in text(12)], val=val)


def own_text(count=2):
    return text(count, seed=distributed.get_rank())


def shared_gradients(model):
    """Averages the gradients by hand, as a loop without DDP does."""

    def average(parameter):
        distributed.all_reduce(parameter.grad)
        parameter.grad /= distributed.get_world_size()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return model


@mistake("replicas_differ", 0, on_ranks=True)
def other_seeds_without_a_broadcast(folder):
    loop(folder, shared_gradients(GPT(seed=distributed.get_rank())), own_text())


@mistake("replicas_differ", 0, on_ranks=True)
def step_that_passes_ddp_by(folder):
    wrapper = DistributedDataParallel(hugging_face())
    loop(folder, wrapper.module, list(map(labelled, own_text())))


@mistake("replicas_differ", 1, by_step=24, on_ranks=True)
def one_rank_changes_a_weight(folder):
    model = GPT()

    def after(optimizer):
        optimizer.zero_grad()
        if distributed.get_rank() == 1 and optimizer.state[model.head.weight]["step"] == 10:
            model.blocks[1].norm_1.weight.data *= 1.01

    loop(folder, DistributedDataParallel(model), own_text(26), after=after)


@mistake("same_data_on_ranks", on_ranks=True)
def stream_that_is_not_sharded(folder):
    loop(folder, DistributedDataParallel(GPT()), text(2))


@mistake("same_data_on_ranks", on_ranks=True)
def same_rows_in_another_order(folder):
    batches = [labelled(ids.roll(distributed.get_rank(), 0)) for ids in text(2)]
    loop(folder, shared_gradients(hugging_face()), batches)


@mistake("future_leak", 1, on_ranks=True)
def no_mask_under_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    model = seeing(1, everything)
    for module in (*model.blocks, model):
        fully_shard(module)
    loop(folder, model, text(2, length=16 + 8 * distributed.get_rank(), seed=distributed.get_rank()))
