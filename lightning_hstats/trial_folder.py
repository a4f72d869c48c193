"""The folder through which `lightning-hstats check` and the processes that it starts talk. It loads no torch."""

import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

VARIABLE = "LIGHTNING_HSTATS_CHECK"
_PATIENCE, _POLL = 30, 0.05  # seconds


@dataclass(frozen=True, kw_only=True)
class TrialFolder:
    """What the command asks for, and the notes that the script's processes leave.

    =========  =====================================================================
    started    the ``run_id``, from rank 0
    checked    how many ``steps`` were checked
    problem    the ``reason`` why the script cannot be checked
    raised     the ``error`` that ended a process
    stop       the processes wait to be ended; it is removed once their launcher is
    =========  =====================================================================
    """

    path: str
    steps: int
    logdir: str | None  # None if the logs are not kept

    @classmethod
    def of_this_process(cls) -> "TrialFolder | None":
        """Return None in a process that the command did not start."""
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @property
    def logs(self) -> str:
        return self.logdir or os.path.join(self.path, "logs")

    def write(self, note: str, **content: Any) -> None:
        draft = Path(self.path, f"{note}.{os.getpid()}")
        with suppress(FileNotFoundError):  # another rank was first, and the command has ended
            draft.write_text(json.dumps(content))
            draft.replace(Path(self.path, note))

    def read(self, note: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(Path(self.path, note).read_text()))
        except FileNotFoundError:
            return None

    def remove(self, note: str) -> None:
        Path(self.path, note).unlink(missing_ok=True)

    def give_up(self, reason: str) -> NoReturn:
        self.write("problem", reason=reason)
        self.stop()

    def stop(self) -> NoReturn:
        """End this process without running any more of the script: no `finally`, and no `atexit`.

        It waits until the command has ended its launcher, since a shell would go on to its next line.
        """
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        self.write("stop")
        deadline = time.monotonic() + _PATIENCE
        while self.read("stop") is not None and time.monotonic() < deadline:
            time.sleep(_POLL)
        with suppress(AttributeError, ValueError):  # a DataLoader raises in this handler when a worker ends
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(0)
