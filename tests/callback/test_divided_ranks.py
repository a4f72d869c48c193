"""Ranks that hold a part of each sequence, of the blocks, or of the experts."""

import logging
import warnings
from io import StringIO

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn import functional as F

from lightning_hstats import HStatsWarning, Recorder, Rewind, read_run
from tests.support.models import GPT, Block, cross_entropy, pair_batches
from tests.support.runs import assert_same_weights, weights

pytestmark = pytest.mark.slow

STEPS, LENGTH = 5, 400
OPTIMIZER_CHECKS = {"not_in_optimizer", "gradients_not_cleared", "zero_learning_rate"}


def train(folder, model, batches, backward, **options):
    """Train on this rank's batches, watched unless `folder` is None. Returns the weights and what was printed."""
    optimizer, printed = torch.optim.SGD(model.parameters(), 0.01), StringIO()
    logger, handler = logging.getLogger("lightning.pytorch.hstats"), logging.StreamHandler(printed)
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", HStatsWarning)
        recorder = folder and Recorder(model, log_dir=folder, every_n_steps=1, **options)
        for batch in batches:
            recorder and recorder.start_batch(batch, epoch=0)
            loss = backward(batch)
            recorder and recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder and recorder.end_batch(loss)
        recorder and recorder.close()
    logger.removeHandler(handler)
    assert [str(each.message) for each in warned if each.category is HStatsWarning] == []
    return weights(model), printed.getvalue()


def backward_of(model, *, averaged=True):
    def backward(batch):
        (loss := cross_entropy(model(batch[0]), batch[1])).backward()
        for parameter in model.parameters() if averaged else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2
        return loss

    return backward


def signals_of(folder):
    (signals,) = read_run(folder).signals
    return signals


def _in_one_process(folder, batches, model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, log_dir=folder) as recorder:
        for batch in batches:
            recorder.start_batch(batch)
            loss = backward_of(model, averaged=False)(batch)
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
    return signals_of(folder)


def assert_only_what_is_right(folder, printed, kind):
    run = read_run(folder)
    assert (run.findings, run.alerts, run.losses, run.jumps, run.jsd) == ([], [], [], [], [])
    assert set(run.checks.passed) >= OPTIMIZER_CHECKS
    assert kind in run.checks.not_made["future_leak"]
    assert printed.count(kind) == 1
    assert np.isnan(signals_of(folder).per_layer["jump"]).all()


GATHERS = {
    "list": lambda x: torch.cat(differentiable.all_gather(x), 2),
    "functional": lambda x: functional.all_gather_tensor_autograd(x, 2, dist.group.WORLD),
}


class GatheringBlock(Block):
    def forward(self, x):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (-1, 3, 8)).permute(3, 0, 2, 1, 4)
        k, v = self.gather(k.contiguous()), self.gather(v.contiguous())
        visible = torch.arange(x.shape[1])[:, None] + dist.get_rank() * x.shape[1] >= torch.arange(k.shape[2])
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm_2(x))))


class ContextParallel(GPT):
    def __init__(self, gather, divides_itself):
        super().__init__(length=LENGTH)
        self.divides_itself = divides_itself
        for block in self.blocks:
            block.__class__, block.gather = GatheringBlock, GATHERS[gather]

    def hidden(self, ids):
        ids = own_half(ids) if self.divides_itself else ids
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]) + dist.get_rank() * ids.shape[1])
        for block in self.blocks:
            x = block(x)
        return x


def own_half(tensor):
    return tensor.chunk(2, 1)[dist.get_rank()].contiguous()


def long_batches():
    """Each half's targets start at another place, so each rank alone would cut an extra pass to another length."""
    batches = pair_batches(STEPS, rows=2, length=LENGTH + 1)
    for _, targets in batches:
        targets[:, :41] = targets[:, 200:201] = targets[:, 360:] = -100
    return batches


def _context_parallel(folder, gather, variant):
    outcomes = []
    for place in (None, folder):
        model = ContextParallel(gather, variant == "divides itself")
        for unit in (*model.blocks, model) if variant == "fsdp2" else ():
            fully_shard(unit)
        batches = [(ids if model.divides_itself else own_half(ids), own_half(y)) for ids, y in long_batches()]
        outcomes.append(train(place, model, batches, backward_of(model, averaged=variant != "fsdp2")))
    assert_same_weights(outcomes[0][0], outcomes[1][0])
    return outcomes[1][1]


@pytest.mark.parametrize(
    ("gather", "variant"), [("list", "plain"), ("functional", "plain"), ("list", "fsdp2"), ("list", "divides itself")]
)
def test_context_parallelism_keeps_what_is_right(tmp_path, on_ranks, gather, variant):
    printed, _ = on_ranks(_context_parallel, tmp_path / "run", gather, variant)
    assert_only_what_is_right(tmp_path / "run", printed, "context parallelism")
    ours, whole = signals_of(tmp_path / "run"), _in_one_process(tmp_path / "one", long_batches(), GPT(length=LENGTH))
    np.testing.assert_allclose(ours.per_layer["norm"], whole.per_layer["norm"], rtol=0.02)
    np.testing.assert_allclose(ours.per_step["loss"], whole.per_step["loss"], rtol=0.02)


