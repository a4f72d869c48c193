"""What goes wrong in a monitor, or on one rank, costs neither the run nor the other monitors."""

import warnings
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MinMetric

from lightning_hstats import HStats, HStatsWarning, Monitor, Recorder, Scalars, SetupError, read_run
from tests.recorder.test_loops import train
from tests.support import reference, sharding
from tests.support.checks import train_both
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import assert_same_weights, fit, monitors, scalars, weights

pytestmark = pytest.mark.slow

BATCHES = token_batches(12)
METHODS = [name for name, value in vars(Monitor).items() if callable(value) and not name.startswith("_")]
AT_THE_START = ("start", "windows", "check")
#: What comes first after a failure in step 2: a report, a judgement, a validation, a checkpoint, or the end.
EVENTS = {
    "log": {"every": 3},
    "validate": {"every": 5, "val_check_interval": 3},
    "save": {"every": 5, "save": 3},
    "end": {"every": 50},
}


def _failing(directory, layout, method, which, event, rank=1):
    settings = dict(EVENTS[event])
    listed, saving = monitors(settings.pop("every")), settings.pop("save", 100)
    module = sharding.Sharded(layout)
    for monitor in [listed[index] for index in which]:
        own = getattr(monitor, method)

        def fail(*args, own=own):
            if dist.get_rank() == rank and (len(module.losses) > 2 or method in AT_THE_START):
                raise RuntimeError("planted")
            return own(*args)

        setattr(monitor, method, fail)
    saver = ModelCheckpoint(directory, every_n_train_steps=saving)
    options = sharding.options(layout) | settings | {"val": BATCHES[:2], "enable_checkpointing": True}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit(directory, module, BATCHES[dist.get_rank() :: 2], HStats(listed), saver, **options)
    return weights(module)


def _every_method(directory, layout, event, choices):
    expected = _failing(directory / "healthy", layout, "close", [], event)
    for method in (method for method in METHODS if method not in AT_THE_START):
        for which in choices:
            assert_same_weights(_failing(directory / f"{method}{which}", layout, method, which, event), expected)
    return True


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_a_failure_in_any_method_on_one_rank_hangs_nothing(tmp_path, on_ranks, layout, event):
    assert on_ranks(_every_method, tmp_path, layout, event, [[0, 1, 2, 3]]) == [True, True]


@pytest.mark.parametrize(("method", "which"), [("observe", 1), ("report", 0), ("report", 2), ("before_step", 0)])
@pytest.mark.parametrize("rank", [0, 1])
def test_under_sharding_the_other_monitors_go_on(tmp_path, on_ranks, method, which, rank):
    on_ranks(_failing, tmp_path, "fsdp2", method, [which], "validate", rank)
    run = read_run(tmp_path)
    last = [records[-1].step if records else None for records in (run.jumps, run.losses, run.jsd, run.signals)]
    assert [step == 5 for step in last] == [index != which for index in range(4)]


def _refused(directory, method):
    with pytest.raises(SetupError, match="planted"):
        _failing(directory, "ddp", method, [0], "log")
    return True


@pytest.mark.parametrize("method", AT_THE_START)
def test_a_failure_at_the_start_is_raised_on_all_ranks(tmp_path, on_ranks, method):
    assert on_ranks(_refused, tmp_path, method) == [True, True]


class Skipping(Lit):
    """Skips its first batches on one rank, as a step does that finds no supervised token."""

    def __init__(self, skipped, rank=0, zero=False):
        super().__init__(lr=0)
        self.skipped, self.rank, self.zero = skipped, rank, zero

    def training_step(self, batch, batch_idx):
        if batch_idx >= self.skipped or self.global_rank != self.rank:
            return super().training_step(batch, batch_idx)
        return sum(p.sum() for p in self.parameters()) * 0 if self.zero else None


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("zero", [False, True])
def test_start_up_waits_for_a_step_that_runs_the_blocks(tmp_path, zero):
    batches = token_batches(14)
    fit(tmp_path, Skipping(12, zero=zero), batches, HStats())
    run = read_run(tmp_path)
    reference.of_gpt(GPT(), batches[12:]).check_loss(run.losses[0])
    assert [record.step for record in run.jsd] == [12, 13]


def _skipping_rank(directory, rank):
    module = Skipping(3, rank, zero=True)
    fit(directory, module, BATCHES[dist.get_rank() :: 2], HStats(monitors(2)), **sharding.options("ddp"))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_may_skip_its_first_batches(tmp_path, on_ranks, rank):
    on_ranks(_skipping_rank, tmp_path, rank)
    run = read_run(tmp_path)
    assert [curve.counts.sum() for curve in run.losses] == [2 * 48, 3 * 48, 4 * 48]
    assert [record.step for record in run.jsd] == [3, 5]


def test_a_run_that_never_runs_the_blocks_is_warned_of_and_finishes(tmp_path):
    module = Lit()
    module.twin = GPT()
    with pytest.warns(HStatsWarning, match=r"In 3 batches, rank 0 did not run `twin\.blocks\.0`.*`model=`"):
        fit(tmp_path, module, BATCHES[:3], HStats(model="twin"))
    assert len(module.losses) == 3


