"""Cutting a padding-free call, whose offsets say where its documents start, down to the probe's tokens."""

import re
from itertools import pairwise
from typing import Any

from torch import Tensor

from lightning_hstats.model.discovery.nested import last_name, leaves, rebuilt, with_tensors
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.template import Template

_OFFSETS, _LONGEST = re.compile(r"^cu_?seq"), re.compile(r"^max_(seq_?)?len(gth)?(_[qk])?$")


def start_of_packed(template: Template, source: str, unit: int) -> ProbeBatch | None:
    """Return the start of a single packed row as a whole call, unless another argument could point past it.

    Args:
        unit: The length must be a multiple of it.
    """
    arguments = leaves(template.call.arguments)
    offsets = [name for name in template.unknown if _OFFSETS.search(last_name(name))]
    longest = [name for name in template.unknown if _LONGEST.search(name)]
    if template.rows != 1 or not offsets or {*offsets, *longest} != set(template.unknown):
        return None
    starts = arguments[offsets[0]].tolist() if _are_offsets(arguments[offsets[0]], template.time) else None
    if starts is None or any(not isinstance(arguments[n], Tensor) or arguments[n].tolist() != starts for n in offsets):
        return None
    whole = ProbeBatch(template.layout, template.per_row())
    part = whole.sliced(*whole.default_part(unit))
    length = part.tokens.ids.shape[1]
    starts = [*(start for start in starts if start < length), length]
    call = template.filled(part.tokens, part.arguments, labels=True)
    cut = with_tensors(call.arguments, lambda name, tensor: tensor.new_tensor(starts) if name in offsets else tensor)
    most = max(end - start for start, end in pairwise(starts))

    def with_longest(name: str, value: Any) -> Any:
        if name not in longest:
            return value
        return value.new_tensor(most) if isinstance(value, Tensor) else most

    return ProbeBatch(part.tokens, rebuilt(cut, with_longest), source, replays_whole_call=True)


def _are_offsets(value: Any, tokens: int) -> bool:
    if not isinstance(value, Tensor) or value.ndim != 1 or value.is_floating_point() or len(value) < 2:
        return False
    return int(value[0]) == 0 and int(value[-1]) == tokens and bool((value.diff() >= 0).all())
