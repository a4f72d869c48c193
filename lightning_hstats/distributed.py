"""The only collectives. What a rank sends never grows with the number of ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass
class Share:
    """One rank's part of a mergeable value. Ranks may differ in the length of the first dimension alone."""

    value: Tensor  # int64 or float64; under "max", not NaN
    op: str  # "sum" or "max"
    rows: int  # a length on which all ranks agreed before


class Candidate(NamedTuple):
    """An item for `Ranks.best`. Of those with one key, only the best counts."""

    score: float
    key: Any  # it also decides between equal scores
    payload: Any = None


def _best(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    by_key: dict[Any, Candidate] = {}
    for each in sorted(candidates, key=lambda each: (-each.score, each.key)):
        by_key.setdefault(each.key, each)
    return list(by_key.values())[:count]


def with_rows(value: Tensor, rows: int) -> Tensor:
    """``value``, cut or filled with zeros along its first dimension."""
    if len(value) >= rows:
        return value[:rows]
    return torch.cat([value, value.new_zeros(rows - len(value), *value.shape[1:])])


def _ordered(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn floats into integers of the same order, or back, so that one integer maximum serves both types."""
    if values.dtype == dtype:
        return values
    bits = values.view(torch.int64)
    return torch.where(bits < 0, bits ^ (2**63 - 1), bits).view(dtype)


def collective_device(device: torch.device) -> torch.device:
    """Return ``device``, or this rank's accelerator if the default group takes no tensors on the host."""
    if (
        device.type == "cpu"
        and dist.is_available()
        and dist.is_initialized()
        and dist.get_backend() in ("nccl", "xccl")
    ):
        return torch.device(str(torch.accelerator.current_accelerator()), torch.accelerator.current_device_index())
    return device


class Ranks:
    """The processes of a run. With one process, nothing is sent."""

    def __init__(self, device: torch.device, group: Any = None, *, alone: bool = False) -> None:
        joined = not alone and dist.is_available() and dist.is_initialized()
        self.group = group
        self.rank: int = dist.get_rank(group) if joined else 0
        self.size: int = dist.get_world_size(group) if joined else 1
        self.device = device

    def merge(self, shares: Sequence[Share], flags: Sequence[bool] = ()) -> list[bool]:
        """Replace each share by its total, in one maximum and one sum; return which flags any rank set.

        The maximum also carries the lengths. It is repeated only when one of its own values has grown.
        """
        if self.size == 1:
            return list(flags)
        peaks = [share for share in shares if share.op == "max"]
        header = torch.tensor([*flags, *(len(share.value) for share in shares)], dtype=torch.int64)
        while True:
            parts = [_ordered(with_rows(share.value, share.rows).contiguous(), torch.int64) for share in peaks]
            agreed, *maxima = self._reduce([header, *parts], torch.int64, dist.ReduceOp.MAX)
            sent = [share.rows for share in peaks]
            for share, rows in zip(shares, agreed[len(flags) :].tolist(), strict=True):
                share.rows = max(share.rows, rows)
            if sent == [share.rows for share in peaks]:
                break
        for share, maximum in zip(peaks, maxima, strict=True):
            share.value = _ordered(maximum, share.value.dtype).to(share.value.device)
        if sums := [share for share in shares if share.op == "sum"]:
            totals = self._reduce([with_rows(s.value, s.rows) for s in sums], torch.float64, dist.ReduceOp.SUM)
            for share, total in zip(sums, totals, strict=True):
                share.value = total.to(share.value)  # float64 holds counts up to 2^53 exactly
        return [bool(flag) for flag in agreed[: len(flags)].tolist()]

    def any(self, *flags: bool) -> list[bool]:
        """Return which flags any rank has set."""
        return self.merge([], flags)

    def maxima(self, *values: int) -> list[int]:
        """Return the largest of each value over the ranks."""
        if self.size == 1:
            return list(values)
        return list(self._reduce([torch.tensor(values)], torch.int64, dist.ReduceOp.MAX)[0].tolist())

    def elect(self, payload: T | None, score: float = 0.0) -> T | None:
        """Return the payload of the rank with the highest score (not negative; the lowest rank on a tie), if any."""
        if self.size == 1:
            return payload
        bits = int(torch.tensor(score, dtype=torch.float32).abs().view(torch.int32))  # NaN ranks above infinity
        key = torch.tensor([-1 if payload is None else bits << 32 | (self.size - self.rank)])
        best = int(self._reduce([key], torch.int64, dist.ReduceOp.MAX)[0])
        if best < 0:
            return None
        box = [payload]
        dist.broadcast_object_list(box, group=self.group, group_src=self.size - (best & 0xFFFFFFFF), device=self.device)
        return box[0]

    def best(self, own: Sequence[Candidate], count: int, known: Sequence[Candidate] = ()) -> list[Candidate]:
        """Return the ``count`` best among all ranks' ``own`` candidates and those that are ``known`` to all.

        Ranks take turns to send what would improve the list, until none can.
        """
        best = _best(known, count)
        while True:
            listed = set(map(id, best))
            offer = [each for each in _best([*best, *own], count) if id(each) not in listed]
            winner = self.elect(offer or None, len(offer))
            if winner is None:
                return best
            best = _best([*best, *winner], count)
            # A candidate that is listed now, or that a copy of itself has beaten, is not offered again.
            scores = {each.key: each.score for each in best}
            own = [each for each in offer if each.score > scores.get(each.key, -math.inf)]

    def _reduce(self, parts: list[Tensor], dtype: torch.dtype, op: Any) -> list[Tensor]:
        packed = torch.cat([part.flatten().to(self.device, dtype) for part in parts])
        dist.all_reduce(packed, op=op, group=self.group)
        pieces = packed.split([part.numel() for part in parts])
        return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def gather_along(part: Tensor, dim: int, length: int, group: Any) -> Tensor:
    """Join a tensor of which each rank of a tensor-parallel group holds one chunk of ``dim``."""
    size = dist.get_world_size(group)
    padded = with_rows(part.movedim(dim, 0), -(-length // size)).contiguous()
    pieces = [torch.empty_like(padded) for _ in range(size)]
    dist.all_gather(pieces, padded, group=group)
    return torch.cat(pieces)[:length].movedim(0, dim)


def summed_over(part: Tensor, groups: Sequence[Any]) -> Tensor:
    """Add up, in place, a tensor of which each rank of some tensor-parallel groups holds one term."""
    for group in groups:
        dist.all_reduce(part, group=group)
    return part
