"""A real TensorBoard on loopback, and its HStats tab in Chromium."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def tensorboard(logdir, *flags, site=None):
    """Gives its URL. `site` is a directory from which to take the package."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | ({"PYTHONPATH": str(site)} if site else {})
    with tempfile.TemporaryDirectory() as elsewhere, (log := Path(elsewhere, "log")).open("w") as output:
        process = subprocess.Popen([*command, *flags], stderr=output, cwd=elsewhere, env=environment)
        try:
            while not (url := re.search(r"at (http://127\S+) ", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield url[1]
        finally:
            process.terminate()
            process.wait()


@contextmanager
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


def new_page(chromium, **options):
    """`page.errors` collects what goes wrong in it, and each request that leaves the machine."""
    page = chromium.new_page(viewport={"width": 1280, "height": 720}, **options)
    page.errors = []
    page.set_default_timeout(60_000)

    def hear(said):
        # Under a path prefix, TensorBoard's own page does not find its fonts.
        if said.type == "error" and "/font-roboto/" not in said.location["url"]:
            page.errors.append(f"{said.text} {said.location}")

    page.on("console", hear)
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    outside = re.compile(r"^https?://(?!127\.0\.0\.1)")
    page.route(outside, lambda route: (page.errors.append(route.request.url), route.abort()))
    return page


def open_tab(page, url):
    """The tab's frame."""
    page.goto(f"{url}#hstats")
    return page.wait_for_selector("iframe").content_frame()


def settle(frame):
    frame.wait_for_selector('main .cards[aria-busy="false"]', state="attached")


def show(frame, view):
    frame.get_by_role("button", name=view, exact=True).click()
    settle(frame)
