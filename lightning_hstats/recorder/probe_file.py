"""Keeping training text out of checkpoints, since people share them.

The probe and each monitor's "private" state are kept in a file in the log directory, and a checkpoint names that file.
Each start of a run has its own. It is a dict for ``torch.load(weights_only=True)``: "version", "probe" and "private".
"""

import io
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs

from lightning_hstats.errors import WarnOnce, warn, without_credentials
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.monitors.base import Context
from lightning_hstats.outputs.console import say
from lightning_hstats.recorder.run_info import RunInfo

VERSION = 1
_FILE_NAME = re.compile(r"hstats_probe_\w+\.pt")


class ProbeFile:
    """Every rank makes the same calls, and only rank 0 touches the files.

    Attributes:
        saved: The state to resume from, with the probe and the monitors' private entries if the file was found.
    """

    def __init__(self, context: Context, info: RunInfo, options: Options) -> None:
        self._context, self._warn_once = context, WarnOnce()
        self._takes_own_probe, self._has_history = options.probe is None, "monitors" in info.saved
        self._is_dry_run = info.dry_run
        found = self._read(info) if context.ranks.rank == 0 else None
        self._probe, self._private = context.ranks.elect(found) or (None, {})
        monitors = dict(info.saved.get("monitors", {}))
        for name, state in monitors.items():
            if isinstance(state, dict) and "private" in state:
                monitors[name] = state | {"private": state["private"] or self._private.get(name, {})}
        self.saved: dict[str, Any] = info.saved | {"probe": self._probe, "monitors": monitors}

    def is_another(self, probe: Probe) -> bool:
        """Return whether start-up has made another probe than the run had before it was resumed."""
        context = self._context
        if probe.batch is None or context.inspecting or not self._has_history:
            return False
        # A whole call is not always stored. It is then a rank's own, so all ranks agree on the answer.
        (differs,) = context.ranks.any(not _is_same(probe.batch.stored(), self._probe))
        if differs and self._probe is not None and context.ranks.rank == 0:
            say("HStats: the probe has changed since before the resume, so the values measured on it may jump here.")
        return differs

    def set_apart(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return ``state`` as a checkpoint may hold it, once the log directory has what it refers to."""
        # A checkpoint's own location may be a URL with credentials.
        for name, place in (("checkpoints", 1), ("replaced", 0)):
            if name in state:
                state = state | {name: [row for row in state[name] if without_credentials(row[place]) == row[place]]}
        if monitors := dict(state.get("monitors", {})):
            for name, own in monitors.items():
                if isinstance(own, dict) and "private" in own:
                    self._private[name], monitors[name] = own["private"], own | {"private": {}}
            state = state | {"monitors": monitors}
        if self._is_dry_run or (state["probe"] is None and not any(self._private.values())):
            return state | {"probe": None}
        file = f"hstats_probe_{self._context.origin.branch}.pt"
        if self._context.ranks.rank == 0:
            with self._warn_once.guard("The probe could not be saved with the logs, so a resume may use a new one"):
                self._write(file, {"version": VERSION, "probe": state["probe"], "private": self._private})
        return state | {"probe": {"file": file, "directory": without_credentials(_absolute(self._context.directory))}}

    def _read(self, info: RunInfo) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """Return the probe and the private states by monitor, as far as they are found."""
        reference = info.saved.get("probe")
        if reference is None or "file" not in reference:  # until version 3, the state held the probe itself
            return reference, {}
        name = reference["file"]
        for directory in _places(reference["directory"], self._context.directory, info.checkpoint):
            with suppress(Exception):  # it is missing or damaged, or its store cannot be reached
                files, path = url_to_fs(f"{directory}/{name}")
                data = files.cat_file(path) if _FILE_NAME.fullmatch(name) else b""
                content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
                if content["version"] <= VERSION:
                    return content["probe"], content["private"]
        if self._takes_own_probe:
            outcome = "A new probe is used, so its values are not comparable with earlier ones."
        else:
            outcome = "The monitors' per-token state is reset."
        warn(
            f"The probe of this checkpoint, {name}, could not be read from {reference['directory']}. {outcome} "
            f"To keep it, copy that file to {self._context.directory} and resume again."
        )
        return None, {}

    def _write(self, name: str, content: dict[str, Any]) -> None:
        files, path = url_to_fs(f"{self._context.directory.rstrip('/')}/{name}")
        try:
            files.makedirs(posixpath.dirname(path), exist_ok=True)
        except OSError:  # the writer of the event files warns of that
            return
        torch.save(content, data := io.BytesIO())
        # Earlier checkpoints need the file that is there, so a kill must not leave half of it.
        files.pipe_file(f"{path}.tmp", data.getvalue())
        files.mv(f"{path}.tmp", path)


def _places(earlier: str, current: str, checkpoint: str | os.PathLike[str] | None) -> Iterator[str]:
    """Yield the directories that may hold the file, also if the logs were moved together with the checkpoint."""
    current, name = _absolute(current), posixpath.basename(earlier)
    yield current
    yield posixpath.join(posixpath.dirname(current), name)  # as from version_1 to version_0
    if checkpoint is not None:
        parent = posixpath.dirname(_absolute(os.fspath(checkpoint)))
        yield from (parent, posixpath.dirname(parent), posixpath.join(parent, name))
    if "…" not in earlier:  # else its credentials were hidden
        yield earlier


def _absolute(location: str) -> str:
    return location.rstrip("/") if "://" in location else os.path.abspath(os.path.expanduser(location))


def _is_same(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    """Whether two stored probes have the same tokens."""
    if first is None or second is None:
        return first is second
    one, other = (ProbeBatch.restored(each, torch.device("cpu")).tokens for each in (first, second))
    return torch.equal(one.ids[one.token_mask].long(), other.ids[other.token_mask].long())
