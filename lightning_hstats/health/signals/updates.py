"""What a step's updates meet in each block: its own learning rate, and whether its weights are still finite."""

import math
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_hstats.functional.grouped_squares import Place
from lightning_hstats.health.signals.collector import FinishedOnHost
from lightning_hstats.health.signals.weights import Weights
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.records.base import Array


class Updates:
    """Measures `builtin.OF_UPDATES`, without waiting for the device."""

    def __init__(self, model: Parts, weights: Weights) -> None:
        self._model, self._weights = model, weights
        # By optimizer and the sizes of its groups: for each block, the largest part that one group holds, and which.
        self._main_groups: dict[int, tuple[list[int], dict[int, tuple[int, int]]]] = {}
        self._rates: dict[int, tuple[int, Any]] = {}  # by block: how many of its values have that rate, and the rate
        self._norms: tuple[Tensor, list[Place]] | None = None
        self._has_updated = False  # in this step

    def before_update(self, optimizer: Optimizer, rate_scale: Any, *, is_late: bool) -> None:
        """Take in an update whose rates recovery multiplies by ``rate_scale``. A late one has changed the weights."""
        if not self._has_updated and not is_late:  # an update with NaN gradients leaves no weight finite
            self._norms = self._weights.norms_before_update()
        self._has_updated = True
        rates = [None if group.get("lr") is None else group["lr"] * rate_scale for group in optimizer.param_groups]
        for block, (size, group) in self._main_groups_of(optimizer).items():
            if rates[group] is not None and size > self._rates.get(block, (0,))[0]:
                self._rates[block] = size, rates[group]

    def take(self) -> dict[str, Any]:
        """Return the step's values by name, and start the next step."""
        rates = [self._rates.get(block, (0, math.nan))[1] for block in range(len(self._model.blocks))]
        values = {"block_learning_rate": _stacked(rates)}
        if self._norms is not None:
            norms, places = self._norms
            values["norms_of_pieces"] = FinishedOnHost(norms, partial(_broken, places, len(self._model.blocks)))
        self._rates, self._norms, self._has_updated = {}, None, False
        return values

    def _main_groups_of(self, optimizer: Optimizer) -> dict[int, tuple[int, int]]:
        lengths = [len(group["params"]) for group in optimizer.param_groups]
        if self._main_groups.get(id(optimizer), (None,))[0] != lengths:
            group_of = {id(p): index for index, group in enumerate(optimizer.param_groups) for p in group["params"]}
            main: dict[int, tuple[int, int]] = {}
            for block, path in enumerate(self._model.blocks):
                sizes: Counter[int] = Counter()
                for parameter in self._model.modules[path].parameters():
                    if id(parameter) in group_of and not is_lazy(parameter):
                        sizes[group_of[id(parameter)]] += parameter.numel()
                for group, size in sizes.most_common(1):
                    main[block] = size, group
            self._main_groups[id(optimizer)] = lengths, main
        return self._main_groups[id(optimizer)][1]


def _broken(places: list[Place], blocks: int, norms: Array) -> dict[str, Any]:
    broken = np.zeros(blocks + 1)
    for index in np.flatnonzero(~np.isfinite(norms)):
        broken[places[index].group] = 1
    return {"broken_weights": broken[:-1], "broken_outer_weights": broken[-1]}


def _stacked(rates: list[Any]) -> Any:
    like = next((rate for rate in rates if isinstance(rate, Tensor)), None)
    if like is None:
        return rates
    return torch.stack(
        [rate.to(like).reshape(()) if isinstance(rate, Tensor) else like.new_full((), rate) for rate in rates]
    )
