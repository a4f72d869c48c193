"""Runs under their loggers' names, and the hyperparameters in which they differ."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.tab import logs
from lightning_hstats import HStats, read_run, read_runs
from lightning_hstats.cli import main
from lightning_hstats.dashboard import pages
from lightning_hstats.dashboard.runs import Logs
from lightning_hstats.records.reading.sweeps import departures, short_list
from tests.support.models import Lit, token_batches
from tests.support.runs import fit


def test_a_sweep_shows_labels_and_what_differs_and_keeps_its_keys(tmp_path, capsys):
    for index, (label, rate) in enumerate([("brisk-otter", 0.1), ("calm-heron", 0.2)]):
        settings = {"lr": rate, "seed": 0, "output_dir": label}
        start = replace(logs.start(time=index), label=label, hyperparameters=settings)
        logs.write(tmp_path / f"folder_{index}", [start, logs.signals(49)], run_id=label)
    sweep = read_runs(tmp_path)
    assert sweep.hyperparameters == {"folder_0": {"lr": 0.1}, "folder_1": {"lr": 0.2}}
    assert sweep["calm-heron"] is sweep["folder_1"]
    assert "folder_1 (calm-heron): open, 0 alerts; lr=0.2" in repr(sweep)
    shown = Logs({str(tmp_path): ""})
    shown.refresh()
    table = {run["name"]: run["cells"][-1]["text"] for run in pages.index(shown)["runs"]}
    assert table == {"brisk-otter": "lr=0.1", "calm-heron": "lr=0.2"}
    main(["report", str(tmp_path), "--json"])
    first = json.loads(capsys.readouterr().out)["runs"][0]
    assert (first["run"], first["label"], first["hyperparameters"]["seed"]) == ("folder_0", "brisk-otter", 0)


def test_each_run_lists_its_own_departures_from_the_most_common_values():
    usual = {"lr": 0.1, "clip": 1.0, "warmup": 100, "dropout": 0.0}
    changes = [{}, {}, {"clip": None}, {"lr": 9, "warmup": 0}, {"lr": 9}, {"extra": "x"}]
    runs = [usual | change for change in changes] + [{"lr": 0.1, "clip": 1.0, "warmup": 100}, {}]
    listed = [short_list(each, 9) for each in departures(runs)]
    assert listed == ["", "", "clip=None", "warmup=0, lr=9", "lr=9", "extra=x", "dropout=(unset)", ""]


def test_a_grid_has_no_most_common_value_so_each_run_shows_its_own():
    runs = [{"seed": seed, "lr": rate} for seed in range(3) for rate in (1, 2)]
    assert [short_list(each, 9) for each in departures(runs)][:3] == ["lr=1, seed=0", "lr=2, seed=0", "lr=1, seed=1"]


def test_a_modules_hyperparameters_are_stored(tmp_path):
    class Saving(Lit):
        def __init__(self, rate, data, hub_token):
            super().__init__()
            self.save_hyperparameters()

    module = Saving(np.float32(0.5), {"path": Path("a/b"), "weights": (1, 2)}, "hf_private")
    fit(tmp_path, module, token_batches(1), HStats(), accumulate_grad_batches=2)
    stored = read_run(tmp_path).hyperparameters
    assert stored.pop("hub_token").startswith("<hidden ")
    assert {key: value for key, value in stored.items() if "trainer." not in key} == {
        "rate": 0.5,
        "data.path": "a/b",
        "data.weights": "[1, 2]",
    }
    assert stored["trainer.accumulate_grad_batches"] == 2
