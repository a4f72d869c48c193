"""Checkpoints hold no training text. The probe stays with the logs, where a resume finds it."""

import io
import os
import shutil
from contextlib import chdir, nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_hstats import (
    HStats,
    LayerJSD,
    Monitor,
    Recorder,
    Rewind,
    Signal,
    SpikeAlerts,
    Trajectories,
    read_run,
)
from lightning_hstats.errors import HStatsWarning
from lightning_hstats.figures import Guide, Line
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.outputs.gallery import subjects
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.views.cards import Controls
from lightning_hstats.records.views.catalogue import cards_of
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import fit, loader, trainer
from tests.test_huggingface import ROWS
from tests.test_huggingface import trainer as hugging_face_trainer

pytestmark = pytest.mark.slow

BATCHES, OTHERS = token_batches(2), token_batches(2, seed=5)
PROBE, OTHER_PROBE = (each[0][:, :-1].flatten().tolist() for each in (BATCHES, OTHERS))


def saved_state(path):
    return torch.load(path, weights_only=True)["callbacks"]["HStats"]


def leaves(value, path=""):
    """Yield each key and value in nested containers, with its path. Tensors are read as lists."""
    value = value.flatten().tolist() if isinstance(value, torch.Tensor) else value
    if isinstance(value, dict):
        for key, item in value.items():
            yield path, key
            yield from leaves(item, f"{path}/{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def token_ids_in(state, ids):
    """Return the paths that hold the first four of `ids`, or name a token."""
    by_path = {}
    for path, value in leaves(state):
        by_path.setdefault(path, []).append(value)
    start = str(ids.flatten()[:4].tolist())[1:-1]
    return [
        path
        for path, values in by_path.items()
        if start in str(values) or (path.endswith(("/token_id", "/text")) and values != [None])
    ]


def train(log_dir, batches, state=None, monitors=None, model=None, **options):
    """Run a plain loop without changing the weights, and return its state as a checkpoint gives it back."""
    model = model or GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with Recorder(model, monitors or [LayerJSD(every_n_steps=1)], log_dir=log_dir, state=state, **options) as recorder:
        for index, batch in enumerate(batches):
            recorder.start_batch(batch, batch_idx=index)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
        torch.save(recorder.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def probe_in(directory):
    return read_run(directory).jsd[-1].token_ids.tolist()


FIRST_ID, LOUD = 1700, 1777  # no count or step of these runs is as large, so that any such number is a token


def with_a_loud_token():
    model = GPT(words=FIRST_ID + 100)
    model.embed.weight.data[LOUD] *= 100
    batches = [batch + FIRST_ID for batch in token_batches(130)]
    batches[121][1, 5] = batches[128][2, 3] = LOUD
    return model, batches


@pytest.mark.parametrize("steps", [123, 127], ids=["its alert waits", "it is known"])
def test_no_token_id_is_in_a_state_and_a_resume_still_knows_them(tmp_path, steps):
    def monitors():
        return [SpikeAlerts(), Trajectories(axis="training", every_n_steps=60)]

    model, batches = with_a_loud_token()
    state = train(tmp_path / "0", batches[:steps], None, monitors(), model, recovery=Rewind())
    assert [alert.token_id for alert in read_run(tmp_path).alerts] == [LOUD]
    assert bool(state["monitors"]["SpikeAlerts"]["pending"]) == (steps == 123)
    assert not [path for path, value in leaves(state) if type(value) is int and FIRST_ID < value < FIRST_ID + 100]
    assert state["monitors"]["Trajectories"]["private"] == {}

    train(tmp_path / "1", batches[steps:], state, monitors(), model)
    resumed = read_run(tmp_path / "1")
    assert 128 not in [alert.step for alert in resumed.alerts]
    assert resumed.paths[-1].points.tolist() == [0, 59, 119, 129]


def test_a_resume_from_an_earlier_checkpoint_leaves_out_the_later_points_of_a_trajectory(tmp_path):
    first = HStats([Trajectories(axis="training", every_n_steps=2)])
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    fit(tmp_path / "version_0", Lit(), token_batches(6), first, saver, enable_checkpointing=True)
    later = HStats([Trajectories(axis="training", every_n_steps=8)])
    options = {"ckpt_path": tmp_path / "step=2.ckpt", "max_steps": 8, "max_epochs": 9}
    fit(tmp_path / "version_1", Lit(), token_batches(6), later, **options)
    assert read_run(tmp_path / "version_1").paths[-1].points.tolist() == [0, 1, 7]


class Remembering(Monitor):
    def start(self, context):
        super().start(context)
        self.loaded = None

    def state_dict(self):
        return {"count": 1, "private": {"text": "confidential"}}

    def load_state_dict(self, state):
        self.loaded = state


def test_a_monitors_private_state_can_be_read_only_with_the_logs(tmp_path):
    state = train(tmp_path / "0", BATCHES, None, [Remembering()], probe=False)
    assert "confidential" not in str(state)
    train(tmp_path / "1", BATCHES, state, [monitor := Remembering()], probe=False)
    assert monitor.loaded == {"count": 1, "private": {"text": "confidential"}}
    shutil.rmtree(tmp_path / "0")
    with pytest.warns(HStatsWarning, match="state is reset"):
        train(tmp_path / "2", BATCHES, state, [monitor], probe=False)
    assert monitor.loaded == {"count": 1, "private": {}}


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_lightning_finds_the_probe_from_version_to_version_also_after_a_move(tmp_path):
    def resume(root, batches, epochs, checkpoint=None):
        options = {"logger": TensorBoardLogger(root), "enable_checkpointing": True, "max_epochs": epochs}
        made = fit(root, Lit(), batches, HStats(), ckpt_path=checkpoint, **options)
        assert not token_ids_in(saved_state(made.checkpoint_callback.best_model_path), BATCHES[0])
        assert probe_in(made.log_dir) == PROBE

    def checkpoint_of(folder):
        return next(tmp_path.glob(f"{folder}/checkpoints/*.ckpt"))

    resume(tmp_path / "here", BATCHES, 1)
    resume(tmp_path / "here", OTHERS, 2, checkpoint_of("here/lightning_logs/version_0"))
    shutil.rmtree(tmp_path / "here/lightning_logs/version_0")
    (tmp_path / "here").rename(tmp_path / "moved")
    resume(tmp_path / "elsewhere", OTHERS, 3, checkpoint_of("moved/lightning_logs/version_1"))


def test_the_hugging_face_trainer_finds_the_probe_after_a_move_or_takes_validation_data(tmp_path):
    def run(folder, steps, checkpoint=None, eval_rows=ROWS[8:16]):
        settings = {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
        made = hugging_face_trainer(tmp_path / folder, HStatsCallback([LayerJSD(every_n_steps=1)]), **settings)
        made.eval_dataset = eval_rows
        made.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        return probe_in(tmp_path / folder)

    first = run("first", 1, eval_rows=ROWS[:8])
    state = torch.load(tmp_path / "first/checkpoint-1/hstats_state.pt", weights_only=True)
    assert not token_ids_in(state, torch.tensor(first))
    (tmp_path / "first").rename(tmp_path / "moved")
    assert run("second", 2, "moved/checkpoint-1") == first
    shutil.rmtree(tmp_path / "moved/_hstats")
    with pytest.warns(HStatsWarning, match="A new probe is used"):
        assert run("third", 2, "moved/checkpoint-1") == torch.cat([row["input_ids"] for row in ROWS[8:12]]).tolist()


@pytest.mark.parametrize("login", ["", "me:hunter2@"])
def test_the_probe_is_found_on_a_store(tmp_path, login):
    root = f"memory://{login}{tmp_path.name}"
    state = train(f"{root}/version_0", BATCHES)
    assert "hunter2" not in str(state)
    train(f"{root}/version_1", OTHERS, state)
    assert probe_in(f"{root}/version_1") == PROBE


def test_a_relative_folder_is_found_from_another_working_directory(tmp_path):
    with chdir(tmp_path):
        state = train("first", BATCHES)
    train(tmp_path / "deep/second", OTHERS, state)
    assert probe_in(tmp_path / "deep/second") == PROBE


def _resume_where_only_rank_0_has_files(root, state):
    own = root / f"rank-{dist.get_rank()}"
    os.makedirs(own, exist_ok=True)
    monitor = Trajectories(axis="training", every_n_steps=1)
    with chdir(own):
        state = state | {"probe": state["probe"] | {"directory": "first"}}
        state = train("second", OTHERS, state, [LayerJSD(every_n_steps=1), monitor])
        return monitor.context.probe.tokens.ids.flatten().tolist(), sorted(os.listdir())


def test_all_ranks_get_the_probe_that_only_rank_0_can_read(tmp_path, on_ranks):
    state = train(tmp_path / "rank-0/first", BATCHES)
    found = on_ranks(_resume_where_only_rank_0_has_files, tmp_path, state)
    assert found == [(PROBE, ["first", "second"]), (PROBE, [])]


@pytest.mark.parametrize("fault", ["deleted", "cut short", "of a newer version"])
def test_without_its_file_a_resume_takes_a_new_probe_says_so_and_keeps_that(tmp_path, fault):
    def monitors():
        return [LayerJSD(every_n_steps=1), Trajectories(axis="training", every_n_steps=1)]

    state = train(tmp_path, BATCHES, None, monitors())
    (file,) = tmp_path.glob("hstats_probe_*")
    if fault == "deleted":
        file.unlink()
    elif fault == "cut short":
        file.write_bytes(file.read_bytes()[:500])
    else:
        torch.save(torch.load(file) | {"version": 2}, file)
    with pytest.warns(HStatsWarning, match=f"{file.name}, could not be read.*A new probe is used") as warnings:
        state = train(tmp_path, OTHERS, state, monitors())
    assert len(warnings) == 1
    train(tmp_path, BATCHES, state, monitors())
    run = read_run(tmp_path)
    assert [each.token_ids.tolist() for each in run.jsd] == [PROBE] * 2 + [OTHER_PROBE] * 4
    assert run.paths[-1].points.tolist() == [2, 3, 4, 5]

    figures = {card.title: card.figure() for card in cards_of(JSDSnapshot, [run.snapshots(JSDSnapshot)], Controls({}))}
    for title in ("Depth of thinking over training", "Mean JSD by block over training"):
        assert [mark.at for mark in figures[title].panels[0].marks if isinstance(mark, Guide)] == [2]
    line = next(mark for mark in figures["Depth of thinking over training"].panels[0].marks if isinstance(mark, Line))
    assert np.isnan(line.y).tolist() == [False, False, True, False, False, False, False]
    assert all(subject.cards[0].figure().panels for subject in subjects(list(run.jsd)))


def test_an_earlier_checkpoint_keeps_its_probe_when_a_resume_is_given_another(tmp_path, caplog):
    state = train(tmp_path, BATCHES)
    train(tmp_path, BATCHES, state, probe=OTHERS[0])
    assert "the probe has changed since before the resume" in caplog.text
    train(tmp_path / "again", OTHERS, state)
    assert probe_in(tmp_path / "again") == PROBE


class OnProbe(Monitor):
    """A steady signal that is 100 times as large on the other probe."""

    wants = frozenset({"probe"})

    def __init__(self, on_probe):
        super().__init__()
        self.signals = (Signal("mine", on_probe=on_probe),)

    def measure_step(self, step):
        return {"mine": 1.0 if self.context.probe.tokens.ids.flatten().tolist() == PROBE else 100.0}


@pytest.mark.parametrize("on_probe", [True, False])
def test_a_new_probe_is_not_judged_by_the_baselines_of_the_old_one(tmp_path, on_probe):
    state = train(tmp_path, token_batches(110), None, [OnProbe(on_probe), SpikeAlerts()])
    next(tmp_path.glob("hstats_probe_*")).unlink()
    with pytest.warns(HStatsWarning, match="A new probe"):
        train(tmp_path, token_batches(15, seed=5), state, [OnProbe(on_probe), SpikeAlerts()])
    run, expected = read_run(tmp_path), [] if on_probe else ["mine"]
    assert [alert.signal for alert in run.alerts] == expected
    assert [alert.signal for alert in SpikeAlerts().replay(run)] == expected


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_checkpoint_after_validation_alone_holds_no_tokens(tmp_path, is_writable):
    if not is_writable:
        (tmp_path / "logs").write_text("a file is in the way")
    made = trainer(tmp_path, HStats([LayerJSD()], log_dir=tmp_path / "logs"))
    with nullcontext() if is_writable else pytest.warns(HStatsWarning):
        made.validate(Lit(), loader(BATCHES), verbose=False)
    made.save_checkpoint(tmp_path / "saved.ckpt")
    assert not token_ids_in(saved_state(tmp_path / "saved.ckpt"), BATCHES[0])


def test_a_dry_run_leaves_no_probe_to_be_missed(tmp_path):
    made = fit(tmp_path, module := Lit(), BATCHES, callback := HStats(), fast_dev_run=True)
    made.test(module, loader(BATCHES), verbose=False)
    assert callback.state_dict()["probe"] is None
