"""The part of the cost that can be counted. Time is in the benchmark."""

import gc
import weakref
from contextlib import ExitStack, nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cost import fine_tune, shares
from lightning_hstats import Checks, DataLoss, HStats, SpikeAlerts, watch
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.recorder.settings import Settings
from tests.model.discovery.test_batches import LAYOUTS
from tests.monitors import test_data_loss as data
from tests.support.families import family
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import fit, monitors

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Watching(TorchDispatchMode):
    """Per step: the operators that would wait for an accelerator, all operators, and the peak of new bytes."""

    def __init__(self):
        super().__init__()
        self.waits, self.operators, self.peaks, self._alive = [[]], [0], [0], {}

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        by_mask = any(getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1:2]))
        if _WAITING & set(operator.tags) and (by_mask or operator is not torch.ops.aten.index.Tensor):
            self.waits[-1].append(str(operator))
        self.operators[-1] += 1
        result = operator(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if (key := id(storage)) not in self._alive:
                self._alive[key] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, key)
        self.peaks[-1] = max(self.peaks[-1], sum(self._alive.values()))
        return result

    def next_step(self, *_):
        self.waits.append([]), self.operators.append(0), self.peaks.append(0)


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Trains as on an accelerator, where copying to the host waits too."""
    monkeypatch.setattr("lightning_hstats.torch_private.outside_dispatch_modes", nullcontext)
    monkeypatch.setattr("lightning_hstats.functional.devices.HOST", None)

    def run(module, batches, *callbacks, **options):
        with monkeypatch.context() as patch, Watching() as mode:
            for name in ("cpu", "numpy", "tolist"):
                method = getattr(torch.Tensor, name)
                patch.setattr(torch.Tensor, name, lambda t, name=name, f=method: (mode.waits[-1].append(name), f(t))[1])
            fit(tmp_path, module, batches, *callbacks, LambdaCallback(on_train_batch_end=mode.next_step), **options)
        return mode

    return run


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["bare tensor", "left", "no mask", "packed"])
def test_only_steps_that_log_wait_for_the_device(watched, monkeypatch, layout):
    monkeypatch.setattr("lightning_hstats.model.capture.backlog.MOST_PASSES", 2)  # so that other steps count passes too

    def make():
        return Lit() if layout == "bare tensor" else Lit(family())

    batches = [LAYOUTS.get(layout, token_batches(1)[0])] * 8
    bare, ours = watched(make(), batches).waits, watched(make(), batches, HStats(monitors(4))).waits
    assert [step for step in range(8) if ours[step] != bare[step]] == [0, 3, 7]


@pytest.mark.parametrize("layout", ["right", "packed"])
@pytest.mark.parametrize("sources", [list("abca"), torch.tensor([3, 1, 4, 1])], ids=["names", "integers"])
@pytest.mark.slow
def test_sources_and_the_worst_rows_do_not_make_a_plain_step_wait(watched, monkeypatch, layout, sources):
    monkeypatch.setattr("lightning_hstats.model.capture.backlog.MOST_PASSES", 2)
    batches = [batch | {"source": sources} for batch in data.batched(data.documents(32), layout)]
    callback = HStats([DataLoss(every_n_steps=4), SpikeAlerts(every_n_steps=4)])
    bare, ours = (watched(data.frozen(), batches, *each).waits for each in ([], [callback]))
    assert [step for step in range(8) if ours[step] != bare[step]] == [0, 3, 7]


def test_of_a_logging_steps_micro_batches_only_the_first_and_the_last_wait(watched):
    bare, ours = (
        watched(Lit(), token_batches(8), *each, accumulate_grad_batches=4).waits for each in ([], [HStats(monitors(2))])
    )
    assert [batch for batch in range(8) if ours[batch] != bare[batch]] == [0, 3, 4, 7]  # the first step logs too


def test_alerts_alone_run_no_extra_forward_pass(tmp_path):
    module, calls = Lit(), []
    module.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    fit(tmp_path, module, token_batches(4), HStats([SpikeAlerts(every_n_steps=1)]))
    assert len(calls) == 4


@pytest.mark.slow
def test_operators_grow_no_faster_than_the_blocks_and_not_with_the_tokens(watched):
    def added(layers, rows):
        batches = token_batches(3, rows=rows)
        bare, ours = (watched(Lit(GPT(layers)), batches, *each).operators[1] for each in ([], [HStats(monitors(50))]))
        return ours - bare

    assert added(2, 20) == added(2, 2) < added(20, 2) < 10 * added(2, 2)


@pytest.mark.slow
def test_with_150_000_words_extra_memory_is_a_few_chunks_however_long_the_sequence(watched):
    """The step itself makes no logits, so that its own memory hides nothing."""

    class Fused(GPT):
        def forward(self, ids, labels=None):
            states = self.norm(self.hidden(ids))
            return self.head(states) if labels is None else states.square().mean()

    module = Lit(Fused(layers=2, words=150_000, length=1024), lambda model, b: model(b[:, :-1], labels=b[:, 1:]))
    (batch,) = token_batches(1, rows=1, length=1025)
    assert max(watched(module, [batch], HStats(probe=batch)).peaks) < 300 * 2**20  # all logits would be 586 MiB


@pytest.mark.slow
def test_reports_and_evaluations_leave_no_tensors_to_the_garbage_collector(tmp_path):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model, log_dir=tmp_path, every_n_steps=2) as recorder, ExitStack() as stack:
        for step, batch in enumerate(token_batches(9)):
            if step == 3:
                gc.collect()
                stack.callback(gc.garbage.clear), stack.callback(gc.set_debug, 0), stack.callback(gc.enable)
                gc.disable(), gc.set_debug(gc.DEBUG_SAVEALL)
            usual_loss(model, batch).backward(), optimizer.step(), optimizer.zero_grad()
            with recorder.evaluation(("val", "test")[step % 2]), torch.no_grad():
                usual_loss(model, batch)
        gc.collect()
        assert not [each.shape for each in gc.garbage if isinstance(each, torch.Tensor)]


def test_a_watched_model_is_freed_after_the_run_with_its_parametrized_layers(tmp_path):
    def train():
        model = GPT()
        layer = torch.nn.utils.parametrizations.weight_norm(model.blocks[0].up)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with watch(model, log_dir=tmp_path):
            for batch in token_batches(2):
                usual_loss(model, batch).backward(), optimizer.step(), optimizer.zero_grad()
        return [weakref.ref(each) for each in (model, layer, optimizer)]

    references = train()
    gc.collect()
    assert [each() for each in references] == [None] * 3


@pytest.mark.parametrize(("asked", "jsd"), [(None, 500), (20, 20), (50, 50), (100, 500), (2000, 2000)])
def test_a_longer_period_does_not_make_snapshots_more_frequent(asked, jsd):
    made = Settings(every_n_steps=asked, options=Options()).monitors_of_run()
    periods = {type(monitor).__name__: monitor.every_n_steps for monitor in made}
    assert (periods["LayerJSD"], periods["JumpNorms"]) == (jsd, asked or 50)


@pytest.mark.slow
def test_leak_checks_that_have_passed_are_repeated_ever_more_rarely(tmp_path):
    module, steps = Lit(GPT(layers=1)), set()
    module.model.blocks[0].register_forward_hook(
        lambda block, *_: None if block.training else steps.add(module.global_step)
    )
    fit(tmp_path, module, token_batches(560, rows=2), HStats([Checks()]))
    assert sorted(step for step in steps if step > 1) == [25, 125, 525, 560]


def test_the_methods_that_the_benchmarks_time_exist():
    timed = [*shares.PARTS.values(), shares.OF_CHECKS, fine_tune.METHODS, fine_tune.HOOKS]
    assert not [name for methods in timed for owner, name in methods if not hasattr(owner, name)]
