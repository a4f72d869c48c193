"""Sound designs are measured rightly, advice fits, findings end, and a check passes only if it could have failed."""

from functools import partial
from itertools import count

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.checks import designs
from benchmarks.checks.cases import MISTAKES, SOUND
from benchmarks.checks.equalities import RotaryGPT
from benchmarks.checks.parts import GPT, labelled, loop, text, usual_loss, windows
from lightning_hstats import Checks, HStats, PositionLoss, read_run
from lightning_hstats.health.checks import overlap, repeated_rows
from lightning_hstats.records.reading.verdict import judge
from tests.support.models import Lit
from tests.support.runs import assert_same_weights, fit, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("make", [designs.ShiftsItsIds, designs.shifts_its_embeddings])
def test_the_loss_curve_of_a_model_that_shifts_its_input_is_its_own_loss(tmp_path, caplog, make):
    losses = []

    def loss(model, ids):
        losses.append(designs.on_own_ids(model, ids))
        return losses[-1]

    fit(tmp_path, Lit(make(), loss), text(6), HStats(extra=[PositionLoss(every_n_steps=1)]))
    run = read_run(tmp_path)
    logged = {curve.step: curve.mean for curve in run.losses if curve.counts.sum()}
    assert logged == pytest.approx({step: float(losses[step].detach()) for step in range(1, 6)}, rel=1e-5)
    assert "future_leak" in run.checks.passed
    assert "batch_fn" not in caplog.text


def test_a_block_that_predicts_further_ahead_is_no_part_of_the_trunk(tmp_path):
    model, batches = designs.TwoAhead(), text(1)
    expected = designs.entropy(model(batches[0])[0][:, :-1], batches[0][:, 1:]).detach()
    fit(tmp_path, Lit(model, designs.two_ahead_loss), batches, HStats())
    run = read_run(tmp_path)
    assert len(run.jumps[-1].norm.mean) == 3
    assert run.losses[0].mean == pytest.approx(float(expected), rel=1e-5)
    assert (run.findings, "future_leak" in run.checks.passed, bool(run.jsd)) == ([], True, True)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lightnings_demo_gives_its_decoder_the_target", "already shifted"),
        ("shifted_for_a_model_that_shifts_its_ids", "shifts its own input"),
        ("expert_choice", "expert choice"),
        ("batch_norm", "batch norm"),
        ("backbone_under_no_grad_for_good", "`no_grad`"),
    ],
)
def test_the_advice_fits(tmp_path, name, words):
    MISTAKES[name].run(tmp_path)
    assert words in read_run(tmp_path).findings[0].advice


def test_without_a_probe_unshifted_labels_are_a_warning_that_names_the_design(tmp_path):
    loop(tmp_path, designs.ShiftsItsIds(), text(2), designs.on_own_ids, probe=False)
    (finding,) = read_run(tmp_path).findings
    assert (finding.severity, "shifts its own input" in finding.advice) == ("warning", True)


def test_a_finding_ends_when_it_stops_being_true(tmp_path, caplog):
    model, steps = GPT(), count()
    hook = model.blocks[1].register_forward_hook(lambda module, args, output: output.detach())

    def loss(model, batch):
        if next(steps) == 30:
            hook.remove()
        return usual_loss(model, batch)

    fit(tmp_path, Lit(model, loss), text(52), HStats())
    run = read_run(tmp_path)
    assert (run.findings, [(each.check, each.step) for each in run.ended_findings]) == ([], [("no_gradient", 24)])
    assert "no_gradient" in run.checks.passed
    assert "no_gradient" not in judge(run).brief
    assert caplog.text.count("`no_gradient` no longer applies") == 1


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("sampling_with_replacement", "repeated_data"),
        ("four_letters_at_their_true_entropy", "not_learning"),
        ("end_of_turn_and_then_a_masked_end_token", "eos_not_trained"),
        ("experts_that_are_added_in_any_order", "future_leak"),
    ],
)
def test_a_check_that_cannot_tell_does_not_pass(tmp_path, name, check):
    SOUND[name].run(tmp_path)
    assert check in read_run(tmp_path).checks.not_made


