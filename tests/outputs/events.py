"""Reading event files with TensorBoard's own loader."""

import threading
import time

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def values(directory, field):
    """Tag -> [(step, value)], of the summaries that hold ``field``: "simple_value", "histo", "image" or "tensor"."""
    found = {}
    for path in sorted(directory.rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField(field):
                    found.setdefault(value.tag, []).append((event.step, getattr(value, field)))
    return found


def eventually(condition):
    """Wait for another thread. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("hstats-")]
