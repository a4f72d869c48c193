"""Walking all the state that a model can reach: attributes, containers, helper objects, generators and tensors."""

import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import islice
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_hstats.torch_private import MEMBER_TABLES, registered_children

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (dict, list, set, deque, bytearray)
PLAIN_CONTAINERS = frozenset({OrderedDict, *CONTAINERS})
_MOST_ITEMS = 512  # entered in one container, the latest first: a longer one is a log or a data set
_FIXED = (type(None), int, float, complex, str, bytes, Enum, type, ModuleType, FunctionType)
_COMMON_FIXED = frozenset({type(None), bool, int, float, str})
_ITEM = itemgetter(1)
_HIDDEN_KEYS = ("", *MEMBER_TABLES)  # they are no part of a name
# Their objects are the machinery around a model. Undoing what another thread did to them would do harm.
_MACHINERY = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_hstats", "deepspeed"}
_MACHINERY |= {"datasets", "pandas", "tokenizers", "tensorboard", "wandb", "tqdm", "matplotlib"}
_PLAIN_BASES = {"builtins", "abc", "typing", "types", "argparse", "collections", "functools", "contextlib"}
_THREADS = {"_thread", "threading", "queue", "_queue", "multiprocessing", "concurrent", "asyncio"}


def reachable(roots: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object that can be reached from ``roots`` once, nearest first, with its dotted name.

    A module's or a helper object's attributes come as its ``__dict__``. Closures, globals and classes are not entered,
    and empty containers are left out.
    """
    queue = deque(("", root) for root in roots)
    seen: dict[int, Any] = {}  # it holds them, so that no id is used twice
    while queue:
        name, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        yield name, value
        for key, item in _contents(value):
            if not issubclass(type(item), _FIXED) and (type(item) not in PLAIN_CONTAINERS or item):
                queue.append((name if key in _HIDDEN_KEYS else f"{name}.{key}" if name else str(key), item))


def reachable_by_type(roots: Iterable[Any], seen: dict[int, Any], empty: list[Any]) -> Iterator[tuple[type, list[Any]]]:
    """As `reachable`, but several times quicker: in lists of one type, and without names.

    Args:
        seen: The objects to skip, by id. It gets those that are yielded.
        empty: It gets the empty containers. Each module has a dozen, for hooks.
    """
    level = list(roots)
    while level:
        by_type = defaultdict(list)
        for value in level:
            kind = type(value)
            if kind in PLAIN_CONTAINERS and not value:
                empty.append(value)
            elif kind not in _COMMON_FIXED and id(value) not in seen:
                seen[id(value)] = value
                by_type[kind].append(value)
        level = []
        for kind, values in by_type.items():
            if issubclass(kind, _FIXED):
                continue
            yield kind, values
            for value in values:
                if kind is dict and len(value) <= _MOST_ITEMS:
                    level += value.values()
                else:
                    level += map(_ITEM, _contents(value))


def slots(value: Any) -> dict[str, Any]:
    """Return the attributes that a helper object keeps in ``__slots__``."""
    if not (names := _slot_names(_class_of(value))) or not _is_helper(value):
        return {}
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) in weakref.ProxyTypes:
        with suppress(ReferenceError, AttributeError):
            return [("", value.__init__.__self__)]  # a proxy's methods are bound to the object behind it
        return ()
    if isinstance(value, Tensor):
        return [("grad", value.grad)] if value.is_leaf else ()
    if isinstance(value, dict):
        return islice(reversed(dict.items(value)), _MOST_ITEMS) if value else ()
    if isinstance(value, list | tuple | deque):
        return islice(zip(range(len(value) - 1, -1, -1), reversed(value), strict=False), _MOST_ITEMS)
    if isinstance(value, torch.jit.ScriptModule):
        return [*value.named_parameters(), *value.named_buffers()]
    if isinstance(value, nn.Module):
        # FSDP's and DDP's wrappers keep their own books, which must follow the collectives that really ran.
        is_wrapper = type(value).__name__ in ("FullyShardedDataParallel", "DistributedDataParallel")
        children = registered_children(value).items()  # a long table is not entered whole
        return children if is_wrapper else [("", vars(value)), *children]
    if isinstance(value, MethodType | BuiltinFunctionType):
        return [("", value.__self__)]
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, (*GENERATORS, np.ndarray)) or not _is_helper(value):
        return ()
    return [("", getattr(value, "__dict__", None)), *slots(value).items()]


def _is_helper(value: Any) -> bool:
    attributes = getattr(value, "__dict__", {}) if _is_helper_class(_class_of(value)) else None
    return isinstance(attributes, dict) and not any(_package(type(each)) in _THREADS for each in attributes.values())


@cache
def _is_helper_class(kind: type) -> bool:
    packages = {_package(base) for base in kind.__mro__}
    foreign = packages & _MACHINERY or packages & sys.stdlib_module_names - _PLAIN_BASES
    return not foreign and not hasattr(kind, "decode")  # a tokenizer is large, and never written to


@cache
def _slot_names(kind: type) -> tuple[str, ...]:
    members = ((name, member) for base in kind.__mro__[:-1] for name, member in vars(base).items())
    is_slotted = any("__slots__" in vars(base) for base in kind.__mro__)
    return tuple(name for name, member in members if is_slotted and type(member).__name__ == "member_descriptor")


def _class_of(value: object) -> Any:
    return type(value)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def generator_state(generator: Any) -> Any:
    """Return the state of one of the `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    with suppress(NotImplementedError):  # the system's generator has none
        return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
    return None


def set_generator_state(generator: Any, state: Any) -> None:
    """Undo the draws since `generator_state`."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def storage_bytes(storage: torch.UntypedStorage) -> Tensor:
    """Return a view of a whole storage, through which it can be copied whatever the tensors on it look like."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