@pytest.mark.parametrize(("offset", "due"), [(10_240 + 9, ["validation_in_training"]), (14_000, [])])
def test_validation_data_are_found_late_in_more_text_than_is_remembered(tmp_path, monkeypatch, offset, due):
    monkeypatch.setattr(overlap, "_SLOTS", 256)
    batches = [torch.cat(each) for each in zip(*[iter(windows(32, 0, count=100))] * 10, strict=True)]
    loop(tmp_path, GPT(), batches, val=windows(32, offset, count=20))
    run = read_run(tmp_path)
    assert [finding.check for finding in run.findings] == due
    assert ("validation_in_training" in run.checks.passed) == (not due)


def test_a_loop_is_found_after_more_rows_than_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(repeated_rows, "_REMEMBERED", 256)
    loop(tmp_path, GPT(), text(25, rows=32, length=17) + text(5, rows=32, length=17, seed=1) * 5)
    assert [(finding.check, finding.step) for finding in read_run(tmp_path).findings] == [("repeated_data", 49)]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_noisy_experts_are_causal_whatever_the_seed(tmp_path, seed, dropout):
    model = designs.with_mlps(partial(designs.Experts, dropout), seed=seed).bfloat16()
    fit(tmp_path, Lit(model, usual_loss), text(2, seed=seed), HStats(extra=[Checks(deep=True)]))
    run = read_run(tmp_path)
    assert (run.findings, run.losses[0].counts.sum()) == ([], 2 * 4 * 23)


class SavesBlocksOnly(Lit):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: each for name, each in checkpoint["state_dict"].items() if ".1." not in name}


def test_what_a_hook_drops_from_a_checkpoint_is_seen_in_a_real_save(tmp_path):
    fit(tmp_path / "unsaved", SavesBlocksOnly(GPT(), usual_loss), text(2), HStats())
    assert "on_save_checkpoint" in read_run(tmp_path / "unsaved").checks.not_made["checkpoint_incomplete"]
    saving = ModelCheckpoint(tmp_path, every_n_train_steps=2)
    fit(tmp_path / "saved", SavesBlocksOnly(GPT(), usual_loss), text(3), HStats(), saving, enable_checkpointing=True)
    (finding,) = read_run(tmp_path / "saved").findings
    assert (finding.check, finding.layer) == ("checkpoint_incomplete", 1)


@pytest.mark.parametrize("name", [name for name in MISTAKES if f"{name}_corrected" in SOUND])
def test_a_corrected_twin_passes_the_check(tmp_path, name):
    SOUND[f"{name}_corrected"].run(tmp_path)
    checks = read_run(tmp_path).checks
    assert MISTAKES[name].check in checks.passed


def test_deep_checks_leave_the_model_and_its_gradients_as_they_were(tmp_path):
    def trained(folder, *callbacks):
        model = RotaryGPT()
        fit(folder, Lit(model, usual_loss), text(2, rows=1, length=130), *callbacks)
        return [*weights(model), *(each.grad for each in model.parameters()), torch.get_rng_state()]

    assert_same_weights(trained(tmp_path / "deep", HStats([Checks(deep=True)])), trained(tmp_path / "bare"))
    assert {"wrong_backward", "precision_loss", "cache_mismatch"} <= set(read_run(tmp_path / "deep").checks.passed)


@pytest.mark.pretrained
def test_a_pretrained_model_gets_no_finding_from_the_deep_checks(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    ids = tokenizer(topics["types"][:4000], return_tensors="pt").input_ids[:, :384]
    loss, optimizer = torch.autocast("cpu", torch.bfloat16)(usual_loss), torch.optim.SGD(model.parameters(), 1e-5)
    for parameter in model.train().parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    loop(tmp_path, model, [labelled(ids)], loss, optimizer, deep=True, tokenizer=tokenizer)
    run = read_run(tmp_path)
    print(run.checks.not_made)
    assert run.findings == []
    assert {"precision_loss", "cache_mismatch"} <= set(run.checks.passed)
