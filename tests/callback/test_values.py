"""What a real Trainer writes, against the definitions."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_hstats import HStats, JumpNorms, PositionLoss, read_run
from tests.support import reference
from tests.support.models import GPT, Letters, Lit, pair_batches, token_batches
from tests.support.runs import assert_same_scalars, events, fit, loader, monitors, scalars, trainer


@pytest.mark.parametrize("form", [token_batches, pair_batches])
def test_each_window_holds_its_own_batches(tmp_path, form):
    module, batches = Lit(lr=0), token_batches(5)
    fit(tmp_path, module, form(5), HStats(monitors(every=2)))
    run = read_run(tmp_path)
    assert [record.step for record in run.jumps] == [1, 3, 4]
    for jumps, curve, window in zip(run.jumps, run.losses, (batches[:2], batches[2:4], batches[4:]), strict=True):
        expected = reference.of_gpt(module.model, window)
        expected.check_jumps(jumps)
        expected.check_loss(curve)
    reference.check_jsd(run.jsd[-1], reference.gpt_readouts(module.model, batches[0][:, :-1]))


def test_segments_are_the_same_when_measured_as_on_an_accelerator(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_hstats.functional.devices.HOST", None)
    module, batches = Lit(lr=0), token_batches(2)
    fit(tmp_path, module, batches, HStats(monitors()))
    reference.of_gpt(module.model, batches).check_jumps(read_run(tmp_path).jumps[0])


@pytest.mark.parametrize("held", [2, 3, 64])
@pytest.mark.slow
def test_passes_that_are_counted_together_give_what_they_give_alone(tmp_path, monkeypatch, held):
    batches = [*token_batches(3), *token_batches(2, rows=2, length=20), *token_batches(5, seed=1)]
    for name, most in (("alone", 1), ("together", held)):
        monkeypatch.setattr("lightning_hstats.model.capture.backlog.MOST_PASSES", most)
        fit(tmp_path / name, Lit(), batches, HStats(monitors(5)), accumulate_grad_batches=2)
    assert_same_scalars(tmp_path / "together", tmp_path / "alone", rtol=1e-6)
    (alone,), (together,) = (read_run(tmp_path / name).signals for name in ("alone", "together"))
    torch.testing.assert_close(together.per_layer, alone.per_layer)
    np.testing.assert_array_equal(together.largest_ids, alone.largest_ids)


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_the_gradient_norm_covers_small_and_large_parameters(tmp_path, precision):
    module, norms = Lit(GPT(width=64)), []
    note = LambdaCallback(
        on_before_optimizer_step=lambda *_: norms.append(
            float(torch.cat([p.grad.flatten() for p in module.parameters()]).double().norm())
        )
    )
    fit(tmp_path, module, token_batches(2), HStats(monitors()), note, precision=precision)
    np.testing.assert_allclose(read_run(tmp_path).signals[0].per_step["grad_norm"], norms, rtol=1e-6)


def test_a_tokenizer_gives_the_segment_ends(tmp_path):
    module, batches = Lit(lr=0), token_batches(2, length=60)
    module.tokenizer = Letters()
    fit(tmp_path, module, batches, HStats())
    run = read_run(tmp_path)
    reference.of_gpt(module.model, batches, boundary_ids=(1, 2)).check_jumps(run.jumps[0])
    assert "".join(run.jsd[0].text) == Letters().decode(batches[0][:, :-1].flatten().tolist())


@pytest.mark.parametrize("step", [0, 2])
def test_a_step_jump_spans_one_update_with_dropout_off(tmp_path, step):
    batches, (probe,) = token_batches(step + 1), token_batches(1, rows=3, length=9, seed=7)
    before, after = Lit(GPT(dropout=0.3)), Lit(GPT(dropout=0.3))
    torch.manual_seed(1)
    if step:
        fit(tmp_path / "before", before, batches[:-1])
    torch.manual_seed(1)
    fit(tmp_path / "after", after, batches, HStats([JumpNorms(every_n_steps=step + 1)], probe=probe))
    old, new = (
        reference.block_outputs(model.blocks, lambda model=model: model(probe[:, :-1]))[1].reshape(3, 24, -1)
        for model in (copy.deepcopy(each.model).eval() for each in (before, after))
    )
    (record,) = read_run(tmp_path / "after").jumps
    reference.assert_distribution(record.distance["step"], np.linalg.norm(new - old, axis=-1))
    changes = np.abs(np.linalg.norm(new, axis=-1) - np.linalg.norm(old, axis=-1))
    reference.assert_distribution(record.norm_change["step"], changes, rtol=1e-4)
    assert record.rounding_floor is None


def test_under_bf16_a_tenfold_rate_gives_a_tenfold_step_jump(tmp_path):
    jumps = []
    for rate in (1e-6, 1e-5, 1e-4):
        module = Lit(lr=rate, optimizer=torch.optim.Adam)
        fit(
            tmp_path / str(rate), module, token_batches(2), HStats([JumpNorms(every_n_steps=2)]), precision="bf16-mixed"
        )
        jumps.append(scalars(tmp_path / str(rate))["hstats_jump/step/mean"][1])
    np.testing.assert_allclose(np.divide(jumps[1:], jumps[:-1]), 10, rtol=0.03)


def test_16_bit_weights_show_their_rounding_floor(tmp_path):
    fit(tmp_path, Lit(lr=0), token_batches(2), HStats([JumpNorms(every_n_steps=2)]), precision="bf16-true")
    (record,) = read_run(tmp_path).jumps
    assert (record.distance["step"].zeros == record.distance["step"].count).all()
    relative = record.rounding_floor / record.norm.p50
    assert ((relative > 2**-10) & (relative < 2**-6)).all()  # bf16 keeps 8 bits


def test_each_evaluation_and_dataloader_has_its_own_curve(tmp_path):
    module, first, second = Lit(), token_batches(2, seed=1), token_batches(3, length=7, seed=2)
    made = trainer(tmp_path, HStats())
    made.validate(module, [loader(first), loader(second)], verbose=False)
    made.test(module, loader(second), verbose=False)
    curves = {curve.split: curve for curve in read_run(tmp_path).losses}
    assert curves.keys() == {"val", "val_1", "test"}
    for split, batches in (("val", first), ("val_1", second), ("test", second)):
        reference.of_gpt(module.model, batches).check_loss(curves[split])


def test_validation_during_training_covers_its_own_run_only(tmp_path):
    module, val = Lit(), token_batches(2, seed=1)
    callback = HStats([PositionLoss()])
    fit(tmp_path, module, token_batches(4), callback, val=val, val_check_interval=2, num_sanity_val_steps=2)
    curves = [curve for curve in read_run(tmp_path).losses if curve.split == "val"]
    assert [curve.step for curve in curves] == [1, 3]
    reference.of_gpt(module.model, val).check_loss(curves[-1])


def test_the_default_probe_is_validation_data_if_some_comes_first(tmp_path):
    module, val = Lit(), token_batches(1, rows=5, length=200, seed=1)
    fit(tmp_path, module, token_batches(2), HStats(), val=val, num_sanity_val_steps=1)
    reference.check_jsd(read_run(tmp_path).jsd[-1], reference.gpt_readouts(module.model, val[0][:2, :128]))


@pytest.mark.figures
def test_stock_tensorboard_shows_the_headline_tags_and_figures(tmp_path):
    module, batches = Lit(lr=0), token_batches(2)
    fit(tmp_path, module, batches, HStats(monitors()))
    logged, expected = scalars(tmp_path), reference.of_gpt(module.model, batches)
    for group, measure in (("hstats_jump", "distance"), ("hstats_norm_change", "norm_change")):
        for level in ("token", "segment"):
            values = expected.values(f"{measure}/{level}")[-1]
            assert logged[f"{group}/{level}/count"] == {1: len(values)}
            assert logged[f"{group}/{level}/mean"][1] == pytest.approx(values.mean(), rel=1e-5)
    assert logged["hstats_loss/train/mean"][1] == pytest.approx(float(torch.stack(module.losses).mean()), rel=1e-5)
    assert (logged["hstats_jsd/layer_02"], logged["hstats_alerts/count"]) == ({0: 0, 1: 0}, {1: 0})
    assert 0 < logged["hstats_cost/share"][1] <= 1
    figures = {"jump/cdf", "loss/train/by_position", "jsd/by_block", "jsd/by_token", "jsd/by_step"}
    assert set(events(tmp_path).Tags()["images"]) == {f"hstats_{figure}" for figure in figures}
