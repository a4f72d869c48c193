"""Naming a model's parameters and taking small samples of their values."""

import gc
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

from torch import Tensor, nn

from lightning_hstats.model.discovery.parameters import local_values, unpacked_parameters
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.tree import within
from lightning_hstats.torch_private import is_wrapper_name

T = TypeVar("T")


def named_parameters(parts: Parts) -> dict[str, nn.Parameter]:
    """Return the parameters of which this rank holds any values, by names without those of wrappers."""
    found = {}
    for name, parameter in unpacked_parameters(parts.root).items():
        if not nn.parameter.is_lazy(parameter) and local_part(parameter).numel():
            found[without_wrappers(name)] = parameter
    return found


@lru_cache(maxsize=4096)
def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if not is_wrapper_name(part))


def block_of(parts: Parts, name: str) -> int | None:
    return _block_of(tuple(parts.blocks), name)


@lru_cache(maxsize=4096)
def _block_of(blocks: tuple[str, ...], name: str) -> int | None:
    return next((block for block, path in enumerate(blocks) if within(name, path)), None)


def first_block(parts: Parts, names: Iterable[str]) -> int | None:
    blocks = (block_of(parts, name) for name in names)
    return min((block for block in blocks if block is not None), default=None)


def sample(tensor: Tensor, count: int) -> Tensor:
    """Copy about ``count`` of a dense tensor's values on this rank, always the same ones."""
    flat = local_values(tensor).detach().reshape(-1)
    stride = len(flat) // count
    return flat[:: stride | 1].clone()  # an even stride would stay in a few columns


def living(kind: type[T]) -> list[T]:
    """Return all objects of a class in this process. It takes a tenth of a second, so it only confirms a suspicion."""
    objects: list[Any] = gc.get_objects()
    return [each for each in objects if issubclass(type(each), kind)]