class FirstIds(Monitor):
    def start(self, context):
        super().start(context)
        self.metrics = {"mean": MeanMetric(), "max": MaxMetric(), "min": MinMetric()}

    def observe(self, seen):
        for metric in self.metrics.values():
            metric.update(seen.tokens.ids[:, 0] - 60.0)

    def windows(self):
        return self.metrics

    def report(self, step):
        return [Scalars(step=step, values={name: metric.compute() for name, metric in self.metrics.items()})]


def _stock_metrics(directory):
    saver = ModelCheckpoint(directory, "{step}", every_n_train_steps=2, save_top_k=-1)
    callback, options = HStats([FirstIds(every_n_steps=3)]), sharding.options("ddp")
    fit(directory, Lit(), BATCHES[dist.get_rank() :: 2], callback, saver, enable_checkpointing=True, **options)


def test_stock_metrics_are_merged_saved_and_reset(tmp_path, on_ranks):
    on_ranks(_stock_metrics, tmp_path / "two")
    options = {"ckpt_path": tmp_path / "two/step=2.ckpt", "max_steps": 3}
    fit(tmp_path / "one", Lit(), [BATCHES[4]] * 6, HStats([FirstIds(every_n_steps=3)]), **options)
    for place, step, batches in (("two", 2, BATCHES[:6]), ("two", 5, BATCHES[6:]), ("one", 2, BATCHES[:5])):
        values, logged = torch.cat(batches)[:, 0] - 60.0, scalars(tmp_path / place)
        assert [logged[name][step] for name in ("mean", "max", "min")] == pytest.approx(
            [float(values.mean()), float(values.max()), float(values.min())]
        )


def test_a_window_that_cannot_be_merged_is_refused_at_the_start(tmp_path):
    class Listing(Monitor):
        def windows(self):
            return {"all": CatMetric()}

    with pytest.raises(SetupError, match=r"`all`, a CatMetric, cannot be merged.*MeanMetric"):
        fit(tmp_path, Lit(), BATCHES, HStats([Listing()]))


def test_an_unknown_word_in_wants_is_refused_at_once():
    class Wanting(Monitor):
        wants = frozenset({"norm"})

    with pytest.raises(SetupError, match=r"`Wanting\.wants`.*'norms'.*contains 'norm'"):
        Wanting()


def test_a_report_that_is_no_record_costs_only_itself(tmp_path):
    from lightning_hstats import Alert

    class Alerting(Monitor):
        def report(self, step):
            return [Alert(step=step, kind="spike", signal="mine")]

    with pytest.warns(HStatsWarning, match="Alert"):
        train_both(tmp_path, Lit, BATCHES[:3], HStats([Alerting(every_n_steps=1), *monitors(1)]))
    assert [record.step for record in read_run(tmp_path).jumps] == [0, 1, 2]


def _evaluating(directory, failing):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Recorder(model, monitors(2), log_dir=directory) as recorder:
        for fails in (not dist.is_initialized() or dist.get_rank() == failing, False):
            train(model, optimizer, BATCHES[:2], recorder)
            with suppress(ZeroDivisionError), recorder.evaluation(), torch.no_grad():
                recorder.start_batch(BATCHES[5])
                with model.blocks[1].register_forward_hook(lambda *_, fails=fails: 1 / 0 if fails else None):
                    usual_loss(model, BATCHES[5])
                recorder.end_batch()


@pytest.mark.parametrize("failing", [None, 0, 1])
def test_an_error_that_is_caught_around_an_evaluation_costs_only_that_evaluation(tmp_path, on_ranks, failing):
    _evaluating(tmp_path, None) if failing is None else on_ranks(_evaluating, tmp_path, failing)
    assert [(curve.split, curve.step) for curve in read_run(tmp_path).losses] == [
        ("train", 1),
        ("train", 3),
        ("val", 3),
    ]


def test_a_pass_that_raises_and_is_retried_counts_once(tmp_path):
    def loss(model, batch):
        with suppress(ZeroDivisionError), model.blocks[1].register_forward_hook(lambda *_: 1 / 0):
            model(batch[:2, :-1])
        return usual_loss(model, batch)

    fit(tmp_path, Lit(loss_fn=loss, lr=0), BATCHES[:2], HStats(monitors(2)))
    reference.of_gpt(GPT(), BATCHES[:2]).check_jumps(read_run(tmp_path).jumps[0])


def test_different_losses_each_get_their_warning(tmp_path, monkeypatch):
    from lightning_hstats import Tokens

    def tokens(batch):
        assert batch is not BATCHES[2]
        return Tokens(batch[:, :-1])

    monkeypatch.setattr("lightning_hstats.model.capture.gradients.GradientNorms.squares", lambda *_: 1 / 0)
    with pytest.warns(HStatsWarning) as warned:
        fit(tmp_path, Lit(), [*BATCHES[:3], BATCHES[2]], HStats(batch_fn=tokens))
    told = [str(each.message)[:32] for each in warned if each.category is HStatsWarning]
    assert told == ["HStats: The gradient norm could ", "HStats: A forward pass was not c"]
