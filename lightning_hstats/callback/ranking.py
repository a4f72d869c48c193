"""Keeps the books of a `ModelCheckpoint` right after a rewind."""

import os
from collections.abc import Collection, Sequence
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_hstats import lightning_private as private
from lightning_hstats.errors import warn
from lightning_hstats.outputs.loggers import is_a
from lightning_hstats.wrapping import missing_names


class Ranking:
    """Which checkpoints one `ModelCheckpoint` takes for its best and its last."""

    def __init__(self, trainer: pl.Trainer, callback: Any) -> None:
        self.callback, self._trainer = callback, trainer
        self._remove = getattr(callback, private.REMOVE)  # before it is wrapped
        self._before: list[str] = []  # its paths before the save in progress
        self._scores: dict[str, Tensor] = {}  # also of those that it has replaced, while they exist
        self._has_lost_all = False  # of its ranked checkpoints, to a rewind

    def remove(self, path: str) -> None:
        self._remove(self._trainer, path)

    def remember(self, replaced: Collection[str]) -> None:
        """Call it before the callback saves. ``replaced`` are the checkpoints that wait to be removed."""
        self._before = self._paths()
        self._scores = {path: score for path, score in self._scores.items() if path in replaced}
        self._scores |= self.callback.best_k_models

    def replaced_by(self, path: str) -> list[str]:
        """While the callback saves at ``path``, return the checkpoints that it will remove afterwards."""
        if self.callback.save_top_k == -1:
            return []
        dropped = [each for each in self._before if each not in self._paths()]
        return [each for each in dropped if private.would_remove(self.callback, self._trainer, each, path)]

    def forget(self, spoiled: Sequence[str], replaced: Collection[str]) -> list[str]:
        """Rank the checkpoints without the ``spoiled`` ones, and return those of them that the callback wrote."""
        callback = self.callback
        keeps_all = callback.save_top_k == -1
        own = [
            path for path in spoiled if path in self._paths() or (keeps_all and path.startswith(str(callback.dirpath)))
        ]
        if callback.monitor is None or not any(path in spoiled for path in callback.best_k_models):
            return own
        displaced = {path: score for path, score in self._scores.items() if path in replaced}
        scores = {path: score for path, score in (displaced | callback.best_k_models).items() if path not in spoiled}
        order = sorted(scores, key=lambda path: float(scores[path]), reverse=callback.mode == "max")
        if not keeps_all:
            order = order[: callback.save_top_k]
        callback.best_k_models = {path: scores[path] for path in order}
        if order:
            callback.best_model_path, callback.best_model_score = order[0], scores[order[0]]
            callback.kth_best_model_path, callback.kth_value = order[-1], scores[order[-1]]
        else:
            callback.best_model_path, callback.best_model_score = "", None
            callback.kth_best_model_path, callback.kth_value = "", self._worst_score()
        self._has_lost_all = not order
        return own

    def save_again(self, spoiled: Sequence[str]) -> None:
        """Save the present weights where the callback has lost its latest, all its best, or its last checkpoint."""
        callback, trainer = self.callback, self._trainer
        lost_last = private.link_to_best(callback, spoiled) or callback.last_model_path in spoiled
        if callback.monitor is None and callback.best_model_path in spoiled:
            private.save_out_of_turn(callback, trainer, private.SAVE_TOP_K, {})
        elif self._has_lost_all:  # these weights have no score yet, so the next that has one takes their place
            private.save_out_of_turn(callback, trainer, private.SAVE_TOP_K, {callback.monitor: self._worst_score()})
        if lost_last:
            private.save_out_of_turn(callback, trainer, private.SAVE_LAST, {})
        self._has_lost_all = False

    def _paths(self) -> list[str]:
        callback = self.callback
        best = callback.best_k_models if callback.monitor is not None else [callback.best_model_path]
        return [os.fspath(path) for path in (*best, callback.last_model_path) if path]

    def _worst_score(self) -> Tensor:
        return torch.tensor(
            torch.inf if self.callback.mode == "min" else -torch.inf, device=self._trainer.strategy.root_device
        )


def rankings_of(trainer: pl.Trainer) -> list[Ranking]:
    """Return one for each `ModelCheckpoint` that we support. Any other is left to itself."""
    rankings = []
    for callback in trainer.checkpoint_callbacks:
        if not is_a(callback, "ModelCheckpoint"):
            continue
        if missing := missing_names(callback, private.MODEL_CHECKPOINT):
            warn(f"This `ModelCheckpoint` has no {missing}, so it may replace a good checkpoint with a damaged one.")
        else:
            rankings.append(Ranking(trainer, callback))
    return rankings
