"""Judging and logging a step without making the device wait for the host.

Read at the end of its own step, a window makes the host wait until the device is idle, and the device then stays idle
while the host builds records. So that work is done once the next backward pass has been queued, on a stream of its
own that waits only for the step that it is about. Nothing of the next step reaches a monitor before that.

    training stream   ── step 24 ──┬── forward and backward of step 25 ──────────┬── update ──
    our stream                     └── copies to the host ── the host's records ─┘
"""

from collections.abc import Callable
from typing import Any

import torch

DEVICE_TYPES = ("cuda",)  # tests add the CPU, whose streams do nothing


class Postponed:
    """`add` work during a step, `release` it at the step's end, and `run` it before the monitors' state changes."""

    def __init__(self, device: torch.device) -> None:
        self.is_possible = device.type in DEVICE_TYPES
        self.is_waiting = False  #: some work has been released, and has not run
        self._device = device
        self._stream: Any = None
        self._step_is_done: Any = None  # an event on training's stream
        self._work: list[Callable[[], None]] = []

    def add(self, work: Callable[[], None]) -> None:
        self._work.append(work)

    def run_at_once(self) -> None:
        """In place of `release`, where the step has to wait for the device anyway."""
        work, self._work = self._work, []
        for each in work:
            each()

    def release(self) -> None:
        self._step_is_done = self._library.current_stream(self._device).record_event()
        self.is_waiting = True

    def run(self) -> None:
        if not self.is_waiting:
            return
        self.is_waiting, library = False, self._library
        if self._stream is None:
            with torch.accelerator.device_index(self._device.index):
                self._stream = library.Stream(priority=-1)  # so that our few kernels do not queue behind training's
        self._stream.wait_event(self._step_is_done)
        try:
            with library.stream(self._stream):
                self.run_at_once()
        finally:  # training may then use what we have allocated, and reuse what we have freed
            library.current_stream(self._device).wait_stream(self._stream)

    @property
    def _library(self) -> Any:
        return torch.get_device_module(self._device)
