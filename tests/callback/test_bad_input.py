"""What is wrong at the start is told at the start, with what was found and what to pass."""

import logging

import pytest
import torch
from torch import nn

from lightning_hstats import (
    HStats,
    HStatsWarning,
    JumpNorms,
    LayerJSD,
    PositionLoss,
    SetupError,
    SpikeAlerts,
    Tokens,
    read_run,
)
from tests.support.checks import hook_count, our_threads
from tests.support.models import GPT, WORDS, Lit, cross_entropy, token_batches
from tests.support.runs import fit, monitors, scalars


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HStats(JumpNorms()), "`monitors` must be a list"),
        (lambda: HStats([JumpNorms]), "`monitors` must be a list"),
        (lambda: HStats([JumpNorms(), JumpNorms()]), "JumpNorms twice"),
        (lambda: HStats(name="../up"), "`name`"),
        (lambda: HStats(blocks=nn.ModuleList()), "`blocks` must be a dotted module path"),
        (lambda: HStats(batch_fn="ids"), "`batch_fn` must be a function"),
        (lambda: HStats(pad_id=-1), "`pad_id`"),
        (lambda: JumpNorms(every_n_steps=0), "`every_n_steps`"),
        (lambda: PositionLoss(every_n_steps=2.5), "`every_n_steps`"),
        (lambda: JumpNorms(boundary_ids="."), "`boundary_ids`"),
        (lambda: LayerJSD(threshold=2), "`threshold`"),
        (lambda: LayerJSD(depth_fraction=float("nan")), "`depth_fraction`"),
        (lambda: SpikeAlerts(sensitivity=0), "`sensitivity`"),
        (lambda: SpikeAlerts(stop_on="nan"), "`stop_on` takes .*'non_finite'"),
        (lambda: SpikeAlerts(ignore=["spikes"]), "`ignore` takes"),
        (lambda: SpikeAlerts(stop_on="drift", ignore="drift"), "would never stop"),
        (lambda: SpikeAlerts(on_alert="print"), "`on_alert`"),
        (lambda: SpikeAlerts(notify=[1]), "`notify`"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def two_models():
    module = Lit()
    module.twin = GPT()
    return module


def one_hot():
    module = Lit(GPT(), lambda model, batch: model(batch).mean())
    module.model.embed = nn.Linear(WORDS, 16)
    return module


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: Lit(nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, WORDS))), {}, "no stack of blocks.*`blocks=`"),
        (two_models, {}, "2 models.*'model', 'twin'.*`model='model'`"),
        (Lit, {"blocks": "model.layers"}, "`model` has no `layers`. It contains: embed, places, blocks"),
        (Lit, {"head": "lm_head"}, "`head='lm_head'`"),
        (Lit, {"batch_fn": lambda batch: batch}, "`batch_fn` must return `Tokens`"),
        (Lit, {"batch_fn": lambda batch: batch.ids}, "`batch_fn` raised"),
        (Lit, {"batch_fn": lambda batch: Tokens(batch)}, r"Cannot match the blocks' output.*\[4, 12, 16\].*\[4, 13\]"),
        (Lit, {"probe": "some text"}, "`probe` is text, which needs a tokenizer"),
        (Lit, {"probe": torch.full((2, 5), WORDS)}, "id 50, which is outside the model's vocabulary of 50"),
        (Lit, {"forward_fn": lambda module, tokens: 1 / 0}, "ZeroDivisionError"),
        (Lit, {"tokenizer": "gpt2"}, "`tokenizer` must be an object with `decode"),
        (Lit, {"monitors": [JumpNorms(boundary_ids=[WORDS])]}, "the model has 50 tokens"),
        (Lit, {"monitors": [LayerJSD()], "blocks": ["model.blocks.0.up"]}, "LayerJSD cannot run.*`blocks=`"),
        (one_hot, {}, "Cannot match the blocks' output.*float32.*`batch_fn`"),
    ],
)
def test_what_cannot_work_raises_by_the_first_step(tmp_path, make, options, message):
    module, batches = make(), token_batches(3)
    if make is one_hot:
        batches = [nn.functional.one_hot(batch, WORDS).float() for batch in batches]
    with pytest.raises(SetupError, match=message):
        fit(tmp_path, module, batches, HStats(**options))
    assert len(module.losses) <= 1
    assert (hook_count(module), our_threads()) == (0, [])


def test_a_default_monitor_that_cannot_run_is_dropped_and_the_rest_go_on(tmp_path):
    def loss(model, batch):
        return cross_entropy(model.head(model.norm(model.hidden(batch[:, :-1]))), batch[:, 1:])

    module = Lit(GPT(), loss)
    with pytest.warns(HStatsWarning) as warned:
        fit(tmp_path, module, token_batches(2), HStats())
    assert any("LayerJSD is disabled" in str(each.message) and "forward_fn" in str(each.message) for each in warned)
    assert not read_run(tmp_path).jsd
    assert scalars(tmp_path)["hstats_loss/train/mean"][1] == pytest.approx(float(sum(module.losses) / 2))


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_skipped_first_batch_is_no_error(tmp_path):
    class Skipping(Lit):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    fit(tmp_path, Skipping(), token_batches(3), HStats(monitors(1)))
    assert (
        scalars(tmp_path)["hstats_jump/step/count"] == scalars(tmp_path)["hstats_loss/train/tokens"] == {1: 48, 2: 48}
    )


def test_an_empty_batch_adds_nothing(tmp_path):
    batches = token_batches(2)
    module = Lit(GPT(), lambda model, batch: model(batch[:, :-1]).sum() * 0)
    module.model.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16)) for _ in range(2))
    fit(tmp_path, module, [batches[0], batches[0][:0], batches[1]], HStats())
    assert scalars(tmp_path)["hstats_jump/token/count"] == {2: 2 * 4 * 11}


def test_the_start_says_what_was_found_and_what_is_lost(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "lightning.pytorch.hstats")
    fit(tmp_path, Lit(), token_batches(1), HStats())
    for part in ("3 blocks", "final norm model.norm", "head model.head", str(tmp_path), "no segment jumps"):
        assert part in caplog.text


def test_fast_dev_run_rehearses_every_monitor_and_leaves_no_file(tmp_path):
    reported = []

    class Telling(LayerJSD):
        def report(self, step):
            reported.extend(super().report(step))
            return reported

    fit(tmp_path, Lit(), token_batches(3), HStats([Telling()]), val=token_batches(1), fast_dev_run=True)
    assert [record.step for record in reported] == [0]
    assert not list(tmp_path.iterdir())
