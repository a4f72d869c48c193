"""How trouble is told: an error at the start, a warning after it."""

import logging
import warnings
from numbers import Integral

log = logging.getLogger("lightning.pytorch.hstats")  # a child of Lightning's logger, so it shows where that does


class SetupError(ValueError):
    """An argument, a model or a batch cannot be used. The message says what was found and what to pass."""


class HStatsWarning(UserWarning):
    """Some monitoring was lost, and training goes on."""


def warn(message: str) -> None:
    """Warn without ever raising, even under ``-W error``."""
    try:
        warnings.warn(f"HStats: {message}", HStatsWarning, stacklevel=2)
    except HStatsWarning:
        log.warning("HStats: %s", message)


def whole_number(name: str, value: object, least: int = 1) -> int:
    """Return an argument that must be an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"`{name}` must be a whole number of at least {least}, but is {value!r}.")
    return int(value)
