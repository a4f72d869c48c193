"""Whether an experiment tracker in this process uploads what we only write locally."""

import sys

_CAPTURE_THE_CONSOLE = ("aim", "clearml", "comet_ml", "litlogger", "neptune", "neptune_scale", "swanlab")


def console_is_uploaded() -> bool:
    """Most trackers capture stdout and stderr by default."""
    has_wandb_run = getattr(sys.modules.get("wandb"), "run", None) is not None  # many libraries import it unused
    return has_wandb_run or any(name in sys.modules for name in _CAPTURE_THE_CONSOLE)


def event_files_are_uploaded() -> bool:
    """They are after ``wandb.init(sync_tensorboard=True)``, except for those whose name has an earlier time."""
    return bool(getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard"))
