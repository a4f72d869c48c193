"""What a fine-tune on chats is shown: answers, top tokens, the first token apart, and the change since the start."""

import copy
import shlex
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from lightning_hstats import HStats, JumpNorms, LayerJSD, PositionLoss, SpikeAlerts, read_run
from lightning_hstats.records.reading.verdict import judge
from tests.dashboard.test_pages import contents, runs_in
from tests.support import reference
from tests.support.models import GPT, Letters, Lit, pair_batches, token_batches
from tests.support.runs import fit, loader, scalars, trainer


def chats():
    """Prompts of several lengths; row 0 has a second turn, and row 3 no prompt."""
    batches = pair_batches(2)
    for _, targets in batches:
        for row, prompt in enumerate((2, 5, 8, 0)):
            targets[row, :prompt] = -100
        targets[0, 6:9] = -100
    return batches


def test_positions_also_count_from_the_start_of_each_answer(tmp_path):
    fit(tmp_path, Lit(lr=0), chats(), HStats([PositionLoss(every_n_steps=2)]), val=chats())
    expected = defaultdict(list)
    for ids, targets in chats():
        losses = cross_entropy(GPT()(ids).transpose(1, 2), targets, reduction="none").detach()
        for row, start, stop in ((0, 2, 6), (0, 9, 12), (1, 5, 12), (2, 8, 12)):
            for position, loss in enumerate(losses[row, start:stop].tolist(), 1):
                expected[position].append(loss)
    for curve in (run := read_run(tmp_path)).losses:
        assert curve.answer.positions.tolist() == list(expected)
        assert curve.answer.counts.tolist() == [len(each) for each in expected.values()]
        np.testing.assert_allclose(curve.answer.loss, [np.mean(each) for each in expected.values()], rtol=1e-5)
    assert (len(run.losses), scalars(tmp_path)["hstats_loss/train/answer/tokens"]) == (2, {1: 36})
    assert next(iter(contents("loss", runs_in(tmp_path)))) == "Loss by position in the answer (val)"


def test_pretraining_has_no_answer_curve(tmp_path):
    fit(tmp_path, Lit(), token_batches(2), HStats([PositionLoss()]))
    assert read_run(tmp_path).losses[0].answer is None


def test_each_blocks_top_token_is_stored_and_supervised_tokens_lead(tmp_path):
    fit(tmp_path, Lit(lr=0), chats(), HStats([LayerJSD()], tokenizer=Letters()))
    (ids, targets), record = chats()[0], read_run(tmp_path).jsd[-1]
    logits, supervised = reference.gpt_readouts(GPT(), ids), (targets >= 0).flatten().numpy()
    assert record.top_ids.tolist() == logits.argmax(-1).tolist()
    assert record.top_tokens()[1][5] == Letters().decode([int(logits[1, 5].argmax())])
    np.testing.assert_allclose(record.supervised_mean, reference.layer_jsd(logits)[:, supervised].mean(1), atol=1e-5)

    cards = contents("layers", runs_in(tmp_path))
    np.testing.assert_array_equal(cards["Mean JSD by block"]["figure"]["data"][0]["y"], record.supervised_mean)
    assert "sequence 0, tokens 2–5 (answer)" in cards["JSD by token and block"]["subtitle"]
    assert np.shape(cards["What each block predicts"]["figure"]["data"][0]["text"]) == (4, 3)


@pytest.mark.parametrize("packed", [False, True])
def test_pairs_with_a_documents_first_token_are_counted_apart(tmp_path, packed):
    batches = token_batches(2)
    for batch in batches:
        batch[batch == 7], batch[:, 5] = 8, 7
    fit(tmp_path, Lit(lr=0), batches, HStats([JumpNorms()], document_end_id=7 if packed else None))
    model, (record,) = GPT(), read_run(tmp_path).jumps
    _, states = reference.block_outputs(model.blocks, lambda: model(torch.cat(batches)[:, :-1]))
    distances, first = np.linalg.norm(np.diff(states, axis=2), axis=-1), [0, 6] if packed else [0]
    later = [pair for pair in range(11) if pair not in first and not (packed and pair == 5)]
    for found, pairs in (
        (record.first_pairs, first),
        (record.later_pairs, later),
        (record.distance["token"], first + later),
    ):
        reference.assert_distribution(found, distances[:, :, pairs].reshape(3, -1))
    assert record.scalars()["hstats_jump/later_pairs/max"] == pytest.approx(distances[-1][:, later].max())


@pytest.mark.parametrize("every", [4, 50])
def test_the_change_since_the_start_is_that_of_the_weights(tmp_path, every):
    module, batches = Lit(lr=0.5), token_batches(6)
    module.model.blocks[0].requires_grad_(False)
    before = copy.deepcopy(module.model)
    fit(tmp_path, module, batches, HStats([JumpNorms(every_n_steps=every)]))
    old, new = (reference.block_outputs(m.blocks, lambda m=m: m(batches[0][:, :-1]))[1] for m in (before, module.model))
    expected = np.median((np.linalg.norm(new - old, axis=-1) / np.linalg.norm(old, axis=-1)).reshape(3, -1), axis=1)
    record = read_run(tmp_path).jumps[-1]
    assert (record.step, record.start_step, record.update_step) == (5, 0, 5 if every == 50 else None)
    np.testing.assert_allclose(record.since_start, expected, rtol=1e-4)
    assert contents("jumps", runs_in(tmp_path))["Change since the start, by block"]["figure"]


@pytest.mark.parametrize(
    ("steps", "monitor", "verdict"),
    [
        (3, SpikeAlerts, "needs 100 steps"),
        (3, PositionLoss, "not checked"),
        (101, SpikeAlerts, "steps 0–100: no alerts."),
    ],
)
def test_a_fit_ends_with_its_verdict_and_how_to_open_it(tmp_path, caplog, steps, monitor, verdict):
    folder = tmp_path / "my logs"
    fit(folder, Lit(lr=0), token_batches(steps), HStats([monitor()]))
    first, second = [record.message for record in caplog.records if record.name.endswith("hstats")][-2:]
    assert verdict in first
    assert f"tensorboard --logdir {shlex.quote(str(folder) + '/')}" in second
    assert second.endswith("/#hstats")


def test_an_inspection_is_no_part_of_training(tmp_path):
    module, callback, batches = Lit(), HStats(), token_batches(3)
    made = trainer(tmp_path, callback, limit_val_batches=1)
    made.validate(module, loader(batches), verbose=False)
    assert judge(read_run(tmp_path)).text.startswith("Inspected, not trained")
    made.fit(module, loader(batches), loader(batches))
    run = read_run(tmp_path)
    [inspection] = run.inspections.values()
    assert ([record.step for record in run.jumps], len(inspection.jumps)) == ([2], 1)
    assert [shown.state for shown in runs_in(tmp_path)] == ["finished", "inspected"]
