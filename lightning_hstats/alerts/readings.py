"""What this rank saw in its recent steps: a few numbers per pass, which stay on the device until they are judged."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from math import prod
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.model.backlog import Backlog
from lightning_hstats.model.seen import Pass, Step
from lightning_hstats.records.base import Array

TYPICAL = ("norm", "jump")  # geometric means, which a few huge tokens hardly move
LARGEST = ("norm_max", "jump_max", "first_norm")
KEPT_TOKENS = 2**22  # of recent batches, to name and save the culprit: at most 52 MB
_UNIT = 1e-6  # log1p(x / unit) is a logarithm that is zero where a token is masked out


def typical(log_sums: Array, counts: Array) -> Array:
    """The geometric mean of what was summed: NaN of nothing, and +inf if a value was not finite."""
    means = np.expm1(log_sums / np.maximum(counts, 1)) * _UNIT
    return np.where(counts > 0, np.where(np.isfinite(means), means, np.inf), np.nan)


class PassReading:
    """One pass. The arrays exist once `Readings.collect` has brought them to the host."""

    log_sums: Array  # [TYPICAL, layers, batch]
    counts: Array  # [LARGEST, batch]
    peaks: Array  # [LARGEST, layers]
    places: Array  # [LARGEST, layers], into the flattened batch
    peak_ids: Array  # [LARGEST, layers]

    def __init__(self, seen: Pass, same_layers: int | None) -> None:
        tokens = seen.tokens
        self.epoch, self.batch_idx, self.order = seen.epoch, seen.batch_idx, seen.order
        self.same_layers = same_layers  # how many leading layers ran as in the pass before, if not all
        self.size, self.time = tokens.ids.numel(), tokens.ids.shape[1]
        self.ids: Tensor | None = tokens.ids
        self.real: Tensor | None = tokens.real
        self.losses = None if seen.losses is None or tokens.targets is None else (seen.losses, tokens.targets)


def _summaries(passes: list[Pass]) -> list[Tensor]:
    """The arrays of a `PassReading`, for passes of one shape, with a first dimension for the pass."""
    fields = attrgetter("norms", "distances", "tokens.ids", "tokens.real", "tokens.follows", "tokens.position")
    norms, distances, ids, real, follows, position = map(torch.stack, zip(*map(fields, passes), strict=True))
    # A first token is often huge, and so is the jump away from it. A jump of zero has no logarithm.
    masks = torch.stack([follows, follows & (position > 1), real ^ follows], 1)
    values = torch.stack([norms, torch.maximum(distances, norms * 0.01), norms], 1)
    values = torch.where(masks[:, :, None], values, 0)  # [passes, LARGEST, layers, batch, time]
    peaks, places = values.flatten(3).max(3)
    log_sums = values[:, :2].mul_(1 / _UNIT).log1p_().sum(4)
    return [log_sums, masks.sum(3), peaks, places, ids.flatten(1).gather(1, places.flatten(1)).view_as(places)]


@dataclass
class StepReading:
    """One step of this rank."""

    index: int
    passes: list[PassReading]
    loss_scaled: bool
    on_device: dict[str, Tensor]
    scalars: dict[str, float] = field(default_factory=dict)  # "loss", "grad_square", "learning_rate", where known


class Readings:
    """This rank's steps that wait to be judged."""

    def __init__(self) -> None:
        self._backlog = Backlog()
        self._summaries: list[list[Tensor]] = []
        self._unfilled: list[PassReading] = []  # those behind the summaries, then those in the backlog
        self._open: list[PassReading] = []
        self._waiting: list[StepReading] = []
        self._collected: list[StepReading] = []
        self._with_tokens: deque[PassReading] = deque()
        self._tokens = 0
        self._order: tuple[int, ...] | None = None

    def add_pass(self, seen: Pass) -> None:
        """Take in a pass, without waiting for the device."""
        if not seen.order or not seen.tokens.ids.numel():
            return
        same = None
        if self._order not in (None, seen.order):
            pairs = zip((*(self._order or ()), None), (*seen.order, None), strict=False)
            same = next(layer for layer, (before, now) in enumerate(pairs) if before != now)
        self._order = seen.order
        reading = PassReading(seen, same)
        self._open.append(reading)
        self._unfilled.append(reading)
        if self._backlog.add(seen):
            self._summarise()
        self._with_tokens.append(reading)
        self._tokens += reading.size
        while self._tokens > KEPT_TOKENS and len(self._with_tokens) > 1:
            self._release()

    def add_step(self, step: Step) -> None:
        """Close a step, without waiting for the device."""
        given = {"loss": step.loss, "grad_square": step.grad_square}
        reading = StepReading(
            step.index, self._open, step.loss_scaled, {k: v for k, v in given.items() if v is not None}
        )
        if isinstance(step.learning_rate, Tensor):
            reading.on_device["learning_rate"] = step.learning_rate.clone()  # schedulers change it in place
        elif step.learning_rate is not None:
            reading.scalars["learning_rate"] = step.learning_rate
        self._waiting.append(reading)
        self._open = []

    def collect(self, device: torch.device) -> list[StepReading]:
        """Bring the waiting steps to the host in one transfer, and return them."""
        steps, self._waiting = self._waiting, []
        if not steps:
            return []
        self._summarise()
        summaries, passes, self._summaries, self._unfilled = self._summaries, self._unfilled, [], []
        tensors = [tensor for summary in summaries for tensor in summary]
        tensors += [tensor.to(device) for step in steps for tensor in step.on_device.values()]
        arrays = iter(_to_host(tensors, device))
        by_pass = [each for summary in summaries for each in zip(*[next(arrays) for _ in summary], strict=True)]
        for reading, each in zip(passes, by_pass, strict=True):
            reading.log_sums, reading.counts, reading.peaks, reading.places, reading.peak_ids = each
        for step in steps:
            step.scalars.update({name: next(arrays).item() for name in step.on_device})
            step.on_device = {}
        self._collected = steps
        self._with_tokens, self._tokens = deque(self._open), sum(reading.size for reading in self._open)
        return steps

    def at(self, step: int) -> StepReading | None:
        """One of the steps that were collected last."""
        return next((reading for reading in reversed(self._collected) if reading.index == step), None)

    def forget(self) -> None:
        """The collected steps are judged."""
        self._collected = []

    def _summarise(self) -> None:
        alike = groupby(self._backlog.take(), lambda seen: (len(seen.order), seen.tokens.ids.shape))
        self._summaries += [_summaries(list(passes)) for _, passes in alike]

    def _release(self) -> None:
        reading = self._with_tokens.popleft()
        reading.ids = reading.real = reading.losses = None
        self._tokens -= reading.size


def _to_host(tensors: list[Tensor], device: torch.device) -> list[Array]:
    empty = torch.zeros(0, dtype=torch.float64, device=device)  # makes the result float64, which holds indices exactly
    flat = torch.cat([empty, *(tensor.reshape(-1) for tensor in tensors)]).cpu().numpy()
    arrays, start = [], 0
    for tensor in tensors:
        shape = tensor.shape
        arrays.append(flat[start : (start := start + prod(shape))].reshape(shape))
    return arrays
