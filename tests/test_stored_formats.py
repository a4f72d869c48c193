"""What a release stored opens in every later one. The files in `samples/` are never rewritten."""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
import torch

from lightning_hstats import (
    Alert,
    Chart,
    DecodingTrace,
    HStats,
    JumpNorms,
    LayerJSD,
    Monitor,
    PositionLoss,
    Rewind,
    SpikeAlerts,
    Stability,
    Trajectories,
    read_run,
)
from lightning_hstats.figures import Figure, Line, Panel
from lightning_hstats.records.storage.codec import KINDS
from tests.health.alerts.faults import BATCHES, Faulty
from tests.health.recovery.support import Plant, adam, told
from tests.recorder.test_probe_file import saved_state, token_ids_in
from tests.support import reference
from tests.support.models import GPT, Letters, usual_loss
from tests.support.runs import fit

FIRST = Path(__file__).parent / "samples/v1"
SECOND = Path(__file__).parent / "samples/v2/rewound"
THIRD = Path(__file__).parent / "samples/v3"
FOURTH = Path(__file__).parent / "samples/v4"


def callback():
    """The samples are of 112 steps of `Faulty([105], lr=0)` on the first 56 batches, saved before the end."""
    monitors = [monitor(every_n_steps=110) for monitor in (JumpNorms, PositionLoss, LayerJSD)]
    monitors += [
        SpikeAlerts(every_n_steps=110),
        Trajectories(axis="training", every_n_steps=55, max_tokens=4),
        DecodingTrace(prompts=[[1, 2]], answers=[[3]], mask_id=0, length=2, every_n_steps=110),
    ]
    return HStats(monitors, tokenizer=Letters())


def test_records_of_version_1():
    run = read_run(FIRST)
    assert {entry.kind for entry in run.entries} >= {"start", "scalars", "jumps", "loss", "jsd", "signals", "incident"}
    assert all(type(entry.packed().get()) is KINDS[entry.kind] for entry in run.entries)
    assert not run.skipped
    reference.check_jsd(run.jsd[0], reference.gpt_readouts(GPT(), BATCHES[0][:, :-1]))
    assert run.jumps[0].distance["token"].count.tolist() == [110 * 8 * 11] * 3
    assert (run.paths[1].points.tolist(), run.decoding[0].predictions.shape) == ([54, 109], (1, 2, 2))
    assert [(alert.step, alert.layer) for alert in SpikeAlerts().replay(run)] == [(105, 1)]


def test_the_journal_and_the_saved_batch_of_version_1():
    line = json.loads((FIRST / "alerts.jsonl").read_text())
    stored = Alert(**{field.name: line[field.name] for field in fields(Alert) if field.name in line})
    (alert,) = read_run(FIRST).alerts
    assert (stored.step, stored.value, tuple(stored.text)) == (alert.step, alert.value, alert.text)
    saved = json.loads((FIRST / "alert_batches" / Path(stored.batch_file).name).read_text())
    assert saved["batches"][0]["ids"] == BATCHES[105 - 56][:, :-1].tolist()


def test_a_checkpoint_with_state_of_version_1_goes_on(tmp_path):
    checkpoint = FIRST / "step-112.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["HStats"]["version"] == 1
    fit(tmp_path, Faulty([140], lr=0), BATCHES[:56], callback(), ckpt_path=checkpoint, max_epochs=3)
    run = read_run(tmp_path)
    assert run.run_id == read_run(FIRST).run_id
    assert [alert.step for alert in run.alerts] == [140]  # too soon for a new baseline
    assert run.losses[0].counts.sum() == (2 + 56) * 8 * 12
    assert run.paths[-1].points.tolist() == [54, 109, 164, 167]


class Squares(Monitor):
    def report(self, step):
        return [Chart(step=step, tag="mine/squares", figure=Figure([Panel([Line([1, 2], [1, 4])])], "Squares"))]


def rewinding():
    """The sample is of 120 steps of SGD on the first 60 batches, with a NaN planted before steps 19 and 22."""
    monitors = [monitor(every_n_steps=110) for monitor in (JumpNorms, PositionLoss, LayerJSD, Stability, Squares)]
    return HStats([*monitors, SpikeAlerts(every_n_steps=5)], tokenizer=Letters(), recovery=Rewind(every_n_steps=10))


def test_the_records_that_came_with_state_of_version_2():
    run = read_run(SECOND)
    assert {entry.kind for entry in run.entries} >= {"rewind", "chart", "end"}
    assert all(type(entry.packed().get()) is KINDS[entry.kind] for entry in run.entries)
    assert (run.status, told(run.rewinds), run.skipped) == ("finished", [(20, 10, 1.0), (25, 10, 0.5)], [])
    assert run.charts[0].figure.title == "Squares"
    usual_loss(model := GPT(), BATCHES[0]).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    reference.check_jsd(run.jsd[0], reference.gpt_readouts(model, BATCHES[0][:, :-1]))
    lines = [json.loads(line) for line in (SECOND / "alerts.jsonl").read_text().splitlines()]
    assert [(line["step"], line["to_step"]) for line in lines if line["kind"] == "rewind"] == [(20, 10), (25, 10)]


