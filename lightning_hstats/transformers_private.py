"""Every private API of transformers and Accelerate that the package uses.

A run first checks that the names in `TRAINER` exist.
"""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_hstats.wrapping import argument

UNCAST_FORWARD = "_original_forward"  #: where Accelerate keeps a model's forward when it puts autocast around it
RUN_EPOCH = "_run_epoch"  #: no callback hears of an exception inside it
SAVE_CHECKPOINT = "_save_checkpoint"  #: no callback runs between an evaluation and this

TRAINER = (RUN_EPOCH, SAVE_CHECKPOINT, "_get_output_dir")


def calling_trainer(kind: type) -> tuple[Any, list[str]]:
    """Find the Trainer that is calling its callbacks, and the checkpoints that its methods were told to resume from.

    A Trainer passes neither to a callback, so they are read from the stack. Without a Trainer, the first is None.
    """
    methods = [names for names in _locals_of_callers() if isinstance(names.get("self"), kind)]
    given = [names.get("resume_from_checkpoint") for names in methods]
    paths = [os.fspath(path) for path in given if isinstance(path, str | os.PathLike)]
    return methods[0]["self"] if methods else None, paths


def _locals_of_callers() -> Iterator[Mapping[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames + frame.f_code.co_cellvars:  # reading locals keeps their values alive
            yield frame.f_locals
        frame = frame.f_back


def skipped_batches(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Return how many batches a call of `RUN_EPOCH` skips, because they were trained on before a resume."""
    is_resumed_epoch = argument(args, kwargs, 1, "epoch") == argument(args, kwargs, 9, "epochs_trained")
    return argument(args, kwargs, 10, "steps_trained_in_current_epoch", 0) if is_resumed_epoch else 0


def current_trial(trainer: Any) -> Any:
    """Return the trial of a search for hyperparameters, or None."""
    return getattr(trainer, "_trial", None)


def run_folder(trainer: Any, trial: Any) -> str:
    """Return the folder that holds a trial's checkpoints. Without a trial, that is ``output_dir``."""
    return str(trainer._get_output_dir(trial))


def evaluation_collator(trainer: Any) -> Any:
    """Return the collator of validation data. `get_eval_dataloader` would register a loader with Accelerate."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator, "evaluation")


def is_set_up(callback: Any) -> bool:
    """Whether the callback of W&B or MLflow has begun its run."""
    return bool(callback._initialized)
