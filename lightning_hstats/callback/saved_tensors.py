"""Which of a LightningModule's tensors its checkpoints hold."""

from typing import Any

import lightning.pytorch as pl
from torch import Tensor

from lightning_hstats.model.discovery.nested import tensors_in


class SavedTensors:
    """A module's `on_save_checkpoint` may write files, so it is never called here. Its effect shows in a real save."""

    def __init__(self) -> None:
        self._checkpoint: dict[str, Any] | None = None  # while it is being saved
        self._names: list[str] = []

    def before_save(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint

    def after_save(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None:
            self._names = list(checkpoint.get("state_dict") or ())

    def of(self, module: pl.LightningModule) -> list[Tensor] | None:
        """Return None if that is not known."""
        tensors = tensors_in(module.state_dict())
        if type(module).on_save_checkpoint.__qualname__ == "CheckpointHooks.on_save_checkpoint":
            return list(tensors.values())
        if not self._names or not tensors.keys() >= set(self._names):  # it has renamed them
            return None
        return [tensors[name] for name in self._names]
