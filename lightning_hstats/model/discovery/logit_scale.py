"""What a model may do to its head's output, for a readout that has to do it too."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tree import unwrapped

_FACTOR = re.compile(r"^(logits?_scal(e|ing)|(lm_head|output)_multiplier)$")
_CAP = re.compile(r"^(final_|output_)?logits?_soft_?cap(ping)?$")


_LOGITS = object()  # their place among the arguments of an `Operation`


@dataclass(frozen=True, eq=False)
class Operation:
    """A call that the model has made on its logits, to be repeated on others."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any], logits: Tensor) -> "Operation":
        marked = {name: _LOGITS if value is logits else value for name, value in kwargs.items()}
        return cls(function, tuple(_LOGITS if value is logits else value for value in args), marked)

    @property
    def tensors(self) -> list[Tensor]:
        """Its other tensors."""
        return list(tensors_in((self.args, self.kwargs)).values())

    def __call__(self, logits: Tensor) -> Tensor:
        kwargs = {name: logits if value is _LOGITS else value for name, value in self.kwargs.items()}
        result = self.function(*(logits if value is _LOGITS else value for value in self.args), **kwargs)
        return logits if result is None else result


class LogitScale(NamedTuple):
    """A factor on the head's output and then a soft cap, or else the operations that the model was seen to apply."""

    factor: float = 1.0
    cap: float | None = None
    operations: tuple[Operation, ...] = ()

    def apply(self, logits: Tensor) -> Tensor:
        if self.operations:  # they may work in place
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        for operation in self.operations:
            logits = operation(logits)
        if self.factor != 1:
            logits = logits * self.factor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def possible_scales(parts: Parts) -> list[LogitScale]:
    """Return the scales that the model's settings suggest, and last none. They are guesses until they are verified."""
    if parts.readout_fn is not None:
        return [LogitScale()]
    settings: dict[str, Any] = {}
    for path in parts.callers:
        module = unwrapped(parts.modules[path])
        config: Any = getattr(module, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        settings |= vars(module) | getattr(config, "__dict__", {})
    numbers = {name: value for name, value in settings.items() if type(value) in (int, float) and value > 0}
    given = [value for name, value in numbers.items() if _FACTOR.match(name)]
    cap = next((value for name, value in numbers.items() if _CAP.match(name)), None)
    factors = [*given, *(1 / value for value in given), 1.0]  # some models multiply by theirs, and some divide
    return list(dict.fromkeys([*(LogitScale(factor, cap) for factor in factors), LogitScale()]))
