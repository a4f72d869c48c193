"""Attention logits under FlexAttention and FlashAttention's operators, against SDPA on the same weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from lightning_hstats import HStats, JumpNorms, Stability, read_run
from lightning_hstats.model.probe.isolation import exact_and_eager
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]
SDPA, TIME, WINDOW = F.scaled_dot_product_attention, 12, 4
PLACES = torch.arange(TIME)
NEAR = (PLACES[:, None] >= PLACES) & (PLACES[:, None] - PLACES <= WINDOW)


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def flash_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, softmax_scale: float, causal: bool, window_size_left: int
) -> torch.Tensor:
    """The package needs a GPU, so its operator's name and arguments stand here on other arithmetic."""
    return SDPA(*(each.transpose(1, 2) for each in (q, k, v)), NEAR[: q.shape[1], : q.shape[1]]).transpose(1, 2)


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=())
def flash_varlen_forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens_q: torch.Tensor, causal: bool, window_size_left: int
) -> torch.Tensor:
    rows = (each.unflatten(0, (len(cu_seqlens_q) - 1, -1)) for each in (q, k, v))
    return flash_forward(*rows, 0.0, causal, window_size_left).flatten(0, 1).clone()


def with_flex(q, k, v, is_causal):
    time = q.shape[2]
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j <= WINDOW), None, None, time, time, "cpu")
    return flex_attention(q, k, v, block_mask=mask)


def with_heads_in_the_batch(q, k, v, is_causal):
    return with_flex(*(each.flatten(0, 1)[:, None] for each in (q, k, v)), is_causal).view(q.shape)


def with_flash(q, k, v, is_causal):
    by_token = (each.transpose(1, 2) for each in (q, k, v))
    return torch.ops.flash_attn._flash_attn_forward(*by_token, 8**-0.5, True, WINDOW).transpose(1, 2)


def with_flash_varlen(q, k, v, is_causal):
    flat, starts = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v)), torch.arange(len(q) + 1) * q.shape[2]
    attended = torch.ops.flash_attn._flash_attn_varlen_forward(*flat, starts, True, WINDOW)
    return attended.unflatten(0, (len(q), -1)).transpose(1, 2)


def run_with(attend, folder, monkeypatch):
    monkeypatch.setattr("tests.support.models.F", type("F", (), {**vars(F), "scaled_dot_product_attention": attend}))
    model = GPT().requires_grad_(False)  # neither has a backward pass on a CPU
    model.head.requires_grad_(True)
    fit(folder, Lit(model), token_batches(1), HStats([Stability(), JumpNorms()]))
    return read_run(folder)


@pytest.mark.parametrize("attend", [with_flex, with_heads_in_the_batch, with_flash, with_flash_varlen])
def test_the_logits_are_seen(tmp_path, monkeypatch, attend):
    monkeypatch.setattr("lightning_hstats.functional.attention._CHUNK", 500)  # several chunks
    ours = run_with(attend, tmp_path / "ours", monkeypatch)
    masked = lambda q, k, v, is_causal: SDPA(q, k, v, NEAR[: q.shape[2], : q.shape[2]])  # noqa: E731
    theirs = run_with(masked, tmp_path / "theirs", monkeypatch)
    for name in ("max_logit", "min_entropy", "probe_loss"):
        found = [(run.signals[0].per_layer | run.signals[0].per_step)[name] for run in (ours, theirs)]
        assert np.isfinite(found[1]).all()
        np.testing.assert_allclose(*found, rtol=1e-4)


def test_a_probe_pass_never_holds_all_of_flex_attentions_scores():
    q, k, v = torch.randn(3, 1, 4, 4096, 8)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 4096, 4096, "cpu")
    with exact_and_eager(q.device, None), torch.profiler.profile(profile_memory=True) as profile:
        attended = flex_attention(q, k, v, block_mask=mask)
    torch.testing.assert_close(attended, SDPA(q, k, v, is_causal=True), atol=1e-5, rtol=1e-4)
    all_scores = 4 * 4096**2 * 4  # bytes
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= all_scores / 8


@pytest.mark.parametrize(("rows", "heads", "block"), [(None, None, 128), (2, None, (64, 128)), (None, 2, 256)])
def test_a_probe_pass_makes_a_block_mask_without_the_dense_one(rows, heads, block, monkeypatch):
    """Training compiles `create_block_mask`, which a model may call in its forward pass."""
    monkeypatch.setattr("lightning_hstats.functional.attention._CHUNK", 50_000)
    time = 3000
    document = torch.stack([torch.arange(time) // 700, torch.arange(time) // 450])

    def sees(row, head, query, key):
        return (document[row, query] == document[row, key]) & (query >= key) & (query - key < 300 * (head + 1))

    theirs = create_block_mask(sees, rows, heads, time, time, "cpu", block)
    with exact_and_eager(document.device, None), torch.profiler.profile(profile_memory=True) as profile:
        ours = torch.compile(create_block_mask)(sees, rows, heads, time, time, "cpu", block)
    for mine, true in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        assert torch.equal(mine, true) if torch.is_tensor(true) else mine == true
    a_chunk = 2 * 256 * 3072 * 8  # bytes; the whole mask's indices take six times that
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= a_chunk


def test_a_model_that_asks_for_a_dense_mask_gets_it_in_a_probe_pass():
    with exact_and_eager(PLACES.device, None):
        mask = torch.nn.attention.flex_attention.create_mask(lambda b, h, i, j: NEAR[i, j], 1, 1, TIME, TIME, "cpu")
    assert torch.equal(mask[0, 0], NEAR)
