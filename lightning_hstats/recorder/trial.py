"""What an engine does differently in a process that `lightning-hstats check` has started."""

import os
import threading
from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.discovery.parts import find_parts
from lightning_hstats.model.discovery.tree import past_data_parallel
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.monitors.checks import Checks
from lightning_hstats.monitors.spike_alerts import SpikeAlerts
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings, first_of, training_defaults
from lightning_hstats.trial_folder import TrialFolder


@cache
def trial_of_this_process() -> "Trial | None":
    folder = TrialFolder.of_this_process()
    return None if folder is None else Trial(folder)


class Trial:
    """The first engine makes the checks, whether the script or the command has added it, and then ends the process."""

    def __init__(self, folder: TrialFolder) -> None:
        self.folder = folder
        self.is_taken = False  #: an engine is making the checks

    def adapt(self, module: nn.Module, settings: Settings, info: RunInfo) -> tuple[Settings, RunInfo]:
        """Keep the script's overrides and ignored checks, and leave out its outputs, notifications and recovery."""
        folder, theirs = self.folder, first_of(settings.monitors_of_run(), Checks)
        info = replace(info, step=info.first_step, saved={}, loggers=(), dry_run=False, is_kept=False)
        if self.is_taken:
            info = replace(info, log_dir=os.path.join(folder.path, "others"))
            return Settings(monitors=[SpikeAlerts()], name=settings.name, options=settings.options), info
        try:
            find_parts(past_data_parallel(module), settings.options, set(held_by(info.optimizers)))
        except SetupError as error:
            folder.give_up(str(error))

        def monitors(period: dict[str, Any]) -> list[Monitor]:
            others = [SpikeAlerts()] if folder.logdir is None else training_defaults(period)
            checks = Checks(theirs.ignore if theirs else (), deep=True)
            return [*(each for each in others if not isinstance(each, Checks)), checks]

        self.is_taken = True
        info = replace(info, log_dir=folder.logs, is_kept=folder.logdir is not None)
        return Settings(options=settings.options, defaults=monitors), info

    def start(self, context: Context) -> None:
        if context.ranks.rank == 0:
            self.folder.write("started", run_id=context.origin.run_id)

    def end(self, context: Context, steps: int, error: BaseException | None, *, alone: bool) -> None:
        """Call it when the engine has closed. It returns only if the script is to go on, or is ending by itself."""
        self.is_taken = False
        if isinstance(error, SetupError):
            self.folder.give_up(str(error))
        if error is not None or not steps:
            return
        if not alone:
            context.ranks.any(True)  # rank 0 has written all
        self.folder.write("checked", steps=steps)
        if threading.main_thread().is_alive():  # otherwise the script is exiting, with a status that counts
            self.folder.stop()
