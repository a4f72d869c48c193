"""Finding the residual stream among the tensors that blocks take and return.

Most blocks return it. Some return ``(branch, residual)`` and leave the sum to the next block, and some return only a
branch that the model adds outside, as in ``h = h + block(h)``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_hstats.model.discovery.sharding import local_part

_SAMPLED = 4096  # values of each tensor that are compared
_SAME = 0.02  # relative error; 16-bit rounding stays below it
_ALIKE = 0.6  # the same, but for dropout or a scale
_ROUNDING = 1e-5  # of a norm
_CLEARLY_BETTER = 0.7  # of the other misfit; in a tie, the output is taken for the stream


@dataclass(frozen=True)
class Stream:
    """Where the residual stream after a block is."""

    kind: Literal["output", "sum", "next input"] = "output"
    index: int = 0  # under "output": which of the block's `state_like` outputs

    def after_block(self, outputs: Sequence[Tensor]) -> Tensor | None:
        """Return the stream from a block's `state_like` outputs, or None if the next module's input shows it."""
        if self.kind == "sum":
            return sum(outputs[1:], outputs[0])
        return outputs[min(self.index, len(outputs) - 1)] if self.kind == "output" else None


def float_tensors(value: Any) -> list[Tensor]:
    """Return the floating-point tensors with two or more dimensions in a call's arguments or its result."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.ndim > 1 else []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    return [tensor for item in value for tensor in float_tensors(item)] if isinstance(value, (list, tuple)) else []


