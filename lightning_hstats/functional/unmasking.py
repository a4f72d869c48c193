"""A masked-diffusion sampler that keeps what it predicted at each step."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

NO_PREDICTION = -1


def unmask(
    denoise: Callable[[Tensor], Tensor],
    prompts: Tensor,
    *,
    mask_id: int,
    length: int,
    steps: int,
    block_length: int,
    suffix: Tensor | None = None,
    priority: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fill ``length`` mask tokens after ``[batch, time]`` prompts, block by block from the left.

    ``denoise`` maps ids to logits ``[batch, time, vocabulary]``. The blocks must divide ``length``, and their number
    ``steps``. Each step commits the masked positions of its block that have the highest confidence, or the highest
    ``priority [batch, length]`` if that is given; on a tie, the leftmost. ``suffix [time]`` follows the masks.

    Returns the top-1 predictions, and whether each was committed at that very step, both ``[batch, steps, length]``.
    """
    batch, start = prompts.shape
    tail = prompts[:, :0] if suffix is None else suffix.expand(batch, -1)
    tokens = prompts.new_full((batch, length), NO_PREDICTION)
    fixed = torch.zeros_like(tokens, dtype=torch.bool)
    steps_per_block = steps * block_length // length
    predictions, commits = [], []
    for step in range(steps):
        generated = tokens.where(fixed & (tokens != NO_PREDICTION), mask_id)
        best, confidence = _top(denoise(torch.cat([prompts, generated, tail], 1))[:, start : start + length], mask_id)
        tokens = tokens.where(fixed, best)

        block, turn = divmod(step, steps_per_block)
        count = block_length // steps_per_block + (turn < block_length % steps_per_block)
        span = slice(block * block_length, (block + 1) * block_length)
        scores = (confidence if priority is None else priority)[:, span].masked_fill(fixed[:, span], -torch.inf)
        commit = torch.zeros_like(fixed)
        commit[:, span] = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < count
        fixed = fixed | commit
        predictions.append(tokens)
        commits.append(commit)
    return torch.stack(predictions, 1), torch.stack(commits, 1)


def random_priority(prompts: Tensor, length: int, seed: int) -> Tensor:
    """A random order ``[batch, length]`` for `unmask`. Each depends on its prompt and the seed, not on the batch."""
    seeds = [zlib.crc32(repr((seed, prompt)).encode()) for prompt in prompts.tolist()]
    orders = [torch.randperm(length, generator=torch.Generator().manual_seed(own), device="cpu") for own in seeds]
    return torch.stack(orders).to(prompts.device, torch.float32)


def _top(logits: Tensor, mask_id: int) -> tuple[Tensor, Tensor]:
    """The likeliest token but the mask, and its log-odds, which rank as probabilities do but never round to a tie."""
    words = torch.arange(logits.shape[-1], device=logits.device)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(words == mask_id, -torch.inf)
    peak, best = logits.max(-1)
    odds = peak - logits.masked_fill_(words == best[..., None], -torch.inf).logsumexp(-1)
    return best.where(peak.isfinite(), NO_PREDICTION), odds.nan_to_num(torch.finfo(odds.dtype).min)
