"""Turning the hooks' events into counted passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.model.capture import backward
from lightning_hstats.model.capture.batch import BatchCapture, Needs, Split
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.capture.hooks import Event, PassHooks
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
        self.seconds = 0.0  # spent in the hooks
        self._forwards = [Forward(parts.modules[path]) for path in parts.callers]
        self._hooks = PassHooks(parts)
        self._batch: BatchCapture | None = None
        self._leader: Callable[[Event], None] | None = None

    @property
    def is_in_batch(self) -> bool:
        return self._batch is not None

    def first_pass(self, split: str) -> FirstPass | None:
        """Return what the first counted pass of a split showed, if there has been one."""
        return self.splits[split].first if split in self.splits else None

    def begin(self, batch: Any, split: str, epoch: int | None, batch_idx: int | None, needs: Needs) -> None:
        known = self.splits.setdefault(split, Split(split))
        self._batch = BatchCapture(
            parts=self.parts,
            reader=self.reader,
            forwards=self._forwards,
            needs=needs,
            split=known,
            training=self.first_pass("train"),
            batch=batch,
            epoch=epoch,
            batch_idx=batch_idx,
        )
        self._hooks.listener = self._listen
        backward.stop_listening(self._before_backward)
        if split == "train":
            backward.listen(self._before_backward)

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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the model run without counting it."""
        listener, self._hooks.listener = self._hooks.listener, None
        try:
            yield
        finally:
            self._hooks.listener = listener

    def close(self) -> None:
        """Take the hooks off the model."""
        self.end(failed=True)
        self._hooks.remove()
        self.splits.clear()

    def _listen(self, event: Event) -> None:
        if self._leader is not None and not torch_private.in_backward():
            self._leader(event)
        # Activation checkpointing runs blocks again during backward.
        if (batch := self._batch) is not None and not torch_private.in_backward():
            self._guarded(batch, batch.take, event)

    def _before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._batch is not None and self._hooks.listener is not None:
            self._guarded(self._batch, self._batch.before_backward, roots)
            self._guarded(self._batch, self._on_backward)

    def _guarded(self, batch: BatchCapture, work: Callable[..., None], *args: Any) -> None:
        listener, self._hooks.listener = self._hooks.listener, None  # our own call of the head is no event
        began = perf_counter()
        try:
            # Selective checkpointing counts operators, and must find the same ones when it recomputes.
            with torch_private.outside_dispatch_modes(), torch.set_grad_enabled(False):
                try:
                    work(*args)
                finally:
                    while batch.finished:
                        self._on_pass(batch.finished.pop(0))
        except Exception as error:
            batch.skip_pass()
            self._on_error(error)
        finally:
            self._hooks.listener = listener
            self.seconds += perf_counter() - began
