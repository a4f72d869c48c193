"""The oldest releases that pyproject.toml allows. The Makefile installs them in a folder of their own."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from benchmarks.tab.board import tensorboard
from lightning_hstats import read_runs

FOLDER = Path(sys.prefix) / "oldest"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER.exists(), reason="`make test-slow` installs them")]

PROGRAM = """
import sys
from contextlib import suppress
from pathlib import Path

# Only our tests need these, and their newest releases refuse the oldest NumPy.
sys.modules.update(dict.fromkeys(["datasets", "mlflow", "pandas", "peft", "sklearn", "wandb"]))

from transformers import Trainer, TrainerCallback, TrainingArguments

from lightning_hstats import HStats, Rewind, read_run
from lightning_hstats.cli import main
from lightning_hstats.huggingface import HStatsCallback
from tests.support.families import dict_batches, family
from tests.support.models import Letters, Lit, token_batches
from tests.support.runs import fit

folder = Path(sys.argv[1])
callback = HStats(every_n_steps=2, tokenizer=Letters(), recovery=Rewind())
fit(folder / "lightning", Lit(), token_batches(4), callback, val=token_batches(1, seed=1), enable_progress_bar=True)


class Failing(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        assert state.global_step < 3


rows = [{"input_ids": ids, "labels": ids} for batch in dict_batches(6) for ids in batch["input_ids"]]
settings = {"per_device_train_batch_size": 4, "use_cpu": True, "save_steps": 2, "report_to": ["tensorboard"]}
arguments = TrainingArguments(str(folder / "trainer"), **settings)
callbacks = [HStatsCallback(every_n_steps=2), Failing()]
with suppress(AssertionError):
    Trainer(family(), arguments, train_dataset=rows[4:], eval_dataset=rows[:4], callbacks=callbacks).train()
assert read_run(folder / "lightning").figures("jumps")
sys.exit(main(["report", str(folder), "-o", str(folder / "report.html")]))
"""


def test_the_folder_holds_the_declared_floors(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    installed = {canonicalize_name(each.name): Version(each.version) for each in distributions(path=[str(FOLDER)])}
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["huggingface"]):
        (floor,) = (Version(each.version) for each in needed.specifier if each.operator == ">=")
        assert needed.name == "torch" or installed[needed.name] == floor, needed


def test_both_trainers_the_report_and_the_tab_work(tmp_path, pytestconfig):
    path = os.pathsep.join(map(str, (FOLDER, pytestconfig.rootpath)))
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "HStatsWarning" not in done.stderr, done.stderr
    runs = read_runs(tmp_path)
    assert [(run.status, run.findings, bool(run.jsd)) for run in runs.values()] == [
        ("finished", [], True),
        ("failed", [], True),
    ]
    assert runs["trainer/_hstats"].to_pandas("signals").index.tolist() == [0, 1, 2]
    with tensorboard(tmp_path, "--load_fast=false", site=path) as url:
        assert b"trainer/_hstats" in build_opener(ProxyHandler({})).open(f"{url}data/plugin/hstats/runs").read()
