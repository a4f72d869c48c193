"""Laying out many small passes at once, when a monitor first reads one of them.

A layout takes a few dozen operators, however few tokens it has. The built-in monitors read passes only when they
report, so by then these operators can serve all passes since the last report.
"""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_hstats.model.discovery.tokens import TokenLayout

Inputs = tuple[Tensor | None, ...]  # of one pass, its ids first. Nothing may change them
LayOut = Callable[..., TokenLayout]  # takes inputs with or without a first dimension of passes, and gives targets

_MOST_PASSES = 64


class LateLayouts:
    """Groups the passes that can be laid out together."""

    def __init__(self) -> None:
        self._groups: WeakValueDictionary[Hashable, _Group] = WeakValueDictionary()

    def add(self, kind: Hashable, inputs: Inputs, lay_out: LayOut) -> TokenLayout:
        """Return what ``lay_out`` will make of ``inputs``. Passes of one ``kind`` must have inputs of one shape."""
        group = self._groups.get(kind)
        if group is None or not 0 < len(group.inputs) < _MOST_PASSES:
            group = self._groups[kind] = _Group(lay_out)
        layout = object.__new__(_LateLayout)
        vars(layout).update(ids=inputs[0], waits_in=(group, len(group.inputs)))
        group.inputs.append(inputs)
        return layout


class _Group:
    def __init__(self, lay_out: LayOut) -> None:
        self._lay_out = lay_out
        self.inputs: list[Inputs] = []  # until they have been laid out
        self._fields: dict[str, tuple[Tensor, ...]] = {}

    def fields_of(self, index: int) -> dict[str, Tensor]:
        if len(self.inputs) == 1:
            self._fields = {name: (value,) for name, value in vars(self._lay_out(*self.inputs[0])).items()}
        elif self.inputs:
            stacked = [None if each[0] is None else torch.stack(each) for each in zip(*self.inputs, strict=True)]
            layout = self._lay_out(*stacked)
            self._fields = {name: value.unbind() for name, value in vars(layout).items() if name != "ids"}
        self.inputs = []
        return {name: values[index] for name, values in self._fields.items()}


class _LateLayout(TokenLayout):
    """It gets its other fields when more than its ids is first read."""

    @property
    def has_targets(self) -> bool:
        return "waits_in" in vars(self) or self.targets is not None

    def __getattr__(self, name: str) -> Any:
        known = vars(self)
        if name not in self.__dataclass_fields__ or "waits_in" not in known:
            raise AttributeError(name)
        group, index = known["waits_in"]
        known.update(group.fields_of(index))
        del known["waits_in"]
        return known[name]
