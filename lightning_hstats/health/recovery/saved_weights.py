"""Which checkpoints around an onset hold damaged weights.

The step numbers leave one open: the checkpoint that was saved just before the onset's step. That step may have failed
because the update before it ruined the weights, or because of its own batch or update. The weights' norms decide.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hstats.distributed import Ranks, Share
from lightning_hstats.health.alerts.detector import Trouble
from lightning_hstats.health.recovery.forms import float_parts
from lightning_hstats.model.discovery.nested import tensors_in

# Distances from the restored weights, as `_distance` gives them:
_NO_OVERFLOW = 2.0  # weights this near do not explain a value that is not finite
_USUAL_DRIFT = 0.5  # of healthy training between a snapshot and a checkpoint
_MOSTLY_LATER = 0.1  # of the distance at the rewind


class SavedWeights:
    """Keeps the norm of each parameter in the checkpoints that a rewind may still reach."""

    def __init__(self, ranks: Ranks, optimizers: Sequence[Optimizer]) -> None:
        self._ranks, self._optimizers = ranks, optimizers
        self.parameters: list[Tensor] = []
        self._saved: dict[int, Tensor | None] = {}  # by the number of steps in a checkpoint

    def note_checkpoint(self, steps: int, oldest_snapshot: int) -> None:
        """It waits for the device, as saving does, and for no other rank."""
        self._saved = {at: norms for at, norms in self._saved.items() if at > oldest_snapshot}
        self._saved[steps] = self.measure()

    def measure(self) -> Tensor | None:
        """Return the norms of this rank's parts, all NaN if the optimizers' state holds a NaN."""
        with suppress(Exception), torch.no_grad():  # without norms, a checkpoint in doubt counts as spoiled
            states = [
                each for optimizer in self._optimizers for each in tensors_in([*optimizer.state.values()]).values()
            ]
            norms = torch.stack([_norm(each).to(self._ranks.device) for each in (*self.parameters, *states)]).cpu()
            weights, moments = norms[: len(self.parameters)], norms[len(self.parameters) :]
            return weights * math.nan if moments.isnan().any() else weights
        return None

    def first_spoiled(self, trouble: Trouble, snapshot_step: int, damaged: Tensor | None) -> int:
        """Return the fewest steps that a spoiled checkpoint holds. Every rank must call it, after restoring.

        Args:
            snapshot_step: Of the snapshot that was restored.
            damaged: From `measure`, before that.
        """
        restored, onset = self.measure(), trouble.onset
        saved = {at: norms for at, norms in self._saved.items() if at > snapshot_step}
        self._saved = {at: norms for at, norms in self._saved.items() if at <= snapshot_step}
        if snapshot_step == onset and trouble.alerts[0].kind == "non_finite":  # the run has resumed from there
            saved[onset] = restored
        first = onset
        if restored is not None and restored.isfinite().all():
            if _distance(saved.get(onset), restored) < _tolerance(trouble, _distance(damaged, restored)):
                first = onset + 1
            # A NaN can lie unseen for some steps, as in a row of an embedding.
            first = min([first, *(at for at, norms in saved.items() if norms is not None and norms.isnan().any())])
        least = Share(torch.tensor([-first]), "max", 1)
        self._ranks.merge([least])
        return -int(least.value)


def _tolerance(trouble: Trouble, distance_at_rewind: float) -> float:
    """Return how far the weights that the onset ran on can lie from the restored ones, and not be its cause."""
    alert = min(trouble.alerts, key=lambda each: each.step)
    if alert.kind == "non_finite":
        return _NO_OVERFLOW
    if alert.signal == "update_ratio" or alert.signal.endswith("grad_norm"):  # so the forward pass was healthy
        return _USUAL_DRIFT
    if alert.cause == "learning_rate":  # the forward pass shows the update before it
        return 0.0
    return min(_USUAL_DRIFT, _MOSTLY_LATER * distance_at_rewind)


def _distance(norms: Tensor | None, restored: Tensor) -> float:
    """Return the largest relative change of a norm. Parameters that start at zero are compared with a typical one."""
    if norms is None or norms.shape != restored.shape or not norms.isfinite().all():
        return math.inf
    typical = restored[restored > 0].nanmedian().nan_to_num(1.0)
    return float(((norms - restored).abs() / restored.maximum(typical)).max())


def _norm(tensor: Tensor) -> Tensor:
    """Return the norm of a tensor's values on this rank, or of its scales if it is quantized."""
    values = max(float_parts(tensor), key=Tensor.numel, default=torch.zeros(1))
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm.float()
