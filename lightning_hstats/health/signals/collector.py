"""This rank's recent steps, as a few numbers per pass that stay on the device until they are judged."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.errors import WarnOnce
from lightning_hstats.health.signals.builtin import LARGEST, OF_UPDATES, TYPICAL
from lightning_hstats.model.capture.backlog import Backlog
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.tokens import UNKNOWN_ID, TokenLayout, on_device
from lightning_hstats.records.base import Array
from lightning_hstats.records.signals import CHECKSUM_MODULUS, Signal
from lightning_hstats.torch_private import flattened

KEPT_TOKENS = 2**22  # of recent batches, to name and save the culprit: at most 52 MB
LOG_UNIT = 1e-6  # geometric means add up log1p(x / unit), which is zero where a token is masked out
_ID_BINS = 2048  # ids that are equal modulo this count as one token
_LEAST_JUMP = 0.01  # of the norm


class TokenSummary(NamedTuple):
    """One signal over the tokens of one pass."""

    totals: Array  # [layers, batch]: the sum over each row; of no meaning for a maximum or minimum
    counts: Array  # [batch]
    peaks: Array  # [layers]: the worst token's value
    places: Array  # [layers]: its index in the flattened batch
    ids: Array  # [layers]: its id


class PassSummary:
    """One pass. `signals` is filled once `Collector.collect` has brought it to the host."""

    def __init__(self, seen: Pass) -> None:
        tokens = seen.tokens
        self.epoch, self.batch_idx, self.rows = seen.epoch, seen.batch_idx, list(seen.rows)
        self.size, self.time = tokens.ids.numel(), tokens.ids.shape[1]
        self.is_partial = seen.is_partial
        self.tokens: TokenLayout | None = tokens  # None once later batches have taken its room
        self.losses, self.sources = seen.losses, seen.sources
        self.signals: dict[str, TokenSummary] = {}
        self.totals: dict[str, Array] = {}  # of the signals of the tokens themselves: a total and its weight


@dataclass
class StepSummary:
    """One step: its passes, and the signals that were measured once for all of them."""

    index: int
    passes: list[PassSummary]
    values: dict[str, Any] = field(default_factory=dict)  # numbers; `collect` adds the tensors, as arrays
    unfinished: dict[str, Callable[[Array], dict[str, Any]]] = field(default_factory=dict)  # see `FinishedOnHost`


class FinishedOnHost(NamedTuple):
    """A small tensor, and what makes values by name of it once it is on the host. That saves a step some launches."""

    tensor: Tensor
    finish: Callable[[Array], dict[str, Any]]


class _Copies(NamedTuple):
    """Some tensors of a step, laid end to end."""

    step: StepSummary
    shapes: dict[str, torch.Size]
    flat: Tensor


class Collector:
    """Holds the steps that wait to be judged. Only `collect` waits for the device.

    Args:
        declared: The signals of the run's monitors.
        blocks: How many blocks the model has.
        device: On which the steps wait.
    """

    def __init__(self, declared: Sequence[Signal], blocks: int, device: torch.device) -> None:
        self._declared, self._blocks, self._warn = {signal.name: signal for signal in declared}, blocks, WarnOnce()
        self._device, self._backlog = device, Backlog()
        self._on_device: list[dict[str, list[Tensor]]] = []  # `TokenSummary` fields, with a first dimension of passes
        self._unfilled: list[PassSummary] = []  # the passes behind those, then the passes in the backlog
        self._open: list[PassSummary] = []
        self._waiting: list[StepSummary] = []
        self._copies: list[_Copies] = []
        self._with_tokens: deque[PassSummary] = deque()
        self._tokens = 0

    def add_pass(self, seen: Pass) -> None:
        """Take in a pass of the step in progress."""
        if not seen.order or not seen.tokens.ids.numel():
            return
        summary = PassSummary(seen)
        self._open.append(summary)
        self._unfilled.append(summary)
        if self._backlog.add(seen):
            self._summarise()
        self._with_tokens.append(summary)
        self._tokens += summary.size
        while self._tokens > KEPT_TOKENS and len(self._with_tokens) > 1:
            oldest = self._with_tokens.popleft()
            oldest.tokens = oldest.losses = oldest.sources = None
            self._tokens -= oldest.size

    def add_step(self, step: Step, facts: Mapping[str, Any]) -> None:
        """Close a step, without gradients. ``facts`` are stored with its signals."""
        measured = {name: value for name, value in step.signals.items() if self._fits(self._declared[name], value)}
        values = {"learning_rate": step.learning_rate, **facts, **measured}
        values |= {"loss": step.loss, "grad_norm": step.grad_square, "loss_scaled": float(step.loss_scaled)}
        if self._open:
            values |= {"epoch": self._open[0].epoch, "mid_epoch": float(bool(self._open[0].batch_idx))}
        summary = StepSummary(step.index, self._open)
        by_type: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        for name, value in values.items():
            if isinstance(value, FinishedOnHost):
                value, summary.unfinished[name] = value
            if isinstance(value, Tensor):
                by_type[value.dtype][name] = on_device(local_part(value), self._device)
            elif value is not None:
                summary.values[name] = value
        # Copies, since schedulers change a rate in place, and a monitor may reuse its tensor.
        for tensors in by_type.values():
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            self._copies.append(_Copies(summary, shapes, _copied_end_to_end(list(tensors.values()))))
        self._waiting.append(summary)
        self._open = []

    def collect(self, block_rows: Sequence[int]) -> list[StepSummary]:
        """Bring the waiting steps to the host, and return them. A block's value goes in its row."""
        steps, self._waiting = self._waiting, []
        if not steps:
            return []
        self._summarise()
        groups, passes, self._on_device, self._unfilled = self._on_device, iter(self._unfilled), [], []
        copies, self._copies = self._copies, []
        tensors = [tensor for group in groups for fields in group.values() for tensor in fields]
        arrays = _to_host(tensors + [each.flat for each in copies])
        for group in groups:
            by_name = [zip(*[next(arrays) for _ in fields], strict=True) for fields in group.values()]
            for each in zip(*by_name, strict=True):
                summary = next(passes)
                for name, fields in zip(group, each, strict=True):
                    if len(fields) == 1:
                        summary.totals[name] = fields[0]
                    else:
                        summary.signals[name] = TokenSummary(*fields)
        for step, shapes, _ in copies:
            step.values.update(zip(shapes, _split(next(arrays), shapes.values()), strict=True))
        for step in steps:
            for name, finish in step.unfinished.items():
                step.values |= finish(step.values.pop(name))
        if list(block_rows) != list(range(self._blocks)):
            per_block = [signal.name for signal in (*self._declared.values(), *OF_UPDATES) if signal.per == "block"]
            for step, name in ((step, name) for step in steps for name in per_block if name in step.values):
                by_row = np.full((*np.shape(step.values[name])[:-1], max(block_rows) + 1), np.nan)
                by_row[..., block_rows] = step.values[name]
                step.values[name] = by_row
        for step in steps:  # from a monitor, NaN means "not measured"; from training, it is a fault
            broken = [name for name in ("loss", "grad_norm", "learning_rate") if math.isnan(step.values.get(name, 0))]
            step.values |= dict.fromkeys(broken, math.inf)
        self._with_tokens, self._tokens = deque(self._open), sum(summary.size for summary in self._open)
        return steps

    def _fits(self, signal: Signal, value: Any) -> bool:
        """Return whether a value from `measure_step` has its signal's shape, and warn if not."""
        shape: tuple[int, ...] = (self._blocks,) if signal.per == "block" else ()
        if signal.merge == "norm_ratio":
            shape = (2, *shape)
        if isinstance(value, Tensor) and value.shape == shape:
            return True
        with self._warn.guard(f"The signal {signal.name!r} is not stored"):
            found = tuple(value.shape) if isinstance(value, Tensor) else np.asarray(value, float).shape
            if value is not None and found != shape and (shape, found) != ((), (1,)):
                raise ValueError(f"`measure_step` gave the shape {found}, where {shape} is due")
            return True
        return False

    def _summarise(self) -> None:
        alike = groupby(self._backlog.take(), lambda seen: (len(seen.order), seen.tokens.ids.shape, [*seen.measured]))
        for _, passes in alike:
            self._on_device.append(self._summaries(list(passes)))

    def _summaries(self, passes: list[Pass]) -> dict[str, list[Tensor]]:
        """Reduce passes of one shape together."""
        fields = attrgetter("norms", "tokens.ids", "tokens.token_mask", "tokens.follows", "tokens.position")
        norms, ids, token_mask, follows, position = map(torch.stack, zip(*map(fields, passes), strict=True))
        if passes[0].is_partial:  # neither a token's neighbours nor a document's first token are known
            jumps = first_norms = norms, torch.zeros_like(follows)
        else:
            # A first token is often huge, and so is the jump away from it. A jump of zero has no logarithm.
            distances = torch.stack([seen.distances for seen in passes if seen.distances is not None])
            jumps = torch.maximum(distances, norms * _LEAST_JUMP), follows & (position > 1)
            first_norms = norms, token_mask ^ follows
        sources = dict(zip((*TYPICAL, LARGEST[-1]), [(norms, follows), jumps, first_norms], strict=True))
        for name in passes[0].measured:
            if self._declared[name].per == "block" and self._declared[name].merge != "norm_ratio":
                sources[self._declared[name]] = (
                    torch.stack([seen.measured[name] for seen in passes]).float(),
                    token_mask,
                )
            else:
                self._warn(f'The signal {name!r} is not stored: `measure_block` needs per="block", and no "norm_ratio"')
        reduced = {signal.name: _reduce(signal, values, mask, ids) for signal, (values, mask) in sources.items()}
        for typical, largest in zip(TYPICAL, LARGEST, strict=False):  # a summary holds its peaks too
            reduced[largest.name] = reduced[typical.name]
        return reduced | _of_ids(
            ids, token_mask & (ids != UNKNOWN_ID) if passes[0].is_partial else token_mask, position
        )


