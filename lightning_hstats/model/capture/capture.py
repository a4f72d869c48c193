"""Turning the hooks' events into counted passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.model.capture import backward
from lightning_hstats.model.capture.batch import BatchCapture, Needs, Split
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.hooks import Event, Kind, PassHooks
from lightning_hstats.model.capture.pass_tokens import TokenFinder
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.batches import BatchReader
from lightning_hstats.model.discovery.calls import Forward
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.parts import Parts


class Capture:
    """Listens to the model between `begin` and `end`. An error loses one pass, and goes to ``on_error``.

    ``on_backward`` is called before each backward pass of a training batch.
    """

    def __init__(
        self,
        parts: Parts,
        reader: BatchReader,
        on_pass: Callable[[Pass], None],
        on_backward: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.parts, self.reader = parts, reader
        self._on_pass, self._on_backward, self._on_error = on_pass, on_backward, on_error
        self.splits: dict[str, Split] = {}
        self.stopwatch = Stopwatch()
        self._forwards = [Forward(parts.modules[path]) for path in parts.callers]
        self._hooks = PassHooks(parts, self._takes_usual)
        self._batch: BatchCapture | None = None
        self._leader: Callable[[Event], None] | None = None

    @property
    def is_in_batch(self) -> bool:
        return self._batch is not None

    def first_pass(self, split: str) -> FirstPass | None:
        """Return what the first counted pass of a split showed, if there has been one."""
        return self.splits[split].first if split in self.splits else None

    def begin(self, batch: Any, split: str, epoch: int | None, batch_idx: int | None, needs: Needs) -> None:
        if split not in self.splits:
            self.splits[split] = Split(split, TokenFinder(self.parts, self.reader))
        self._batch = BatchCapture(
            parts=self.parts,
            reader=self.reader,
            forwards=self._forwards,
            needs=needs,
            split=self.splits[split],
            training=self.first_pass("train"),
            batch=batch,
            epoch=epoch,
            batch_idx=batch_idx,
        )
        self._hooks.listener = self._listen
        if split == "train":
            backward.listen(self._before_backward)
        else:
            backward.stop_listening(self._before_backward)

    def flush(self) -> None:
        """Hand over the last pass. It is held back since its head, or a pass that shows it up, may still follow."""
        if (batch := self._batch) is not None:
            self._guarded(batch, batch.finish_pass)

    def end(self, *, failed: bool = False) -> Example | None:
        """Stop listening, and return the batch's example, if any. If it has ``failed``, its last pass is dropped."""
        if not failed:
            self.flush()
        batch, self._batch = self._batch, None
        self._hooks.listener = None if self._leader is None else self._listen
        backward.stop_listening(self._before_backward)
        if batch is not None:
            batch.routes.close()
        if batch is not None and batch.split.first is not None and batch.split.notes.open:
            batch.split.notes.close()
        return None if batch is None else batch.example

    @contextmanager
    def led_by(self, leader: Callable[[Event], None]) -> Iterator[None]:
        """Give each event to ``leader`` first, also between batches, so that it can begin and end them."""
        self._leader, self._hooks.listener = leader, self._listen
        try:
            yield
        finally:
            self._leader = None

    def paused(self) -> "Pause":
        """Enclose our own work: it is timed and has no gradients, and its passes are not counted."""
        return Pause(self._hooks, self.stopwatch)

    def close(self) -> None:
        """Take the hooks off the model."""
        self.end(failed=True)
        self._hooks.remove()
        self.splits.clear()

    def _listen(self, event: Event) -> None:
        if torch_private.in_backward():  # activation checkpointing runs blocks again
            return
        if self._leader is not None:
            self._leader(event)
        if (batch := self._batch) is not None:
            self._guarded(batch, batch.take, event)

    def _takes_usual(self, kind: Kind, site: int, output: Any) -> bool:
        """Most calls are of a block that is like the one before it. These need no more than to be measured."""
        batch = self._batch
        if batch is None or (current := batch.running_pass) is None or current.usual_shape is None:
            return False
        if kind == "exit":
            return not torch_private.in_backward() and batch.leaves_inner_call(current, site)
        if kind != "block":
            return kind == "norm"  # its input is the last block's output
        states = current.usual_states(output)
        if states is None or torch_private.in_backward() or torch_private.has_dispatch_modes():
            return False
        began = perf_counter()
        torch_private.set_grad_enabled(False)
        try:
            current.add_usual_block(site, states)
        except Exception as error:
            self._lose_pass(error)
        finally:
            torch_private.set_grad_enabled(True)
        self.stopwatch.seconds += perf_counter() - began
        return True

    def _lose_pass(self, error: Exception) -> None:
        if self._batch is not None:
            self._batch.skip_pass()
        self._on_error(error)

    def _before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._batch is not None and self._hooks.listener is not None:
            self._guarded(self._batch, self._batch.before_backward, roots)
            self._guarded(self._batch, self._on_backward)

    def _guarded(self, batch: BatchCapture, work: Callable[..., None], *args: Any) -> None:
        # Selective checkpointing counts operators, and must find the same ones when it recomputes.
        with self.paused(), torch_private.outside_dispatch_modes():
            try:
                try:
                    work(*args)
                finally:
                    while batch.finished:
                        self._on_pass(batch.finished.pop(0))
            except Exception as error:
                self._lose_pass(error)


@dataclass
class Stopwatch:
    """The seconds of our own work on the training thread."""

    seconds: float = 0.0


class Pause:
    """As `Capture.paused`. A step enters about 30 of these, so it is a class and not a generator."""

    def __init__(self, hooks: PassHooks, stopwatch: Stopwatch) -> None:
        self._hooks, self._stopwatch = hooks, stopwatch

    def __enter__(self) -> None:
        self._listener, self._hooks.listener = self._hooks.listener, None
        self._had_gradients = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)
        self._began, self._seconds = perf_counter(), self._stopwatch.seconds

    def __exit__(self, *_: object) -> None:
        self._stopwatch.seconds = self._seconds + perf_counter() - self._began  # an inner pause counts once
        torch_private.set_grad_enabled(self._had_gradients)
        self._hooks.listener = self._listener
