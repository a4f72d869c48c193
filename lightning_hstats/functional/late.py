"""Doing small work for many passes at once, when a monitor first reads the result for one of them.

On a few values, an operator costs as much as on a few thousand. The built-in monitors read passes only when they
report, so by then each operator can serve all passes since the last report.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

T = TypeVar("T")
Inputs = tuple[Tensor | None, ...]  # of one pass. Nothing may change them
Work = Callable[..., Mapping[str, Tensor]]  # takes inputs with or without a first dimension of passes

_MOST_VALUES = 2**20  # that wait in one group


class _Group:
    def __init__(self, work: Work) -> None:
        self._work = work
        self.inputs: list[Inputs] = []  # until the work is done
        self.values = 0
        self._results: dict[str, tuple[Tensor, ...]] = {}

    def results(self) -> dict[str, tuple[Tensor, ...]]:
        if len(self.inputs) == 1:
            self._results = {name: (value,) for name, value in self._work(*self.inputs[0]).items()}
        elif self.inputs:
            stacked = [None if each[0] is None else torch.stack(each) for each in zip(*self.inputs, strict=True)]
            self._results = {name: value.unbind() for name, value in self._work(*stacked).items()}
        self.inputs = []
        return self._results


class Late:
    """One pass's results by name, of work that may not have been done yet."""

    def __init__(self, group: _Group, place: int) -> None:
        self._group, self._place = group, place

    def __getitem__(self, name: str) -> Tensor:
        return self._group.results()[name][self._place]

    def __reduce__(self) -> Any:
        """A copy or a pickle is a plain dict, without the other passes."""
        return dict, ({name: self[name].clone() for name in self._group.results()},)


class LateWork:
    """Groups the passes that can be worked on together. Work whose results nobody keeps is never done."""

    def __init__(self) -> None:
        self._groups: WeakValueDictionary[Hashable, _Group] = WeakValueDictionary()

    def add(self, kind: Hashable, work: Work, inputs: Inputs, values: int) -> Late:
        """Passes of one ``kind`` must have the same work, and inputs of one shape that hold about ``values`` in all."""
        group = self._groups.get(kind)
        if group is not None and group.values + values > _MOST_VALUES:
            group.results()
        if group is None or not group.inputs:
            group = self._groups[kind] = _Group(work)
        group.inputs.append(inputs)
        group.values += values
        return Late(group, len(group.inputs) - 1)

    def close_groups(self) -> None:
        """Keep the passes to come out of the work of those so far."""
        self._groups.clear()


def late_field(name: str) -> Any:
    """In a subclass of a frozen dataclass, a field that its `Late` gives. Make instances with `with_late_fields`."""
    return cached_property(lambda owner: owner.late[name])


def with_late_fields(kind: type[T], late: Late, fields: Mapping[str, Any]) -> T:
    """Return an instance that has all other ``fields``."""
    instance = object.__new__(kind)
    vars(instance).update(fields, late=late)
    return instance
