"""Paths from a real Trainer, against NumPy's SVD; and looped models in the other monitors."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_hstats import HStats, SetupError, SpikeAlerts, Trajectories, read_run
from tests.support import reference, sharding
from tests.support.checks import of_documents, train_both
from tests.support.models import GPT, Letters, Lit, token_batches
from tests.support.runs import assert_same_scalars, fit, monitors, scalars

BATCHES = token_batches(4)
PROBE = BATCHES[0][:, :-1]


class Looped(GPT):
    """Its middle block runs `loops` times, or in training a random number of times if that is None."""

    def __init__(self, loops=5):
        super().__init__()
        self.loops = loops

    def hidden(self, ids):
        x = self.blocks[0](self.embed(ids) + self.places(torch.arange(ids.shape[1])))
        for _ in range(self.loops or (int(torch.randint(1, 9, ())) if self.training else 4)):
            x = self.blocks[1](x)
        return self.blocks[2](x)


def normalised(model, blocks):
    """`[tokens, points, width]`"""
    states = reference.block_outputs(blocks, lambda: model(PROBE))[1]
    with torch.no_grad():
        return model.norm(torch.from_numpy(states).float()).flatten(1, 2).transpose(0, 1).double().numpy()


def check_paths(record, states, atol=1e-4):
    rows = states.reshape(-1, states.shape[-1])
    _, singular, directions = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    projected = states @ directions[:6].T
    projected -= projected.mean(1, keepdims=True)
    signs = np.sign((projected * record.projected).sum((0, 1)))
    np.testing.assert_allclose(record.projected, projected * signs, atol=atol)
    np.testing.assert_allclose(record.explained, singular[:6] ** 2 / (singular**2).sum(), rtol=1e-4)
    np.testing.assert_allclose(record.distance, np.linalg.norm(states - states[:, -1:], axis=2), atol=atol)
    lengths = np.linalg.norm(states[:, -1], axis=1)
    assert record.last_move == pytest.approx(
        (np.linalg.norm(states[:, -1] - states[:, -2], axis=1) / lengths).mean(), 1e-3
    )
    units = states[:, -1] / lengths[:, None]
    assert record.mean_cosine == pytest.approx((units @ units.T)[~np.eye(len(units), dtype=bool)].mean(), abs=1e-5)


def test_along_depth(tmp_path):
    module = train_both(tmp_path, Lit, BATCHES, HStats([Trajectories(every_n_steps=2)], tokenizer=Letters()))
    record = read_run(tmp_path).paths[-1]
    check_paths(record, normalised(module.model, module.model.blocks))
    assert "".join(record.text) == Letters().decode(PROBE.flatten().tolist())
    assert scalars(tmp_path)["hstats_path/last_move"][3] == pytest.approx(record.last_move)


def test_along_recurrence(tmp_path):
    module = train_both(tmp_path, lambda: Lit(Looped()), BATCHES, HStats([Trajectories(axis="recurrence")]))
    _, record = read_run(tmp_path).paths
    assert (record.block, record.points.tolist()) == (1, [0, 1, 2, 3, 4])
    check_paths(record, normalised(module.model, module.model.blocks[1:2]))


def over_training():
    return HStats([Trajectories(axis="training", every_n_steps=1)])


def test_along_training_and_across_a_resume(tmp_path):
    module, snapshots = Lit(lr=0.1), []
    keeper = LambdaCallback(
        on_train_batch_end=lambda *_: snapshots.append(normalised(module.model, module.model.blocks[-1:]))
    )
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    fit(tmp_path / "whole", module, BATCHES, over_training(), keeper, saver, enable_checkpointing=True, max_epochs=2)
    fit(tmp_path / "resumed", Lit(), BATCHES, over_training(), ckpt_path=tmp_path / "step=4.ckpt", max_epochs=2)
    whole, resumed = (read_run(tmp_path / name).paths[-1] for name in ("whole", "resumed"))
    check_paths(whole, np.concatenate(snapshots, axis=1))
    assert resumed.points.tolist() == list(range(8))
    np.testing.assert_array_equal(resumed.projected, whole.projected)


@pytest.mark.slow
def test_the_history_is_bounded_and_keeps_both_ends(tmp_path):
    fit(tmp_path, Lit(), BATCHES * 12, over_training())
    points = read_run(tmp_path).paths[-1].points.tolist()
    assert (len(points), points[0], points[-2:]) == (32, 0, [46, 47])


def test_successive_snapshots_do_not_flip(tmp_path, monkeypatch):
    solve, calls = torch.linalg.eigh, iter(range(1000))

    def flipping(matrix):
        values, vectors = solve(matrix)
        return values, vectors * (-1) ** next(calls)

    monkeypatch.setattr(torch.linalg, "eigh", flipping)
    fit(tmp_path, Lit(), BATCHES * 3, HStats([Trajectories(every_n_steps=1)]))
    paths = np.stack([record.projected for record in read_run(tmp_path).paths])
    assert ((paths[1:] * paths[:-1]).sum((1, 2)) > 0).all()


@pytest.mark.figures
def test_fewer_points_than_components_give_a_smaller_picture(tmp_path, recwarn):
    fit(tmp_path, Lit(), BATCHES[:1], HStats([Trajectories(max_tokens=1)]))
    assert read_run(tmp_path).paths[0].projected.shape == (1, 3, 2)
    assert not [each for each in recwarn if "HStats" in str(each.message)]


@pytest.mark.slow
def test_recurrence_on_a_model_that_repeats_nothing_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r'each of 3 blocks ran once.*axis="depth"'):
        fit(tmp_path, Lit(), BATCHES, HStats([Trajectories(axis="recurrence")]))


def _on_two(directory, layout):
    callback = HStats([Trajectories(every_n_steps=1)])
    fit(directory, sharding.Sharded(layout), BATCHES[dist.get_rank() :: 2], callback, **sharding.options(layout))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_two_ranks_give_what_one_gives(tmp_path, on_ranks, layout):
    on_ranks(_on_two, tmp_path / "two", layout)
    fit(tmp_path / "one", Lit(), BATCHES, HStats([Trajectories(every_n_steps=1)]), accumulate_grad_batches=2)
    assert_same_scalars(tmp_path / "two", tmp_path / "one")
    np.testing.assert_allclose(*(read_run(tmp_path / name).paths[-1].projected for name in ("two", "one")), atol=1e-4)


def test_each_application_of_a_block_is_a_layer_in_the_other_monitors(tmp_path):
    module = train_both(tmp_path, lambda: Lit(Looped()), BATCHES[:2])
    run, model = read_run(tmp_path), Looped()
    expected = of_documents(model.blocks, model, [(row[:-1], row[1:]) for row in BATCHES[0]])
    assert len(run.jumps[0].norm.count) == 7
    expected.check_jumps(run.jumps[0])
    expected.check_loss(run.losses[0])
    reference.check_jsd(run.jsd[-1], reference.gpt_readouts(module.model, PROBE))


@pytest.mark.slow
def test_a_depth_that_changes_neither_crashes_nor_alerts(tmp_path):
    torch.manual_seed(0)
    fit(tmp_path, Lit(Looped(None), lr=1e-3), token_batches(220), HStats([*monitors(50)[:3], SpikeAlerts()]))
    run = read_run(tmp_path)
    assert not run.alerts
    counts = run.jumps[0].norm.count
    assert len(counts) == 10
    assert run.jumps[0].layers == ((0, 0), *((1, call) for call in range(8)), (2, 0))
    assert counts[0] == counts[1] == counts[9] == 50 * 48 > counts[2] > counts[8] > 0
