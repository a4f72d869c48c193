"""Messages to the log that leave a progress bar whole."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tqdm import tqdm

from lightning_hstats.errors import log


def say(text: str, level: int = logging.WARNING) -> None:
    """Log one message above any tqdm or Rich bar. The default level shows even where Lightning is told to be quiet."""
    # A terminal that has gone away must not end the run.
    with suppress(OSError, ValueError), tqdm.external_write_mode(sys.stderr, nolock=True), _through_rich():
        log.log(level, "%s", text)


@contextmanager
def _through_rich() -> Iterator[None]:
    """Rich prints above its bar what goes to its stand-ins for the streams, but handlers hold the real streams."""
    stand_ins = {id(s.rich_proxied_file): s for s in (sys.stdout, sys.stderr) if hasattr(s, "rich_proxied_file")}
    with ExitStack() as restore:
        logger: logging.Logger | None = log
        while logger is not None:
            for handler in logger.handlers:
                if isinstance(handler, logging.StreamHandler) and id(handler.stream) in stand_ins:
                    restore.callback(handler.setStream, handler.setStream(stand_ins[id(handler.stream)]))
            logger = logger.parent
        yield
