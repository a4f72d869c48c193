"""Runs that break an equality which any sound run has, each with its corrected twin and some sound look-alikes."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.checks import designs
from benchmarks.checks.mistakes import mistake
from benchmarks.checks.parts import GPT, WIDTH, WORDS, entropy, hugging_face, labelled, loop, text, usual_loss
from benchmarks.checks.sound import sound
from lightning_hstats import Checks, Recorder


def twins(check, layer=None, severity="error", by_step=0):
    """Register ``run(folder, wrong)`` as a mistake, and as a sound run."""

    def register(run):
        broken, corrected = partial(run, wrong=True), partial(run, wrong=False)
        broken.__name__, corrected.__name__ = run.__name__, f"{run.__name__}_corrected"
        mistake(check, layer, severity, by_step)(broken)
        sound(corrected)
        return run

    return register


@twins("recompute_differs", 0, by_step=2)
def dropout_drawn_again(folder, wrong):
    model = GPT(dropout=0.1)
    model.call = partial(checkpoint, use_reentrant=False, preserve_rng_state=not wrong)
    loop(folder, model, text(3))


@twins("recompute_differs", 1, by_step=2)
def last_dropout_of_a_block_drawn_again(folder, wrong):
    model = GPT()
    model.blocks[1].mixer = nn.Dropout(0.02)
    model.call = partial(checkpoint, use_reentrant=False, preserve_rng_state=not wrong)
    loop(folder, model, text(3))


@twins("recompute_differs", 2, by_step=2)
def noise_from_a_generator_of_its_own(folder, wrong):
    class Noise(nn.Module):
        generator = torch.Generator() if wrong else None

        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.generator) if self.training else x

    model = GPT()
    model.blocks[2].mlp.insert(1, Noise())
    model.call = partial(checkpoint, use_reentrant=True)
    loop(folder, model, text(3))


@sound
def noisy_experts_recomputed_twice_in_a_step(folder):
    model = designs.with_mlps(designs.Experts).bfloat16()
    model.call = partial(checkpoint, use_reentrant=True, preserve_rng_state=False)
    loop(folder, model, text(3), lambda model, ids: usual_loss(model, ids[:2]) + usual_loss(model, ids[2:]))


class Encoder(nn.Module):
    """As in PyTorch's tutorial, the mask is as long as the first dimension."""

    def __init__(self, *, batch_first, positions_by_time=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.places, self.head = (
            nn.Embedding(WORDS, WIDTH),
            nn.Embedding(64, WIDTH),
            nn.Linear(WIDTH, WORDS),
        )
        layer = partial(nn.TransformerEncoderLayer, WIDTH, 2, 48, 0.0, batch_first=batch_first)
        self.layers, self.time, self.by_time = nn.ModuleList([layer(), layer()]), int(batch_first), positions_by_time

    def forward(self, ids):
        places = torch.arange(ids.shape[1]) if self.by_time else torch.arange(len(ids))[:, None]
        x = self.embed(ids) + self.places(places)
        for layer in self.layers:
            x = layer(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[self.time]))
        return self.head(x)


@twins("rows_mix", 0)
def encoder_layer_without_batch_first(folder, wrong):
    loop(folder, Encoder(batch_first=not wrong), text(2))


@mistake("rows_mix")
def positions_indexed_by_the_row(folder):
    loop(folder, Encoder(batch_first=True, positions_by_time=False), text(2))


class Attention(nn.Module):
    def __init__(self, always):
        super().__init__()
        self.always = always

    def forward(self, x):
        rate = 0.1 if self.always or self.training else 0.0
        return x + F.scaled_dot_product_attention(x, x, x, dropout_p=rate, is_causal=True)


@twins("random_in_eval", 1)
def constant_dropout_in_attention(folder, wrong):
    model = GPT()
    model.blocks[1].mixer = Attention(always=wrong)
    loop(folder, model, text(2))


@mistake("wrong_loss")
def softmax_before_cross_entropy(folder):
    loop(folder, GPT(), text(2), lambda model, ids: entropy(model(ids[:, :-1]).softmax(2), ids[:, 1:]))


@mistake("wrong_loss")
def model_that_returns_probabilities(folder):
    class Probabilities(GPT):
        def forward(self, ids):
            return (super().forward(ids) / 2).softmax(2)

    loop(folder, Probabilities(), text(2))


@mistake("wrong_loss")
def nll_loss_of_raw_logits(folder):
    loop(folder, GPT(), text(2), lambda model, ids: F.nll_loss(model(ids[:, :-1]).mT, ids[:, 1:]))


@mistake("wrong_loss")
def view_in_place_of_a_transpose(folder):
    loop(folder, GPT(), text(2), lambda model, ids: F.cross_entropy(model(ids[:, :-1]).view(4, WORDS, -1), ids[:, 1:]))


@mistake("wrong_loss")
def labels_flattened_with_time_first(folder):
    loop(folder, GPT(), text(2), lambda model, ids: entropy(model(ids[:, :-1]), ids[:, 1:].T))


@sound
def log_softmax_before_cross_entropy(folder):
    loop(folder, GPT(), text(2), lambda model, ids: F.cross_entropy(model(ids[:, :-1]).log_softmax(2).mT, ids[:, 1:]))


@sound
def focal_loss_with_a_temperature(folder):
    def loss(model, ids):
        log_probabilities = (model(ids[:, :-1]) / 2).log_softmax(2).flatten(0, 1)
        return F.nll_loss((1 - log_probabilities.exp()) ** 2 * log_probabilities, ids[:, 1:].flatten())

    loop(folder, GPT(), text(2), loss)


