"""Sending messages to Apprise URLs. A URL is a secret: messages name it by its place in the list."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from threading import Thread

from lightning_hstats.errors import SetupError, WarnOnce

TIME_LIMIT = 30.0  # seconds for one message
_AT_ONCE = 4


class Notifier:
    """Holds the URLs, in which ``env:NAME`` stands for the value of that environment variable."""

    def __init__(self, urls: str | Sequence[str]) -> None:
        urls = [urls] if isinstance(urls, str) else urls
        if not isinstance(urls, Sequence) or not all(isinstance(url, str) for url in urls):
            raise SetupError('`notify` must be a list of strings: Apprise URLs, or "env:NAME".')
        if urls and find_spec("apprise") is None:
            raise SetupError("`notify` needs Apprise: pip install apprise.")
        self._urls = tuple(urls)
        self._sending: list[Thread] = []
        self._warn = WarnOnce()

    def __reduce__(self) -> tuple[type, tuple[tuple[str, ...]]]:
        return Notifier, (self._urls,)

    def __bool__(self) -> bool:
        return bool(self._urls)

    def problem(self, message: dict[str, str] | None = None) -> str | None:
        """Send a message (a "title" and a "body") and wait, or only check the URLs. Return what went wrong."""
        urls = [os.environ.get(url[4:], "") if url.startswith("env:") else url for url in self._urls]
        if "" in urls:
            return f"`notify[{urls.index('')}]` is empty, or names an environment variable that is not set."
        try:
            answer = subprocess.run(
                [sys.executable, "-m", "lightning_hstats.outputs.sender"],
                input=json.dumps({"urls": urls, "message": message}),
                capture_output=True,
                text=True,
                timeout=TIME_LIMIT,
                check=True,
                start_new_session=True,  # Ctrl-C and a launcher's signals must not take the last message with them
            )
            failed = ", ".join(f"`notify[{place}]`" for place in json.loads(answer.stdout.splitlines()[-1]))
        except subprocess.TimeoutExpired:
            return f"A service in `notify` did not answer within {TIME_LIMIT:g} seconds."
        except Exception as error:  # only its type is reported, since its text may hold a URL
            return f"Apprise could not be run for `notify` ({type(error).__name__})."
        if not failed:
            return None
        if message is None:
            return f'Apprise does not understand {failed}. Pass a URL such as "slack://TOKEN/CHANNEL", or "env:NAME".'
        return f"A message could not be delivered to {failed}."

    def send(self, title: str, body: str) -> None:
        """Send a message from another thread. A failure is a warning."""
        self._sending = [thread for thread in self._sending if thread.is_alive()]
        if len(self._sending) >= _AT_ONCE:
            self._warn(f"A message to `notify` was dropped, since {_AT_ONCE} others are still being sent")
            return
        message = {"title": title, "body": body}
        thread = Thread(target=self._deliver, args=(message,), name="hstats-notify")
        thread.start()
        self._sending.append(thread)

    def close(self) -> None:
        """Wait for the messages on their way, each of which ends within the time limit."""
        while self._sending:
            self._sending.pop().join()

    def _deliver(self, message: dict[str, str]) -> None:
        if problem := self.problem(message):
            self._warn(problem.rstrip("."))