def first_states(args: Any, kwargs: Any) -> Tensor | None:
    """Return the states among a module's arguments: the first tensor that could hold them."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1:
            return value
    return None


def candidate_streams(outputs: int) -> list[Stream]:
    """Return where the stream could be, for blocks with so many `state_like` outputs."""
    streams = [Stream("output", index) for index in range(outputs)]
    if outputs > 1:
        streams.append(Stream("sum"))
    return [*streams, Stream("next input")]


def state_like(tensors: list[Tensor], taken: Tensor | None = None) -> list[Tensor]:
    """Return those that are shaped like the states that a block has ``taken``, or else like the first."""
    same = [tensor for tensor in tensors if taken is not None and tensor.shape == taken.shape]
    return same or [tensor for tensor in tensors if tensor.shape == tensors[0].shape]


@dataclass
class _BlockRun:
    """Samples of the tensors around one call of a block."""

    shape: torch.Size
    before: Tensor | None  # the stream, as the block or the norm before it took it
    outputs: list[Tensor]
    next_input: Tensor | None = None
    norms: dict[str, list[Tensor]] = field(default_factory=dict)  # the inputs of the norms that followed, by path


class StreamSurvey:
    """Compares, during one pass, what each block returns with what the next block or norm takes.

    Args:
        takes_residual: whether the blocks have a parameter named ``residual``. It decides where a fused kernel hides
            the final norm's input.
    """

    def __init__(self, takes_residual: bool) -> None:
        self._takes_residual = takes_residual
        self._runs: list[_BlockRun] = []
        self._norm_input: tuple[torch.Size, Tensor] | None = None
        self.norms_called: set[str | None] = set()

    @property
    def _outputs(self) -> int:
        return len(self._runs[0].outputs)

    def add_block(self, taken: Tensor | None, outputs: list[Tensor]) -> None:
        shape = outputs[0].shape
        before = _sample(taken) if taken is not None and taken.shape == shape else None
        if self._runs and self._runs[-1].next_input is None and self._runs[-1].shape == shape:
            self._runs[-1].next_input = before
        if self._norm_input is not None and self._norm_input[0] == shape:
            before = self._norm_input[1]
        self._runs.append(_BlockRun(shape, before, [_sample(output) for output in outputs]))
        self._norm_input = None

    def add_input(self, norm: str | None, inputs: list[Tensor]) -> None:
        """Take in what a norm outside the blocks is given, or without ``norm`` the head."""
        self.norms_called.add(norm)
        samples = [_sample(tensor) for tensor in inputs]
        self._norm_input = (inputs[0].shape, samples[0])
        if not self._runs or len(samples[0]) != len(self._runs[-1].outputs[0]):
            return
        run = self._runs[-1]
        if norm:
            run.norms.setdefault(norm, samples)
        if run.next_input is None:
            run.next_input = samples[0]

    def conclude(self) -> tuple[Stream, str | None]:
        """Return the stream, and the norm that takes it after the last block. Waits for the device."""
        last = self._runs[-1]
        options = candidate_streams(self._outputs)[:-1]
        if self._takes_residual:
            options.sort(key=lambda option: option.kind != "sum")
        for path, inputs in last.norms.items():  # a norm may be given the branch and the residual, and add them
            for taken in (sum(inputs[1:], inputs[0]), inputs[0]):
                errors = [_error(taken, option.after_block(last.outputs)) for option in options]
                best = options[errors.index(min(errors))]
                if min(errors) < _SAME and not self._is_branch(best):
                    return best, path
        stream = options[0]
        if stream.kind != "sum":
            stream = min((option for option in options if option.kind == "output"), key=self._gap_to_next_input)
        if self._is_branch(stream):
            return Stream("next input"), next(iter(last.norms), None)
        states = stream.after_block(last.outputs)
        alike = (path for path, inputs in last.norms.items() if _error(inputs[0], states, scaled=True) < _ALIKE)
        return stream, next(alike, None)

    def _gap_to_next_input(self, stream: Stream) -> float:
        runs = [(run.next_input, run.outputs) for run in self._runs if run.next_input is not None]
        return sum(_error(taken, stream.after_block(outputs)) for taken, outputs in runs)

    def _is_branch(self, stream: Stream) -> bool:
        """Whether the outputs explain what the stream gains across each block better than they explain the stream."""
        if stream.kind != "output":
            return False
        as_branch = as_stream = 0.0
        for run in self._runs:
            if run.before is not None and run.next_input is not None:
                output = stream.after_block(run.outputs)
                as_branch += _misfit(run.next_input - run.before, output, scaled=True)
                as_stream += _misfit(run.next_input, output, scaled=True)
                as_branch += _ROUNDING * float(run.next_input.norm())  # rounding alone decides nothing
        return as_branch < _CLEARLY_BETTER * as_stream


def _sample(tensor: Tensor) -> Tensor:
    values = local_part(tensor.detach()).flatten()
    return values[:: len(values) // _SAMPLED | 1].to("cpu", copy=True).double().nan_to_num(0.0, 0.0, 0.0)


def _misfit(target: Tensor, guess: Tensor | None, *, scaled: bool) -> float:
    """The distance from ``target`` to ``guess``, or if ``scaled`` to its best multiple."""
    if guess is None or guess.shape != target.shape:
        return float(target.norm())
    factor = (target @ guess / (guess @ guess)).nan_to_num(0.0, 0.0, 0.0) if scaled else 1
    return float((target - factor * guess).norm())


def _error(target: Tensor, guess: Tensor | None, *, scaled: bool = False) -> float:
    return _misfit(target, guess, scaled=scaled) / max(float(target.norm()), 1e-30)


class StreamReader:
    """Picks each block's states out of the events of one pass. Each method returns the ``(block, states)`` it finds."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._waiting: tuple[int, torch.Size] | None = None

    def at_block(self, block: int, taken: Tensor | None, outputs: list[Tensor]) -> list[tuple[int, Tensor]]:
        if (states := self.stream.after_block(outputs)) is not None:
            return [(block, states)]
        found = [] if taken is None else self.at_input(taken)
        self._waiting = (block, outputs[0].shape)
        return found

    def at_input(self, taken: Tensor) -> list[tuple[int, Tensor]]:
        """A norm or the head has been called."""
        if self._waiting is None or self._waiting[1] != taken.shape:
            return []
        (block, _), self._waiting = self._waiting, None
        return [(block, taken)]