def _trainer_with_context_parallelism(folder):
    from transformers import Trainer, TrainingArguments

    from benchmarks.checks import parts
    from lightning_hstats.huggingface import HStatsCallback

    class Divided(Trainer):  # torch's context parallelism has no attention kernel for a CPU
        def get_cp_size(self):
            return 2

    rows = [parts.labelled(row) for batch in parts.text(4) for row in batch]
    arguments = TrainingArguments(
        folder, use_cpu=True, max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True
    )
    Divided(parts.hugging_face(), arguments, train_dataset=rows, callbacks=[HStatsCallback(log_dir=folder)]).train()


def test_the_hugging_face_trainer_says_that_it_divides_sequences(tmp_path):
    _trainer_with_context_parallelism(str(tmp_path))
    run = read_run(tmp_path)
    assert (run.losses, run.jumps, run.jsd, run.findings) == ([], [], [], [])
    assert "context parallelism" in run.checks.not_made["future_leak"]
    assert np.isfinite(run.signals[0].per_layer["norm"]).all()


class Stage(nn.Module):
    """Some of a GPT's blocks, numbered from 0 on each rank."""

    def __init__(self, whole, blocks, is_first, is_last):
        super().__init__()
        self.embed, self.places = (whole.embed, whole.places) if is_first else (None, None)
        self.blocks = whole.blocks[blocks]
        self.norm, self.head = (whole.norm, whole.head) if is_last else (None, None)

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x) + self.places(torch.arange(x.shape[1]))
        for block in self.blocks:
            x = block(x)
        return x if self.head is None else self.head(self.norm(x))


def _pipeline(folder, ends, recovery=None, steps=STEPS, spoil=lambda step, model: None):
    outcomes, rank, size = [], dist.get_rank(), dist.get_world_size()
    for place in (None, folder):
        model = Stage(GPT(layers=ends[-1]), slice(ends[rank], ends[rank + 1]), rank == 0, rank == size - 1)
        schedule = ScheduleGPipe(PipelineStage(model, rank, size, torch.device("cpu")), 2, loss_fn=cross_entropy)
        counter = iter(range(steps))

        def backward(batch, schedule=schedule, model=model, counter=counter):
            spoil(next(counter), model)
            losses = []
            schedule.step(*batch[: rank == 0], **({"target": batch[1], "losses": losses} if rank == size - 1 else {}))
            return torch.stack(losses).mean() if losses else None

        outcomes.append(train(place, model, pair_batches(steps), backward, recovery=recovery))
    if recovery is None:
        assert_same_weights(outcomes[0][0], outcomes[1][0])
    return outcomes[1]


@pytest.mark.parametrize("ends", [(0, 2, 5), (0, 1, 2), pytest.param((0, 2, 4, 6, 8), marks=pytest.mark.slow)])
def test_pipeline_stages_give_the_signals_of_one_process(tmp_path, on_ranks, ends):
    (_, printed), *_ = on_ranks(_pipeline, tmp_path / "run", ends, size=len(ends) - 1)
    assert_only_what_is_right(tmp_path / "run", printed, "pipeline parallelism")
    ours, whole = signals_of(tmp_path / "run"), _in_one_process(tmp_path / "one", pair_batches(STEPS), GPT(ends[-1]))
    assert np.isnan(ours.per_layer["norm"][0]).all()  # the first step also has passes that only find shapes
    for name in ("norm", "norm_max", "block_grad_norm", "weight_norm", "update_ratio"):
        np.testing.assert_allclose(ours.per_layer[name][1:], whole.per_layer[name][1:], rtol=1e-3, err_msg=name)
    for name in ("loss", "grad_norm", "tokens", "checksum", "outer_weight_norm"):
        np.testing.assert_allclose(ours.per_step[name][1:], whole.per_step[name][1:], rtol=1e-3, err_msg=name)


def _spoil_second_stage(step, model):
    if step == 30 and dist.get_rank() == 1:
        model.blocks[1].down.weight.data.fill_(torch.nan)


def test_an_alert_names_a_later_stages_block_and_a_rewind_restores_it(tmp_path, on_ranks):
    results = on_ranks(_pipeline, tmp_path, (0, 2, 4), Rewind(every_n_steps=10), 60, _spoil_second_stage)
    run = read_run(tmp_path)
    assert (run.alerts[0].kind, run.alerts[0].layer, run.alerts[0].token_id) == ("non_finite", 3, None)
    assert all(weight.isfinite().all() for weights, _ in results for weight in weights)


class Experts(nn.Module):
    """Each rank holds one expert, and gathers all ranks' tokens for it. So all must pass the same shape."""

    def __init__(self, width):
        super().__init__()
        self.router, self.expert = nn.Linear(width, 2), nn.Linear(width, width)

    def forward(self, x):
        gates, chosen = self.router(x).softmax(-1).topk(1)
        tokens = torch.stack(differentiable.all_gather(x * gates))
        is_own = torch.stack(differentiable.all_gather(chosen.float())) == dist.get_rank()
        return differentiable.all_reduce(self.expert(tokens) * is_own)[dist.get_rank()]


def _expert_parallel(folder):
    torch.manual_seed(0)
    model = GPT(length=LENGTH)
    model.blocks[1].norm_2 = nn.Sequential(model.blocks[1].norm_2, Experts(16))
    train(folder, model, [tuple(map(own_half, batch)) for batch in long_batches()], backward_of(model))


def test_experts_on_several_ranks_keep_every_monitor(tmp_path, on_ranks):
    on_ranks(_expert_parallel, tmp_path)
    run = read_run(tmp_path)
    assert (len(run.losses), len(run.jumps), len(run.jsd), run.findings) == (STEPS, STEPS, STEPS, [])
    assert "future_leak" in run.checks.passed
