"""Whether every parameter that is meant to be trained gets gradients, and has an optimizer."""

import re
from collections import Counter
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review, some_names
from lightning_hstats.model.capture.passes import Pass, Step
from lightning_hstats.model.discovery.optimizers import hides_gradients
from lightning_hstats.model.discovery.parameters import held_by, is_dense
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.special_ids import SpecialIds

_SAMPLE = 256  # values of a parameter, to see whether anything moves it
_BLOCK_PATIENCE = 20  # updates on which a block ran
# A part outside the blocks may serve only some batches, as a vision tower or the head of a second task does.
_PART_PATIENCE, _PART_PATIENCE_AT_END = 75, 5
_ADAPTER = re.compile(r"lora|adapter|ia3")
_EXPERT = re.compile(r"expert")
_HIDDEN = "the optimizer does not expose the gradients"


class NotInOptimizer(Family):
    checks = ("not_in_optimizer",)
    needs_sequences = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._suspects: dict[str, nn.Parameter] = {}
        self._samples: list[tuple[Tensor, Tensor]] = []  # tensors, each with a sample from before the update
        self._excused: set[str] = set()  # something else trains them
        self._has_gradients = self._has_looked = False

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        if not is_examined or self._suspects or hides_gradients(optimizer):
            return
        held, named = held_by(self.run.optimizers), weights.named_parameters(self.run.model)
        with_gradients = {name: p for name, p in named.items() if p.requires_grad and p.grad is not None}
        self._has_gradients |= bool(with_gradients)
        self._has_looked = True
        self._suspects = {n: p for n, p in with_gradients.items() if id(p) not in held and n not in self._excused}
        if self._suspects:
            watched = [*self._suspects.values(), *held.values()]
            self._samples = [(each, weights.sample(each, _SAMPLE)) for each in watched if is_dense(each)]

    def review(self, review: Review) -> None:
        if not self._has_gradients:
            review.skip(_HIDDEN, *self.checks)
        if not self._has_gradients or not self._has_looked:
            return
        moved = {id(each) for each, old in self._samples if not torch.equal(weights.sample(each, _SAMPLE), old)}
        if self._suspects:
            own = {id(parameter) for parameter in self.run.model.root.parameters()}
            # Tensors that the optimizer holds and the model does not are master weights, or a replaced layer's.
            copies = set(held_by(self.run.optimizers)) - own
            if copies and not moved and review.steps_seen < _PART_PATIENCE and not review.is_last:
                return
            elsewhere = held_by(each for each in weights.living(Optimizer) if hasattr(each, "param_groups"))
            for name, parameter in self._suspects.items():
                if copies & moved or id(parameter) in moved or id(parameter) in elsewhere:
                    self._excused.add(name)
        names = [name for name in self._suspects if name not in self._excused]
        self._suspects, self._samples, self._has_looked = {}, [], False
        if not names:
            review.passes(*self.checks)
            return
        review.find(
            "not_in_optimizer",
            "warning",
            "Some parameters get gradients but are not in any optimizer, so they are never trained.",
            evidence=f"an update left {some_names(names)} unchanged",
            advice="Create the optimizer after the model is complete. To freeze them, set `requires_grad = False`.",
            layer=weights.first_block(self.run.model, names),
            parameters=tuple(names),
        )


