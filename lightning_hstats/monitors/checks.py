"""`Checks`: names the mistakes that make a run wrong from its first step."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_hstats.errors import SetupError, choices
from lightning_hstats.health.checks.data import Data
from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.labels import LabelChecks
from lightning_hstats.health.checks.leaks import Leaks
from lightning_hstats.health.checks.learning import EvalMode, NotLearning
from lightning_hstats.health.checks.parameters import NoGradient, NotInOptimizer
from lightning_hstats.health.checks.ranks import Replicas
from lightning_hstats.health.checks.rates import Rates
from lightning_hstats.health.checks.tokens import SpecialTokens
from lightning_hstats.health.checks.trained import TrainedReader
from lightning_hstats.health.checks.updates import LostUpdates, StaleGradients, ZeroRate
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.base import Record
from lightning_hstats.records.findings import Checked, Finding, Found

_FAMILIES: tuple[type[Family], ...] = (
    *(Leaks, LabelChecks, SpecialTokens, NotInOptimizer, NoGradient, LostUpdates, StaleGradients, ZeroRate),
    *(NotLearning, EvalMode, Replicas, Data),
)
CHECKS = tuple(check for family in _FAMILIES for check in family.checks)
_SEVERITIES = ("error", "warning")
_REVIEW_EVERY, _THOROUGH_EVERY = 25, 100  # steps
_KEPT_EXAMPLES = 4  # of a step's batches
_NAMED_RANKS = 64


class Checks(Monitor):
    """Proves mistakes such as a missing causal mask or labels that are shifted twice, and tells of each once.

    It reviews the run after its first step, on every 25th and at the end. The manual lists the checks.

    Args:
        ignore: The checks that are not to be made.
        stop_on: The checks whose finding ends training, or "error" for any that is an error.
        on_finding: Called on rank 0 with each `Finding`.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[Checks(ignore=["document_leak"], stop_on="error")])
    """

    wants = frozenset({"probe"})

    def __init__(
        self,
        ignore: str | Sequence[str] = (),
        stop_on: str | Sequence[str] = (),
        on_finding: Callable[[Finding], Any] | None = None,
    ) -> None:
        super().__init__(every_n_steps=_REVIEW_EVERY)
        self.ignore = choices("ignore", ignore, CHECKS)
        self.stop_on = choices("stop_on", stop_on, (*CHECKS, *_SEVERITIES))
        if both := set(self.ignore) & set(self.stop_on):
            raise SetupError(f"{min(both)!r} is in both `stop_on` and `ignore`, so it would never stop the run.")
        if on_finding is not None and not callable(on_finding):
            raise SetupError(f"`on_finding` must be a function that takes a Finding, but is {on_finding!r:.60}.")
        self.on_finding = on_finding

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if not name.startswith("_")}

    def start(self, context: Context) -> None:
        super().start(context)
        kinds = [kind for kind in _FAMILIES if not (context.inspecting and kind.needs_training)]
        self._families = [kind(context, context.special_ids) for kind in kinds if set(kind.checks) - set(self.ignore)]
        self._reader, self._rates = TrainedReader(context.special_ids.pad), Rates(resumed=context.resumed)
        self._examples: deque[Example] = deque(maxlen=_KEPT_EXAMPLES)
        self._is_examined = False  # the step in progress
        self._steps_seen, self._reviews = 0, 0
        self._thorough_at = 0  # `_steps_seen`, when the costly checks were last made
        self._trains_language: bool | None = None
        self._found: set[str] = set()  # since this start
        self._told_before: set[str] = set()  # a resume
        self._passed: set[str] = set()
        self._reasons = dict.fromkeys(CHECKS, "it needs training" if context.inspecting else "too few steps have run")
        self._reasons |= dict.fromkeys(self.ignore, "it is in `ignore`")
        self._standing: Checked | None = None
        self.should_stop = False  #: a check in `stop_on` has a finding

    @property
    def found(self) -> set[str]:
        """The checks that have a finding."""
        return set(self._found)

    def examines(self, step: int, *, ends_run: bool) -> bool:
        """Whether an `Example` of each of this step's batches is wanted. Call it as the step begins."""
        is_reviewed = (step + 1) % self.every_n_steps == 0
        is_wanted = self._steps_seen < _THOROUGH_EVERY or self._is_thorough(self._steps_seen + 1)
        self._is_examined = not self._reviews or ends_run or (is_reviewed and is_wanted)
        return self._is_examined

    def is_due(self, step: int) -> bool:
        return not self._reviews or (step + 1) % self.every_n_steps == 0

    def add_example(self, example: Example) -> None:
        self._examples.append(example)

    def observe(self, seen: Pass) -> None:
        for family in self._families:
            family.observe(seen)

    def observe_evaluation(self, seen: Pass) -> None:
        if not self.context.inspecting:
            Checks.observe(self, seen)

    def before_backward(self) -> None:
        for family in self._families:
            family.before_backward()

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        self._rates.note(optimizer.param_groups, loss_scaled=scaler is not None and scaler.is_enabled())
        for family in self._families:
            family.before_update(optimizer, is_examined=self._is_examined)

    def end_step(self, step: Step) -> None:
        self._rates.end_step()
        for family in self._families:
            family.end_step()

    def count_step(self) -> None:
        """Apart from `end_step`, since the ranks must agree on the count even after one has failed."""
        self._steps_seen += 1

    def review(self, step: int, *, is_last: bool) -> list[Record]:
        """Make the checks, agree on their outcomes, tell of new findings, and return the records.

        Every rank must call it, also one on which this monitor has failed. It does not raise.
        """
        examples, self._examples = list(self._examples), deque(maxlen=_KEPT_EXAMPLES)
        is_thorough = self._is_thorough(self._steps_seen) or (is_last and self._steps_seen > self._thorough_at)
        review = Review(
            step=step,
            steps_seen=self._steps_seen,
            is_last=is_last,
            is_thorough=is_thorough,
            open=[check for check in CHECKS if check not in self.ignore and check not in self._found],
            passed_before=frozenset(self._passed),
            batches=[],
            trains_language=False,
            rates=self._rates,
        )
        with review.guard(*CHECKS):
            self._rates.read()
            review.batches = [self._reader.read(example) for example in examples]
            self._note_kind_of_loss([batch.trains_language for batch in review.batches])
        review.trains_language = bool(self._trains_language)
        for family in self._families:
            if family.is_collective:
                family.review(review)
            else:
                with review.guard(*family.checks):
                    family.review(review)
        self._reviews += 1
        self._thorough_at = self._steps_seen if is_thorough else self._thorough_at
        records = self._agree(review)
        self._families = [f for f in self._families if set(f.checks) - self._found - set(self.ignore)]
        return records

    def _is_thorough(self, steps_seen: int) -> bool:
        """The second review is too: what starts at zero, as some output layers do, hides a leak at the first."""
        return self._reviews < 2 or steps_seen - self._thorough_at >= _THOROUGH_EVERY

    def _note_kind_of_loss(self, answers: list[bool | None]) -> None:
        known = [answer for answer in answers if answer is not None]
        if known and self._trains_language is not False:
            self._trains_language = 2 * sum(known) >= len(known)

    def _agree(self, review: Review) -> list[Record]:
        ranks, checks = self.context.ranks, list(review.open)
        flags = ranks.any(*(c in review.findings for c in checks), *(c in review.passed for c in checks))
        records: list[Record] = []
        for check, is_found, has_passed in zip(checks, flags, flags[len(checks) :], strict=False):
            if is_found:
                records += self._tell(self._elect(review.findings.get(check)))
            elif has_passed:
                self._passed.add(check)
            elif check in review.reasons:
                self._reasons[check] = review.reasons[check]
        self._passed -= self._found
        standing = Checked(
            step=review.step,
            passed=tuple(check for check in CHECKS if check in self._passed),
            not_made={c: why for c, why in self._reasons.items() if c not in self._passed | self._found},
        )
        last, self._standing = self._standing, standing
        if last is None or (last.passed, last.not_made) != (standing.passed, standing.not_made):
            records.append(standing)
        return records

    def _elect(self, own: Finding | None) -> Finding:
        """Return the finding of the first rank that has one, an error before a warning, with the ranks that do."""
        ranks = self.context.ranks
        finding = ranks.elect(own, score=own is not None and own.severity == "error")
        assert finding is not None
        if ranks.size == 1:
            return finding
        named = range(min(ranks.size, _NAMED_RANKS))
        flags = ranks.any(*(own is not None and rank == ranks.rank for rank in named))
        return replace(finding, ranks=tuple(rank for rank in named if flags[rank]))

    def _tell(self, finding: Finding) -> list[Record]:
        self._found.add(finding.check)
        stops = finding.check in self.stop_on or finding.severity in self.stop_on
        stops |= "warning" in self.stop_on  # an error is worse
        self.should_stop |= stops
        if finding.check in self._told_before and not stops:
            return []
        if self.context.ranks.rank == 0:
            self.context.teller.announce("finding", finding, self.on_finding)
        return [Found(step=finding.step, finding=finding)]

    def state_dict(self) -> dict[str, Any]:
        return {"told": sorted(self._told_before | self._found)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._told_before = set(state.get("told", ()))

    def close(self) -> None:
        self._families = []
        self._examples.clear()
