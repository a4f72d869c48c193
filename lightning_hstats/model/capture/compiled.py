"""Getting a hook's message out of a compiled graph, through one opaque operator."""

import ast
import itertools
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from lightning_hstats.model.discovery.calls import Unseen
from lightning_hstats.model.discovery.sharding import gathered

_receivers: dict[int, Callable[[Any], None]] = {}
_keys = itertools.count()
_constants: list[Any] = [Unseen()]  # what has no Python literal; a message holds its index in a set


class Channel:
    """Calls ``receive`` with each message when the graph runs. Its tensors are the compiler's, and soon reused."""

    def __init__(self, receive: Callable[[Any], None], clock: Tensor) -> None:
        # A tensor, not a constant, so that blocks can share one compiled graph.
        self.key, self.clock = torch.tensor(next(_keys), device="cpu"), clock
        _receivers[int(self.key)] = receive

    def send(self, message: Any) -> None:
        """Add the message to the graph that is being traced."""
        tensors: list[Tensor] = []
        _tap(self.clock, self.key, _literal(message, tensors), tensors)

    def close(self) -> None:
        del _receivers[int(self.key)]


@torch.library.custom_op("hstats::tap", mutates_args=["clock"], tags=(torch.Tag.cudagraph_unsafe,))
def _tap(clock: Tensor, key: Tensor, form: str, tensors: list[Tensor]) -> None:
    """All taps claim to write to one ``clock``, so that a compiler neither drops nor reorders them."""
    if receive := _receivers.get(int(key.numpy())):
        receive(_filled(_parsed(form), iter(tensors)))


_parsed = lru_cache(maxsize=256)(ast.literal_eval)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remembered(value: Any) -> str:
    index = next((index for index, known in enumerate(_constants) if known is value), len(_constants))
    _constants[index : index + 1] = [value]
    return f"{{{index}}}"


def _literal(value: Any, tensors: list[Tensor]) -> str:
    """Write ``value`` as a Python literal with ``...`` for each tensor."""
    if isinstance(value, Tensor):
        tensors.append(gathered(value.detach()))
        return "..."
    if isinstance(value, (Enum, torch.dtype, torch.device)):
        return str(_remembered(value))
    if isinstance(value, Mapping):  # as pairs, since a key may have no literal either
        pairs = [f"({_literal(key, tensors)},{_literal(item, tensors)})," for key, item in value.items()]
        return "{'items':(" + "".join(pairs) + ")}"
    if isinstance(value, (list, tuple)):
        items = "".join([f"{_literal(item, tensors)}," for item in value])
        if hasattr(value, "_fields"):
            return f"{{'type':{_remembered(type(value))},'items':({items})}}"
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if value is None or type(value) in (bool, str):
        return f"{value!r}"
    if type(value) in (int, float) and has_static_value(value):
        return f"{value!r}" if value - value == 0 else str(_remembered(value))  # "inf" and "nan" are no literals
    return "{0}"


def _filled(form: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(form, set):
        return _constants[next(iter(form))]
    if isinstance(form, dict):
        items = _filled(form["items"], tensors)
        return _filled(form["type"], tensors)(*items) if "type" in form else dict(items)
    if isinstance(form, list | tuple):
        return type(form)([_filled(item, tensors) for item in form])
    return next(tensors) if form is ... else form
