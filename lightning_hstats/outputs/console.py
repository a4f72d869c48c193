"""Messages to the log that leave a progress bar whole."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tqdm import tqdm

from lightning_hstats.errors import log, without_credentials


def say(text: str, level: int = logging.WARNING) -> None:
    """Log one message above any tqdm or Rich bar."""
    if log.isEnabledFor(level):
        with _above_bars():
            log.log(level, "%s", without_credentials(text))


def inform(text: str) -> None:
    """Log at INFO, so that it shows by default.

    Importing Lightning gives our logger that level and a handler. Other hosts do not import it, and must look the same.
    """
    level = next((logger.level for logger in _loggers() if logger.level and logger is not logging.root), logging.INFO)
    if max(level, log.manager.disable + 1) <= logging.INFO:
        handler = log if log.hasHandlers() else logging.StreamHandler()
        with _above_bars():
            handler.handle(_record(logging.INFO, text))


def insist(text: str) -> None:
    """Like `say`, but whatever the level of Lightning's logger, which people raise to mute its banner."""
    if max(log.level, log.manager.disable + 1) <= logging.WARNING:
        with _above_bars():
            log.handle(_record(logging.WARNING, text))


def _record(level: int, text: str) -> logging.LogRecord:
    return log.makeRecord(log.name, level, __file__, 0, "%s", (without_credentials(text),), None)


def _loggers() -> Iterator[logging.Logger]:
    """Yield our logger and its ancestors."""
    logger: logging.Logger | None = log
    while logger is not None:
        yield logger
        logger = logger.parent


@contextmanager
def _above_bars() -> Iterator[None]:
    # A terminal that has gone away must not end the run.
    with suppress(OSError, ValueError), tqdm.external_write_mode(sys.stderr, nolock=True), _through_rich():
        yield


@contextmanager
def _through_rich() -> Iterator[None]:
    """Rich prints above its bar what goes to its stand-ins for the streams, but handlers hold the real streams."""
    stand_ins = {id(s.rich_proxied_file): s for s in (sys.stdout, sys.stderr) if hasattr(s, "rich_proxied_file")}
    with ExitStack() as restore:
        for logger in _loggers():
            for handler in logger.handlers:
                if isinstance(handler, logging.StreamHandler) and id(handler.stream) in stand_ins:
                    restore.callback(handler.setStream, handler.setStream(stand_ins[id(handler.stream)]))
        yield
