"""The process that hands one message to Apprise. It reads its task from standard input.

In a process of its own, a time limit can be enforced, and what Apprise and the HTTP libraries log about a URL reaches
none of the run's logs. It prints the places of the URLs that failed.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import apprise


def works(url: str, message: dict[str, str] | None) -> bool:
    """Whether Apprise understands a URL, and delivers the message if there is one."""
    service = apprise.Apprise()
    if not service.add(url):
        return False
    return message is None or bool(service.notify(message["body"], message["title"], "failure", body_format="text"))


if __name__ == "__main__":
    task = json.load(sys.stdin)
    with ThreadPoolExecutor(len(task["urls"])) as pool:  # a service that hangs must not hold up the others
        results = list(pool.map(lambda url: works(url, task["message"]), task["urls"]))
    print(json.dumps([place for place, result in enumerate(results) if not result]))
