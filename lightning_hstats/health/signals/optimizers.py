"""What optimizers hold: their learning rate, and whether they have state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def learning_rate(optimizer: Optimizer) -> float | Tensor | None:
    """Return the largest rate among an optimizer's groups; or the first tensor, since comparing those would wait."""
    rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
    tensors = [rate for rate in rates if isinstance(rate, Tensor)]
    return tensors[0] if tensors else max(rates, default=None)


def optimizer_facts(optimizers: Iterable[Optimizer]) -> dict[str, Any]:
    """Return how many optimizers hold state from earlier steps, and the last one's rate. It may wait for the device."""
    with_state, rate = 0, None
    for optimizer in optimizers:
        # Some optimizers fill their state at once, and then their step count tells.
        counts = (entry.get("step", 1) for entry in optimizer.state.values() if isinstance(entry, Mapping) and entry)
        with_state += any(not isinstance(count, Tensor | int) or float(count) > 0 for count in counts)
        rate = learning_rate(optimizer)
    return {"with_state": with_state, "rate": math.nan if rate is None else float(rate)}
