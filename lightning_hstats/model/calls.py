"""One call of a user's model, and how to repeat it on other tokens."""

from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.model import tokens
from lightning_hstats.model.nested import last_name, tensors_in, with_tensors
from lightning_hstats.model.seen import Layout
from lightning_hstats.model.tree import unwrapped


class Forward:
    """The parameters of a module's ``forward``."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        parameters = signature(type(unwrapped(module)).forward).parameters
        listed = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.positional = [name for name, parameter in parameters.items() if parameter.kind in listed][1:]
        self.required = {name for name, parameter in parameters.items() if parameter.default is Parameter.empty}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        names = [*self.positional, *(f"arg{index}" for index in range(len(self.positional), len(args)))]
        return Call(self, dict(zip(names, args, strict=False)) | kwargs, len(args))


@dataclass(frozen=True)
class Call:
    forward: Forward
    arguments: dict[str, Any]  # by parameter name, the positional ones first
    positional: int

    def run(self) -> Any:
        items = list(self.arguments.items())
        return self.forward.module(*(value for _, value in items[: self.positional]), **dict(items[self.positional :]))

    def copied(self) -> "Call":
        with torch.inference_mode(False):
            arguments = with_tensors(self.arguments, lambda _, tensor: tensor.detach().clone())
        return Call(self.forward, arguments, self.positional)


class Template:
    """A training pass's call, in which the tokens can be exchanged."""

    def __init__(self, call: Call, layout: Layout) -> None:
        self.call, self.layout = call, layout
        self.rows, self.time = layout.ids.shape
        self.tensors = tensors_in(call.arguments)
        self.ids = tokens.find_ids(self.tensors)
        ids = self.tensors[self.ids] if self.ids else layout.ids
        self.time_first = not _same(ids[:, : self.time], layout.ids) and _same(ids.T, layout.ids)
        self.mask: str | None
        self.positions: str | None
        self.mask, real = tokens.find_mask(self.tensors, layout.ids, any_name=True) or (None, None)
        self.positions, _ = tokens.find_positions(self.tensors, layout.ids) or (None, None)
        self.labels = {
            name
            for name, tensor in self.tensors.items()
            if name != self.ids and tokens.could_be_ids(tensor) and _holds_labels(name, tensor, layout)
        }
        self.inverted = False  # the mask is zero at real tokens
        if self.mask is not None and real is not None:
            mask = self.tensors[self.mask]
            self.inverted = self.mask.endswith("key_padding_mask") or (
                mask.shape == real.shape and bool(((mask == 0) == real).all())
            )
            if self._is_square(self.mask):
                self.mask = None

    def per_row(self) -> dict[str, Tensor]:
        """The arguments that belong to the batch's rows, batch first."""
        found = {}
        for name, tensor in self.tensors.items():
            tensor = tensor.transpose(0, 1) if self._transposed(name) else tensor
            if tensor.ndim and len(tensor) == self.rows and not self._is_square(name):
                found[name] = tensor
        return found

    def filled(self, layout: Layout, given: dict[str, Tensor], *, labels: bool) -> Call:
        """The call for ``layout``. ``given`` is like `per_row`; the other arguments are made to fit."""
        own = self.per_row()

        def replace(name: str, tensor: Tensor) -> Tensor | None:
            if name in self.labels and not labels and "." not in name and name not in self.call.forward.required:
                return None
            if name in given:
                value = given[name].to(tensor)
            elif name == self.ids:
                spare = max(0, own[name].shape[1] - self.time)  # a model that shifts the ids itself
                value = torch.nn.functional.pad(layout.ids, (0, spare)).to(tensor)
            elif name == self.mask:
                return self._mask(tensor, layout.real)
            elif name == self.positions:
                value = layout.position.clamp_min(0).to(tensor)
            elif name in own:
                value = self._stretched(own[name][torch.arange(len(layout.ids)) % self.rows], layout.ids.shape[1])
            else:
                return self._shared(name, tensor, layout.ids.shape[1])
            return value.transpose(0, 1) if self._transposed(name) else value

        return Call(self.call.forward, with_tensors(self.call.arguments, replace), self.call.positional)

    def _transposed(self, name: str) -> bool:
        tensor = self.tensors[name]
        return self.time_first and tensor.shape[:2] == (self.time, self.rows) and name != self.mask

    def _is_square(self, name: str) -> bool:
        """Whether it is a ``[time, time]`` attention mask, which looks like rows when batch and time are equal."""
        tensor = self.tensors[name]
        if tensor.shape != (self.time, self.time) or name == self.ids:
            return False
        causal = torch.ones_like(tensor, dtype=torch.bool).tril()
        return self.rows != self.time or _same(tensor != 0, causal) or _same(tensor == 0, causal)

    def _mask(self, like: Tensor, real: Tensor) -> Tensor | None:
        if like.ndim != 2:
            return None  # models build the larger forms themselves
        if not self.inverted:
            return real.to(like)
        return torch.where(real, 0.0, -torch.inf).to(like) if like.is_floating_point() else (~real).to(like)

    def _stretched(self, tensor: Tensor, time: int) -> Tensor:
        for dim in range(1, tensor.ndim):
            if (spare := tensor.shape[dim] - self.time) in (0, 1) and (dim == 1 or tensor.ndim == 4):
                index = torch.arange(time + spare, device=tensor.device).clamp_max(tensor.shape[dim] - 1)
                tensor = tensor.index_select(dim, index)
        return tensor

    def _shared(self, name: str, tensor: Tensor, time: int) -> Tensor:
        if time == self.time or not tensor.ndim:
            return tensor
        if tensor.shape[-2:] == (self.time, self.time):
            if time < self.time:
                return tensor[..., :time, :time]
            causal = torch.ones(time, time, dtype=torch.bool, device=tensor.device).tril()
            return torch.where(causal, tensor[..., -1:, :1], tensor[..., :1, -1:])
        if tensor.shape[-1] == self.time and tokens.POSITION_NAME.search(last_name(name)):
            return torch.arange(time).to(tensor).expand(*tensor.shape[:-1], time)
        return self._stretched(tensor, time) if len(tensor) == 1 else tensor


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second.to(first.device)).all())


def _holds_labels(name: str, tensor: Tensor, layout: Layout) -> bool:
    if last_name(name) in tokens.LABEL_NAMES:
        return True
    if layout.targets is None or not (counted := layout.targets >= 0).any():
        return False
    views = (tensor, tensor.T, tensor.roll(-1, 1))
    return any(view.shape == counted.shape and _same(view[counted], layout.targets[counted]) for view in views)
