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
from lightning_hstats.model.capture.hooks import Event, Hooks
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.batches import BatchReader
from lightning_hstats.model.discovery.calls import Forward
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.parts import Parts


class Capture:
    """Listens to the model between `begin` and `end`. Trouble loses one pass, and goes to ``on_error``."""

    def __init__(
        self, parts: Parts, reader: BatchReader, on_pass: Callable[[Pass], None], on_error: Callable[[Exception], None]
    ) -> None:
        self.parts, self.reader, self._on_pass, self._on_error = parts, reader, on_pass, on_error
        self.splits: dict[str, Split] = {}
        self.seconds = 0.0  # spent in the hooks
        self.example: Example | None = None  #: of the batch that has ended, if one was asked for
        self.on_backward: Callable[[], None] | None = None  #: called before each backward pass of a training batch
        self._forwards = [Forward(parts.modules[path]) for path in parts.callers]
        self._hooks = Hooks(parts)
        self._batch: BatchCapture | None = None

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
        self._hooks.listener, self.example = self._listen, None
        backward.stop_listening(self._before_backward)
        if split == "train":
            backward.listen(self._before_backward)

    def flush(self) -> None:
        """Hand over the last pass. It is held back since its head, or a pass that shows it up, may still follow."""
        if (batch := self._batch) is not None:
            self._guarded(batch, batch.finish_pass)

    def end(self, *, failed: bool = False) -> None:
        """Stop listening. If the batch has ``failed``, its last pass is not counted."""
        if not failed:
            self.flush()
        if self._batch is not None and self._batch.split.first is not None and self._batch.split.notes.open:
            self._batch.split.notes.close()
        if self._batch is not None:
            self.example = self._batch.example
        self._batch = self._hooks.listener = None
        backward.stop_listening(self._before_backward)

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
        self.example = self.on_backward = None

    def _listen(self, event: Event) -> None:
        # Activation checkpointing runs blocks again during backward.
        if (batch := self._batch) is not None and not torch_private.in_backward():
            began = perf_counter()
            self._guarded(batch, batch.take, event)
            self.seconds += perf_counter() - began

    def _before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._batch is not None and self._hooks.listener is not None:
            began = perf_counter()
            self._guarded(self._batch, self._batch.before_backward, roots)
            if self.on_backward is not None:
                self.on_backward()
            self.seconds += perf_counter() - began

    def _guarded(self, batch: BatchCapture, work: Callable[..., None], *args: Any) -> None:
        listener, self._hooks.listener = self._hooks.listener, None  # our own call of the head is no event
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
