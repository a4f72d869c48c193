"""Running the families of checks at the right times, and agreeing on their outcomes across ranks."""

from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from lightning_hstats.health.checks.clipping import ScaledClipping
from lightning_hstats.health.checks.decoding import CacheMismatch
from lightning_hstats.health.checks.derivatives import WrongBackward
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.frozen import FrozenWeights
from lightning_hstats.health.checks.invariance import Invariance
from lightning_hstats.health.checks.labels import LabelChecks
from lightning_hstats.health.checks.leaks import Leaks
from lightning_hstats.health.checks.learning import EvalMode, NotLearning
from lightning_hstats.health.checks.loss import WrongLoss
from lightning_hstats.health.checks.overlap import ValidationOverlap
from lightning_hstats.health.checks.parameters import NoGradient, NotInOptimizer
from lightning_hstats.health.checks.precision import PrecisionLoss
from lightning_hstats.health.checks.ranks import Replicas
from lightning_hstats.health.checks.rates import Rates
from lightning_hstats.health.checks.recompute import Recomputation
from lightning_hstats.health.checks.reloading import Reloading
from lightning_hstats.health.checks.repeated_rows import RepeatedRows
from lightning_hstats.health.checks.tokens import SpecialTokens
from lightning_hstats.health.checks.trained import TrainedReader
from lightning_hstats.health.checks.updates import LostUpdates, StaleGradients, ZeroRate
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.records.findings import CAN_END, Checked, Finding

_FAMILIES: tuple[type[Family], ...] = (
    *(Leaks, LabelChecks, SpecialTokens, NotInOptimizer, NoGradient, LostUpdates, StaleGradients, ZeroRate),
    *(NotLearning, EvalMode, Replicas, RepeatedRows, ValidationOverlap),
    *(Recomputation, Invariance, WrongLoss, ScaledClipping, Reloading, FrozenWeights),
    *(WrongBackward, PrecisionLoss, CacheMismatch),
)
CHECKS = tuple(check for family in _FAMILIES for check in family.checks)
REVIEW_EVERY, _THOROUGH_EVERY = 25, 100  # steps
_METHODS_OF_A_STEP = ("start_step", "observe", "before_backward", "before_update", "note_scaler", "end_step")
_FIRST_STEPS = 2
_KEPT_EXAMPLES = 4  # of a step's batches
_NAMED_RANKS = 64


