"""Checking that a pass left no trace, by other means than those that undo it."""

import pickle
import zlib
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_hstats import torch_private
from lightning_hstats.functional.checksum import checksum
from lightning_hstats.model.discovery.sharding import Sharding
from lightning_hstats.model.probe import model_state

_CHUNK = 2**22  # values of an array that are read


def fingerprint(root: nn.Module, sharding: Sharding) -> dict[str, Any]:
    """Return a small value for each piece of a model's state, by name. Reads every tensor, and waits for the device."""
    prints: dict[str, Any] = {}
    buffers = {id(buffer) for buffer in root.buffers()}
    for name, value in model_state.reachable([root]):
        if issubclass(type(value), Tensor):  # a weak proxy passes `isinstance`, and crashes torch
            if not sharding.swaps_storage or id(value) in buffers:
                prints[name] = [_checksum(part) for part in torch_private.dense_parts(value)]
        elif isinstance(value, model_state.GENERATORS):
            state = model_state.generator_state(value)
            prints[name] = _checksum(state) if isinstance(state, Tensor) else zlib.crc32(pickle.dumps(state))
        elif isinstance(value, np.ndarray):
            prints[name] = zlib.crc32(value.flat[:_CHUNK].tobytes())
        elif isinstance(value, dict):
            prints |= {f"{name}.{key}".lstrip("."): repr(item) for key, item in value.items() if _is_scalar(item)}
        elif isinstance(value, model_state.CONTAINERS):
            prints[name] = len(value)
        elif type(value).__module__ in ("itertools", "array", "ctypes"):
            prints[name] = repr(value)
    return prints


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Return the names whose fingerprints differ."""
    return [name for name in before | after if before.get(name) != after.get(name)]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _checksum(tensor: Tensor) -> tuple[Any, ...]:
    data = model_state.storage_bytes(tensor.untyped_storage())
    return tensor.shape, tensor.dtype, int(checksum([data], data.device))
