"""Random numbers for an extra pass: the same each time, and none that training or another thread would have drawn.

A data loader's thread may draw from a global generator during the pass, so none is reseeded or rewound as a precaution.
Python's and NumPy's functions are sent to private generators, on this thread only. Torch's generators are borrowed
when the pass first uses them, and most passes never do.
"""

import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from inspect import unwrap
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lightning_hstats import torch_private
from lightning_hstats.process_wide import shared
from lightning_hstats.wrapping import Wrapper

_TORCH = (torch, torch.random, torch.cuda)
_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all")
# The functions that use a global generator, by a module and the name that they have there, as (library, function).
_places: dict[tuple[ModuleType, str], tuple[str, str]] = {
    **{(random, name): ("python", name) for name in random.__all__ if hasattr(random.Random, name)},
    **{(np.random, name): ("numpy", name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)},
    **{(each, name): ("torch", name) for each in _TORCH for name in _SEEDING if hasattr(each, name)},
}
_FUNCTIONS = {id(getattr(*place)): function for place, function in _places.items()}


class OwnRandomness(ExitStack):
    """Enter it around a pass, and call `before_operator` for each of the pass's operators that may draw.

    Args:
        devices: The model's. Seeding torch changes the generators of all of them.
    """

    def __init__(self, devices: Collection[torch.device]) -> None:
        super().__init__()
        self._devices = {torch.device("cpu"), *devices}
        self._borrowed: set[torch.device] = set()

    def __enter__(self) -> "OwnRandomness":
        _find_imported_names(len(sys.modules), len(vars(sys.modules["__main__"])))
        self.enter_context(_redirecting())
        self.callback(setattr, _thread, "randomness", _thread.randomness)
        _thread.randomness = self
        return self

    def before_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for device in torch_private.devices_drawn_from(operator, args, kwargs):
            self._borrow(device)

    @cached_property
    def _generators(self) -> dict[str, Any]:
        return {"python": random.Random(0), "numpy": np.random.RandomState(0)}

    def call(self, library: str, function: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a library's ``original`` function."""
        if library != "torch":
            return getattr(self._generators[library], function)(*args, **kwargs)
        for device in self._devices:
            self._borrow(device)
        return original(*args, **kwargs)

    def _borrow(self, device: torch.device) -> None:
        if device.type == "cpu":
            device = torch.device("cpu")
        elif device.type != "meta" and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        if device.type != "meta" and device not in self._borrowed:
            self._borrowed.add(device)
            self.enter_context(_seeded(device))


class _Thread(threading.local):
    randomness: OwnRandomness | None = None  # of the pass that this thread is running


_thread = _Thread()


@shared
@contextmanager
def _redirecting() -> Iterator[None]:
    """Put stand-ins at all `_places`."""
    replaced = []
    for (module, name), (library, function) in list(_places.items()):
        original = vars(module).get(name)
        if getattr(original, "__name__", None) == function:  # unless the name has been reused
            replaced.append((module, name, original, stand_in := _stand_in(library, function, original)))
            setattr(module, name, stand_in)
    try:
        yield
    finally:
        for module, name, original, stand_in in replaced:
            if vars(module).get(name) is stand_in:
                setattr(module, name, original)


@lru_cache(maxsize=1024)
def _stand_in(library: str, function: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Outside a pass it calls ``original``, so other code may keep it."""

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _thread.randomness is None:
            return original(*args, **kwargs)
        return _thread.randomness.call(library, function, original, *args, **kwargs)

    return Wrapper(original, original, around, thread=None)


@lru_cache(maxsize=1)
def _find_imported_names(_modules: int, _names_in_main: int) -> None:
    """Add to `_places` what ``from random import random`` and the like have bound. It runs again after new imports."""
    for module in list(sys.modules.values()):
        names = dict(vars(module)) if type(module) is ModuleType else {}
        if not _FUNCTIONS.keys().isdisjoint(map(id, names.values())):
            found = {name: _FUNCTIONS[id(value)] for name, value in names.items() if id(value) in _FUNCTIONS}
            _places.update({(module, name): function for name, function in found.items()})


@shared
@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        state, set_state = torch.get_rng_state(), torch.default_generator.set_state
    else:
        module = torch.get_device_module(device)
        state, set_state = module.get_rng_state(device), partial(unwrap(module.set_rng_state), device=device)
    set_state(torch.Generator(device).manual_seed(0).get_state())
    try:
        yield
    finally:
        set_state(state)
