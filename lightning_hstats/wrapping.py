"""Wrapping another library's methods for a while, where it offers no hook."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import update_wrapper
from operator import attrgetter
from types import MethodType
from typing import Any

_lock = threading.RLock()


@contextmanager
def wrapped_method(owner: Any, method: str, around: Callable[..., Any], *, this_thread: bool = False) -> Iterator[None]:
    """Turn calls of one object's method into ``around(original, *args, **kwargs)``. Wrappers may end in any order.

    A subclass may give the method any arguments and any result. So ``around`` takes its own arguments by position
    only, reads the method's with `argument`, passes them all on unchanged, and returns what ``original`` returns.

    Args:
        this_thread: Whether calls from other threads go straight to the original.
    """
    with _lock:
        thread = threading.get_ident() if this_thread else None
        wrapper = Wrapper(getattr(owner, method), vars(owner).get(method), around, thread)
        setattr(owner, method, wrapper)
    try:
        yield
    finally:
        with _lock:
            wrapper.active = False
            _remove_ended(owner, method)


def missing_names(owner: Any, paths: Sequence[str]) -> str:
    """List the dotted paths that another library's object does not have, for a message.

    >>> missing_names(1, ["real.imag", "real.gone", "lost"])
    '`real.gone`, `lost`'
    """
    missing = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            missing.append(f"`{path}`")
    return ", ".join(missing)


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str, default: Any = None) -> Any:
    """Return one argument of a wrapped call, whether it was passed by name or by position."""
    if name in kwargs:
        return kwargs[name]
    return args[position] if position < len(args) else default


def _remove_ended(owner: Any, method: str) -> None:
    """Another callback or thread may have wrapped the method again, or may have put an ended wrapper back."""
    while _has_ended(current := vars(owner).get(method)):
        if current.replaced is None:
            delattr(owner, method)
        else:
            setattr(owner, method, current.replaced)
    while isinstance(current, Wrapper):
        beneath = current.replaced
        if _has_ended(beneath):
            current.original, current.replaced = beneath.original, beneath.replaced
        else:
            current = beneath


def _has_ended(value: Any) -> bool:
    return isinstance(value, Wrapper) and not value.active


class Wrapper:
    """Calls ``around`` while it is `active`, and otherwise the original. It pickles as the original."""

    def __init__(
        self, original: Callable[..., Any], replaced: Any, around: Callable[..., Any], thread: int | None
    ) -> None:
        self.original, self.replaced, self.around, self.thread, self.active = original, replaced, around, thread, True
        update_wrapper(self, original, updated=())  # callers may inspect the signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.active and self.thread in (None, threading.get_ident()):
            return self.around(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        """On a class it is a method, and ``around`` gets the instance after ``original``."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()
