"""The demo finds its own fault, from the checkout and from an installation."""

import os
import shutil
import subprocess
import sys

import pytest

from lightning_hstats import read_run
from lightning_hstats.demo.corpus import WordTokenizer, load_corpus


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    assert "HStatsWarning" not in done.stderr
    return done.stdout + done.stderr


def test_the_tokenizer_loses_nothing_and_validation_text_is_unseen():
    training, validation = load_corpus()
    tokenizer = WordTokenizer(training + validation, 1024)
    assert tokenizer.decode(tokenizer.encode(validation)) == validation
    assert len(validation) > 10_000
    assert not set(training.splitlines()) & set(validation.splitlines())


@pytest.mark.parametrize(
    ("steps", "kind", "onset"),
    [(5, "non_finite", 3), pytest.param(140, "spike", 120, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_one_alert_names_the_planted_fault(tmp_path, steps, kind, onset):
    printed = run(sys.executable, "-m", "lightning_hstats.cli", "demo", "--steps", str(steps), cwd=tmp_path)
    assert f"Planted fault: at step {onset} only, the MLP of block 3" in printed
    assert "An alert found the planted fault" in printed
    assert printed.count("tensorboard --logdir hstats_demo") == printed.count("/#hstats") == 1

    logged = read_run(tmp_path / "hstats_demo")
    assert [(alert.kind, alert.step, alert.layer) for alert in logged.alerts] == [(kind, onset, 3)]
    (finding,) = logged.findings
    assert (finding.check, finding.parameters) == ("not_in_optimizer", ("gpt.norm.weight", "gpt.norm.bias"))
    assert f"Findings: {finding.title}." in printed
    assert set(logged.jumps[-1].distance) == {"token", "step", "segment"}
    validation = [curve.mean for curve in logged.losses if curve.split == "val"]
    assert validation[-1] < validation[0]
    assert not any(text.startswith("<") and text[1:-1].isdigit() for text in logged.jsd[-1].text)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed_elsewhere(tmp_path, pytestconfig, source):
    # A copy, so that the build leaves nothing in the checkout, and the git URL sees uncommitted work too.
    project, site, root = tmp_path / "project", tmp_path / "site", pytestconfig.rootpath
    shutil.copytree(root / "lightning_hstats", project / "lightning_hstats", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project)
        [package] = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *step, cwd=project)
        package = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "-t", site, package)
    shutil.rmtree(project)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    home = run(sys.executable, "-c", "import lightning_hstats; print(lightning_hstats.__file__)", **outside)
    assert home.startswith(str(site))
    assert (site / "lightning_hstats/py.typed").exists()
    command = site / "bin/lightning-hstats"
    assert "An alert found the planted fault" in run(command, "demo", "--steps", "3", **outside)
    run(command, "report", "hstats_demo", "-o", "run.html", **outside)
    assert "plotly" in (tmp_path / "run.html").read_text(encoding="utf-8")
