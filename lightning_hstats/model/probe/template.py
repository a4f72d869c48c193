"""Which arguments of a call are understood, and rebuilding the call for other tokens.

On a GPU a bad index ends the process. So a call changes its shape only where no argument could be left pointing
outside it.
"""

import re
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.model.discovery import tokens
from lightning_hstats.model.discovery.calls import CONSTANTS, Call
from lightning_hstats.model.discovery.nested import last_name, leaves, with_tensors
from lightning_hstats.model.discovery.tokens import TokenLayout

_PER_TOKEN = re.compile(r"mask$|type_ids$|^segment_ids$|^doc(ument)?_ids$|^seq_idx$|^langs$")
_NO_SIZE = re.compile(r"chunk_size$|^num_items_in_batch$|^ignore_index$")
_SIZE = re.compile(r"len|size|offset|start|pos|idx|index|keep|split")
_FUSING = ("fused_lm_head", "skip_logits")  # arguments that ask for a loss in place of logits


class Template:
    """A call that the model has accepted, with the tokens that it was made on."""

    def __init__(self, call: Call, layout: TokenLayout) -> None:
        self.call, self.layout = call, layout
        self.rows, self.time = layout.ids.shape
        self.tensors = call.tensors
        self.ids = call.ids_name
        ids = self.tensors[self.ids] if self.ids else layout.ids
        self.time_first = not _same(ids[:, : self.time], layout.ids) and _same(ids.T, layout.ids)
        self.mask: str | None
        self.positions: str | None
        self.mask, token_mask = tokens.find_mask(self.tensors, layout.ids, any_name=True) or (None, None)
        self.positions, _ = tokens.find_positions(self.tensors, layout.ids) or (None, None)
        self.labels = {
            name
            for name, tensor in self.tensors.items()
            if name != self.ids and tokens.could_be_ids(tensor) and _holds_labels(name, tensor, layout)
        }
        self.inverted = False  # the mask is zero at real tokens
        if self.mask is not None and token_mask is not None:
            mask = self.tensors[self.mask]
            self.inverted = self.mask.endswith("key_padding_mask") or _same(mask == 0, token_mask)
            if self._is_square(self.mask):
                self.mask = None
        arguments = leaves(call.arguments)
        #: The arguments that we cannot rebuild to match other tokens.
        self.unknown = [name for name, value in arguments.items() if not self._understands(name, value)]
        #: Those of them that could be indices or lengths. The rest may be kept where the user asks for another shape.
        self.unsafe = [name for name in self.unknown if self._could_index(name, arguments[name])]

    def _understands(self, name: str, value: Any) -> bool:
        if _NO_SIZE.search(last_name(name)):
            return True
        if not isinstance(value, Tensor):
            return isinstance(value, CONSTANTS) and (type(value) is not int or value == 0)
        rows, time, shape = self.rows, self.time, tuple(value.shape)
        if name == self.ids:
            return self.time_first or (_same(value[:, :time], self.layout.ids) and shape[1] <= time + 1)
        per_token = shape in ((rows, time), (rows, time + 1)) or self._transposed(name)
        no_index = value.is_floating_point() or value.dtype == torch.bool
        if per_token:
            return no_index or name in (self.mask, self.positions, *self.labels) or bool(_PER_TOKEN.search(name))
        if tokens.POSITION_NAME.search(last_name(name)) or last_name(name) == "cache_position":
            return shape in ((time,), (1, time))
        if shape[-2:] == (time, time) and "mask" in name:
            return len(shape) == 2 or shape[0] in (1, rows)
        return name == self.mask or (no_index and shape in ((), (rows,), (rows, 1)))

    def _could_index(self, name: str, value: Any) -> bool:
        if isinstance(value, Tensor):
            return not value.is_floating_point()
        sizes = (self.rows, self.time - 1, self.time, self.time + 1, self.rows * self.time)
        return type(value) is not int or value in sizes or bool(_SIZE.search(name))

    def per_row(self) -> dict[str, Tensor]:
        """Return the arguments that belong to the batch's rows, batch first."""
        found = {}
        for name, tensor in self.tensors.items():
            tensor = tensor.transpose(0, 1) if self._transposed(name) else tensor
            if tensor.ndim and len(tensor) == self.rows and not self._is_square(name):
                found[name] = tensor
        return found

    def filled(self, layout: TokenLayout, given: dict[str, Tensor], *, labels: bool) -> Call:
        """Return the call for ``layout``. ``given`` is like `per_row`; the other arguments are made to fit."""
        own, (rows, time) = self.per_row(), layout.ids.shape

        def replace(name: str, tensor: Tensor) -> Tensor | None:
            if name in self.labels and not labels and "." not in name and name not in self.call.forward.required:
                return None
            if name in given:
                value = given[name].to(tensor)
            elif name == self.ids:
                spare = max(0, own[name].shape[1] - self.time)  # a model that shifts the ids itself
                value = torch.nn.functional.pad(layout.ids, (0, spare)).to(tensor)
            elif name == self.mask:
                return self._mask(tensor, layout.token_mask)
            elif name == self.positions:
                value = layout.position.clamp_min(0).to(tensor)
            elif name in own and (tensor.ndim < 3 or tensor.shape[-2:] != (self.time, self.time)):
                value = self._stretched(own[name][torch.arange(rows) % self.rows], time)
            else:
                return self._shared(name, tensor, rows, time)
            return value.transpose(0, 1) if self._transposed(name) else value

        arguments = with_tensors(self.call.arguments, replace)
        if not labels:  # without them a fused loss cannot run, and the logits are what verifies a readout
            arguments = arguments | {name: False for name in _FUSING if arguments.get(name) is True}
        return Call(self.call.forward, arguments, self.call.positional)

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

    def _mask(self, like: Tensor, token_mask: Tensor) -> Tensor | None:
        if like.ndim != 2:
            return None  # models build the larger forms themselves
        if not self.inverted:
            return token_mask.to(like)
        return torch.where(token_mask, 0.0, -torch.inf).to(like) if like.is_floating_point() else (~token_mask).to(like)

    def _stretched(self, tensor: Tensor, time: int) -> Tensor:
        if tensor.ndim > 1 and (spare := tensor.shape[1] - self.time) in (0, 1):
            return tensor[:, torch.arange(time + spare).clamp_max(tensor.shape[1] - 1)]
        return tensor

    def _shared(self, name: str, tensor: Tensor, rows: int, time: int) -> Tensor:
        if tensor.shape[-2:] == (self.time, self.time):
            tensor = tensor[torch.arange(rows) % len(tensor)] if tensor.ndim > 2 and len(tensor) > 1 else tensor
            if time <= self.time:
                return tensor[..., :time, :time]
            causal = torch.ones(time, time, dtype=torch.bool, device=tensor.device).tril()
            return torch.where(causal, tensor[..., -1:, :1], tensor[..., :1, -1:])
        if time == self.time or not tensor.ndim:
            return tensor
        if tensor.shape[-1] == self.time and "pos" in last_name(name) and not tensor.is_floating_point():
            return torch.arange(time).to(tensor).expand(*tensor.shape[:-1], time)
        return self._stretched(tensor, time) if len(tensor) == 1 else tensor


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second.to(first.device)).all())


def _holds_labels(name: str, tensor: Tensor, layout: TokenLayout) -> bool:
    if last_name(name) in tokens.LABEL_NAMES:
        return True
    if layout.targets is None or not (counted := layout.targets >= 0).any():
        return False
    views = (view.to(counted.device) for view in (tensor, tensor.T, tensor.roll(-1, 1)))
    return any(view.shape == counted.shape and _same(view[counted], layout.targets[counted]) for view in views)
