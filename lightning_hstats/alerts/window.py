"""The steps that wait to be judged, in a form that merges over ranks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_hstats.alerts.readings import LARGEST, TYPICAL, StepReading, typical
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.base import Array

_SCALARS = ("loss", "grad_square", "learning_rate")
_DEEPEST = 2**20  # a minimum over ranks is taken as the maximum of the distance to this


class SignalWindow(Mergeable):
    """Step ``s`` lives in slot ``s % slots``, so the window holds any ``slots`` consecutive steps."""

    layer_sums: torch.Tensor  # [layers, slots, 5]: the logarithms of TYPICAL, then the counts of LARGEST
    layer_peaks: torch.Tensor  # [layers, slots, LARGEST]: a value's float32 bits, then its token's id
    step_sums: torch.Tensor  # [slots, _SCALARS, 2]: the sum over ranks, and how many ranks had a value
    step_peaks: torch.Tensor  # [slots, 3]: the step plus one, whether the loss is scaled, where the depth changed

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.declare("layer_sums", (0, slots, len(TYPICAL) + len(LARGEST)), "sum")
        self.declare("layer_peaks", (0, slots, len(LARGEST)), "max", torch.int64)
        self.declare("step_sums", (slots, len(_SCALARS), 2), "sum")
        self.declare("step_peaks", (slots, 3), "max", torch.int64)

    def update(self, steps: Sequence[StepReading]) -> None:
        """Add steps of this rank."""
        self.grow(max((len(p.order) for step in steps for p in step.passes), default=0), "layer_sums", "layer_peaks")
        states = [self.layer_sums, self.layer_peaks, self.step_sums, self.step_peaks]
        added: list[Array] = [np.zeros(state.shape, _dtype(state)) for state in states]
        layer_sums, layer_peaks, step_sums, step_peaks = added
        for step in steps:
            slot = step.index % len(step_peaks)
            changed = [_DEEPEST - p.same_layers for p in step.passes if p.same_layers is not None]
            step_peaks[slot] = step.index + 1, step.loss_scaled, max(changed, default=0)
            step_sums[slot] = [(step.scalars.get(name, 0), name in step.scalars) for name in _SCALARS]
            for reading in step.passes:
                sums, peaks = layer_sums[: len(reading.order), slot], layer_peaks[: len(reading.order), slot]
                sums[:, :2] += reading.log_sums.sum(2).T
                sums[:, 2:] += reading.counts.sum(1)
                bits = np.fmin(reading.peaks, np.inf).astype(np.float32).view(np.int32).astype(np.int64)  # NaN: +inf
                np.maximum(peaks, (bits << 32 | reading.peak_ids.astype(np.int64) & 0xFFFFFFFF).T, out=peaks)
        for state, new in zip(states, added, strict=True):
            merge = torch.add if state.is_floating_point() else torch.maximum
            merge(state, torch.from_numpy(new).to(state.device), out=state)

    def compute(self) -> dict[str, Any]:
        """The fields of `signals`, since torchmetrics cannot return a frozen dataclass."""
        return vars(signals) if (signals := self.signals()) else {}

    def signals(self) -> Signals | None:
        """The signals of the steps in the window, if it has any."""
        step_peaks = self.step_peaks.cpu().numpy()
        slots = np.argsort(step_peaks[:, 0])[np.count_nonzero(step_peaks[:, 0] == 0) :]
        if not len(slots):
            return None
        steps, loss_scaled, changed = step_peaks[slots].T
        sums = self.layer_sums.cpu().numpy()[:, slots].T  # [5, steps, layers]
        keys = self.layer_peaks.cpu().numpy()[:, slots].T  # [LARGEST, steps, layers]
        totals, ranks = self.step_sums.cpu().numpy()[slots].T  # [_SCALARS, steps]

        counts = sums[2:]
        peaks = np.where(counts > 0, (keys >> 32).astype(np.int32).view(np.float32), np.nan)
        per_layer = dict(zip(TYPICAL + LARGEST, [*typical(sums[:2], counts[:2]), *peaks], strict=True))
        scalars = totals / np.maximum(ranks, 1)
        scalars[1] = np.sqrt(totals[1])
        scalars = np.where(ranks > 0, np.where(np.isfinite(scalars), scalars, np.inf), np.nan)
        per_step = dict(zip(("loss", "grad_norm", "learning_rate"), scalars, strict=True))
        per_step["tokens"] = (counts[0] + counts[2]).max(1, initial=0)
        per_step["loss_scaled"] = loss_scaled
        per_step["same_layers"] = np.where(changed > 0, _DEEPEST - changed, np.nan)
        return Signals(
            step=int(steps[-1]) - 1,
            steps=steps - 1,
            per_layer={name: values.astype(np.float32) for name, values in per_layer.items()},
            per_step={name: values.astype(np.float32) for name, values in per_step.items()},
            largest_ids=(keys & 0xFFFFFFFF).astype(np.int32).transpose(1, 0, 2),
        )


def _dtype(state: torch.Tensor) -> type:
    return np.float64 if state.is_floating_point() else np.int64
