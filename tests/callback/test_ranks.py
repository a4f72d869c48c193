"""Several ranks log what one process logs on the same data, and none ever hangs."""

import warnings
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader, DistributedSampler

from lightning_hstats import HStats, HStatsWarning, JumpNorms, SetupError, Tokens, read_run
from lightning_hstats.model.probe.runner import Runner
from tests.support import reference, sharding
from tests.support.families import dict_batches, family
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, monitors, trainer, weights
from tests.support.sharding import LAYOUTS, Sharded

pytestmark = pytest.mark.slow

DDP = sharding.options("ddp")


def uneven(count):
    return [token_batches(1, rows=2 + i % 3, length=9 + 4 * (i % 4), seed=i)[0] for i in range(count)]


def own(batches):
    return batches[dist.get_rank() :: dist.get_world_size()]


def _train(directory, layout, batches, val, model):
    batches, val = (sharding.share(layout, each, dist.get_rank()) for each in (batches, val))
    outcomes = []
    for place, callbacks in (("bare", []), ("ranks", [HStats(monitors(2))])):
        torch.manual_seed(0)
        module = Sharded(layout, family(model) if model else GPT())
        fit(directory / place, module, batches, *callbacks, val=val, val_check_interval=2, **sharding.options(layout))
        outcomes.append((weights(module), torch.get_rng_state()))
    assert_same_weights(outcomes[0][0], outcomes[1][0])
    assert torch.equal(outcomes[0][1], outcomes[1][1])


def check_layout(directory, on_ranks, layout, batches, val, model=None):
    size, alike = LAYOUTS[layout]
    on_ranks(_train, directory, layout, batches, val, model, size=size)
    groups, module = size // alike, Lit(family(model) if model else GPT())
    options = {"accumulate_grad_batches": groups, "val_check_interval": 2 * groups}
    fit(directory / "one", module, batches, HStats(monitors(2)), val=val, **options)
    assert_same_scalars(directory / "ranks", directory / "one", rtol=2e-3)
    for ours, theirs in zip(*(read_run(directory / name).signals for name in ("ranks", "one")), strict=True):
        for name, values in theirs.per_layer.items():
            np.testing.assert_allclose(ours.per_layer[name], values, rtol=1e-4, err_msg=name)
        for name, values in theirs.per_step.items():
            np.testing.assert_allclose(ours.per_step[name], values, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] * (size > 2)) for name, (size, _) in LAYOUTS.items()]
)
def test_a_strategy_gives_the_values_of_one_process_and_its_own_weights(tmp_path, on_ranks, layout):
    size, alike = LAYOUTS[layout]
    check_layout(tmp_path, on_ranks, layout, uneven(4 * size // alike), uneven(4))


def test_a_soft_capped_model_under_fsdp2(tmp_path, on_ranks):
    check_layout(tmp_path, on_ranks, "fsdp2", dict_batches(4), dict_batches(2, seed=1), "gemma2")


def test_ddp_spawn(tmp_path):
    data = torch.cat(token_batches(4))
    modules = [Lit(), Lit()]
    options = {"devices": 2, "strategy": "ddp_spawn", "use_distributed_sampler": True}
    probe = data[:2]
    for module, callbacks in zip(modules, ([], [HStats(monitors(2), probe=probe)]), strict=True):
        trainer(tmp_path / str(len(callbacks)), *callbacks, **options).fit(module, DataLoader(data, 2))
    assert_same_weights(*map(weights, modules))
    shuffled = DistributedSampler(data, 1, 0)  # as Lightning's own sampler does
    trainer(tmp_path / "one", HStats(monitors(2), probe=probe)).fit(Lit(), DataLoader(data, 4, sampler=shuffled))
    assert_same_scalars(tmp_path / "1", tmp_path / "one", rtol=2e-3)


def _summed_loss(model, batch):
    logits = model(batch["input_ids"])[:, :-1]
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:], reduction="sum")


def _with_one_rank_masked(directory, batches):
    if dist.get_rank():
        batches = [
            {"input_ids": ids[:, :5], "labels": ids[:, :5] * 0 - 100, "attention_mask": ids[:, :5] * 0}
            for ids in token_batches(len(batches))
        ]
    fit(directory, Lit(GPT(), _summed_loss, lr=0), batches, HStats(monitors(2)), **DDP)


def test_a_fully_masked_rank_adds_nothing(tmp_path, on_ranks):
    batches = dict_batches(2)
    on_ranks(_with_one_rank_masked, tmp_path / "ranks", batches)
    fit(tmp_path / "one", Lit(GPT(), _summed_loss, lr=0), batches, HStats(monitors(2)))
    assert_same_scalars(tmp_path / "ranks", tmp_path / "one")


def _collectives(directory, length):
    """Per step, the size of each tensor that we reduce."""
    sent, reduce = [[]], dist.all_reduce

    def counting(tensor, op=None, **options):
        sent[-1].append((str(op).split(".")[-1], tensor.nbytes))
        return reduce(tensor, op=op, **options)

    marker = LambdaCallback(on_train_batch_end=lambda *_: sent.append([]))
    batches = token_batches(12, length=length)
    with (
        patch.object(dist, "all_reduce", counting),
        patch.object(dist, "broadcast_object_list", counting_objects(sent)),
    ):
        fit(directory, Lit(), batches, HStats(monitors(4)), marker, strategy="ddp", devices=dist.get_world_size())
    return sent[:12]