class Reviewer:
    """The checks of one run. It reviews after the first step, on every 25th, and at the end.

    Args:
        ignore: The checks to skip.
        deep: Whether `review_deeply` will be called.
    """

    def __init__(self, run: CheckedRun, ignore: Collection[str], *, deep: bool) -> None:
        self._run, self._ignore, self._deep = run, set(ignore), deep
        kinds = [kind for kind in _FAMILIES if not (run.inspecting and kind.needs_training)]
        self._families: list[Family] = []
        self._keep([kind(run, run.special_ids) for kind in kinds if set(kind.checks) - self._ignore])
        self._reader, self._rates = TrainedReader(run.special_ids.pad), Rates(resumed=run.resumed)
        self._examples: deque[Example] = deque(maxlen=_KEPT_EXAMPLES)
        self._last_example: Example | None = None  # for the deep checks
        self._is_examined = False  # the step in progress
        self._steps_seen, self._reviews = 0, 0
        self._is_wanted_at_once = True  # a review, after the next step
        self._thorough_at = 0  # `_steps_seen`, when the costly checks last ran
        self._trains_language: bool | None = None
        self.found: set[str] = set()  #: the checks that have a finding that has not ended
        self._passed: set[str] = set()
        self._reasons = dict.fromkeys(CHECKS, "it needs training" if run.inspecting else "too few steps have run")
        if not deep:
            only_deep = (check for kind in kinds if kind.is_only_deep for check in kind.checks)
            self._reasons |= dict.fromkeys(only_deep, "it needs `Checks(deep=True)`, or `lightning-hstats check`")
        self._reasons |= dict.fromkeys(ignore, "it is in `ignore`")
        self._standing: Checked | None = None

    def _keep(self, families: list[Family]) -> None:
        """Close all other families. Most take no part in a plain step, so they are not called on one."""
        for family in self._families:
            if family not in families:
                family.close()
        self._families = families
        self._listening = {
            method: [each for each in families if getattr(type(each), method) is not getattr(Family, method)]
            for method in _METHODS_OF_A_STEP
        }

    def keep_supported(self) -> None:
        """After start-up, drop the checks that cannot work on this rank's part of the run."""
        if divided_by := self._run.description.divided_by:
            skipped = {check for family in self._families if family.needs_sequences for check in family.checks}
            self._reasons |= dict.fromkeys(skipped - self._ignore, f"it is not supported under {divided_by}")
            self._keep([family for family in self._families if not family.needs_sequences])

    # A step. All ranks call `start_step` and `count_step`, even after a failure, since they decide on collectives.

    def start_step(self, step: int, *, ends_run: bool) -> bool:
        """Return whether an `Example` of each of this step's batches is wanted."""
        is_reviewed = (step + 1) % REVIEW_EVERY == 0
        is_wanted = self._steps_seen < _THOROUGH_EVERY or self._is_thorough(self._steps_seen + 1)
        self._is_examined = self._is_wanted_at_once or ends_run or (is_reviewed and is_wanted)
        return self._is_examined or self._deep  # any step may turn out to be the last

    def before_step(self) -> None:
        for family in self._listening["start_step"]:
            family.start_step(self._steps_seen)

    def observe(self, seen: Pass) -> None:
        for family in self._listening["observe"]:
            family.observe(seen)

    def before_backward(self) -> None:
        for family in self._listening["before_backward"]:
            family.before_backward()

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        is_scaled = scaler is not None and scaler.is_enabled()
        self._rates.note(optimizer.param_groups, loss_scaled=is_scaled)
        for family in self._listening["before_update"]:
            family.before_update(optimizer, is_examined=self._is_examined)
        for family in self._listening["note_scaler"] if is_scaled else ():
            family.note_scaler(optimizer, scaler)

    def add_example(self, example: Example) -> None:
        if self._is_examined:
            self._examples.append(example)
        self._last_example = example if self._deep else None

    def end_step(self, step: Step) -> None:
        self._rates.end_step()
        for family in self._listening["end_step"]:
            family.end_step(step)

    def count_step(self) -> None:
        self._steps_seen += 1

    # Reviews. Every rank must make the same calls. They do not raise.

    def is_due(self, step: int) -> bool:
        return self._is_wanted_at_once or (step + 1) % REVIEW_EVERY == 0

    def review(self, step: int, *, is_last: bool) -> list[Finding | Checked]:
        """Run the checks. Return the new findings, and how the other checks stand if that has changed."""
        examples, self._examples = list(self._examples), deque(maxlen=_KEPT_EXAMPLES)
        is_thorough = self._is_thorough(self._steps_seen) or (is_last and self._steps_seen > self._thorough_at)
        review = self._new_review(step, examples, is_last=is_last, is_thorough=is_thorough)
        with self._run.probe.saving_once():
            return self._run_families([family for family in self._families if not family.is_only_deep], review)

    def review_deeply(self, step: int) -> list[Finding | Checked]:
        """Like `review`, for the checks that run the model in training mode. Training must be over."""
        examples = [self._last_example] if self._last_example else []
        review = replace(self._new_review(step, examples, is_last=True, is_thorough=True), is_deep=True)
        return self._run_families([family for family in self._families if family.is_deep], review)

    def close(self) -> None:
        self._keep([])
        self._last_example = None
        self._examples.clear()

    @property
    def _open(self) -> list[str]:
        closed = self._ignore | (self.found - CAN_END)
        return [check for check in CHECKS if check not in closed]

    def _is_thorough(self, steps_seen: int) -> bool:
        """An early review is too: what starts at zero, as some output layers do, hides a leak at the first."""
        return self._thorough_at <= _FIRST_STEPS or steps_seen - self._thorough_at >= _THOROUGH_EVERY

    def _new_review(self, step: int, examples: list[Example], *, is_last: bool, is_thorough: bool) -> Review:
        review = Review(
            step=step,
            steps_seen=self._steps_seen,
            is_last=is_last,
            is_deep=False,
            is_thorough=is_thorough,
            is_early=is_thorough and self._thorough_at <= _FIRST_STEPS,
            open=self._open,
            passed_before=frozenset(self._passed),
            batches=[],
            trains_language=False,
            rates=self._rates,
        )
        with review.guard(*CHECKS):
            self._rates.read()
            is_only = is_last and self._steps_seen <= 1 and len(examples) == self._run.ranks.size == 1
            review.batches = [self._reader.read(example, is_only=is_only) for example in examples]
            known = [batch.trains_language for batch in review.batches if batch.trains_language is not None]
            if known and self._trains_language is not False:
                self._trains_language = 2 * sum(known) >= len(known)
        review.trains_language = bool(self._trains_language)
        return review

    def _run_families(self, families: list[Family], review: Review) -> list[Finding | Checked]:
        for family in families:
            if family.is_collective:
                family.review(review)
            else:
                with review.guard(*family.checks):
                    family.review(review)
        self._reviews += 1
        if review.is_thorough:
            self._thorough_at = self._steps_seen
        outcomes = self._agree(review)
        still_open = set(self._open)
        self._keep([family for family in self._families if still_open.intersection(family.checks)])
        return outcomes

    def _agree(self, review: Review) -> list[Finding | Checked]:
        checks = list(review.open)
        self._is_wanted_at_once, *flags = self._run.ranks.any(
            self._reader.wants_another and self._reviews == 1,
            *(check in review.findings for check in checks),
            *(check in review.passed for check in checks),
        )
        outcomes: list[Finding | Checked] = []
        for check, is_found, has_passed in zip(checks, flags, flags[len(checks) :], strict=False):
            if is_found and check not in self.found:
                self.found.add(check)
                outcomes.append(self._elect(review.findings.get(check)))
            elif has_passed and not is_found:
                self._passed.add(check)
                self.found.discard(check)
            elif check in review.reasons:
                self._reasons[check] = review.reasons[check]
        self._passed -= self.found
        standing = Checked(
            step=review.step,
            passed=tuple(check for check in CHECKS if check in self._passed),
            not_made={check: why for check, why in self._reasons.items() if check not in self._passed | self.found},
        )
        last, self._standing = self._standing, standing
        if last is None or (last.passed, last.not_made) != (standing.passed, standing.not_made):
            outcomes.append(standing)
        return outcomes

    def _elect(self, own: Finding | None) -> Finding:
        """Return the finding of the first rank that has one, an error before a warning, with the ranks that do."""
        ranks = self._run.ranks
        finding = ranks.elect(own, score=own is not None and own.severity == "error")
        assert finding is not None
        if ranks.size == 1:
            return finding
        named = range(min(ranks.size, _NAMED_RANKS))
        flags = ranks.any(*(own is not None and rank == ranks.rank for rank in named))
        return replace(finding, ranks=tuple(rank for rank in named if flags[rank]))
