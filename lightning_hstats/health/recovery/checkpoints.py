"""The one policy for checkpoints around a stop or a rewind: trouble never costs one.

- None is deleted by us. A spoiled one is set aside under another name, and only if a good one remains or is saved.
- Only weights that are known to be good are saved out of turn, or after a stop.
- Where a trainer lets us, one that it has replaced stays until its successor has proved good.
"""

import posixpath
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from fsspec.core import url_to_fs

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.console import say

_REMEMBERED = 100  # checkpoints


class Saver(Protocol):
    """What the policy asks of a host. Every rank is asked."""

    def forget(self, spoiled: Sequence[str], first_spoiled: int) -> list[str]:
        """Take back the scores of weights of ``first_spoiled`` steps or more; return the trainer's own paths."""

    def save_now(self, spoiled: Sequence[str]) -> None:
        """Save the present weights in place of these checkpoints, and delete nothing."""


@dataclass
class _Replaced:
    """A checkpoint that its trainer would have deleted."""

    at: int  # how many steps its successor holds
    identity: str | None  # of the file, so that another one of the same name is left alone
    remove: Callable[[], object] | None = None  # None if an earlier start of the run has kept it


@dataclass(frozen=True)
class _Rewind:
    spoiled: tuple[str, ...]
    first_spoiled: int
    is_good: bool  # the weights that were restored


class CheckpointPolicy:
    """Every rank makes the same calls, and rank 0 touches the files.

    Args:
        known: The run's checkpoints as (last step in it, path), oldest first. It is kept up to date.
        saved: From `state_dict`, on a resume.
    """

    def __init__(self, known: list[tuple[int, str]], ranks: Ranks, saved: Sequence[Sequence[Any]]) -> None:
        self.margin = 1  #: healthy steps after a save that make it good
        self.has_good_weights = False  #: the latest rewind has restored weights that are known to be good
        self._known, self._ranks, self._warn_once = known, ranks, WarnOnce()
        self._replaced = {path: _Replaced(at, identity) for path, at, identity in saved}
        self._unfollowed: list[_Rewind] = []
        self._good_steps: set[int] = set()  # at which the weights were those of a good snapshot

    def note_saved(self, path: str, steps: int) -> None:
        """Remember that the weights after ``steps`` steps are saved at ``path``."""
        others = [(step, known) for step, known in self._known if known != path]
        self._known[:] = [*others, (steps - 1, path)][-_REMEMBERED:]
        self.keep(path)

    # After a rewind.

    def note_rewind(self, steps: int, first_spoiled: int, *, is_good: bool) -> tuple[str, ...]:
        """Return the checkpoints of ``first_spoiled`` steps or more, which no alert points to from now on."""
        spoiled = [
            (step, path) for step, path in self._known if first_spoiled <= step + 1 and step + 1 not in self._good_steps
        ]
        self._known[:] = [entry for entry in self._known if entry not in spoiled]
        for replaced in self._replaced.values():
            if replaced.at >= first_spoiled:  # its successor is spoiled, so it waits for the next
                replaced.at = steps
        self.has_good_weights = is_good
        if is_good:
            self._good_steps.add(steps)
        self._unfollowed.append(_Rewind(tuple(path for _, path in spoiled), first_spoiled, is_good))
        return self._unfollowed[-1].spoiled

    def follow_rewinds(self, saver: Saver) -> bool:
        """Set aside what new rewinds have found spoiled, and save in its place. Return whether there were any."""
        rewinds, self._unfollowed = self._unfollowed, []
        for rewind in rewinds:
            with self._warn_once.guard("Checkpoints from before a rewind could not be replaced"):
                self._follow(rewind, saver)
        return bool(rewinds)

    def _follow(self, rewind: _Rewind, saver: Saver) -> None:
        own = saver.forget(rewind.spoiled, rewind.first_spoiled)
        own += [path for path in rewind.spoiled if path in self._replaced and path not in own]
        if not own:
            return
        if self._ranks.rank == 0 and (rewind.is_good or last_before(self._known, rewind.first_spoiled - 1)):
            for path in own:
                with self._warn_once.guard("A spoiled checkpoint could not be renamed"):
                    _set_aside(path)
        self._ranks.any(False)  # no rank saves before the files have moved
        if rewind.is_good:
            saver.save_now(own)
        for path in own:
            self.keep(path)

    # Checkpoints that a trainer has replaced.

    def remove_later(self, path: str, steps: int, remove: Callable[[], object]) -> None:
        """No step has run on the weights that replace ``path``, so the last update may have ruined them unseen."""
        self._replaced[path] = _Replaced(steps, _identity(path) if self._ranks.rank == 0 else None, remove)

    def keep(self, path: str) -> None:
        self._replaced.pop(path, None)

    @property
    def replaced(self) -> Collection[str]:
        return self._replaced.keys()

    def remove_replaced(self, healthy_until: int, *, run_ends: bool = False) -> None:
        """Carry out the trainer's deletions that no longer cost the last good checkpoint.

        Args:
            healthy_until: Nothing is in doubt about the steps before this one.
            run_ends: No further step will prove a checkpoint good.
        """
        if not self._replaced:
            return
        in_doubt = {path for step, path in self._known if step >= healthy_until}
        for path, replaced in list(self._replaced.items()):
            if path in in_doubt or replaced.at + (0 if run_ends else self.margin) <= healthy_until:
                del self._replaced[path]
                with self._warn_once.guard("A replaced checkpoint could not be removed"):
                    self._remove(path, replaced)
            elif run_ends and self._ranks.rank == 0:
                say(f"HStats: {path} is kept, because an alert was raised before the checkpoint that replaced it.")

    def _remove(self, path: str, replaced: _Replaced) -> None:
        if replaced.remove is not None:
            replaced.remove()
        elif self._ranks.rank == 0 and replaced.identity is not None and replaced.identity == _identity(path):
            files, inner = url_to_fs(path)
            files.rm(inner, recursive=True)

    def state_dict(self) -> list[list[Any]]:
        """Return the deletions that are still owed, so that a kill does not leave those files behind for good."""
        return [[path, replaced.at, replaced.identity] for path, replaced in self._replaced.items()]


def last_before(known: Sequence[tuple[int, str]], onset: int) -> str | None:
    """Return the newest checkpoint that holds no step from ``onset`` on, and still exists."""
    for step, path in reversed(known):
        if step < onset and _identity(path) is not None:
            return path
    return None


def _identity(path: str) -> str | None:
    with suppress(Exception):  # it is gone, or its store cannot be reached
        files, inner = url_to_fs(path)
        return str(files.ukey(inner))
    return None


def _set_aside(path: str) -> None:
    """Trainers find a file by its suffix, and a folder by the start of its name."""
    files, inner = url_to_fs(path)
    if not files.exists(inner):
        return
    folder, name = posixpath.split(inner)
    name = f"{name}.spoiled" if "." in name else f"spoiled-{name}"
    target, number = posixpath.join(folder, name), 1
    while files.exists(target):
        number += 1
        target = posixpath.join(folder, f"{name}-{number}")
    files.mv(inner, target, recursive=True)
    say(f"HStats: {path} was saved after the problem began, and was renamed to {posixpath.basename(target)}.")
