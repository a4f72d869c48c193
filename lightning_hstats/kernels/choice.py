"""Choosing between the Triton kernels and the torch path, and falling back from the first to the second."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, warn
from lightning_hstats.functional.loss import token_losses
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.kernels.torch_path import Measures, TorchMeter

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
        """Whether Triton takes such values. The first time for a device and a type, that waits for a check."""
        if not self._may_fuse or not (values.is_cuda or self._forced):
            return False
        if (kind := (values.device, values.dtype)) not in self._checked:
            self._checked.add(kind)
            try:
                _compare_paths(*kind)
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
            warn(f"The Triton kernels cannot be used, so the slower torch path is: {cause}. Training goes on.")

    def token_losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the losses and log Z, both ``[batch, time]``, from ``[batch, time, vocabulary]`` logits."""
        if self.fuses(logits):
            from lightning_hstats.kernels import triton_path

            try:
                return triton_path.token_losses(logits, targets)
            except Exception as error:  # each new width is built anew
                self.fall_back(error)
        return token_losses(logits, targets)


class PassMeter:
    """Measures the blocks of one pass, and its segments if there are ``boundaries``, by the run's path."""

    def __init__(self, kernels: Kernels, boundaries: Boundaries | None) -> None:
        self._kernels, self._boundaries = kernels, boundaries
        self._chosen: TorchMeter | TritonMeter | None = None

    def add(self, states: Tensor) -> None:
        """Measure a block's ``[batch, time, width]`` states. If Triton fails at a later block, the pass is lost."""
        first = self._chosen is None
        if not isinstance(self._chosen, TorchMeter) and (not first or self._kernels.fuses(states)):
            from lightning_hstats.kernels.triton_path import TritonMeter

            try:
                self._chosen = self._chosen or TritonMeter(self._boundaries)
                return self._chosen.add(states)
            except Exception as error:
                self._kernels.fall_back(error)
                if not first:
                    raise
        if not isinstance(self._chosen, TorchMeter):
            self._chosen = TorchMeter(self._boundaries)
        self._chosen.add(states)

    def result(self) -> Measures | None:
        """Return what `add` has measured, if anything."""
        return None if self._chosen is None else self._chosen.result()


def _compare_paths(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernels, on a small input, give what the torch path gives in float64 on the host."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(f"on {device.type} tensors they need TRITON_INTERPRET=1")
    from lightning_hstats.kernels import triton_path

    with torch.device("cpu"):
        places = torch.arange(2 * 7).view(2, 7)
        values = (torch.arange(2 * 7 * 300.0).square().sin() * 4).view(2, 7, 300).to(dtype)
        boundaries = Boundaries(places % 3, places != 13, places % 7, torch.tensor([True, True, False]))
    results = []
    for meter, score, where, kind in (
        (triton_path.TritonMeter, triton_path.token_losses, device, dtype),
        (TorchMeter, token_losses, torch.device("cpu"), torch.float64),
    ):
        measuring, given = meter(Boundaries(*(each.to(where) for each in boundaries))), values.to(where, kind)
        measuring.add(given)
        norms, distances, segments = measuring.result()
        assert segments is not None
        found = [norms, distances[..., 1:], *(each[:, segments[2]] for each in segments[:2])]
        results.append([each.cpu().double() for each in (*found, *score(given, places.to(where)))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, msg="their results differ from torch's")
