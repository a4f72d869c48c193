"""The batch of a loop that does not report it: the model's arguments, and what only the loop itself knows."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.discovery import targets
from lightning_hstats.model.discovery.calls import Forward
from lightning_hstats.model.discovery.nested import last_name, tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.row_fields import SOURCE_NAMES, fields_in
from lightning_hstats.model.discovery.tokens import LABEL_NAMES, could_be_ids, find_ids

_MOST_ITEMS = 32  # of a batch; a longer container is a data set


class LoopBatch(NamedTuple):
    batch: dict[str, Any]
    has_labels: bool  # or sources, which the model's own call does not show


class _Place(NamedTuple):
    caller: int
    variable: str
    name: str  # dotted, if the variable is a container


class LoopBatches:
    """Looks for labels among the variables of the code that calls the model, by whether they line up with the ids.

    Sources and row ids are taken from the container among those variables that holds the ids.

    It waits for the device once for each line of code from which the model is called.
    """

    def __init__(self, parts: Parts) -> None:
        self._forwards = [Forward(parts.modules[path]) for path in parts.callers]
        self._places: dict[Any, _Place | None] = {}
        self._containers: dict[Any, dict[_Place, Any]] = {}  # by line; each with a weak reference to its last ids

    def read(self, event: Event) -> LoopBatch:
        """Return the batch of the call that an "enter" or "embed" event begins."""
        if event.kind == "embed":
            arguments = {"input_ids": event.taken.clone() if event.borrowed else event.taken}
        else:
            call = self._forwards[event.site].call(*event.taken)
            arguments = (call.copied() if event.borrowed else call).arguments
        tensors = tensors_in(arguments)
        ids = tensors.get(find_ids(tensors) or "")
        if ids is None:
            return LoopBatch(arguments, False)
        callers = torch_private.users_frames()
        line = tuple((frame.f_code, frame.f_lineno) for frame in callers)
        labels, fields = self._labels(tensors, ids, callers, line), self._fields(ids, callers, line)
        batch = fields | arguments | labels
        return LoopBatch(batch, bool(labels) or any(name in batch for name in SOURCE_NAMES))

    def _fields(self, ids: Tensor, callers: list[Any], line: Any) -> dict[str, Any]:
        if line not in self._containers:
            self._containers[line] = {place: lambda: None for place in _find_containers(callers, ids)}
        places = self._containers[line]
        for place, last in list(places.items()):
            value = torch_private.variables(callers[place.caller]).get(place.variable)
            tensor, fields = _tensors(place.variable, value).get(place.name), fields_in(value)
            if tensor is None or not fields:
                continue
            # One that has not changed may be a look at the first batch, from before the loop.
            if tensor is not last() or tensor.data_ptr() == ids.data_ptr() or _holds(tensor, ids):
                places[place] = weakref.ref(tensor)
                return fields
            del places[place]
        return {}

    def _labels(self, arguments: dict[str, Tensor], ids: Tensor, callers: list[Any], line: Any) -> dict[str, Tensor]:
        if len(targets.label_candidates(arguments, ids, time_first=False)) > 1:
            return {}
        if line not in self._places:
            self._places[line] = _find_labels(callers, ids)
        if (place := self._places[line]) is None:
            return {}
        value = torch_private.variables(callers[place.caller]).get(place.variable)
        labels = _tensors(place.variable, value).get(place.name)
        return {} if labels is None else {f"loop.{place.name}": labels}


def _find_labels(callers: list[Any], ids: Tensor) -> _Place | None:
    """Labels that mark what they ignore come first, since they may have been cut from a longer text that fits too."""
    ranked = []
    for caller, frame in enumerate(callers):
        for variable, value in torch_private.variables(frame).items():
            for name, labels in targets.label_candidates(_tensors(variable, value), ids, time_first=False).items():
                if labels is not ids and not labels.is_meta and targets.are_labels_of(ids, labels):
                    is_ids = labels.shape == ids.shape and labels.to(ids).equal(ids)
                    is_named = last_name(name) in LABEL_NAMES
                    if is_named or not is_ids:
                        ranked.append((not (labels < 0).any(), is_ids, not is_named, _Place(caller, variable, name)))
    return min(ranked)[-1] if ranked else None


def _find_containers(callers: list[Any], ids: Tensor) -> Iterator[_Place]:
    for caller, frame in enumerate(callers):
        for variable, value in torch_private.variables(frame).items():
            for name, tensor in _tensors(variable, value).items():
                if tensor is not value and _holds(tensor, ids):
                    yield _Place(caller, variable, name)


def _holds(tensor: Tensor, ids: Tensor) -> bool:
    """Waits for the device."""
    if not could_be_ids(tensor) or tensor.is_meta or len(tensor) != len(ids):
        return False
    return tensor[:, : ids.shape[1]].to(ids).equal(ids)


def _tensors(variable: str, value: Any) -> dict[str, Tensor]:
    items = {variable: value}
    if issubclass(type(value), Mapping | list | tuple) and len(value) <= _MOST_ITEMS:
        pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
        items = {f"{variable}.{key}": item for key, item in pairs}
    elif is_dataclass(type(value)):
        items = {f"{variable}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    return {name: item for name, item in items.items() if type(item) is Tensor}
