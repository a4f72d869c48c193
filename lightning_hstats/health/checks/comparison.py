"""Comparing two variants of a pass: whether the trained outputs differ beyond noise, and in which block that starts."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks
from lightning_hstats.functional.movement import movement_beyond_noise
from lightning_hstats.health.checks.family import Review
from lightning_hstats.health.checks.repeats import PassOutputs

# Movements are relative to the state's norm. In float32, experts that batch their tokens round differently by up to
# 1e-6, and the smallest real leaks are near 1e-3. In 16 bits any movement at all may grow, so the first one decides.
_ROUNDING, _PROOF_IN_16_BITS = 2e-5, 2**-6
_REPEATS = 4  # of each variant, once an output has moved


class Watched(NamedTuple):
    """The outputs that must be equal. All tensors are ``[batch, time]`` booleans."""

    kept: Tensor  # all positions that the passes return
    heads: dict[int, Tensor]  # by call of the head, where it is known what each is trained on
    last: Tensor  # of `PassOutputs.last`, otherwise


class Difference(NamedTuple):
    layer: int | None  # the block whose output differs first
    place: str  # that, in words
    depth: float  # that, to compare with a block's number
    size: float  # at the output
    is_proof: bool  # too large for rounding
    may_be_chance: bool  # equal passes differ, and only a few positions have moved, as when a router flips


class Answer(NamedTuple):
    has_moved: bool  # at all, and so perhaps by noise
    difference: Difference | None  # beyond the noise


def compare(
    review: Review,
    check: str,
    ranks: Ranks,
    first: Callable[[], PassOutputs],
    second: Callable[[], PassOutputs],
    watched: Watched,
) -> Answer:
    """Run both variants, and again to measure the noise if they differ on any rank. Every rank must call it."""
    outputs: tuple[list[PassOutputs], list[PassOutputs]] = [], []

    def run_both() -> None:
        for variant, results in zip((first, second), outputs, strict=True):
            with review.guard(check):
                results.append(variant())

    run_both()
    has_moved, difference = False, None
    with review.guard(check):
        has_moved = all(outputs) and have_moved(outputs[0][0], outputs[1][0], watched) is not False
    if ranks.any(has_moved)[0]:
        for _ in range(_REPEATS - 1):
            run_both()
    if has_moved and len(outputs[0]) == len(outputs[1]) == _REPEATS:
        with review.guard(check):
            difference = _first_difference(*outputs, watched)
    return Answer(has_moved, difference)


def have_moved(first: PassOutputs, second: PassOutputs, watched: Watched) -> bool | None:
    """Whether a trained output differs between two passes. None if it does, but cannot be told from rounding."""
    sizes = [size for size, _ in _output_movements([first], [second], watched)]
    if all(size <= _rounding(first) for size in sizes):
        return False
    return any(_is_proof(size, first) for size in sizes) or None


def _first_difference(
    first: Sequence[PassOutputs], second: Sequence[PassOutputs], watched: Watched
) -> Difference | None:
    """Return where the repeats of two variants start to differ, if a trained output differs beyond their noise."""
    base = first[0]
    moved = [each for each in _output_movements(first, second, watched) if not each[0] <= _rounding(base)]
    if not moved:
        return None
    output, where = moved[0]
    is_noisy = not all(torch.equal(base.last, each.last) for each in first)
    for index, layers in enumerate(zip(*(each.layers for each in (*first, *second)), strict=False)):
        blocks, values = zip(*layers, strict=True)
        if len(set(blocks)) > 1:  # a model whose depth follows its input runs other blocks from here on
            break
        sizes = _movements(values[: len(first)], values[len(first) :], where)
        if not sizes.max() <= _rounding(base):
            block, is_proof = base.layers[index][0], _is_proof(float(sizes.max()), base) and math.isfinite(output)
            may_be_chance = is_noisy and bool((sizes > _rounding(base)).float().mean() <= 0.5)
            if block is None:
                return Difference(None, "before the blocks", -0.5, output, is_proof, may_be_chance)
            return Difference(block, f"in block {block}", block, output, is_proof, may_be_chance)
    return Difference(None, "after the blocks", math.inf, output, _is_proof(output, base), may_be_chance=False)


def _output_movements(
    first: Sequence[PassOutputs], second: Sequence[PassOutputs], watched: Watched
) -> Iterator[tuple[float, Tensor]]:
    """Yield the largest movement of each trained output, with its watched positions among those that are kept."""
    calls = [call for call in watched.heads if all(call in each.heads for each in (*first, *second))]
    for call in calls:
        where = watched.heads[call][watched.kept]
        yield _largest([each.heads[call] for each in first], [each.heads[call] for each in second], where), where
    if not calls:
        where = watched.last[watched.kept]
        yield _largest([each.last for each in first], [each.last for each in second], where), where


def _movements(first: Sequence[Tensor], second: Sequence[Tensor], where: Tensor) -> Tensor:
    return movement_beyond_noise([each[where] for each in first], [each[where] for each in second])


def _largest(first: Sequence[Tensor], second: Sequence[Tensor], where: Tensor) -> float:
    sizes = _movements(first, second, where)
    return float(sizes.max()) if len(sizes) else 0.0


def _rounding(outputs: PassOutputs) -> float:
    return 0.0 if outputs.is_narrow else _ROUNDING


def _is_proof(size: float, outputs: PassOutputs) -> bool:
    return math.isfinite(size) and size > (_PROOF_IN_16_BITS if outputs.is_narrow else _ROUNDING)
