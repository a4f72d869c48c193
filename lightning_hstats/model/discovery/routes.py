"""Following a tensor through eager code, as the head's output on its way to the loss.

Values cannot show whether the model changes it there: a cap does nothing to small logits, and a bias starts at zero.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hstats import torch_private
from lightning_hstats.model.discovery.logit_scale import LogitScale, Operation

# Functions that take logits. If a model calls several, the first in this list is taken for its loss.
_SOFTMAXES = ("cross_entropy", "log_softmax", "logsumexp", "softmax")
_REORDERS = {"transpose", "permute", "movedim", "swapaxes", "t", "__get__"}  # the last is `.T` or `.mT`
_SLICES = {"__getitem__", "narrow"}
_MOVES = {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "dropout"),
    *("to", "type", "type_as", "float", "double", "bfloat16", "half", "split", "chunk", "unbind", "index_select"),
    *_REORDERS,
    *_SLICES,
}


@dataclass(frozen=True)
class _Origin:
    """How a tensor was made from the route's start."""

    width: int  # of one token's values
    is_changed: bool = False
    source: Tensor | None = None  # what it is a moved copy of; None if its values are new
    is_reordered: bool = False
    operations: tuple[Operation, ...] | None = ()  # those that changed values; None if they cannot be repeated


class Route(TorchFunctionMode):
    """While it is open, notes what is computed from ``start``, which has each token's values in its last dimension."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self._start, self._version, self._shape = start, torch_private.version(start), start.shape
        self._origins: Any = WeakIdKeyDictionary({start: _Origin(start.shape[-1])})
        self._latest: Callable[[], Tensor | None] = lambda: None  # the last changed tensor that is shaped like logits
        self._softmax = len(_SOFTMAXES)
        self._end: _Origin | None = None

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._note(func, args, kwargs or {}, result)
        return result

    @property
    def has_end(self) -> bool:
        """Whether it has reached a softmax, or the tensor that `end_at_output` has found."""
        return self._end is not None

    def end_at_output(self) -> None:
        """For a call that has returned no loss: without a softmax, the route ends at what the call has kept."""
        if self._end is None:
            latest = self._latest()
            self._end = _Origin(self._shape[-1]) if latest is None else self._origin_of(latest)

    def has_changed(self, tensor: Tensor) -> bool:
        return tensor in self._origins and self._origins[tensor].is_changed

    @property
    def is_changed(self) -> bool:
        """Whether the values at its end are other than those at its start."""
        return self._latest() is not None if self._end is None else self._end.is_changed

    @property
    def scale(self) -> LogitScale | None:
        """What does the same to another pass's logits, if anything can."""
        operations = None if self._end is None else self._end.operations
        return None if operations is None else LogitScale(operations=operations)

    def logits(self) -> Tensor | None:
        """Return the values at its end, laid out like its start; None if they are not known for every token."""
        end = self._end
        if end is None or not end.is_changed:
            return None if end is None else self._start
        source = end.source
        if source is not None and not end.is_reordered and source.numel() == self._shape[:-1].numel() * end.width:
            return source if source.ndim == len(self._shape) else source.reshape(*self._shape[:-1], end.width)
        is_intact = torch_private.version(self._start) == self._version
        return self.scale.apply(self._start.detach()) if self.scale is not None and is_intact else None

    def _origin_of(self, tensor: Tensor) -> _Origin:
        origin: _Origin = self._origins[tensor]
        return replace(origin, source=tensor) if origin.is_changed and origin.source is None else origin

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        followed = next((each for each in tensors if each in self._origins), None)
        name = getattr(func, "__name__", "")
        if followed is None or name == "detach":
            return
        origin = self._origin_of(followed)
        if name in _SOFTMAXES:
            if _SOFTMAXES.index(name) < self._softmax:
                self._softmax, self._end = _SOFTMAXES.index(name), origin
            return
        result = args[0] if name == "__setitem__" else result
        for made in result if isinstance(result, list | tuple) else [result]:
            if not isinstance(made, Tensor) or not made.is_floating_point() or not made.ndim:
                continue
            if name not in _MOVES or (name in _SLICES and origin.width not in made.shape):
                self._note_change(made, origin, Operation.of(func, args, kwargs, followed))
            elif followed is tensors[0] and made is not followed:
                is_reordered = origin.is_reordered or (name in _REORDERS and not origin.is_changed)
                self._origins[made] = replace(origin, is_reordered=is_reordered)

    def _note_change(self, made: Tensor, origin: _Origin, operation: Operation) -> None:
        if not self._shape[-1] // 2 < made.shape[-1] <= self._shape[-1] and not origin.is_reordered:
            return  # a reduction, such as each token's largest logit
        is_by_token = all(type(each) is nn.Parameter and each.ndim < 2 for each in operation.tensors)
        operations = (*origin.operations, operation) if origin.operations is not None and is_by_token else None
        self._origins[made] = _Origin(made.shape[-1], True, None, origin.is_reordered, operations)
        if made.shape[:-1] == self._shape[:-1]:
            self._latest = weakref.ref(made)


class Routes:
    """Follows one tensor at a time. Hooks open and close its routes, so other modes may lie above them."""

    def __init__(self) -> None:
        self._open: Route | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def follow(self, start: Tensor) -> Route:
        self.close()
        self._open = route = Route(start)
        route.__enter__()  # type: ignore[no-untyped-call]
        return route

    def close(self) -> Route | None:
        """Close the open route, if there is one, and return it."""
        route, self._open = self._open, None
        if route is not None:
            torch_private.leave_function_mode(route)
        return route