def test_a_checkpoint_with_state_of_version_2_goes_on(tmp_path):
    checkpoint, module = SECOND / "step-120.ckpt", adam(optimizer=torch.optim.SGD, lr=0.01)
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["HStats"]["version"] == 2
    made = fit(tmp_path, module, BATCHES[:60], Plant(149), rewinding(), ckpt_path=checkpoint, max_epochs=3)
    run = read_run(tmp_path)
    assert (run.run_id, told(run.rewinds)) == (read_run(SECOND).run_id, [(150, 140, 0.5)])
    # The checkpoint's optimizer holds the rate that was cut. Updates go on at that rate, and it is cut only once.
    assert made.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.01)
    assert run.signals[-1].per_step["learning_rate"] == pytest.approx(0.005)
    assert {alert.kind for alert in run.alerts} == {"non_finite"}


def following():
    """The sample is of `Faulty([104, *range(117, 180)], lr=0)` on the first 60 batches, saved at 120 of 121 steps."""
    return HStats([Stability(every_n_steps=110), SpikeAlerts()], tokenizer=Letters(), recovery=Rewind())


def test_the_records_that_came_with_state_of_version_3():
    run = read_run(THIRD)
    assert all(type(entry.packed().get()) is KINDS[entry.kind] for entry in run.entries)
    assert [(alert.step, alert.cause, alert.ended, alert.ended_after) for alert in run.alerts[:1]] == [
        (104, "block", "passed", 1)
    ]
    assert not run.skipped


def test_a_checkpoint_with_state_of_version_3_tells_the_alert_that_was_waiting(tmp_path):
    checkpoint, module = THIRD / "step-120.ckpt", Faulty(range(117, 180), lr=0)
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["HStats"]["version"] == 3
    fit(tmp_path, module, BATCHES[:60], following(), ckpt_path=checkpoint, max_epochs=3)
    run = read_run(tmp_path)
    assert run.run_id == read_run(THIRD).run_id
    assert [(a.step, a.layer, a.batch_idx, a.ended, a.ended_after) for a in run.alerts] == [(117, 1, 57, "lasted", 63)]


@pytest.mark.parametrize(
    ("checkpoint", "make", "batches"),
    [(FIRST / "step-112.ckpt", callback, 56), (THIRD / "step-120.ckpt", following, 60)],
)
@pytest.mark.parametrize("epochs", [2, 3], ids=["nothing left to train", "training"])
def test_a_state_that_held_token_ids_is_saved_without_them(tmp_path, checkpoint, make, batches, epochs):
    assert token_ids_in(saved_state(checkpoint), BATCHES[0][:, :-1])
    options = {"ckpt_path": checkpoint, "max_epochs": epochs, "max_steps": 2 * batches + 1}
    fit(tmp_path, Faulty([], lr=0), BATCHES[:batches], make(), **options).save_checkpoint(tmp_path / "new.ckpt")
    state = saved_state(tmp_path / "new.ckpt")
    assert (state["version"], token_ids_in(state, BATCHES[0][:, :-1])) == (4, [])


def test_a_state_that_held_its_probe_keeps_it_over_two_resumes(tmp_path):
    path, others = FIRST / "step-112.ckpt", BATCHES[56:58]
    for number in range(2):
        options = {"ckpt_path": path, "max_epochs": 3 + number}
        made = fit(tmp_path / str(number), Faulty([], lr=0), others, callback(), **options)
        made.save_checkpoint(path := tmp_path / f"{number}.ckpt")
        assert read_run(tmp_path / str(number)).jsd[-1].token_ids.tolist() == BATCHES[0][:, :-1].flatten().tolist()


def tracing():
    """The sample is of `Faulty([], lr=0)` on the first 4 batches, saved at the end."""
    monitors = [LayerJSD(every_n_steps=2), Trajectories(axis="training", every_n_steps=2, max_tokens=4)]
    return HStats([*monitors, SpikeAlerts()], tokenizer=Letters())


def test_a_checkpoint_with_state_of_version_4_finds_its_probe_file_of_version_1(tmp_path):
    shutil.copytree(FOURTH, tmp_path / "version_0")
    (probe_file,) = FOURTH.glob("hstats_probe_*.pt")
    assert (saved_state(FOURTH / "step-4.ckpt")["version"], torch.load(probe_file, weights_only=True)["version"]) == (
        4,
        1,
    )
    options = {"ckpt_path": tmp_path / "version_0/step-4.ckpt", "max_epochs": 2}
    fit(tmp_path / "version_1", Faulty([], lr=0), BATCHES[4:8], tracing(), **options)
    run = read_run(tmp_path)
    assert [each.token_ids.tolist() for each in run.jsd] == [BATCHES[0][:, :-1].flatten().tolist()] * 5
    assert (run.paths[-1].points.tolist(), run.skipped) == ([0, 1, 3, 5, 7], [])
