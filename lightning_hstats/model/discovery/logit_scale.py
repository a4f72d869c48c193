"""What a model may do to its head's output, for a readout that has to do it too."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tree import unwrapped

_FACTOR = re.compile(r"^(logits?_scal(e|ing)|(lm_head|output)_multiplier)$")
_CAP = re.compile(r"^(final_|output_)?logits?_soft_?cap(ping)?$")


class LogitScale(NamedTuple):
    """A factor on the head's output, and then a soft cap."""

    factor: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        if self.factor != 1:
            logits = logits * self.factor
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def possible_scales(parts: Parts) -> list[LogitScale]:
    """Return the scales that the model's settings suggest, and last none. They are guesses until they are verified."""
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
