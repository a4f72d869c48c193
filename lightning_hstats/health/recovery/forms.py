"""What a tensor is made of, so that its values can be put back even if it has changed since."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.torch_private import dense_parts, inner_tensors, rebuilder


class Form:
    """The layout of a tensor, or of the tensors inside a DTensor or a quantized one. It keeps no device memory alive.

    Such a tensor can gain or lose an inner one: torchao's float8 weights get their scale after the first update.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._outline = _outline(tensor)
        self._inner = {name: Form(each) for name, each in inner_tensors(tensor).items()}
        self._unset = [name for name, value in vars(tensor).items() if value is None] if self._inner else []
        self._rebuild = rebuilder(tensor) if self._inner else None
        self._allocate = partial(
            torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )

    def fitted(self, current: Any) -> Tensor:
        """Return a tensor of this form to fill: ``current`` if it can be given the form, else a new one."""
        tensor: Tensor = current if self._fits(current) else self._make()
        for name in self._unset:
            if isinstance(getattr(tensor, name, None), Tensor):
                setattr(tensor, name, None)
        for name, form in self._inner.items():
            setattr(tensor, name, form.fitted(getattr(tensor, name, None)))
        return tensor

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """Return the `plain_parts` of a tensor of this form, whatever values it holds."""
        if not self._inner:
            return plain_parts(tensor)
        return [part for name, form in self._inner.items() for part in form.parts(getattr(tensor, name))]

    def _fits(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or _outline(tensor) != self._outline:
            return False
        if inner_tensors(tensor).keys() - {*self._inner, *self._unset}:
            return False
        present = ((form, getattr(tensor, name, None)) for name, form in self._inner.items())
        return all(inner is None or form._fits(inner) for form, inner in present)

    def _make(self) -> Tensor:
        if self._rebuild is None:
            return self._allocate()
        return self._rebuild({name: form._make() for name, form in self._inner.items()})


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold a tensor's values, with one value for each that `expand` has repeated."""
    parts = [part.detach() for part in dense_parts(tensor) if part.numel()]
    return [p[tuple(slice(None if stride else 1) for stride in p.stride())] if 0 in p.stride() else p for p in parts]


def float_parts(tensor: Tensor) -> list[Tensor]:
    """Return the `plain_parts` that arithmetic works on: of a quantized tensor, its scales."""
    return [part for part in plain_parts(tensor) if part.is_floating_point() and part.dtype.itemsize > 1]


def _outline(tensor: Tensor) -> Any:
    if inner_tensors(tensor):
        return type(tensor), tensor.shape, tensor.dtype
    return [(part.shape, part.dtype) for part in plain_parts(tensor)]