def counting_objects(sent):
    broadcast = dist.broadcast_object_list

    def counting(*args, **options):
        sent[-1].append(("broadcast", 0))
        return broadcast(*args, **options)

    return counting


def test_a_logging_step_makes_three_reductions_and_other_steps_none(tmp_path, on_ranks):
    sent, _ = on_ranks(_collectives, tmp_path, 13)
    assert [step for step in range(1, 12) if sent[step]] == [3, 7, 11]
    assert [op for op, _ in sent[7]] == ["MAX", "SUM", "MAX"]
    assert sent[7][2][1] == 8  # one flag: whether any rank has a culprit to name
    assert sent[11] == sent[7]


def test_what_a_rank_sends_does_not_grow_with_the_number_of_ranks(tmp_path, on_ranks):
    two, four = (on_ranks(_collectives, tmp_path / str(size), 13, size=size)[0] for size in (2, 4))
    assert two[1:] == four[1:]


class FailsOnRankOne(JumpNorms):
    def observe(self, seen):
        if self.context.ranks.rank == 1 and seen.batch_idx == 2:
            raise RuntimeError("broken here")
        super().observe(seen)


def _warnings_of(directory, callback, layout="ddp"):
    modules = [Sharded(layout), Sharded(layout)]
    fit(directory / "bare", modules[0], own(uneven(12)), **sharding.options(layout))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(directory / "ranks", modules[1], own(uneven(12)), callback, **sharding.options(layout))
    assert_same_weights(*map(weights, modules))
    return [str(each.message) for each in caught if each.category is HStatsWarning]


def test_a_monitor_that_raises_on_one_rank_is_off_on_all_and_the_others_go_on(tmp_path, on_ranks):
    callback = HStats([FailsOnRankOne(every_n_steps=2), *monitors(2)[1:]])
    [first], [second] = on_ranks(_warnings_of, tmp_path, callback)
    assert "FailsOnRankOne failed on another rank" in first
    assert "broken here" in second
    run = read_run(tmp_path / "ranks")
    assert [record.step for record in run.jumps] == [1]
    assert [record.step for record in run.losses] == [record.step for record in run.jsd[1:]] == [1, 3, 5]


def _out_of_memory(directory, layout, failing):
    callback, call = HStats(monitors(2)), Runner._call

    def run_out(*_):
        raise torch.OutOfMemoryError("no room")

    def failing_call(runner, batch):
        if callback._run.engine.step >= 3 and dist.get_rank() in failing:
            with runner.parts.modules["model.blocks.1"].up.register_forward_hook(run_out):
                return call(runner, batch)
        return call(runner, batch)

    with patch.object(Runner, "_call", failing_call):
        return _warnings_of(directory, callback, layout)


@pytest.mark.parametrize(("layout", "failing"), [("ddp", [1]), ("fsdp2", [0, 1])])
def test_a_probe_that_runs_out_of_memory_costs_only_the_snapshots(tmp_path, on_ranks, layout, failing):
    for [message] in on_ranks(_out_of_memory, tmp_path, layout, failing):
        assert "probe pass failed" in message
    run = read_run(tmp_path / "ranks")
    assert [record.step for record in run.jsd] == [0, 1]
    assert ["step" in record.distance for record in run.jumps] == [True, False, False]


def _unreadable_on_rank_one(directory):
    def tokens(batch):
        assert not dist.get_rank()
        return Tokens(batch[:, :-1])

    with pytest.raises(SetupError, match="`batch_fn` raised"):
        fit(directory, Lit(), token_batches(2), HStats(batch_fn=tokens), **DDP)
    return True


def test_an_error_at_the_start_is_raised_on_all_ranks(tmp_path, on_ranks):
    assert on_ranks(_unreadable_on_rank_one, tmp_path) == [True, True]


def _until_step_3(directory, batches):
    saver = ModelCheckpoint(directory, "at-{step}", every_n_train_steps=3, save_top_k=-1)
    fit(directory, Lit(lr=0), own(batches), HStats(monitors(4)), saver, enable_checkpointing=True, **DDP)


def test_a_window_saved_on_two_ranks_is_finished_on_one(tmp_path, on_ranks):
    batches = uneven(8)
    on_ranks(_until_step_3, tmp_path / "two", batches)
    rest = [batches[6]] * 4  # one of them is trained on, wherever the loader goes on
    checkpoint = tmp_path / "two/at-step=3.ckpt"
    fit(tmp_path / "one", Lit(lr=0), rest, HStats(monitors(4)), ckpt_path=checkpoint, max_steps=4)
    run, expected = read_run(tmp_path / "one"), reference.of_gpt(GPT(), batches[:7])
    expected.check_jumps(run.jumps[0])
    expected.check_loss(run.losses[0])


def _crash(directory):
    def fail(trainer, _module, _batch, batch_idx):
        if batch_idx == 3:
            forbidden.enter_context(patch.object(dist, "all_reduce", side_effect=AssertionError))
            raise RuntimeError("the other rank may be anywhere")

    others = [LambdaCallback(on_train_batch_start=fail), OnExceptionCheckpoint(directory)]
    with ExitStack() as forbidden, pytest.raises(RuntimeError, match="anywhere"):
        fit(directory, Lit(), own(uneven(12)), HStats(monitors(2)), *others, enable_checkpointing=True, **DDP)


def test_after_an_exception_nothing_is_reduced_and_the_checkpoint_is_saved(tmp_path, on_ranks):
    on_ranks(_crash, tmp_path)
    state = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["callbacks"]["HStats"]
    assert state["step"] == 3
