"""Each validation set is judged against its own best and its noise."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.tab import logs, made_up
from lightning_hstats import HStats, PositionLoss, Recorder, SpikeAlerts, cli, read_run
from lightning_hstats.metrics import LossByPosition
from lightning_hstats.outputs.closing import Closing
from lightning_hstats.records.base import Saved
from lightning_hstats.records.reading.validation import ValidationLog
from lightning_hstats.records.reading.verdict import judge
from tests.functional.test_power_law import documents
from tests.records.test_verdict import ended, healthy, rewound
from tests.support.models import GPT, Lit, usual_loss
from tests.support.runs import fit, loader, trainer

CURVE = made_up.loss()  # in the form of earlier releases: it has no errors by document


def curves(split, losses, every=10, **fields):
    steps = range(every - 1, every * len(losses), every)
    return [
        replace(CURVE, split=split, step=step, mean=float(loss), **fields)
        for step, loss in zip(steps, losses, strict=True)
    ]


def judged(records, **facts):
    log = ValidationLog()
    for record in sorted(records, key=lambda record: record.step):
        log.add(record)
    return log.judge(**facts)


FALLING, RISING = [4, 3, 2.4, 2, 1.5, 1], [2, 2.4, 2.9, 3.3, 3.7, 4]
U_SHAPE = [4, 3, 2.65, 3.3, 4.2, 5.05]


@pytest.mark.parametrize(
    ("sets", "facts", "is_worse", "pattern"),
    [
        ({"val": U_SHAPE, "train": FALLING}, {}, True, "overfitting"),
        ({"val": U_SHAPE, "train": FALLING}, {"data_changed": True}, True, None),
        ({"val": U_SHAPE, "train": [4, 3, 2.4, 3.5, 2.5, 2]}, {}, True, None),
        ({"val": U_SHAPE, "train": U_SHAPE}, {}, True, None),
        ({"val": U_SHAPE, "train": U_SHAPE}, {"has_other_objective": True}, False, None),
        ({"val": U_SHAPE, "train": FALLING}, {"has_other_objective": True}, True, "overfitting"),
        ({"val": RISING, "train": FALLING}, {}, True, None),
        ({"val": RISING, "val_1": FALLING, "train": FALLING}, {}, True, "forgetting"),
        (
            {"val": np.add(RISING, 2.5), "val_1": FALLING, "train": FALLING},
            {},
            True,
            None,
        ),  # a sample of the training data?
        ({"val": [9, 4, 2.65, 2.7, 3.1, 3.2]}, {}, True, None),
        ({"val": [2.65, 5.05]}, {}, True, None),
        ({"val": [2.65, 2.8]}, {}, False, None),
        ({"val": [5.05]}, {}, False, None),
        ({"val": [3, 2.8, 5, 2.7, 2.6, 2.62]}, {}, False, None),
        ({"val": [1e-3, 1e-4, 5e-3]}, {}, False, None),
        ({"val": [*np.linspace(3, 2, 300), *np.linspace(2, 2.2, 900)]}, {}, True, None),
    ],
)
def test_a_rise_is_named_only_where_the_curves_show_why(sets, facts, is_worse, pattern):
    found = judged([each for split, losses in sets.items() for each in curves(split, losses)], **facts)["val"]
    assert (found.is_worse, found.pattern, found.best_loss) == (is_worse, pattern, min(sets["val"]))


@pytest.mark.parametrize("evaluations", [2, 3, 5, 8, 20, 100])
@pytest.mark.parametrize(("noise", "error"), [(0.06, 0.0), (0.3, 0.3)], ids=["noisy weights", "random batches"])
def test_a_noisy_flat_curve_is_not_worse(evaluations, noise, error):
    spread = error * np.sqrt(CURVE.counts.sum())
    runs = np.random.default_rng(0).normal(3, noise, (100, evaluations))
    assert sum(judged(curves("val", losses, spread=spread))["val"].is_worse for losses in runs) <= 1


@pytest.mark.parametrize(("count", "is_same", "is_worse"), [(60, True, True), (60, False, False), (8, True, False)])
def test_a_small_rise_counts_on_many_documents_that_stay_the_same(count, is_same, is_worse):
    random, records = np.random.default_rng(0), []
    for step, rise in enumerate(np.linspace(0, 0.25, 10)):
        losses = documents(np.random.default_rng(0) if is_same else random, count)
        metric, position = LossByPosition(), torch.arange(64).expand_as(losses)
        metric.add(losses - 2 + rise, losses * 0, (losses.abs() * 1e4).long(), position, length=64)
        records.append(metric.curve(step, "val"))
    assert judged(records)["val"].is_worse == is_worse


def test_an_evaluation_of_another_size_is_not_compared():
    *earlier, last = curves("val", [2, 2, 2, 4])
    assert not judged([*earlier, replace(last, counts=last.counts * 10)])["val"].is_worse


def test_the_state_does_not_grow_with_the_run():
    log = ValidationLog()
    for record in curves("val", np.linspace(2, 3, 1000)):
        log.add(record), log.add(Saved(step=record.step, path=f"s3://bucket/{record.step}"))
    state = log.state_dict()
    assert max(len(state["series"]["val"]), len(state["checkpoints"])) <= 201
    assert ValidationLog.restored(state).judge() == log.judge()
    assert log.judge()["val"].checkpoint == "s3://bucket/9"


@pytest.mark.parametrize(
    ("others", "text"),
    [
        ([], "best at step 74, and is now 1.9 times that (2.65 to 5.05). No checkpoint"),
        (["a", "b", "c"], "The best checkpoint is {}/b, of step 74."),
        (["a", "gone", "c"], "The best checkpoint is {}/a, of step 49."),
        (["gone", "last", "last"], "No checkpoint"),
        ([rewound(150, 75, 90)], "Rewound"),
    ],
)
def test_the_verdict_names_the_best_checkpoint_that_is_left(tmp_path, caplog, others, text):
    if is_named := all(isinstance(each, str) for each in others):
        for name in {*others} - {"gone"}:
            (tmp_path / name).touch()
        others = [
            Saved(step=step, path=str(tmp_path / name)) for step, name in zip((49, 74, 149), others, strict=False)
        ]
    records = sorted([*healthy(), *curves("val", U_SHAPE, 25), *others], key=lambda record: record.step)
    logs.write(tmp_path / "logs", records := [logs.start(), *records, ended(149)])
    verdict, closing = judge(read_run(tmp_path / "logs")), Closing()
    assert text.format(tmp_path) in verdict.text
    assert (verdict.level, verdict.status == "alerts", "worse" in verdict.text) == ("unsure", is_named, is_named)
    for record in records:
        closing.add(record)
    closing.print("logs")
    assert closing_line(caplog).endswith(verdict.text[1:])


def skewed(count, seed, rows=8):
    """Some tokens are more frequent. That is all that carries over to other batches."""
    weights, generator = 1 / torch.arange(1.0, 50), torch.Generator().manual_seed(seed)
    return list(1 + weights.multinomial(count * rows * 13, True, generator=generator).view(count, rows, 13))


def watching():
    return [PositionLoss(every_n_steps=10), SpikeAlerts()]


def closing_line(caplog):
    return [line for line in caplog.text.splitlines() if "HStats: steps" in line][-1]


@pytest.mark.slow
def test_a_trainer_that_overfits_is_amber_everywhere_also_after_a_resume(tmp_path, caplog, capsys):
    def train(epochs, checkpoint=None):
        saver = ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, save_last=True, every_n_epochs=2)
        made = trainer(tmp_path / "logs", HStats(watching()), saver, max_epochs=epochs, **options)
        made.fit(module, loader(batches), [loader(held_out), loader(held_out[:1])], ckpt_path=checkpoint)
        return made

    module, batches, held_out = Lit(optimizer=torch.optim.AdamW), skewed(2, 0), skewed(4, 1)
    options = {"enable_checkpointing": True, "check_val_every_n_epoch": 2}
    train(50)
    made = train(54, tmp_path / "saved/last.ckpt")
    run = read_run(tmp_path / "logs")
    found, verdict = run.validation["val"], judge(run)
    assert (verdict.level, found.is_worse, found.pattern, set(run.validation)) == (
        "unsure",
        True,
        "overfitting",
        {"val", "val_1"},
    )
    assert f"best at step {found.best_step}," in verdict.text
    assert closing_line(caplog).count(f"{found.checkpoint}, of step {found.best_step}") >= 1
    assert verdict.text[1:].partition(" Also")[0][:200] in closing_line(caplog)

    made.validate(module, loader(held_out), ckpt_path=found.checkpoint, verbose=False)  # it loads those weights
    with torch.no_grad():
        assert found.best_loss == pytest.approx(usual_loss(module.model, torch.cat(held_out)).item(), rel=1e-5)
    capsys.readouterr()
    assert cli.main(["report", str(tmp_path / "logs"), "--json"]) == 0
    [reported] = json.loads(capsys.readouterr().out)["runs"]
    assert (reported["level"], reported["status"], reported["validation"]["val"]) == ("unsure", "alerts", vars(found))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 32], ids=["a tiny set", "a larger one"])
def test_a_trainer_that_has_converged_stays_green(tmp_path, rows):
    module = Lit(optimizer=torch.optim.AdamW, lr=0.02)
    fit(tmp_path, module, skewed(130, 0), HStats(watching()), val=skewed(1, 1, rows), val_check_interval=10)
    run = read_run(tmp_path)
    assert (judge(run).level, run.validation["val"].is_worse) == ("good", False)


@pytest.mark.slow
def test_a_plain_loop_that_forgets_one_set_while_it_learns_another(tmp_path, caplog):
    model, old, new = GPT(), skewed(42, 0), [50 - batch for batch in skewed(42, 1)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    for batch in old[2:]:
        usual_loss(model, batch).backward(), optimizer.step(), optimizer.zero_grad()
    with Recorder(model, watching(), log_dir=tmp_path) as recorder:
        for step, batch in enumerate(new[2:]):
            if step % 10 == 0:
                for split, batches in (("old", old[:2]), ("new", new[:2])):
                    with recorder.evaluation(split), torch.no_grad():
                        for each in batches:
                            recorder.start_batch(each), usual_loss(model, each), recorder.end_batch()
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(loss)
    found = read_run(tmp_path).validation
    assert (found["old"].pattern, found["old"].best_step, found["new"].is_worse) == ("forgetting", 0, False)
    assert "the old loss was best at step 0" in closing_line(caplog)


@pytest.mark.slow
def test_the_hugging_face_trainer_names_its_best_checkpoint_after_a_resume(tmp_path, caplog):
    from transformers import Trainer, TrainingArguments

    from lightning_hstats.huggingface import HStatsCallback
    from tests.huggingface.support import SETTINGS, logged
    from tests.support.families import family

    def rows(count, seed):
        return [{"input_ids": row, "labels": row} for row in torch.cat(skewed(count, seed))]

    settings = {
        "optim": "adamw_torch",
        "save_strategy": "steps",
        "eval_strategy": "steps",
        "eval_steps": 5,
        "save_steps": 5,
    }
    for steps in (40, 45):
        arguments = TrainingArguments(tmp_path, **SETTINGS | settings, max_steps=steps)
        sets = {"a": rows(3, 1), "b": rows(3, 2)}
        model = family(initializer_range=0.02)
        made = Trainer(
            model, arguments, train_dataset=rows(1, 0), eval_dataset=sets, callbacks=[HStatsCallback(watching())]
        )
        made.train(resume_from_checkpoint=steps > 40)
    losses, found = logged(made, "eval_a_loss"), read_run(tmp_path).validation["val_a"]
    assert (found.is_worse, found.best_loss, found.loss) == (
        True,
        pytest.approx(min(losses)),
        pytest.approx(losses[-1]),
    )
    assert found.checkpoint == str(tmp_path / f"checkpoint-{5 * (np.argmin(losses) + 1)}")
    assert found.checkpoint in closing_line(caplog)