def _copied_end_to_end(tensors: list[Tensor]) -> Tensor:
    return flattened(tensors) if len(tensors) > 1 else tensors[0].detach().flatten().clone()


def _of_ids(ids: Tensor, token_mask: Tensor, position: Tensor) -> dict[str, list[Tensor]]:
    """Return a total and its weight, as ``[passes, 2]``, for each signal of ``[passes, batch, time]`` ids."""
    ids, tokens = ids.long(), token_mask.sum((1, 2))
    met = token_mask.new_zeros(*ids.shape[:2], _ID_BINS + 1).scatter_(2, (ids % _ID_BINS + 1) * token_mask, True)
    checksums = (ids * (position + 1) * token_mask).sum(2) % CHECKSUM_MODULUS
    log_ids = ((ids + 1) * token_mask / LOG_UNIT).log1p_()
    totals = {
        "tokens": tokens,
        "checksum": checksums.sum(1),
        "distinct_tokens": met[..., 1:].sum((1, 2)),
        "typical_token_id": log_ids.sum((1, 2)),
    }
    return {name: [torch.stack([total, tokens.to(total)], 1)] for name, total in totals.items()}


def _reduce(signal: Signal, values: Tensor, mask: Tensor, ids: Tensor) -> list[Tensor]:
    """Return the fields of `TokenSummary`, from ``[passes, layers, batch, time]`` values and a mask without layers."""
    if signal.merge == "min" or (signal.merge != "max" and signal.bad == "low"):
        peaks, places = values.where(mask[:, None], math.inf).flatten(2).min(2)
    else:
        peaks, places = values.where(mask[:, None], -math.inf).flatten(2).max(2)
    totals = values.new_zeros(len(values), 0)
    if signal.merge not in ("max", "min"):
        terms = values.where(mask[:, None], 0)
        totals = (terms.mul_(1 / LOG_UNIT).log1p_() if signal.merge == "geometric_mean" else terms).sum(3)
    return [totals, mask.sum(2), peaks, places, ids.flatten(1).gather(1, places)]


def _to_host(tensors: list[Tensor]) -> Iterator[Array]:
    """Return them as float64, which holds indices exactly."""
    # Tensors of mixed types would be copied one by one.
    by_type = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.dtype].append(tensor)
    arrays = {}
    for dtype, alike in by_type.items():
        flat = flattened(alike).cpu().double().numpy()
        arrays[dtype] = _split(flat, [tensor.shape for tensor in alike])
    return (next(arrays[tensor.dtype]) for tensor in tensors)


def _split(flat: Array, shapes: Iterable[torch.Size]) -> Iterator[Array]:
    start = 0
    for shape in shapes:
        yield flat[start : start + shape.numel()].reshape(shape)
        start += shape.numel()
