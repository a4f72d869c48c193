"""Running a command until its first steps are checked, and giving the result. It loads no torch."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_hstats.checking.result import Result
from lightning_hstats.records.reading import read_run
from lightning_hstats.trial_folder import TrialFolder

_POLL, _PATIENCE = 0.05, 10  # seconds
_NOT_TRAINED = (
    "The command ended before it trained a model for a step. If it did train, check that it uses a "
    "`torch.optim.Optimizer`, appends to PYTHONPATH instead of replacing it, and starts Python without -I, -E or -S."
)


def check(command: Sequence[str], steps: int, logdir: str | None, *, keeps_stdout_clear: bool) -> Result:
    """Run ``command`` with the monitors attached.

    Args:
        logdir: Where the logs are kept, if at all.
        keeps_stdout_clear: Whether the command's output goes to stderr.
    """
    with tempfile.TemporaryDirectory(prefix="hstats-check-", ignore_cleanup_errors=True) as path:
        folder = TrialFolder(path=path, steps=steps, logdir=logdir and os.path.abspath(logdir))
        try:
            status = _run(command, folder, sys.__stderr__ if keeps_stdout_clear else None)
        except OSError as error:
            return Result(problem=f"`{command[0]}` could not be started: {error.strerror}.")
        return _result(folder, status)


def _run(command: Sequence[str], folder: TrialFolder, stdout: object) -> int:
    """Return the command's exit status, or 0 if it was stopped."""
    paths = [str(Path(__file__).parent / "boot"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "WANDB_MODE": "disabled", **folder.as_environment()}
    process = subprocess.Popen(command, env=os.environ | environment, stdout=stdout, start_new_session=True)  # type: ignore[call-overload]
    # In a session of its own, the command gets no signal that is sent to ours.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while folder.read("stop") is None:
            with suppress(subprocess.TimeoutExpired):
                return int(process.wait(_POLL))
        return 0
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired, ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)  # a launcher passes it on to its workers
            process.wait(_PATIENCE)
        raise
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        folder.remove("stop")
        signal.signal(signal.SIGTERM, handler)


def _result(folder: TrialFolder, status: int) -> Result:
    started, checked, problem, raised = map(folder.read, ("started", "checked", "problem", "raised"))
    reason = None
    if problem is not None:
        reason = problem["reason"]
    elif status or (raised and not checked):
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        reason = f"The command {ending}" + (f", after {raised['error']}" if raised else ".")
    elif checked is None:
        reason = _NOT_TRAINED if started is None else "Training ended before its checks were done."
    steps = checked["steps"] if checked else 0
    if started is None:
        return Result(steps=steps, problem=reason, is_elsewhere=checked is not None)
    try:
        run = read_run(folder.logs, run_id=started["run_id"])
    except (ValueError, OSError) as error:
        return Result(steps=steps, problem=reason or f"The logs cannot be read: {error}")
    if reason is None and not run.findings and not run.checks.passed:
        reason = "No check could run. The warnings above say why."
    return Result(
        steps=steps,
        problem=reason,
        findings=run.findings,
        alerts=run.alerts,
        passed=run.checks.passed,
        not_made=run.checks.not_made,
    )
