"""A message lands on a line of its own, and the bar comes back under it."""

import io
import logging
import math
import subprocess
import sys

import pytest
import torch
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from lightning_hstats import HStats, SpikeAlerts, watch
from lightning_hstats.errors import log
from lightning_hstats.outputs.console import say
from tests.support.models import GPT, Lit, token_batches, usual_loss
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
    assert ("HStats alert: non-finite value at step 0" in screen.getvalue()) == is_seen
    assert "found 3 blocks" not in screen.getvalue()


def plain_loop(directory):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, log_dir=directory):
        for batch in token_batches(3):
            usual_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("host", ["Lightning", "a plain loop"])
@pytest.mark.slow
def test_a_healthy_run_prints_three_lines_and_no_warning(tmp_path, caplog, host):
    if host == "Lightning":
        fit(tmp_path, Lit(), token_batches(3), HStats())
    else:
        plain_loop(tmp_path)
    said = [record for record in caplog.records if record.name == log.name]
    assert [record.levelname for record in said] == ["INFO"] * 3
    found, verdict, address = (record.message for record in said)
    assert "padding: none" in found
    assert ("steps count optimizer updates" in found) == (host != "Lightning")
    assert verdict.endswith("checks passed.")
    assert address.endswith("/#hstats")
    assert max(len(found), len(verdict)) < 130


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "times"),
    [
        ("pass", 1),
        ("logging.basicConfig()", 1),
        ("import lightning", 1),
        ("logging.getLogger('lightning.pytorch.hstats').setLevel(logging.WARNING)", 0),
        ("logging.disable(logging.INFO)", 0),
    ],
)
def test_those_lines_show_whether_or_not_lightning_has_set_up_logging(setup, times):
    code = f"import logging; {setup}; from lightning_hstats.outputs.console import inform; inform('all is well')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count("all is well") == times
