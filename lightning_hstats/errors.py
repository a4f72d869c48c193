"""Errors and warnings. A problem at start-up raises an error, and a later one gives a warning."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

log = logging.getLogger("lightning.pytorch.hstats")  # a child of Lightning's logger, so it shows where that does

# Before a URL's host, "user:password@" or a token; the password may hold slashes. Azure names a container there.
_LOGIN = re.compile(r"(?<=://)[^\s/:@]*:(?!\d+/)\S*(?=@)|(?<=://)[^\s/]+(?=@(?![\w.]+\.core\.windows\.net))")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"]*=[^\s'\"]*")


def without_credentials(text: str) -> str:
    """Hide the logins and the queries of the URLs in a text.

    >>> without_credentials("to sftp://me:pass/word@host/logs or https://host:80/a@b?sig=abc")
    'to sftp://…@host/logs or https://host:80/a@b?…'
    """
    return _QUERY.sub(r"\1…", _LOGIN.sub("…", text))


def print_text(text: str) -> None:
    """Print to stdout, whose encoding may be ASCII in a batch job."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


class SetupError(ValueError):
    """Raised when an argument, a model or a batch cannot be used. The message says what to pass instead."""


class HStatsWarning(UserWarning):
    """Warns that part of the monitoring has failed. Training continues."""


def warn(message: str) -> None:
    """Warn without ever raising, even under ``-W error``."""
    message = without_credentials(message)
    try:
        warnings.warn(f"HStats: {message}", HStatsWarning, stacklevel=2)
    except HStatsWarning:
        log.warning("HStats: %s", message)


class WarnOnce:
    """Warn once for each kind of loss, so that a repeated failure neither floods the log nor hides another one."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def __call__(self, loss: str, error: BaseException | None = None) -> None:
        """Warn that ``loss`` happened because of ``error``, unless that loss and type of error were told before."""
        key = f"{loss} {type(error).__name__}"
        if key not in self._told:
            self._told.add(key)
            said = without_credentials(str(error))  # before it is cut short
            cause = "" if error is None else f": {type(error).__name__}: {said:.300}".rstrip(". ")
            warn(f"{loss}{cause}. Training continues.")

    @contextmanager
    def guard(self, loss: str) -> Iterator[None]:
        """Turn an exception in the ``with`` block into a warning that ``loss`` happened."""
        try:
            yield
        except Exception as error:
            self(loss, error)


def choices(name: str, value: object, allowed: Sequence[str] | None) -> tuple[str, ...]:
    """Return an argument that is none, one or several of the ``allowed`` words, or raise `SetupError`.

    Without ``allowed``, any words are taken.
    """
    if value is None:
        return ()
    chosen = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(item, str) and (allowed is None or item in allowed) for item in chosen):
        listed = "names" if allowed is None else "of " + ", ".join(map(repr, allowed))
        raise SetupError(f"`{name}` takes one or more {listed}, but is {value!r:.80}.")
    return tuple(map(str, chosen))


def whole_number(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    """Return an argument that must be an integer from ``least`` to ``most``, or raise `SetupError`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"`{name}` must be an integer of at least {least}, but is {value!r}.")
    if most is not None and int(value) > most:
        raise SetupError(f"`{name}` may be at most {most:,}, but is {value!r}.")
    return int(value)
