"""Reports alerts, rewinds and findings: in the log, the journal, notifications and the user's function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_hstats.errors import WarnOnce, without_credentials
from lightning_hstats.outputs.console import insist
from lightning_hstats.outputs.journal import Journal
from lightning_hstats.outputs.notifier import Notifier
from lightning_hstats.outputs.uploads import console_is_uploaded
from lightning_hstats.records.alerts import Alert, describe
from lightning_hstats.records.base import Origin
from lightning_hstats.records.findings import Finding
from lightning_hstats.records.rewinds import RewindEvent


class Teller:
    """Rank 0 calls it. No method raises: an output that fails causes one warning, and the others continue."""

    def __init__(
        self, directory: str, origin: Origin, notifier: Notifier | None = None, *, share_text: bool = False
    ) -> None:
        self.title = f"HStats[{origin.name}]" if origin.name else "HStats"
        self._notifier = notifier or Notifier(())
        self._directory, self._journal = directory, Journal(directory, origin)
        self._share_text, self._warn_once = share_text, WarnOnce()

    def tell(self, kind: str, news: Alert | RewindEvent | Finding, handler: Callable[[Any], Any] | None) -> None:
        """Print ``news``, add it to the journal, and give it to the user's function.

        Args:
            kind: "alert", "rewind" or "finding".
            handler: What the user passed as ``on_alert``, ``on_rewind`` or ``on_finding``.
        """
        self.print(kind, news)
        article = "An" if kind == "alert" else "A"
        with self._warn_once.guard(f"{article} {kind} could not be added to alerts.jsonl"):
            self._journal.add(news, kind)
        if handler is not None:
            with self._warn_once.guard(f"`on_{kind}` failed"):
                handler(news)

    def print(self, kind: str, news: Alert | RewindEvent | Finding) -> None:
        """Print ``news``, on any rank. An alert's training text is left out if a tracker would upload it."""
        shows_text = self._share_text or not console_is_uploaded()
        text = describe(news, text=shows_text) if isinstance(news, Alert) else str(news)
        insist(f"{self.title} {kind}: " + text.replace("\n", "\n    "))

    def notify(self, title: str, body: str) -> None:
        """Send a message off this machine. It must hold no training text."""
        if self._notifier:
            with self._warn_once.guard("A message could not be sent to `notify`"):
                self._notifier.send(title, body)

    def announce(self, kind: str, news: RewindEvent | Finding, handler: Callable[[Any], Any] | None) -> None:
        """Both `notify` and `tell`."""
        self.notify(f"{self.title} {kind}: {news.title}", self.signed(str(news)))
        self.tell(kind, news, handler)

    def signed(self, body: str) -> str:
        """Return a message's body with the run's folder below it."""
        return f"{body}\nrun: {without_credentials(self._directory)}"

    def with_saved_batches(self, alert: Alert, batches: list[dict[str, Any]]) -> Alert:
        """Save the batches that an alert blames, and return it with the file's path."""
        if batches:
            with self._warn_once.guard("An alert's batch could not be saved"):
                return replace(alert, batch_file=self._journal.save_batches(alert.step, alert.rank or 0, batches))
        return alert

    def close(self) -> None:
        """Wait for the messages on their way."""
        self._notifier.close()