class NoGradient(Family):
    checks = ("no_gradient",)
    needs_sequences = False
    is_collective = True

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._windows: dict[int, _Window] = {}  # by optimizer
        self._named: dict[int, tuple[set[int], dict[str, nn.Parameter]]] = {}  # its parameters' ids, and their names
        self._updated: list[_Window] = []  # in this step
        self._ran: set[int] = set()  # the blocks, in this step
        self._ever_had: set[str] = set()
        self._updates: Counter[int] = Counter()  # by optimizer
        self._under_no_grad: frozenset[int] = frozenset()  # the blocks, in the latest pass
        self._squares: list[tuple[Tensor, set[int]]] = []  # each step's gradient norms, and the blocks that had some
        self._zero_steps: Counter[int] = Counter()  # by block, the latest steps in a row
        self._reported: set[str] = set()  # the parameters of a finding, until they get gradients

    def observe(self, seen: Pass) -> None:
        if seen.split == "train":
            self._ran.update(seen.order)
            self._under_no_grad = seen.under_no_grad

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        if hides_gradients(optimizer):
            return
        if id(optimizer) not in self._windows:
            self._windows[id(optimizer)] = _Window(self._trainable_in(optimizer))
        window = self._windows[id(optimizer)]
        if window.without:
            window.without = {name: parameter for name, parameter in window.without.items() if parameter.grad is None}
        self._updated.append(window)
        self._updates[id(optimizer)] += 1

    def _trainable_in(self, optimizer: Optimizer) -> dict[str, nn.Parameter]:
        held = held_by([optimizer])
        if held.keys() != self._named.get(id(optimizer), (None,))[0]:  # finding the names takes a walk over all modules
            named = weights.named_parameters(self.run.model).items()
            self._named[id(optimizer)] = set(held), {name: each for name, each in named if id(each) in held}
        return {name: each for name, each in self._named[id(optimizer)][1].items() if each.requires_grad}

    def end_step(self, step: Step) -> None:
        for window in self._updated:
            window.steps.append(self._ran)
        if step.grad_squares is not None and self._updated:
            blocks = set().union(*(window.blocks_with_gradients(self.run.model) for window in self._updated))
            self._squares.append((step.grad_squares, blocks & self._ran))
        self._updated, self._ran = [], set()

    def review(self, review: Review) -> None:
        count = len(self.run.model.blocks)
        steps, nonzero = Counter[int](), [False] * count
        with review.guard(*self.checks):
            squares, self._squares = self._squares, []
            steps.update(block for _, blocks in squares for block in blocks)
            if squares:
                nonzero = (torch.stack([each for each, _ in squares])[:, :count] != 0).any(0).tolist()
        for block, is_nonzero in enumerate(self.run.ranks.any(*nonzero)):  # a rank may hold no part of a block
            self._zero_steps[block] = 0 if is_nonzero else self._zero_steps[block] + steps[block]
        with review.guard(*self.checks):
            self._judge(review)

    def _judge(self, review: Review) -> None:
        for window in self._windows.values():
            window.count_runs()
            self._ever_had |= window.trainable.keys() - window.without.keys()
            self._reported -= {name for name in window.trainable if name not in window.without}
            self._reported -= {name for name, parameter in window.trainable.items() if not parameter.requires_grad}
        if not self._ever_had:
            review.skip(_HIDDEN, *self.checks)
            return
        self._judge_zeros(review)
        is_short_run = review.is_last and review.steps_seen < _BLOCK_PATIENCE
        is_in_doubt = bool(self._reported) or any(self._zero_steps.values())
        for key, window in list(self._windows.items()):
            names = [n for n, p in window.without.items() if p.requires_grad and not self._is_idle_expert(n)]
            in_blocks = self._whole_blocks(window, names, 1 if is_short_run else _BLOCK_PATIENCE)
            # Users switch gradients off on purpose, as to train a new head first, so that is a matter of patience.
            in_blocks = [n for n in in_blocks if weights.block_of(self.run.model, n) not in self._under_no_grad]
            # A block that has not run, as one that is dropped at random, could get none.
            parts = [name for name in names if name not in self._ever_had and self._has_run(window, name)]
            if in_blocks:
                self._find(review, "error", in_blocks, self._updates[key])
            elif parts and self._updates[key] >= (_PART_PATIENCE_AT_END if review.is_last else _PART_PATIENCE):
                self._find(review, "warning", parts, self._updates[key])
            is_in_doubt |= bool(parts)
            if max(window.runs.values(), default=0) >= _BLOCK_PATIENCE and not parts:
                del self._windows[key]
        if is_in_doubt:
            review.skip("too few steps have run", *self.checks)
        else:
            review.passes(*self.checks)

    def _judge_zeros(self, review: Review) -> None:
        parts = self.run.model
        blocks = [block for block, steps in self._zero_steps.items() if steps >= _BLOCK_PATIENCE]
        if not blocks:
            return
        named = weights.named_parameters(parts).items()
        names = [name for name, each in named if each.requires_grad and weights.block_of(parts, name) in blocks]
        advice = "Look for a frozen gate or scale that is 0, and for two consecutive layers that are initialized to 0."
        if not review.trains_language:
            advice += " In RL, groups whose rewards are all equal also give no gradient."
        review.find(
            "no_gradient",
            "error" if review.trains_language else "warning",
            "The gradient of a whole block is exactly 0, so it learns nothing.",
            evidence=f"block {blocks[0]} had a gradient of 0 on each of the last {self._zero_steps[blocks[0]]:,} steps",
            advice=advice,
            layer=blocks[0],
            parameters=tuple(names),
        )

    def _has_run(self, window: "_Window", name: str) -> bool:
        block = weights.block_of(self.run.model, name)
        return block is None or window.runs[block] > 0

    def _whole_blocks(self, window: "_Window", names: list[str], patience: int) -> list[str]:
        """Return those of ``names`` in blocks that ran, and in which nothing or no adapter got a gradient."""
        parts = self.run.model
        trained = window.trainable.keys() - window.without.keys() if names else set()
        alive = {weights.block_of(parts, name) for name in trained}
        adapted = {weights.block_of(parts, name) for name in trained if _ADAPTER.search(name)}
        found = []
        for name in names:
            block = weights.block_of(parts, name)
            has_run = block is not None and window.runs[block] >= patience
            if has_run and (block not in alive or (_ADAPTER.search(name) and block not in adapted)):
                found.append(name)
        return found

    def _is_idle_expert(self, name: str) -> bool:
        """An expert is named so, or is one of a list inside a block whose others have had gradients."""
        if _EXPERT.search(name):
            return True
        block = weights.block_of(self.run.model, name)
        if block is None:
            return False
        start = self.run.model.blocks[block]
        pattern = re.escape(start) + re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", re.escape(name[len(start) :]))
        return any(re.fullmatch(pattern, other) for other in self._ever_had if other != name)

    def _find(self, review: Review, severity: str, names: list[str], updates: int) -> None:
        advice = "If they should be frozen, set `requires_grad = False`. Otherwise, look for a `detach` or `no_grad`."
        if severity == "error":
            advice = (
                "With activation checkpointing and frozen embeddings, pass `use_reentrant=False`, or call "
                "`model.enable_input_require_grads()`. Otherwise, look for a `detach` or `no_grad` on the way to the "
                "loss."
            )
        elif self._under_no_grad:
            advice = (
                "The blocks run under `no_grad`. If they are only frozen temporarily, this finding ends when they "
                "train."
            )
        self._reported.update(names)
        review.find(
            "no_gradient",
            severity,
            "Some trainable parameters get no gradient, so they learn nothing.",
            evidence=f"{some_names(names)} had no gradient on any of the last {min(updates, _BLOCK_PATIENCE)} updates",
            advice=advice,
            layer=weights.first_block(self.run.model, names),
            parameters=tuple(names),
        )


class _Window:
    """Some updates of one optimizer."""

    def __init__(self, trainable: dict[str, nn.Parameter]) -> None:
        self.trainable = trainable
        self.without = dict(trainable)  # those that have had no gradient yet
        self.runs: Counter[int] = Counter()  # on how many of the updates each block ran
        self.steps: list[set[int]] = []  # the blocks that ran on each update that is not in `runs` yet
        self._blocks: tuple[int, set[int]] = (len(trainable), set())

    def count_runs(self) -> None:
        self.runs.update(chain.from_iterable(self.steps))
        self.steps = []

    def blocks_with_gradients(self, parts: Parts) -> set[int]:
        if self._blocks[0] != len(self.without):
            blocks = (weights.block_of(parts, name) for name in self.trainable.keys() - self.without.keys())
            self._blocks = len(self.without), {block for block in blocks if block is not None}
        return self._blocks[1]
