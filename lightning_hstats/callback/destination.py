"""Which directory a Trainer's records go to."""

import os
import time

import lightning.pytorch as pl

from lightning_hstats.outputs.loggers import is_a


def log_directory(trainer: pl.Trainer, log_dir: str | None) -> str:
    """Choose where rank 0 writes: ``log_dir``, else the TensorBoard logger's folder, another logger's, or a new one."""
    if not trainer.is_global_zero:
        return ""
    loggers = sorted(trainer.loggers, key=lambda logger: not is_a(logger, "TensorBoardLogger"))
    own = next(filter(None, (getattr(logger, "log_dir", None) for logger in loggers)), None)
    fresh = os.path.join(trainer.default_root_dir, "hstats_logs", time.strftime("%Y%m%d-%H%M%S"))
    return log_dir or (own if isinstance(own, str) else fresh)
