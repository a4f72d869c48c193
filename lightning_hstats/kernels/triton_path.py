"""Launching the Triton kernels: one for each block, and one each for a pass's layout, segments and logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_hstats.functional.histogram import Tally
from lightning_hstats.functional.layout import IGNORED, Layout, NextTokens, Rows
from lightning_hstats.kernels import triton_source
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.kernels.torch_path import Measures
from lightning_hstats.records.jumps import BINS, BINS_PER_DECADE, LOWEST_DECADE

_STATE_TOKENS, _STATE_COLUMNS = 4, 256  # a tile: 8 values a thread, so that four sums fit in registers
_LOGIT_COLUMNS, _ROW_TOKENS, _COUNTED_VALUES = 2048, 1024, 1024


class TritonMeter:
    """As `TorchMeter`."""

    def __init__(self, boundaries: Boundaries | None) -> None:
        self._blocks: list[Tensor] = []
        self._pairs = None if boundaries is None else _pairs(boundaries)

    def add(self, states: Tensor) -> None:
        states, (rows, time, width) = _loadable(states), states.shape
        out = states.new_empty(2 if self._pairs is None else 4, rows, time, dtype=_wide(states))
        launch(
            triton_source.measure_states,
            triton.cdiv(rows * time, _STATE_TOKENS),
            *(states, out if self._pairs is None else self._pairs[0], out, rows * time, time, *states.stride()),
            WIDTH=width,
            SEGMENTS=self._pairs is not None,
            WIDE=tl.float64 if out.dtype == torch.float64 else tl.float32,
            TOKENS=_STATE_TOKENS,
            COLUMNS=min(_STATE_COLUMNS, triton.next_power_of_2(width)),
        )
        self._blocks.append(out)

    def result(self) -> Measures:
        norms, distances, *across = torch.stack(self._blocks, 1)
        if self._pairs is None:
            return Measures(norms, distances, None)
        return Measures(norms, distances, (across[0].flatten(1), across[1].flatten(1), self._pairs[1].flatten()))


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """As `functional.loss.token_losses`, for ``[batch, time, vocabulary]`` logits."""
    logits, (rows, time, vocab_size) = _loadable(logits), logits.shape
    if targets.shape != (rows, time) or not vocab_size:  # a kernel would read out of bounds
        raise ValueError(f"Logits of shape {tuple(logits.shape)} do not fit targets of shape {tuple(targets.shape)}")
    losses, log_z = (logits.new_empty(rows, time, dtype=_wide(logits)) for _ in range(2))
    launch(
        triton_source.score_logits,
        rows * time,
        *(logits, targets, losses, log_z, time, *logits.stride(), *targets.stride()),
        VOCAB_SIZE=vocab_size,
        WIDE=tl.float64 if losses.dtype == torch.float64 else tl.float32,
        COLUMNS=min(_LOGIT_COLUMNS, triton.next_power_of_2(vocab_size)),
    )
    return losses, log_z


def lay_out(rows: Rows, labels: NextTokens | None) -> Layout:
    """As `functional.layout.lay_out`."""
    ids = rows.ids.contiguous()
    given = rows.token_mask, rows.restarts, None if labels is None else labels.targets
    if any(each is not None and (each.shape, each.device) != (ids.shape, ids.device) for each in given):
        raise ValueError(f"A mask or labels do not fit ids of shape {tuple(ids.shape)}")  # it would read out of bounds
    follows, position = torch.empty_like(ids, dtype=torch.bool), torch.empty_like(ids)
    targets = None if labels is None else torch.empty_like(ids)
    tensors = ids, *given, None if labels is None else labels.marks_ignored, follows, position, targets
    launch(
        triton_source.lay_out,
        len(ids) if ids.numel() else 0,
        *(ids if each is None else each.contiguous() for each in tensors),  # the kernel does not touch what is missing
        *(ids.shape[1], int(rows.end_id or 0)),  # Triton takes no NumPy integer
        RESTARTS=rows.restarts is not None,
        ENDS=rows.end_id is not None,
        LABELS=labels is not None,
        IGNORED=IGNORED,
        TOKENS=_ROW_TOKENS,
    )
    return follows, position, targets


def count(values: Tensor, mask: Tensor | None, into: Tally) -> None:
    """As `functional.histogram.count`."""
    layers, length = values.shape
    if len(into.counts) != layers or (mask is not None and mask.shape != (length,)):  # it would go out of bounds
        raise ValueError(f"Values of shape {tuple(values.shape)} do not fit their mask or their histogram")
    launch(
        triton_source.count_values,
        layers * triton.cdiv(length, _COUNTED_VALUES),
        *(values, values if mask is None else mask.contiguous(), *into, length, *values.stride()),
        MASKED=mask is not None,
        BINS=BINS,
        PER_DECADE=BINS_PER_DECADE,
        LOWEST_DECADE=LOWEST_DECADE,
        VALUES=_COUNTED_VALUES,
    )


def _pairs(boundaries: Boundaries) -> tuple[Tensor, Tensor]:
    """Return for each place the time of the boundary that it is paired with, and whether there is one."""
    ids, token_mask, position, table = (each.contiguous() for each in boundaries)
    before, paired = torch.empty_like(ids, dtype=torch.int32), torch.empty_like(token_mask)
    arguments = ids, token_mask, position, table, before, paired, ids.shape[1], len(table) - 1
    launch(triton_source.pair_boundaries, len(ids) if ids.numel() else 0, *arguments, TOKENS=_ROW_TOKENS)
    return before, paired


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Queue a kernel on its first argument's device, which need not be the current one."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants)


def _loadable(values: Tensor) -> Tensor:
    """Older cards cannot convert 8-bit floats in a kernel."""
    return values if values.dtype.itemsize > 1 else values.float()


def _wide(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)
