"""Comparing the Triton kernels with the torch path, on the device that is to run them."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_hstats.functional import histogram, layout
from lightning_hstats.functional.loss import token_losses
from lightning_hstats.kernels import triton_path
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.kernels.torch_path import TorchMeter


def compare_paths(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernels, on a small input, give what the torch path gives in float64 on the host."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError(f"on {device.type} tensors they need TRITON_INTERPRET=1")
    places = torch.arange(2 * 7, device="cpu").view(2, 7)
    values = (torch.arange(2 * 7 * 300.0, device="cpu").square().sin() * 4).view(2, 7, 300).to(dtype)
    given, exact, on_device = values.to(device), values.double(), places.to(device)
    fused = [
        *_measured(triton_path.TritonMeter, given, on_device),
        *triton_path.token_losses(given, on_device),
        *_laid_out(triton_path.lay_out, on_device),
        *_counted(triton_path.count, on_device),
    ]
    plain = [
        *_measured(TorchMeter, exact, places),
        *token_losses(exact, places),
        *_laid_out(layout.lay_out, places),
        *_counted(histogram.count, places),
    ]
    torch.testing.assert_close(
        [each.cpu().double() for each in fused],
        [each.double() for each in plain],
        rtol=1e-4,
        atol=1e-4,
        msg="their results differ from torch's",
    )


def _measured(kind: type[TorchMeter | triton_path.TritonMeter], states: Tensor, places: Tensor) -> list[Tensor]:
    table = torch.tensor([True, True, False], device=places.device)
    meter = kind(Boundaries(places % 3, places != 13, places % 7, table))
    meter.add(states)
    norms, distances, segments = meter.result()
    assert segments is not None
    return [norms, distances[..., 1:], *(each[:, segments[2]] for each in segments[:2])]


def _laid_out(lay_out: Callable[..., layout.Layout], places: Tensor) -> list[Tensor]:
    rows = layout.Rows(places % 5, places % 11 != 0, restarts=places == 2, end_id=4)
    found = lay_out(rows, layout.NextTokens((places + 1) % 5, places.new_zeros((), dtype=torch.bool)))
    return [each for each in found if each is not None]


def _counted(count: Callable[..., None], places: Tensor) -> histogram.Tally:
    total = places.new_zeros(2, dtype=torch.float64)
    tally = histogram.Tally(places.new_zeros(2, histogram.COLUMNS), total, total.clone())
    values = (places % 4).float() * 1.5 / (places != 9)  # zeros, equal values and an infinity
    count(values, places[0] != 5, tally)
    return tally
