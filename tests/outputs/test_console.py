"""A message lands on a line of its own, and the bar comes back under it."""

import io
import logging
import math
import sys

import pytest
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from lightning_hstats import HStats, SpikeAlerts
from lightning_hstats.errors import log
from lightning_hstats.outputs.console import say
from tests.support.models import Lit, token_batches, usual_loss
from tests.support.runs import fit


@pytest.fixture
def screen():
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    log.addHandler(handler)
    yield stream
    assert handler.stream is stream
    log.removeHandler(handler)


def test_a_tqdm_bar_is_cleared_and_drawn_again(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen)
    with tqdm(total=2, desc="Epoch", file=screen):
        say("100% sure")
        before, after = screen.getvalue().split("100% sure\n")
    assert before.endswith(" \r")
    assert "Epoch" in after


def test_a_rich_bar_is_cleared_and_drawn_again(screen, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with Progress(console=Console(file=screen, force_terminal=True), auto_refresh=False) as progress:
        progress.add_task("Epoch")
        say("[bold]text[/bold]")
        before, after = screen.getvalue().split("[bold]text[/bold]\n")
    assert before.endswith("\x1b[2K")
    assert "Epoch" in after


@pytest.mark.parametrize(
    ("muted", "is_seen"), [("lightning", True), ("lightning.pytorch", True), ("lightning.pytorch.hstats", False)]
)
def test_muting_lightning_mutes_our_banner_but_no_alert(tmp_path, screen, caplog, muted, is_seen):
    caplog.set_level(logging.NOTSET, "lightning.pytorch")
    caplog.set_level(logging.ERROR, muted)
    module = Lit(loss_fn=lambda model, batch: usual_loss(model, batch) * math.nan)
    fit(tmp_path, module, token_batches(2), HStats([SpikeAlerts()]))
    assert ("HStats alert: non_finite at step 0" in screen.getvalue()) == is_seen
    assert "found 3 blocks" not in screen.getvalue()
