"""Runs arms side by side in time: each has a process of its own, and only one process runs at once.

Between its turns a process is stopped with all its threads, so its background work falls into its own turns.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable


class Clock:
    """An arm's own time, which stands still while the arm is stopped."""

    def __init__(self, pipe) -> None:
        self._pipe, self._real, self._stopped, self._mark = pipe, time.monotonic, 0.0, time.monotonic()
        self._held: float | None = None
        self._laps: list[float] = []
        time.monotonic = self.now  # or timers, such as that between drawings, would run as fast as there are arms

    def now(self) -> float:
        return self._held or self._real() - self._stopped

    def lap(self) -> None:
        """Time what came before by itself, and go on with the turn."""
        now = self.now()
        self._laps.append(now - self._mark)
        self._mark = now

    def end_turn(self) -> None:
        self.lap()
        self._held = self._mark
        self._pipe.send(self._laps)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._stopped, self._held, self._laps = self._real() - self._mark, None, []


def take_turns(arms: dict[str, Callable[[Clock], None]]) -> dict[str, list[float]]:
    """The seconds of each lap of each arm. An arm's first turn is its set-up, and is left out."""
    context, running = multiprocessing.get_context("fork"), {}
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    try:
        for name, arm in arms.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=lambda arm=arm, theirs=theirs: arm(Clock(theirs)))
            process.start()
            theirs.close()
            running[name] = process, ours
            _wait(process, ours)
        while running:
            for name in list(running):
                process, pipe = running[name] = running.pop(name)
                os.kill(process.pid, signal.SIGCONT)
                if (turn := _wait(process, pipe)) is None:
                    del running[name]
                else:
                    seconds[name] += turn
            running = dict(reversed(running.items()))  # so that no arm always follows the same other
    finally:
        for process, _ in running.values():
            process.kill()
    return seconds


def _wait(process, pipe) -> list[float] | None:
    try:
        turn = pipe.recv()
    except EOFError:
        process.join()
        if process.exitcode:
            raise RuntimeError("An arm failed.") from None
        return None
    os.waitpid(process.pid, os.WUNTRACED)
    return turn
