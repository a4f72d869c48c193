"""Why training must end."""

from enum import IntEnum


class Stop(IntEnum):
    """Where there are several reasons, the highest counts."""

    FINDING = 1  # of a check in `stop_on`
    MONITOR = 2  # has set `context.stop`
    ALERT = 3  # of a kind in `stop_on`
    GAVE_UP = 4  # recovery has, and the weights are in doubt
    RESTORED = 5  # recovery has given up, after putting good weights back

    @property
    def may_save(self) -> bool:
        """Whether the weights are fit to replace a checkpoint."""
        return self in (Stop.FINDING, Stop.RESTORED)
