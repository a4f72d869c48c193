"""Rank 0 tells of an alert: in the log, the journal, the user's handler and the notification services."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fsspec.core import url_to_fs

from lightning_hstats.errors import WarnOnce
from lightning_hstats.outputs.journal import Journal
from lightning_hstats.outputs.notifier import Notifier
from lightning_hstats.records.alerts import Alert, describe, headline
from lightning_hstats.records.base import Origin

PERSISTENT = "persistent"


class Delivery:
    """No method raises: each way that fails is warned of once, and the others go on."""

    def __init__(
        self,
        directory: str,
        origin: Origin,
        say: Callable[[str], None],
        on_alert: Callable[[Alert], Any] | None,
        notifier: Notifier,
        notify_on: Collection[str],
    ) -> None:
        self._directory, self._journal = directory, Journal(directory, origin)
        self._title = f"HStats[{origin.name}]" if origin.name else "HStats"
        self._say, self._on_alert, self._notifier, self._notify_on = say, on_alert, notifier, notify_on
        self._warn = WarnOnce()
        self.held: list[str] | None = None  # the title and body that go out if the latest incident persists

    def tell(self, alert: Alert, batches: list[dict[str, Any]]) -> Alert:
        """Returns the alert as it was told, with the path of its saved batch."""
        with self._warn.guard("An alert's batch could not be saved"):
            if batches:
                alert = replace(alert, batch_file=self._journal.save_batches(alert.step, alert.rank or 0, batches))
        self._say(f"{self._title} alert: " + describe(alert).replace("\n", "\n    "))
        with self._warn.guard("An alert could not be added to alerts.jsonl"):
            self._journal.add(alert)
        self.held = [f"{self._title}: {headline(alert)}", f"{describe(alert, text=False)}\nrun: {self._directory}"]
        if alert.kind in self._notify_on:
            self._send("")
        with self._warn.guard("`on_alert` failed"):
            if self._on_alert is not None:
                self._on_alert(alert)
        return alert

    def persists(self) -> None:
        """The latest incident has not passed by itself."""
        if PERSISTENT in self._notify_on:
            self._send(", and it persists")

    def _send(self, addition: str) -> None:
        message, self.held = self.held, None
        with self._warn.guard("A message could not be sent to `notify`"):
            if message and self._notifier:
                self._notifier.send(message[0] + addition, message[1])


def last_checkpoint(checkpoints: Sequence[tuple[int, str]], onset: int) -> str | None:
    """The newest one that holds no step from the onset on, and still exists."""
    for step, path in sorted(checkpoints, key=lambda entry: entry[0])[::-1]:
        with suppress(Exception):  # a store that cannot be reached
            files, inner = url_to_fs(path)
            if step < onset and files.exists(inner):
                return path
    return None
