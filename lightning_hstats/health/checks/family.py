"""What a family of checks is given, and how it answers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks
from lightning_hstats.health.checks.rates import Rates
from lightning_hstats.health.checks.repeats import NotRepeatable
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.discovery.description import Description
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.records.findings import Finding


class CheckedRun(Protocol):
    """The run that is checked. A monitor's `Context` is one."""

    model: Parts
    ranks: Ranks
    special_ids: SpecialIds
    vocabulary: Vocabulary
    description: Description
    probe: Probe
    optimizers: list[Optimizer]
    saved_tensors: Callable[[], list[Tensor] | None] | None
    inspecting: bool
    resumed: bool


@dataclass(kw_only=True)
class Review:
    """One moment at which checks may wait for the device and the other ranks, and this rank's answers."""

    step: int
    steps_seen: int  # since this process began to watch
    is_last: bool
    is_deep: bool  # training is over, so a pass may run in training mode
    is_thorough: bool  # the costly checks are due again
    is_early: bool  # so are those of what does not change in a run
    open: Collection[str]  # the checks that are not ignored, and have no finding that lasts; the same on all ranks
    passed_before: Collection[str]  # likewise the same
    batches: Sequence[TrainedBatch]  # those that were examined since the last review, the latest last
    trains_language: bool  # the step's loss is a cross-entropy on text, unlike that of DPO or GRPO
    rates: Rates
    findings: dict[str, Finding] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)
    reasons: dict[str, str] = field(default_factory=dict)  # why a check was not made

    def find(self, check: str, severity: str, summary: str, *, evidence: str, advice: str, **place: Any) -> None:
        """Answer with a finding. ``place`` is its `layer`, `parameters` or `ranks`."""
        finding = Finding(
            check=check, severity=severity, step=self.step, summary=summary, evidence=evidence, advice=advice, **place
        )
        self.findings.setdefault(check, finding)

    def passes(self, *checks: str) -> None:
        self.passed.update(checks)

    def skip(self, reason: str, *checks: str) -> None:
        for check in checks:
            self.reasons.setdefault(check, reason)

    @contextmanager
    def guard(self, *checks: str) -> Iterator[None]:
        """Enclose work of this rank alone. If it raises, the checks are not made."""
        try:
            yield
        except NotRepeatable as error:
            self.skip(str(error), *checks)
        except Exception as error:
            self.skip(f"it raised {error!r:.200}", *checks)


class Family:
    """Some checks that share their evidence. Only `review` may wait for the device."""

    checks: ClassVar[tuple[str, ...]]
    needs_training: ClassVar[bool] = True
    #: It reads tokens, and so needs ranks that hold whole sequences and the whole model.
    needs_sequences: ClassVar[bool] = True
    #: `review` waits for the other ranks. It must then make the same calls on each, and guard all other work.
    is_collective: ClassVar[bool] = False
    #: It takes part in the deep review.
    is_deep: ClassVar[bool] = False
    is_only_deep: ClassVar[bool] = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        self.run, self.special = run, special

    def start_step(self, steps_seen: int) -> None:
        """A training step is about to start."""

    def observe(self, seen: Pass) -> None:
        """Take in a pass, of training or of an evaluation."""

    def before_backward(self) -> None:
        """A backward pass is about to start."""

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        """See an optimizer and its gradients. An examined step is followed by a review."""

    def note_scaler(self, optimizer: Optimizer, scaler: Any) -> None:
        """Before an update that a loss scaler makes."""

    def end_step(self, step: Step) -> None:
        """The step's updates are done."""

    def review(self, review: Review) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Remove any hooks."""


def some_names(names: Sequence[str]) -> str:
    """List names for a sentence.

    >>> some_names(["a", "b", "c", "d"])
    '`a`, `b` and 2 more'
    """
    if len(names) > 3:
        return f"`{names[0]}`, `{names[1]}` and {len(names) - 2:,} more"
    return ", ".join(f"`{name}`" for name in names)
