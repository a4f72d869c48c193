"""Wrapping a trainer's methods for the length of a run, where it offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def wrapped_method(owner: Any, method: str, around: Callable[..., Any]) -> Iterator[None]:
    """Turn calls of one object's method into ``around(original, *args, **kwargs)``. Wrappers may end in any order."""
    wrapper = _Wrapper(getattr(owner, method), vars(owner).get(method), around)
    setattr(owner, method, wrapper)
    try:
        yield
    finally:
        wrapper.active = False
        # Another callback may have wrapped it again, or may have put this wrapper back.
        while getattr(vars(owner).get(method), "active", True) is False:
            current = vars(owner).pop(method)
            if current.replaced is not None:
                setattr(owner, method, current.replaced)


class _Wrapper:
    def __init__(self, original: Callable[..., Any], replaced: Any, around: Callable[..., Any]) -> None:
        self.original, self.replaced, self.around, self.active = original, replaced, around, True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.original, *args, **kwargs) if self.active else self.original(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self.original.__reduce__()
