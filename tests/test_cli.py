"""The command line."""

import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from tensorboard.program import TensorBoard

from benchmarks.tab import made_up
from lightning_hstats import Finding, HStats, SpikeAlerts, cli
from lightning_hstats.outputs import Outputs
from lightning_hstats.records.base import End
from lightning_hstats.records.findings import Found
from tests.support.models import Lit, token_batches
from tests.support.runs import fit

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from lightning_hstats.cli import main; sys.exit(main())"


def without_torch(*arguments):
    return subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, *arguments], text=True)


def test_help_and_report_need_no_torch(tmp_path):
    outputs = Outputs(str(tmp_path / "logs"), made_up.ORIGIN)
    outputs.emit([made_up.START, made_up.jumps()])
    outputs.close()

    assert "--serve" in without_torch("demo", "--help")
    summary = without_torch("report", tmp_path / "logs", "--json", "-o", tmp_path / "run.html")
    assert len(json.loads(summary)["runs"]) == 1
    assert "<html" in (tmp_path / "run.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("steps", ["0", "-3", "1.5", "many"])
def test_a_bad_number_of_steps_is_refused(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["demo", "--steps", steps])
    assert f"at least 1, but is '{steps}'" in capsys.readouterr().err


def test_a_logdir_that_cannot_be_made_is_refused(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["demo", "--logdir", str(tmp_path / "file")]) == 2
    assert "pass another --logdir" in capsys.readouterr().err


def test_serve_starts_tensorboard_on_the_run(tmp_path, monkeypatch, capsys):
    calls, logdir = [], str(tmp_path / "my logs")
    monkeypatch.setattr("lightning_hstats.demo.training.train", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(TensorBoard, "launch", lambda board: calls.append(board.flags.logdir) or "http://host:7/")
    monkeypatch.setattr(cli, "threading", Mock())
    assert cli.main(["demo", "--steps", "7", "--logdir", logdir, "--serve"]) == 0
    assert calls == [(7, logdir), logdir]
    assert "http://host:7/#hstats " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("severity", "codes"), [("error", [0, 1, 1]), ("warning", [0, 0, 1]), (None, [0, 0, 0])], ids=str
)
def test_report_fails_on_a_verdict(tmp_path, capsys, severity, codes):
    fit(tmp_path, Lit(lr=0), token_batches(1) * 101, HStats([SpikeAlerts()]))
    if severity:
        outputs = Outputs(str(tmp_path / "other"), made_up.ORIGIN)
        finding = Finding(check="future_leak", severity=severity, step=0)
        outputs.emit([made_up.START, Found(step=0, finding=finding), End(step=0, status="finished", time=0)])
        outputs.close()
    options = ([], ["--fail-on", "bad"], ["--fail-on", "unsure"])
    assert [cli.main(["report", str(tmp_path), "--json", *each]) for each in options] == codes
