"""What a model does after its last block, applied to any states."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.probe_batch import ProbeBatch
from lightning_hstats.model.runner import Runner
from lightning_hstats.model.seen import States
from lightning_hstats.model.sharding import is_distributed
from lightning_hstats.model.taps import block_states

T = TypeVar("T")
Reading = Callable[[Tensor], Tensor]  # [rows, width] to [rows, words] or [rows, width]


class Readout:
    """Two ways to read states, of which the first that gives the model's own logits is used.

    "plain" calls the final norm and the head. "replaced" runs the model on one token, puts the states in place of
    the last block's output, and lets the model finish: slower, but it includes any scaling or soft-cap.
    """

    def __init__(self, runner: Runner, sample: ProbeBatch) -> None:
        """Check against the model on ``sample``, a few tokens of the probe."""
        self.runner, self.parts, self.sample = runner, runner.parts, sample
        self.way: str | None = None
        self.problem: str | None = None
        self.guessed_norm = self.parts.final_norm
        self._wide = False  # the replacing pass needs a row of ids for each row of states
        states, logits = self._find_final_norm()
        self._last_block = states.order[-1]
        self._calls_of_last_block = states.order.count(self._last_block)
        if logits is None and self.parts.head is None:
            self.problem = "the model has no language head. If it has one, pass `head=` or `forward_fn=`"
            return
        self.words = logits.shape[-1] if logits is not None else self.parts.words or 0
        if logits is None:  # a fused loss, or a head that the step calls itself: nothing to compare with
            self.way = "plain"
            return
        failures = []
        for way, self._wide in (("plain", False), ("replaced", False), ("replaced", True)):
            self.way = way
            try:
                gap = self._gap(self.read(lambda readout: readout(states.values[-1])), logits)
            except Exception as error:
                failures.append(repr(error)[:200])
                continue
            if not gap > 200 * torch.finfo(logits.dtype).eps ** (1 if logits.dtype.itemsize > 2 else 1.75) + 1e-5:
                return
            failures.append(f"off by {gap:.1%}")
        self.way = None
        self.problem = (
            f"the readout of `{self.parts.blocks[self._last_block]}` does not give the model's logits ({failures[0]}). "
            "Pass `blocks=` so that the last block's output is the residual stream, and `final_norm=` and `head=`"
        )

    def _find_final_norm(self) -> tuple[States, Tensor | None]:
        """The final norm is the one that takes the last block's output."""
        latest: list[Any] = [None]
        takers: list[str] = []

        def after_block(_module: nn.Module, _args: Any, output: Any) -> None:
            latest[0] = block_states(output)
            takers.clear()

        def after_norm(path: str) -> Any:
            def hook(_module: nn.Module, args: Any, _output: Any) -> None:
                if args and latest[0] is not None and _same_values(args[0], latest[0]):
                    takers.append(path)

            return hook

        hooks = [(path, after_block) for path in self.parts.blocks]
        states, logits = self.runner.states(
            self.sample, hooks + [(path, after_norm(path)) for path in self.parts.norms], logits=True
        )
        if self.runner.options.final_norm is None and (takers or logits is not None):
            self.parts.final_norm = next(iter(takers), None)
        return states, logits

    def _gap(self, ours: Tensor, logits: Tensor) -> float:
        """The largest difference, as a share of the largest logit. Some models give only their last place's."""
        real = self.sample.layout.real
        theirs = logits.flatten(0, -2)
        theirs = theirs[real.flatten()] if len(theirs) == real.numel() else theirs[-1:]
        ours, theirs = (t[-len(theirs) :].double().nan_to_num(0.0, 0.0, 0.0) for t in (ours, theirs))
        return float((ours - theirs).abs().max() / theirs.abs().max().clamp_min(1e-30))

    def read(self, work: Callable[[Reading], T]) -> T:
        """Run ``work`` with a function from states to logits."""
        if self.way is None:
            raise SetupError(f"{self.problem}.")
        if self.way == "plain":
            return self._inside(lambda: work(lambda states: self._apply(states, head=True)))
        return work(self._replaced)

    def normalised(self, states: Tensor) -> Tensor:
        """``[..., width]`` through the final norm, if there is one."""
        if self.parts.final_norm is None:
            return states
        return self._inside(lambda: self._apply(states.flatten(0, -2), head=False)).view(states.shape)

    def _apply(self, states: Tensor, *, head: bool) -> Tensor:
        spread, sharding = self.runner.spread, self.runner.sharding
        values = spread.like(states)
        if self.parts.final_norm is not None:
            values = self.parts.modules[self.parts.final_norm](values)
        if not head:
            return sharding.whole(values, 1, spread.chunks).flatten(0, 1)[: len(states)]
        if self.parts.head is None:
            raise SetupError("no head module")
        return sharding.whole(self.parts.modules[self.parts.head](values), -1, self.words).flatten(0, 1)[: len(states)]

    def _inside(self, work: Callable[[], T]) -> T:
        """A sharded model has its final norm and head only during a forward pass."""
        if not self.runner.sharding.gathers_parameters:
            with self.runner.alone():
                return work()
        results: list[T] = []

        def hook(*_: Any) -> None:
            if not results:
                results.append(work())

        # The head is at work in the hook, so it must not be cut to one place.
        self.runner.run(self._tiny(1), [(self.parts.blocks[self._last_block], hook)], logits=True)
        return results[0]

    def _tiny(self, rows: int) -> ProbeBatch:
        if not self.runner.manner.any_length:
            return self.sample
        return ProbeBatch.of_ids(self.sample.layout.ids[-1:, -1:].expand(rows, self.runner.spread.chunks).contiguous())

    def _replaced(self, states: Tensor) -> Tensor:
        shaped = self.runner.spread.like(states)
        rows = len(shaped) if self._wide else 1
        calls = 0

        def hook(_module: nn.Module, _args: Any, output: Any) -> Any:
            nonlocal calls
            calls += 1
            if calls != self._calls_of_last_block:
                return None
            new = shaped.transpose(0, 1) if self.runner.time_first else shaped
            return new if isinstance(output, Tensor) else type(output)([new, *output[1:]])

        logits = self.runner.run(self._tiny(rows), [(self.parts.blocks[self._last_block], hook)], logits=True)
        assert logits is not None
        return logits.flatten(0, -2)[: len(states)]


def _same_values(first: Any, second: Tensor) -> bool:
    if not isinstance(first, Tensor):
        return False
    first, second = (t.to_local() if is_distributed(t) else t for t in (first, second))
    return bool(first.numel() == second.numel() and _sum(first).isclose(_sum(second), rtol=1e-9, equal_nan=True))


def _sum(values: Tensor) -> Tensor:
    return values.cpu().double().abs().sum()
