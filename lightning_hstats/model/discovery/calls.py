"""One call of a user's model, with its arguments by name."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.model.discovery.nested import leaves, tensors_in, with_tensors
from lightning_hstats.model.discovery.tokens import find_ids
from lightning_hstats.model.discovery.tree import unwrapped

_CACHE = re.compile(r"past|^(kv_)?cache(_params)?$")
CONSTANTS = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)


class Unseen:
    """Stands for an argument that could not be read inside a compiled graph."""


class Forward:
    """The parameters of a module's ``forward``."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        parameters = signature(type(unwrapped(module)).forward).parameters
        listed = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.names = set(parameters)
        self.positional = [name for name, parameter in parameters.items() if parameter.kind in listed][1:]
        self.required = {name for name, parameter in parameters.items() if parameter.default is Parameter.empty}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        names = self.positional
        if len(args) > len(names):
            names = [*names, *(f"arg{index}" for index in range(len(names), len(args)))]
        return Call(self, dict(zip(names, args, strict=False)) | kwargs, len(args))


@dataclass(frozen=True)
class Call:
    forward: Forward
    arguments: dict[str, Any]  # by parameter name, the positional ones first
    positional: int

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors among the arguments, by dotted name. Do not change the result."""
        return tensors_in(self.arguments)

    @cached_property
    def ids_name(self) -> str | None:
        """The name of the token ids among those."""
        return find_ids(self.tensors)

    def run(self) -> Any:
        items = list(self.arguments.items())
        return self.forward.module(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def copied(self) -> "Call":
        """Return the call with its own copy of each tensor."""
        with torch.inference_mode(False):
            arguments = with_tensors(self.arguments, lambda _, tensor: tensor.detach().clone())
        return Call(self.forward, arguments, self.positional)

    @property
    def has_cache(self) -> bool:
        """Whether it continues earlier calls, as generation does."""
        return any(value is not None and _CACHE.search(name) for name, value in self.arguments.items())

    @property
    def is_repeatable(self) -> bool:
        """Whether all its arguments are known, and none is a cache that the call has changed."""
        has_unseen = any(isinstance(value, Unseen) for value in leaves(self.arguments).values())
        return not has_unseen and (self.is_plain_data or not self.has_cache)

    @property
    def is_plain_data(self) -> bool:
        """Whether it holds nothing that an outer call computed from weights, or that the pass may have changed."""
        values = leaves(self.arguments).values()
        return all(
            not each.requires_grad if isinstance(each, Tensor) else isinstance(each, CONSTANTS) for each in values
        )
