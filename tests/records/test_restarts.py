"""Which starts are one run, and which of their records are in its history."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.tab import logs, made_up
from lightning_hstats import HStats, SetupError, SpikeAlerts, read_run, read_runs
from lightning_hstats.records.base import End
from tests.support.models import Lit, token_batches
from tests.support.runs import fit

SAMPLES = Path(__file__).parents[1] / "samples"


def steps_of(history):
    return [step for signals in history.signals for step in signals.steps.tolist()]


def write(root, starts):
    """Each start is its folder, its parent's index, its first step, its last, and how it ended."""
    for index, (folder, parent, first, last, status) in enumerate(starts):
        time = 1000.0 * (index + 1)
        records = [logs.start(first, parent if parent is None else str(parent), time)]
        records += [logs.signals(step, 1) for step in range(first + 49, last + 1, 50)]
        records += [End(step=last, status=status, time=time)] if status else []
        logs.write(root / folder, records, branch=str(index), time=time)


CASES = {  # the starts; and for each run, its last step and how many branches it abandoned
    "restarts": ([("v/version_0", None, 0, 99, None), ("v/version_1", 0, 100, 199, None)], {"v/version_0": (199, 0)}),
    "a rollback": ([("a", None, 0, 299, "finished"), ("b", 0, 100, 199, None)], {"a": (199, 1)}),
    "a second try after a crash": (
        [("version_0", None, 0, 149, None), ("version_1", 0, 100, 149, "failed"), ("version_2", 0, 100, 299, None)],
        {"version_0": (299, 2)},
    ),
    "a rollback past a finished restart": (
        [("version_0", None, 0, 99, None), ("version_1", 0, 100, 199, "finished"), ("version_2", 0, 50, 149, None)],
        {"version_0": (149, 2)},
    ),
    "two forks": (
        [("base", None, 0, 99, None), ("a", 0, 100, 199, None), ("b", 0, 100, 149, None)],
        {"a": (199, 0), "b": (149, 0)},
    ),
    "two forks of a run that went on": (
        [("base", None, 0, 299, None), ("a", 0, 100, 199, None), ("b", 0, 50, 149, None)],
        {"base": (299, 0), "a": (199, 0), "b": (149, 0)},
    ),
    "two finished forks in Lightning's folders": (
        [("version_0", None, 0, 99, "finished"), *((f"version_{i}", 0, 100, 199, "finished") for i in (1, 2))],
        {"version_1": (199, 0), "version_2": (199, 0)},
    ),
    "forks that are restarted": (
        [
            ("base", None, 0, 99, None),
            *((f"{name}/version_0", 0, 100, 199, None) for name in "ab"),
            ("a/version_1", 1, 150, 299, None),
            ("b/version_1", 0, 100, 149, None),
        ],
        {"a/version_0": (299, 1), "b/version_0": (149, 1)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_restarts_are_joined_and_forks_are_not(tmp_path, case):
    starts, expected = CASES[case]
    write(tmp_path, starts)
    runs = read_runs(tmp_path)
    assert {name: (steps_of(run), len(run.abandoned)) for name, run in runs.items()} == {
        name: (list(range(last + 1)), abandoned) for name, (last, abandoned) in expected.items()
    }


def test_forks_are_apart_without_their_parents_folder(tmp_path):
    write(tmp_path, [("base", None, 0, 99, None), ("sweep/a", 0, 100, 199, None), ("sweep/b", 0, 100, 149, None)])
    assert [steps_of(run)[-1] for run in read_runs(tmp_path / "sweep").values()] == [199, 149]
    with pytest.raises(SetupError, match="2 forks of one run"):
        read_run(tmp_path / "sweep")


def test_a_fork_of_a_run_that_still_trains_is_a_run_of_its_own(tmp_path):
    write(tmp_path, [("version_0", None, 0, 149, None), ("version_1", 0, 100, 149, None)])
    logs.write(tmp_path / "version_0", [logs.signals(199, 1)], branch="0", time=9000)
    assert [steps_of(run) for run in read_runs(tmp_path).values()] == [list(range(200)), list(range(150))]


def test_two_forks_of_a_real_checkpoint(tmp_path):
    def train(folder, steps, *more, **options):
        callback = HStats([SpikeAlerts(every_n_steps=4)])
        fit(tmp_path / folder, Lit(), token_batches(12), callback, *more, max_steps=steps, **options)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6)
    train("base", 6, saver, enable_checkpointing=True)
    for folder, steps in (("a", 9), ("b", 11)):
        train(folder, steps, ckpt_path=tmp_path / "step=6.ckpt")
    runs = read_runs(tmp_path)
    assert {name: steps_of(run) for name, run in runs.items()} == {"a": list(range(9)), "b": list(range(11))}
    assert not any(run.abandoned for run in runs.values())


def test_a_link_or_a_copy_doubles_nothing(tmp_path):
    logs.write(tmp_path / "version_0", [logs.start(), logs.signals(49), made_up.incident(30)])
    shutil.copytree(tmp_path / "version_0", tmp_path / "backup")
    logs.write(tmp_path / "version_0", [logs.signals(99)])
    shutil.copytree(tmp_path / "version_0", tmp_path / "version_0 copy")
    (tmp_path / "latest").symlink_to("version_0")
    run = read_run(tmp_path)
    assert (run.label, len(run.alerts), len(run.starts), steps_of(run)) == ("version_0", 1, 1, list(range(100)))


def test_a_record_is_cut_where_a_rollback_ends_it_and_an_alert_stays_with_its_onset(tmp_path):
    window = logs.signals(99)
    logs.write(tmp_path, [logs.start(), logs.signals(49), window, made_up.incident(75), made_up.incident(90)])
    logs.write(tmp_path, [logs.start(80, "first", 2.0), logs.signals(129)], branch="second")
    run = read_run(tmp_path)
    assert (steps_of(run), steps_of(run.abandoned["first"])) == (list(range(130)), list(range(80, 100)))
    np.testing.assert_array_equal(run.signals[1].per_layer["norm"], window.per_layer["norm"][:30])
    assert [[alert.step for alert in each.alerts] for each in (run, run.abandoned["first"])] == [[75], [90]]


def test_runs_of_the_first_release_hold_each_update_once():
    """Both were resumed from checkpoints of 20 and 30 updates that were saved inside an epoch."""
    run = read_run(SAMPLES / "v1-resumed")
    assert (steps_of(run), [start.step for start in run.starts]) == (list(range(42)), [0, 20, 30])
    assert [steps_of(left) for left in run.abandoned.values()] == [[20, 21, 22], [30, 31, 32, 33, 34]]
    assert run.status == "open"
    unwatched = read_run(SAMPLES / "v1-resumed-unwatched")
    assert unwatched.scalars["hstats_loss/train/tokens"][1].sum() == 35 * 48


def test_a_first_release_run_that_was_killed_twice_has_no_phantom_branch(tmp_path):
    shutil.copytree(SAMPLES / "v1-resumed", tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "version_2")
    run = read_run(tmp_path)
    entries = [entry for each in (run, *run.abandoned.values()) for entry in each.entries]
    for step in (22, 24):  # each process dies while it writes that record
        entry = next(entry for entry in entries if (entry.kind, entry.step) == ("signals", step))
        Path(entry.file.path).write_bytes(Path(entry.file.path).read_bytes()[: entry.start])
    run = read_run(tmp_path)
    assert (steps_of(run), run.abandoned) == (list(range(20)), {})


@pytest.mark.parametrize("status", ["finished", "stopped", "failed", None])
def test_the_status_is_that_of_the_latest_fit(tmp_path, status):
    write(tmp_path, [("version_0", None, 0, 99, "failed"), ("version_1", 0, 100, 149, status)])
    assert (read_run(tmp_path).status, read_run(tmp_path).last_time) == (status or "open", 2000)
