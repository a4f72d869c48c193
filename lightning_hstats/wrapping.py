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
            wrapper.around = None  # others may keep the wrapper, and must not keep a model with it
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
    return isinstance(value, Wrapper) and value.around is None


class Wrapper:
    """Calls ``around`` until that is set to None, and then the original. It pickles as the original."""

    def __init__(
        self, original: Callable[..., Any], replaced: Any, around: Callable[..., Any], thread: int | None
    ) -> None:
        self.original, self.replaced, self.thread = original, replaced, thread
        self.around: Callable[..., Any] | None = around
        update_wrapper(self, original, updated=())  # callers may inspect the signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (around := self.around) is not None and self.thread in (None, threading.get_ident()):
            return around(self.original, *args, **kwargs)
        return self.original(*args, **kwargs)

    def __get__(self, instance: Any, _owner: Any = None) -> Any:
        """On a class it is a method, and ``around`` gets the instance after ``original``."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()
