"""Attention logits under FlexAttention and FlashAttention's operators, against SDPA on the same weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.cost import packed_probe
from lightning_hstats import HStats, JumpNorms, Stability, read_run
from lightning_hstats.model.probe.isolation import exact_and_eager
from lightning_hstats.model.probe.packed import _cut_mask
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


def documents_of(length):
    return lambda row, head, query, key: ((query + 7 * row) // length == (key + 7 * row) // length) & (query >= key)


def test_a_probe_pass_scores_only_the_keys_that_a_block_mask_lets_a_query_see():
    q, k, v = torch.randn(3, 2, 2, 2000, 8)
    mask, places = create_block_mask(documents_of(300), 2, None, 2000, 2000, "cpu"), torch.arange(2000)
    with exact_and_eager(q.device, None), torch.profiler.profile(profile_memory=True) as profile:
        attended = flex_attention(q, k, v, lambda score, b, h, i, j: score + j / 100, block_mask=mask)
    seen = documents_of(300)(torch.arange(2).view(2, 1, 1, 1), 0, places[:, None], places)
    torch.testing.assert_close(attended, SDPA(q, k, v, (places / 100).where(seen, -torch.inf)), atol=1e-4, rtol=1e-4)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 2 * 2 * 128 * 640 * 8


@pytest.mark.parametrize("kind", ["FlashAttention", "FlexAttention"])
@pytest.mark.parametrize("has_other_argument", [False, True], ids=["cut", "replayed whole"])
def test_on_a_packed_row_the_logits_are_those_of_the_probes_tokens(tmp_path, monkeypatch, kind, has_other_argument):
    class WithLength(packed_probe.Model):
        def forward(self, input_ids, length=0, **packing):
            return super().forward(input_ids, **packing)

    monkeypatch.setattr(packed_probe, "DOCUMENT", 50)
    monkeypatch.setattr("lightning_hstats.functional.attention._CHUNK", 4 * 32 * 1000)
    model, ids, lengths = WithLength(), torch.randint(packed_probe.WORDS, (1, 1000)), set()
    batch = {"input_ids": ids, "cu_seq_lens_q": torch.arange(0, 1001, 50), "length": 1000 * has_other_argument}
    if kind == "FlexAttention":
        del batch["cu_seq_lens_q"]
        batch["block_mask"] = create_block_mask(documents_of(50), None, None, 1000, 1000, "cpu")
    model.embedding.register_forward_pre_hook(lambda _, args: None if model.training else lengths.add(args[0].shape[1]))
    module = Lit(model, lambda model, batch: F.cross_entropy(model(**batch)[0, :-1], batch["input_ids"][0, 1:]))
    fit(tmp_path, module, [batch], HStats([Stability()]))

    assert lengths == {1000 if has_other_argument else 128}
    q, k, _ = model.blocks[0].qkv(model.embedding(ids[0, :128])).unflatten(1, (3, 4, -1)).permute(1, 2, 0, 3)
    seen = documents_of(50)(0, 0, torch.arange(128)[:, None], torch.arange(128))
    expected = (q @ k.mT * 8**-0.5).where(seen, -torch.inf).max()
    np.testing.assert_allclose(read_run(tmp_path).signals[0].per_layer["max_logit"][0, 0], expected, rtol=1e-5)


def test_a_cut_block_mask_still_hides_what_only_its_tables_hide():
    blocks = torch.ones(1, 1, 8, dtype=torch.int32), torch.arange(8, dtype=torch.int32)[:, None].expand(1, 1, 8, 8)
    mask = BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=32, mask_mod=lambda b, h, i, j: i >= j, seq_lengths=(256, 256))
    q, k, v = torch.randn(3, 2, 2, 128, 8)
    seen = documents_of(32)(0, 0, torch.arange(128)[:, None], torch.arange(128))
    attended = flex_attention(q, k, v, block_mask=_cut_mask(mask, 2, 128))
    torch.testing.assert_close(attended, SDPA(q, k, v, seen), atol=1e-5, rtol=1e-4)
