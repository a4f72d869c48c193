"""How findings are told, stored and acted on, and that making the checks leaves no trace."""

import json

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.checks import parts
from benchmarks.checks.mistakes import MISTAKES, OverTime, earlier, everything, seeing
from benchmarks.checks.parts import GPT, entropy, hugging_face, labelled, packed, padded, text, usual_loss
from lightning_hstats import Checks, Finding, HStats, Recorder, SetupError, inspect_model, read_run
from lightning_hstats.cli import main
from lightning_hstats.monitors.checks import CHECKS
from tests.support.models import Lit
from tests.support.runs import assert_same_weights, fit, weights


def leaky():
    return Lit(seeing(1, everything), usual_loss)


def checks_of(run):
    return [finding.check for finding in run.findings]


@pytest.mark.slow
def test_a_finding_goes_wherever_alerts_go_and_is_told_once(tmp_path, caplog, capsys):
    told = []
    fit(tmp_path, leaky(), text(30), HStats(extra=[Checks(on_finding=told.append)]))
    run = read_run(tmp_path)
    assert told == run.findings
    (finding,) = told
    assert isinstance(finding, Finding)
    assert (finding.check, finding.step, finding.layer) == ("future_leak", 0, 1)
    assert caplog.text.count("HStats finding: error at step 0 (future_leak)") == 1
    (line,) = map(json.loads, (tmp_path / "alerts.jsonl").read_text().splitlines())
    assert (line["kind"], line["check"], line["advice"]) == ("finding", "future_leak", finding.advice)
    assert {*run.checks.passed, *run.checks.not_made, "future_leak"} == set(CHECKS)
    assert "labels_not_shifted" in run.checks.passed
    main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")])
    assert "future_leak" in (tmp_path / "report.html").read_text()
    main(["report", str(tmp_path), "--json"])
    summary = capsys.readouterr().out
    assert ("future_leak" in summary, '"healthy"' in summary) == (True, False)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_finding_and_does_not_tell_it_again(tmp_path):
    fit(tmp_path, leaky(), text(3), HStats()).save_checkpoint(tmp_path / "last.ckpt")
    fit(tmp_path, leaky(), text(3, seed=1), HStats(), ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert checks_of(read_run(tmp_path)) == ["future_leak"]


@pytest.mark.parametrize("stop_on", ["future_leak", ["error"]])
def test_stop_on_ends_the_run_at_once_and_costs_no_checkpoint(tmp_path, stop_on):
    saving = ModelCheckpoint(tmp_path, save_last=True)
    trainer = fit(tmp_path, leaky(), text(9), HStats([Checks(stop_on=stop_on)]), saving, enable_checkpointing=True)
    assert trainer.global_step == 1
    assert read_run(tmp_path).status == "stopped"
    assert (tmp_path / "last.ckpt").exists()


def test_leaks_are_found_in_short_padded_rows_whose_labels_come_shifted(tmp_path):
    def shifted(ids):
        batch = padded(ids[:, :-1], "right")
        return batch | {"labels": ids[:, 1:].masked_fill(batch["attention_mask"] == 0, -100)}

    def loss(model, batch):
        return entropy(model(batch["input_ids"], attention_mask=batch["attention_mask"]), batch["labels"])

    fit(tmp_path, Lit(seeing(1, everything), loss), list(map(shifted, text(3))), HStats())
    assert checks_of(read_run(tmp_path)) == ["future_leak"]


def passes_of(tmp_path, callback):
    module, calls = leaky(), []
    module.model.embed.register_forward_hook(lambda *_: calls.append(1))
    fit(tmp_path, module, text(3), callback)
    return len(calls), read_run(tmp_path)


def test_without_a_probe_no_pass_is_made_and_the_run_says_so(tmp_path):
    passes, run = passes_of(tmp_path, HStats(probe=False))
    assert (passes, run.findings) == (3, [])
    assert "no probe" in run.checks.not_made["future_leak"]
    assert "labels_not_shifted" in run.checks.passed


def test_an_ignored_check_is_not_made(tmp_path):
    _, run = passes_of(tmp_path, HStats([Checks(ignore="future_leak")]))
    assert run.findings == []
    assert run.checks.not_made["future_leak"] == "it is in `ignore`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ignore": ["future-leak"]}, "future_leak.*but is .*'future-leak'"),
        ({"stop_on": True}, "`stop_on` takes"),
        ({"ignore": "double_bos", "stop_on": "double_bos"}, "in both"),
        ({"on_finding": "print"}, "must be a function"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(SetupError, match=message):
        Checks(**arguments)


@pytest.mark.slow
def test_passes_in_training_mode_leave_no_trace(tmp_path):
    def trained(folder, *callbacks):
        model = GPT(dropout=0.2)
        model.blocks[1].mixer = OverTime(torch.nn.BatchNorm1d(parts.WIDTH))
        model.blocks[0].dropout.eval()
        L.seed_everything(0)
        fit(folder, Lit(model, usual_loss), [padded(ids, "left") for ids in text(27)], *callbacks)
        modes = [torch.tensor(module.training) for module in model.modules()]
        return [*weights(model), *model.buffers(), *modes, torch.get_rng_state()]

    backward = torch.autograd.backward
    assert_same_weights(trained(tmp_path / "ours", HStats(extra=[Checks(deep=True)])), trained(tmp_path / "bare"))
    assert torch.autograd.backward is backward
    assert "future_leak" in checks_of(read_run(tmp_path / "ours"))


ROUTER_LOSSES = []


def test_what_a_model_keeps_outside_itself_in_training_mode_is_untouched(tmp_path):
    calls = 0

    class Counting(torch.nn.Module):
        passes = 0

        def forward(self, x):
            nonlocal calls
            if self.training:
                ROUTER_LOSSES.append(x.mean())
                calls, Counting.passes = calls + 1, Counting.passes + 1
            return x

    model = GPT()
    model.blocks[1].mixer = Counting()
    fit(tmp_path, Lit(model, usual_loss), text(3), HStats())
    assert "future_leak" in read_run(tmp_path).checks.passed
    assert (len(ROUTER_LOSSES), calls, Counting.passes) == (3, 3, 3)


@pytest.mark.slow
def test_a_gap_between_the_losses_gets_a_hint_only_where_no_finding_explains_it(tmp_path, caplog):
    def weighted(model, ids):
        return 3 * usual_loss(model, ids)

    fit(tmp_path / "copying", Lit(GPT(), lambda model, ids: entropy(model(ids), ids)), text(26), HStats())
    assert "batch_fn" not in caplog.text
    fit(tmp_path / "weighted", Lit(GPT(), weighted), text(2), HStats())
    assert "If the step uses other targets, pass `batch_fn`" in caplog.text


def test_a_head_without_an_optimizer_gets_no_gradient_norm_of_zero(tmp_path):
    model = GPT()
    optimizer = torch.optim.AdamW([p for name, p in model.named_parameters() if name != "head.weight"])
    with Recorder(model, log_dir=tmp_path) as recorder:
        for batch in text(2):
            recorder.start_batch(batch)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
    run = read_run(tmp_path)
    assert run.findings[0].parameters == ("head.weight",)
    assert torch.from_numpy(run.signals[0].per_step["head_grad_norm"]).isnan().all()


def test_a_finding_names_the_rank_that_differs(tmp_path, on_ranks):
    on_ranks(MISTAKES["one_rank_changes_a_weight"].run, tmp_path)
    (finding,) = read_run(tmp_path).findings
    assert finding.ranks == (1,)
    assert "blocks.1.norm_1.weight" in finding.parameters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "batch", "due"),
    [
        (lambda: seeing(2, everything), lambda ids: ids, [("future_leak", 2)]),
        (lambda: seeing(0, everything), lambda ids: (ids[:, :-1], ids[:, 1:]), [("future_leak", 0)]),
        (lambda: seeing(0, everything), lambda ids: ids, []),  # as a masked model would
        (lambda: seeing(1, earlier), lambda ids: padded(ids, "left"), [("padding_leak", 1)]),
        (lambda: hugging_face(use_cache=True), packed, [("document_leak", 0)]),
        (hugging_face, lambda ids: {"input_ids": ids[:, :-1], "labels": ids[:, 1:]}, [("labels_shifted_twice", None)]),
        (hugging_face, labelled, []),
    ],
)
def test_inspect_model_makes_the_checks_that_need_no_update(make, batch, due):
    run = inspect_model(make(), list(map(batch, text(2))), monitors=[Checks()])
    assert [(finding.check, finding.layer) for finding in run.findings] == due
    assert run.checks.not_made["zero_learning_rate"] == "it needs training"


def test_the_manual_gives_every_check(pytestconfig):
    page = (pytestconfig.rootpath / "docs/checks.md").read_text()
    assert [check for check in CHECKS if f"`{check}`" not in page] == []


@pytest.mark.slow
def test_why_a_check_was_not_made_stands_through_reviews_that_examine_no_batch(tmp_path):
    model, generator = GPT(), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with Recorder(model, [Checks()], log_dir=tmp_path) as recorder:
        for step in range(160):
            batch = torch.randint(3, parts.WORDS, (8, 25), generator=generator)
            recorder.start_batch(batch, epoch=0, batch_idx=step)
            (loss := usual_loss(model, batch)).backward()
            recorder.before_update(optimizer)
            optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(loss)
    checks = read_run(tmp_path).checks
    assert "a bigram model does no better" in checks.not_made["not_learning"]
    assert checks.step < 125
