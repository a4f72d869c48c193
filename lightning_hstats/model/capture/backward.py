"""Hearing of a backward pass just before it starts, under any trainer and in a plain loop.

Torch has no hook for that: one on the logits is called only after the loss's graph has been freed. So for the length
of a training batch, `torch.autograd.backward`, which `Tensor.backward` calls, is wrapped.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from lightning_hstats import torch_private

Listener = Callable[[Sequence[Tensor]], None]  # is given the tensors that the pass starts from, and must not raise

_listeners: list[Listener] = []
_wrapped: list[Callable[..., None]] = []  # the function that ours stands around, while it does


def listen(listener: Listener) -> None:
    if not _wrapped:
        _wrapped.append(torch.autograd.backward)
        torch.autograd.backward = _backward
    _listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    # If someone has wrapped it again meanwhile, ours must stay beneath theirs.
    if not _listeners and torch.autograd.backward is _backward:
        torch.autograd.backward = _wrapped.pop()


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
@wraps(torch.autograd.backward)
def _backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
    _announce(tensors)
    _wrapped[0](tensors, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _announce(tensors: Any) -> None:
    if torch_private.in_backward():  # reentrant checkpointing starts passes of its own
        return
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    for listener in list(_listeners):
        listener([tensor for tensor in given if isinstance(tensor, Tensor)])