@sound
def distillation(folder):
    teacher = GPT(seed=1).requires_grad_(False)

    def loss(model, ids):
        logits, soft = model(ids[:, :-1]), (teacher(ids[:, :-1]) / 2).softmax(2)
        return entropy(logits, ids[:, 1:]) + F.kl_div((logits / 2).log_softmax(2), soft, reduction="batchmean")

    loop(folder, GPT(), text(2), loss)


def with_loss_scaler(folder, *, unscales, fused=False):
    model, scaler = GPT(), torch.amp.GradScaler("cpu", init_scale=2.0**10)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=fused)
    with Recorder(model, [Checks()], log_dir=folder) as recorder:
        for batch in text(4):
            recorder.start_batch(batch)
            scaler.scale(loss := usual_loss(model, batch)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            recorder.before_update(optimizer, scaler=scaler)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            recorder.end_batch(loss)


@twins("clipped_while_scaled", by_step=3)
def clipping_before_unscaling(folder, wrong):
    with_loss_scaler(folder, unscales=not wrong)


@twins("clipped_while_scaled", by_step=3)
def clipping_before_a_fused_optimizer_unscales(folder, wrong):
    with_loss_scaler(folder, unscales=not wrong, fused=True)


def materialized(*, ties, computes_buffers):
    model = hugging_face(tie_word_embeddings=True)
    state, buffers = model.state_dict(), dict(model.model.rotary_emb.named_buffers())
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    for name, buffer in model.model.rotary_emb.named_buffers():
        buffer.copy_(buffers[name] * computes_buffers)
    if ties:
        model.tie_weights()
    return model


@twins("weights_untied")
def to_empty_breaks_a_tie(folder, wrong):
    loop(folder, materialized(ties=not wrong, computes_buffers=True), list(map(labelled, text(2))))


@mistake("buffers_differ")
def to_empty_leaves_the_frequencies_as_zeros(folder):
    loop(folder, materialized(ties=True, computes_buffers=False), list(map(labelled, text(2))))


def with_activation(function):
    class Activation(nn.Module):
        def forward(self, x):
            return function(x)

    model = GPT()
    model.blocks[1].mlp[1] = Activation()
    return model


def hand_written_silu(wrong):
    class SiLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return gradient * x.sigmoid() * (1 if wrong else 1 + x * (1 - x.sigmoid()))

    return with_activation(SiLU.apply)


@twins("wrong_backward", 1, by_step=1)
def silu_whose_backward_lacks_a_term(folder, wrong):
    loop(folder, hand_written_silu(wrong), text(2), deep=True)


@twins("wrong_backward", 1, by_step=1)
def silu_in_bfloat16(folder, wrong):
    loop(folder, hand_written_silu(wrong).bfloat16(), text(2), deep=True)


@sound
def straight_through_function(folder):
    class Binary(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x > 0).to(x))
        backward = staticmethod(lambda ctx, gradient: gradient)

    loop(folder, with_activation(Binary.apply), text(2), deep=True)


@sound
def deliberate_detach(folder):
    loop(folder, with_activation(lambda x: x * x.detach().sigmoid()), text(2), deep=True)


class Rotary(nn.Module):
    """Attention with rotary positions, and a cache."""

    def __init__(self, angles=torch.float32, *, restarts=False):
        super().__init__()
        self.norm, self.qkv, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.angles, self.restarts = angles, restarts

    def forward(self, x, past):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        start = 0 if past is None or self.restarts else past[0].shape[2]
        places = torch.arange(start, start + x.shape[1]).to(self.angles)
        angles = places[:, None] * (10_000 ** -(torch.arange(8) / 8)).to(self.angles)
        cos, sin = angles.cos().to(q), angles.sin().to(q)
        q, k = (torch.cat([a * cos - b * sin, a * sin + b * cos], 3) for a, b in (q.chunk(2, 3), k.chunk(2, 3)))
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=past is None).transpose(1, 2).flatten(2))
        return x + self.mlp(x), (k, v)


class RotaryGPT(nn.Module):
    def __init__(self, **of_block_1):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Rotary(), Rotary(**of_block_1), Rotary()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        x, cache = self.embed(input_ids), []
        for block, past in zip(self.blocks, past_key_values or [None] * 3, strict=True):
            x, present = block(x, past)
            cache.append(present)
        return (self.head(self.norm(x)), cache) if use_cache else self.head(self.norm(x))


@twins("precision_loss", 1, by_step=1)
def rotary_angles_in_bfloat16(folder, wrong):
    model = RotaryGPT(angles=torch.bfloat16 if wrong else torch.float32)
    loss = torch.autocast("cpu", torch.bfloat16)(usual_loss)
    loop(folder, model, text(2, rows=1, length=513), loss, deep=True)


@twins("cache_mismatch", 1, by_step=1)
def each_decoded_token_at_position_zero(folder, wrong):
    loop(folder, RotaryGPT(restarts=wrong), text(2), deep=True)


@twins("cache_mismatch", 1, by_step=1)
def llama_block_that_rotates_decoded_tokens_wrongly(folder, wrong):
    def at_position_zero(module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        if wrong and cos.shape[1] == 1:
            return args, kwargs | {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}
        return None

    model = hugging_face()
    model.model.layers[1].self_attn.register_forward_pre_hook(at_position_zero, with_kwargs=True)
    loop(folder, model, list(map(labelled, text(2))), deep=True)
