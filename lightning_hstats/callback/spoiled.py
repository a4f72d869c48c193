"""Setting a `ModelCheckpoint` right after a rewind, so that neither its best nor its last checkpoint is spoiled."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from lightning_hstats.callback import trainer_facts as facts


def forget(callback: Any, spoiled: Collection[str], displaced: Mapping[str, Tensor]) -> list[str]:
    """Take the ``spoiled`` paths off a callback's ranking, and return those that it had ranked.

    Args:
        displaced: The scores of the checkpoints that it has dropped from its ranking, and that still exist.
    """
    ranked = [path for path in dict.fromkeys([*callback.best_k_models, callback.best_model_path]) if path in spoiled]
    if not ranked or callback.monitor is None:
        return ranked
    scores = {path: score for path, score in {**displaced, **callback.best_k_models}.items() if path not in spoiled}
    order = sorted(scores, key=lambda path: float(scores[path]), reverse=callback.mode == "max")
    order = order if callback.save_top_k == -1 else order[: callback.save_top_k]
    worst = torch.tensor(torch.inf if callback.mode == "min" else -torch.inf)
    callback.best_k_models = {path: scores[path] for path in order}
    callback.best_model_path, callback.best_model_score = (order[0], scores[order[0]]) if order else ("", None)
    callback.kth_best_model_path, callback.kth_value = (order[-1], scores[order[-1]]) if order else ("", worst)
    return ranked


def save_again(trainer: pl.Trainer, callback: Any, spoiled: Collection[str]) -> None:
    """Save the restored weights wherever a callback's latest checkpoint is spoiled."""
    latest = callback.monitor is None and callback.best_model_path in spoiled
    last = callback.last_model_path in spoiled
    if callback.save_last == "link" and callback.last_model_path and facts.latest_saved(callback) in spoiled:
        last = True
        facts.set_latest_saved(callback, callback.best_model_path)
        if not callback.best_model_path:  # with nothing to link to, the weights would be saved through the old link
            if trainer.is_global_zero and os.path.islink(callback.last_model_path):
                os.remove(callback.last_model_path)
            trainer.strategy.barrier()
    facts.save_out_of_turn(trainer, callback, latest=latest, last=last)
