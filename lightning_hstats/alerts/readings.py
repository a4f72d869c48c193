"""What this rank saw in its recent steps: a few numbers per pass, which stay on the device until they are judged."""

from collections import deque
from dataclasses import dataclass, field
from math import prod

import numpy as np
import torch
from torch import Tensor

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
        assert seen.norms is not None
        assert seen.distances is not None
        tokens = seen.tokens
        self.epoch, self.batch_idx, self.order = seen.epoch, seen.batch_idx, seen.order
        self.same_layers = same_layers  # how many leading layers ran as in the pass before, if not all
        self.size, self.time = tokens.ids.numel(), tokens.ids.shape[1]
        self.ids: Tensor | None = tokens.ids.clone()  # a loader may reuse its buffer
        self.real: Tensor | None = tokens.real
        self.losses = None if seen.losses is None or tokens.targets is None else (seen.losses, tokens.targets)

        # A first token is often huge, and so is the jump away from it. A jump of zero has no logarithm.
        masks = torch.stack([tokens.follows, tokens.follows & (tokens.position > 1), tokens.real ^ tokens.follows])
        values = torch.stack([seen.norms, torch.maximum(seen.distances, seen.norms * 0.01), seen.norms])
        values = torch.where(masks[:, None], values, 0)  # [LARGEST, layers, batch, time]
        peaks, places = values.flatten(2).max(2)
        log_sums = values[:2].mul_(1 / _UNIT).log1p_().sum(3)
        self.on_device = [log_sums, masks.sum(2), peaks, places, self.ids.take(places)]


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
        self._open: list[PassReading] = []
        self._waiting: list[StepReading] = []
        self._collected: list[StepReading] = []
        self._with_tokens: deque[PassReading] = deque()
        self._tokens = 0
        self._order: tuple[int, ...] | None = None

    def add_pass(self, seen: Pass) -> None:
        """Summarise a pass, without waiting for the device."""
        if not seen.order or not seen.tokens.ids.numel():
            return
        same = None
        if self._order not in (None, seen.order):
            pairs = zip((*(self._order or ()), None), (*seen.order, None), strict=False)
            same = next(layer for layer, (before, now) in enumerate(pairs) if before != now)
        self._order = seen.order
        reading = PassReading(seen, same)
        self._open.append(reading)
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
        passes = [reading for step in steps for reading in step.passes]
        tensors = [tensor for reading in passes for tensor in reading.on_device]
        tensors += [tensor.to(device) for step in steps for tensor in step.on_device.values()]
        arrays = iter(_to_host(tensors, device))
        for reading in passes:
            reading.log_sums, reading.counts, reading.peaks, reading.places, reading.peak_ids = (
                next(arrays) for _ in reading.on_device
            )
            reading.on_device = []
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
