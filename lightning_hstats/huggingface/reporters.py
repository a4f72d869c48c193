"""The callbacks that `report_to` has given a Trainer, as trackers.

They are called directly. `Trainer.log` would add our values to its history, print them, and reset its own averages.
"""

from collections.abc import Mapping
from copy import copy
from functools import partial
from typing import Any

from transformers import PreTrainedConfig
from transformers.integrations.integration_utils import (
    INTEGRATION_TO_CALLBACK,
    MLflowCallback,
    TensorBoardCallback,
    WandbCallback,
)

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.trackers import MLflow, Tracker, Wandb
from lightning_hstats.transformers_private import is_set_up

_COUNTS_ITS_OWN_STEPS = "dvclive"  # one for each call, so ours would shift the Trainer's curves


def trackers_of(trainer: Any) -> list[Tracker]:
    kinds = tuple(kind for name, kind in INTEGRATION_TO_CALLBACK.items() if name != _COUNTS_ITS_OWN_STEPS)
    trackers, warn_once = [], WarnOnce()
    for callback in trainer.callback_handler.callbacks if trainer.is_world_process_zero() else ():
        if isinstance(callback, kinds):
            with warn_once.guard(f"Nothing is sent to {type(callback).__name__}"):
                trackers.append(_tracker(trainer, callback))
    return trackers


def hyperparameters_of(trainer: Any) -> dict[str, Any]:
    """Return the arguments and the model's settings, under the keys that W&B is given too."""
    config, arguments = getattr(trainer.model, "config", None), trainer.args.to_dict()
    settings = config.to_dict() if isinstance(config, PreTrainedConfig) else {}
    settings["peft_config"] = getattr(trainer.model, "peft_config", {})
    return {**arguments, **{key: value for key, value in settings.items() if key not in arguments}}


def _tracker(trainer: Any, callback: Any) -> Tracker:
    name = type(callback).__name__
    if isinstance(callback, TensorBoardCallback):
        return Tracker(name, partial(_to_tensorboard, trainer, callback))
    if not isinstance(callback, WandbCallback | MLflowCallback):
        return Tracker(name, partial(_to_callback, trainer, callback))
    _begin_run(trainer, callback)
    if isinstance(callback, WandbCallback):
        import wandb

        return Wandb(name, partial(_to_wandb, trainer), lambda: wandb.run)
    import mlflow

    run, log = mlflow.active_run(), partial(_to_callback, trainer, callback)
    assert run is not None
    return MLflow(name, log, mlflow.MlflowClient(), run.info.run_id, partial(_global_step, trainer))


def _begin_run(trainer: Any, callback: Any) -> None:
    if not is_set_up(callback):  # it comes after us in the list
        callback.setup(trainer.args, trainer.state, trainer.model)


def _global_step(trainer: Any, step: int) -> int:
    """A Trainer counts the updates that are done, and we count from 0. An evaluation may come before the first."""
    return int(min(step + 1, trainer.state.global_step))


def _to_callback(trainer: Any, callback: Any, values: Mapping[str, Any], step: int) -> None:
    state = copy(trainer.state)
    state.global_step = _global_step(trainer, step)
    callback.on_log(trainer.args, state, copy(trainer.control), model=trainer.model, logs=dict(values))


# Through `on_log`, these two would put all our tags under the Trainer's own "train/".


def _to_wandb(trainer: Any, values: Mapping[str, Any], step: int) -> None:
    import wandb

    wandb.log({**values, "train/global_step": _global_step(trainer, step)})


def _to_tensorboard(trainer: Any, callback: Any, values: Mapping[str, Any], step: int) -> None:
    for tag, value in values.items():
        callback.tb_writer.add_scalar(tag, value, _global_step(trainer, step))
