"""Hearing of a backward pass just before it starts, under any trainer and in a plain loop.

Torch has no hook for that: one on the logits is called only after the loss's graph has been freed. So for the length
of a training batch, `torch.autograd.backward`, which `Tensor.backward` calls, is wrapped. Other code may keep a
wrapper, wrap it again or remove it, so each one works for good, whatever is installed later.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_hstats import torch_private

Listener = Callable[[Sequence[Tensor]], None]  # is given the tensors that the pass starts from, and must not raise


class _Wrapping(NamedTuple):
    original: Callable[..., None]
    wrapper: Callable[..., None]


def listen(listener: Listener) -> None:
    """Call ``listener`` before each backward pass that this thread starts, until `stop_listening`."""
    global _latest
    with _lock:
        _listeners[listener] = threading.get_ident()
        if torch.autograd.backward not in _latest:
            _latest = _wrapping(torch.autograd.backward)
        torch.autograd.backward = _latest.wrapper


def stop_listening(listener: Listener) -> None:
    with _lock:
        _listeners.pop(listener, None)
        # If someone has wrapped it again meanwhile, ours must stay beneath theirs.
        if not _listeners and torch.autograd.backward is _latest.wrapper:
            torch.autograd.backward = _latest.original


def _wrapping(original: Callable[..., None]) -> _Wrapping:
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    @wraps(original, updated=())  # the attributes of another wrapper may hold a model
    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> None:
        _announce(original, tensors)
        return original(tensors, *args, **kwargs)

    return _Wrapping(original, wrapper)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _announce(original: Callable[..., None], tensors: Any) -> None:
    # An older wrapper may lie beneath the latest, and reentrant checkpointing starts passes of its own.
    if original is not _latest.original or torch_private.in_backward():
        return
    given = tensors if isinstance(tensors, list | tuple) else [tensors]
    for listener, thread in list(_listeners.items()):
        if thread == threading.get_ident():
            listener([tensor for tensor in given if isinstance(tensor, Tensor)])


_lock = threading.RLock()
_listeners: dict[Listener, int] = {}  # each with its thread
_latest = _wrapping(torch.autograd.backward)
