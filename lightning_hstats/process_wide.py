"""Changes to the whole process, which runs in several threads may need at the same time."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

Change = Callable[..., AbstractContextManager[object]]


def shared(change: Change) -> Change:
    """Let the first user of a context manager enter it, and the last one leave it.

    If each user saved and restored a setting by itself, the second would save the first one's value and leave it set.
    """
    lock, users = threading.RLock(), Counter[Hashable]()
    entered: dict[Hashable, ExitStack] = {}

    @contextmanager
    def use(*arguments: Hashable) -> Iterator[None]:
        with lock:
            if not users[arguments]:
                entered[arguments] = ExitStack()
                entered[arguments].enter_context(change(*arguments))
            users[arguments] += 1
        try:
            yield
        finally:
            with lock:
                users[arguments] -= 1
                if not users[arguments]:
                    entered.pop(arguments).close()

    return use
