"""The probe: one fixed batch, run between training steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.probe_batch import ProbeBatch
from lightning_hstats.model.readout import Reading, Readout
from lightning_hstats.model.runner import Manner, Runner
from lightning_hstats.model.seen import Layout, States
from lightning_hstats.model.taps import block_states
from lightning_hstats.model.tree import unwrapped

T = TypeVar("T")


class ProbeLost(RuntimeError):
    """A probe pass failed after the start. That has been reported."""


class Probe:
    """Passes run in eval mode and full precision, without gradients, on their own random numbers.

    Under sharding they are collective: every rank must make the same calls.
    """

    def __init__(self, root: nn.Module, on_loss: Callable[[Exception], None]) -> None:
        self.module = unwrapped(root)
        self.problem: str | None = "the probe is not made yet"
        self.lost = False
        self.rehearsing = True  # a failure is then the caller's own, and leaves the probe usable
        self.causal = True
        self.batch: ProbeBatch | None = None
        self._on_loss = on_loss
        self._states: States | None = None

    @property
    def usable(self) -> bool:
        return self.problem is None and not self.lost

    def prepare(self, runner: Runner, batch: ProbeBatch, *, whole: bool, autocast: torch.dtype | None) -> None:
        """Find the cheapest manner of pass that the model takes, and check the readout. Raises if there is none."""
        manners = [Manner(), Manner(lean=False), Manner(lean=False, any_length=False)]
        manners += [replace(manner, autocast=autocast) for manner in manners if autocast]
        failures = []
        for runner.manner in manners:
            unit = runner.sharding.tensor_ranks
            self.batch = batch if whole or not runner.manner.any_length else batch.capped(unit)
            try:
                self._states, _ = runner.states(self.batch)
                self.readout = Readout(runner, self._sample(runner, 1))
                break
            except SetupError:
                raise
            except Exception as error:
                failures.append(error)
        else:
            raise SetupError(
                f"A probe pass raised {failures[1]!r:.300}. Pass a smaller `probe`, shaped like a training batch, or "
                "`forward_fn=lambda module, tokens: ...`, returning the logits for `tokens.ids`."
            ) from failures[1]
        self._runner, self.problem = runner, None
        self.causal = self._is_causal()

    def _sample(self, runner: Runner, rows: int) -> ProbeBatch:
        """The start of the probe's fullest row."""
        assert self.batch is not None
        real, unit = self.batch.layout.real, runner.sharding.tensor_ranks
        row = int(real.sum(1).argmax())
        length = -(-(int(real[row].long().argmax()) + 8) // unit) * unit
        return self.batch.sliced([row] * rows, length if runner.manner.any_length else real.shape[1])

    def _is_causal(self) -> bool:
        """Change the last token of one of two equal rows, and see which states move."""
        sample = self._sample(self._runner, 2)
        count = int(sample.layout.real[0].sum())
        if count < 2:
            return True
        ids, place = sample.layout.ids.clone(), int(sample.layout.real[0].nonzero()[-1])
        ids[0, place] = int(ids[0, place] == 0)
        template = self._runner.template
        arguments = {name: t for name, t in sample.arguments.items() if not template or name != template.ids}
        before, after = (
            self._runner.states(ProbeBatch(replace(sample.layout, ids=each), arguments))[0].values[-1].float()
            for each in (sample.layout.ids, ids)
        )
        moved = (after - before).norm(dim=-1)
        # Experts that batch their tokens round differently when one token changes.
        rounding = 8 * torch.finfo(self.states().values.dtype).eps * before.norm(dim=-1)[: count - 1]
        return not bool((moved[: count - 1] > rounding + 1e-4 * moved[count - 1]).any())

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        if self.lost:
            raise ProbeLost
        if self.problem is not None:
            raise SetupError(self.problem)
        try:
            yield
        except ProbeLost:
            raise
        except Exception as error:
            if self.rehearsing:
                raise
            self.lost, self._states = True, None
            self._on_loss(error)
            raise ProbeLost from None

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For a user's own code that calls the model: the conditions of a probe pass."""
        with self._in_use(), self._runner.passing():
            yield

    def forget(self) -> None:
        """The weights have changed, or the states are no longer needed."""
        self._states = None

    @property
    def tokens(self) -> Layout:
        with self._in_use():
            assert self.batch is not None
            return self.batch.layout

    def states(self) -> States:
        """The probe's states under the present weights."""
        with self._in_use():
            assert self.batch is not None
            if self._states is None:
                self._states, _ = self._runner.states(self.batch)
            return self._states

    def rerounded_states(self) -> States | None:
        """If passes run in 16 bits: the states when the first block's output rounds the other way here and there."""
        narrow = self._runner.manner.autocast or self.states().values.dtype
        if narrow.itemsize > 2:
            return None

        def nudge(_module: nn.Module, _args: Any, output: Any) -> None:
            states = block_states(output)
            assert states is not None
            states = states.to_local() if hasattr(states, "to_local") else states
            noise = torch.rand_like(states, dtype=torch.float32) - 0.5
            states.copy_(states.float() * (1 + 2 * torch.finfo(narrow).eps * noise))

        with self._in_use():
            assert self.batch is not None
            first = self._runner.parts.blocks[self.states().order[0]]
            rerounded: States = self._runner.states(self.batch, [(first, nudge)])[0]
            return rerounded

    def read(self, work: Callable[[Reading], T]) -> T:
        """Run ``work`` with a function from ``[rows, width]`` states to the logits that the model makes of them."""
        with self._in_use():
            return self.readout.read(work)

    def normalised(self, states: Tensor) -> Tensor:
        """``[..., width]`` through the final norm, if there is one."""
        with self._in_use():
            return self.readout.normalised(states)

    def logits(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The model's ``[batch, time, vocabulary]`` logits for other ids."""
        with self._in_use():
            runner = self._runner
            batch = ProbeBatch.of_ids(ids.to(runner.device), None if mask is None else mask.to(runner.device))
            logits = runner.run(batch, logits=True)
            if logits is not None and logits.shape[:-1] == ids.shape and not runner.time_first:
                return logits
            states, _ = runner.states(batch)
            read = self.readout.read(lambda readout: readout(states.values[-1]))
            return read.new_zeros(*ids.shape, read.shape[-1]).index_put_((batch.layout.real,), read)
