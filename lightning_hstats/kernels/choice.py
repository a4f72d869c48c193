"""Choosing between the Triton kernels and the torch path, and falling back from the first to the second."""

import os
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.functional import histogram, layout
from lightning_hstats.functional.loss import token_losses
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.kernels.torch_path import Measures, TorchMeter
from lightning_hstats.torch_private import awaited, is_plain

if TYPE_CHECKING:  # only CUDA builds of torch bring Triton
    from lightning_hstats.kernels.triton_path import TritonMeter

VARIABLE = "HSTATS_KERNELS"


class Kernels:
    """The path of one run: Triton for CUDA tensors and torch for all others, unless `HSTATS_KERNELS` names one."""

    def __init__(self) -> None:
        self._forced = os.environ.get(VARIABLE, "").strip().lower()
        if self._forced not in ("", "torch", "triton"):
            raise SetupError(f"{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to 'torch' or 'triton', or unset it.")
        self._may_fuse = self._forced == "triton" or (not self._forced and find_spec("triton") is not None)
        self._checked: set[tuple[torch.device, torch.dtype]] = set()

    @property
    def name(self) -> str:
        """The path that has been taken so far."""
        return "triton" if self._may_fuse and self._checked else "torch"

    def fuses(self, values: Tensor) -> bool:
        """Whether Triton takes such values: a kernel reads by address, so only those of a plain tensor.

        The first time for a device and a type, that waits for a check.
        """
        if not self._may_fuse or not (values.is_cuda or self._forced) or not is_plain(values):
            return False
        if (kind := (values.device, values.dtype)) not in self._checked:
            self._checked.add(kind)
            try:
                from lightning_hstats.kernels.self_check import compare_paths

                compare_paths(*kind)
            except Exception as error:
                self.fall_back(error)
        return self._may_fuse

    def fall_back(self, error: Exception) -> None:
        """Use the torch path from now on, and say so. A full device is no fault of the kernels."""
        if isinstance(error, torch.OutOfMemoryError):
            raise error
        if self._may_fuse:
            self._may_fuse = False
            cause = f"{type(error).__name__}: {error!s:.300}".rstrip(". ")
            warn(f"The Triton kernels cannot be used: {cause}. Training continues on the slower torch path.")

    def token_losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the losses and log Z, both ``[batch, time]``, from ``[batch, time, vocabulary]`` logits."""
        logits, targets = awaited(logits), awaited(targets)
        if self.fuses(logits) and is_plain(targets):
            from lightning_hstats.kernels import triton_path

            try:
                return triton_path.token_losses(logits, targets)
            except Exception as error:  # each new width is built anew
                self.fall_back(error)
        return token_losses(logits, targets)

    def lay_out(self, rows: layout.Rows, labels: layout.NextTokens | None) -> layout.Layout:
        """As `functional.layout.lay_out`."""
        if rows.ids.ndim == 2 and self._is_trusted_with(rows.ids, rows.token_mask, rows.restarts, *(labels or ())):
            from lightning_hstats.kernels import triton_path

            try:
                return triton_path.lay_out(rows, labels)
            except Exception as error:
                self.fall_back(error)
        return layout.lay_out(rows, labels)

    def count(self, values: Tensor, mask: Tensor | None, into: histogram.Tally) -> None:
        """As `functional.histogram.count`."""
        if self._is_trusted_with(values, mask, *into):
            from lightning_hstats.kernels import triton_path

            try:
                return triton_path.count(values, mask, into)
            except Exception as error:
                self.fall_back(error)
        return histogram.count(values, mask, into)

    def _is_trusted_with(self, first: Tensor, *others: Tensor | None) -> bool:
        """Whether all are plain, and on one device on which `fuses` has checked the kernels. It never waits."""
        if not self._may_fuse or all(device != first.device for device, _ in self._checked):
            return False
        return all(is_plain(each) and each.device == first.device for each in (first, *others) if each is not None)


class PassMeter:
    """Measures the blocks of one pass, and its segments if there are ``boundaries``, by the run's path.

    Blocks may differ in their device, as under ``device_map="auto"``, and in the path that their states can take.
    """

    def __init__(self, kernels: Kernels, boundaries: Boundaries | None) -> None:
        self._kernels, self._boundaries = kernels, boundaries
        self._meters: list[TorchMeter | TritonMeter] = []  # each for some blocks in a row
        self._kind: tuple[torch.device, bool] | None = None  # of the last: its device, and whether it is Triton's

    def add(self, states: Tensor) -> None:
        """Measure a block's ``[batch, time, width]`` states. If Triton fails at a later block, the pass is lost."""
        if self._kind == (states.device, False) and type(states) is Tensor:  # as the block before it
            self._meters[-1].add(states)
            return
        states, is_first = awaited(states), not self._meters
        fuses = self._kernels.fuses(states) and all(map(is_plain, self._boundaries or ()))
        if fuses:
            try:
                self._meter_for(states.device, fuses=True).add(states)
                return
            except Exception as error:
                self._kernels.fall_back(error)
                if not is_first:
                    raise
                self._meters.clear()
        self._meter_for(states.device, fuses=False).add(states)

    def _meter_for(self, device: torch.device, *, fuses: bool) -> "TorchMeter | TritonMeter":
        if self._kind != (device, fuses):
            boundaries = self._boundaries and Boundaries(*(each.to(device) for each in self._boundaries))
            if fuses:
                from lightning_hstats.kernels.triton_path import TritonMeter

                self._meters.append(TritonMeter(boundaries))
            else:
                self._meters.append(TorchMeter(boundaries))
            self._kind = device, fuses
        return self._meters[-1]

    @property
    def unmeasured(self) -> list[Tensor]:
        """As `TorchMeter.unmeasured`."""
        return self._meters[0].unmeasured if len(self._meters) == 1 and isinstance(self._meters[0], TorchMeter) else []

    def result(self) -> Measures | None:
        """Return what `add` has measured, if anything, on the first block's device."""
        results = [meter.result() for meter in self._meters]
        if len(results) < 2:
            return results[0] if results else None
        first = results[0]

        def joined(parts: Iterable[Tensor]) -> Tensor:
            return torch.cat([part.to(first.norms) for part in parts])

        segments = None
        found = [each.segments for each in results if each.segments is not None]
        # The host picks out the pairs that exist, and so has other columns than an accelerator.
        if first.segments is not None and all(each[2].shape == first.segments[2].shape for each in found):
            segments = joined(each[0] for each in found), joined(each[1] for each in found), first.segments[2]
        return Measures(joined(each.norms for each in results), joined(each.distances for each in results), segments)
