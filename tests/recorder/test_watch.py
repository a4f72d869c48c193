"""`watch` logs what a `Recorder` that is told everything logs, and leaves training as it is."""

import copy
import io
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lightning_hstats import HStatsWarning, PositionLoss, Recorder, SetupError, Tokens, read_run, watch
from tests.support.checks import hook_count, our_threads
from tests.support.models import GPT, cross_entropy, pair_batches
from tests.support.ranks import free_port
from tests.support.runs import assert_same_scalars, assert_same_weights, weights

PROMPT = torch.arange(12) < 3
BATCHES = [(ids, targets.masked_fill(PROMPT, -100)) for ids, targets in pair_batches(8)]
HELD_OUT = [(ids, targets.masked_fill(PROMPT, -100)) for ids, targets in pair_batches(2, seed=1)]


class TakesTargets(GPT):
    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        return logits, None if targets is None else cross_entropy(logits, targets)


class Checkpointed(GPT):
    def hidden(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


def loss_of(model, ids, targets):
    takes_targets = any(isinstance(each, TakesTargets) for each in model.modules())
    return model(ids, targets)[1] if takes_targets else cross_entropy(model(ids), targets)


def evaluate(model, told):
    model.eval()
    with told.evaluation(), torch.inference_mode():
        for ids, targets in HELD_OUT:
            told.start_batch((ids, targets))
            loss_of(model, ids, targets)
            told.end_batch()
    model.train()


def train(model, told, *, batches=BATCHES, accumulate=2, divide=True, scaled=False, autocast=False, split=False):
    """As nanoGPT does it, with an average of the weights besides."""
    parameters, average = list(model.parameters()), copy.deepcopy(GPT())
    groups = [parameters[:5], parameters[5:]] if split else [parameters]
    optimizers = [torch.optim.SGD(group, 0.05) for group in groups]
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    evaluate(model, told)
    for index, (ids, targets) in enumerate(batches):
        told.start_batch((ids, targets))
        with torch.autocast("cpu", enabled=autocast):
            loss = loss_of(model, ids, targets)
        overflow = 1e38 if scaled and index == 3 else 1
        hook = parameters[-1].register_hook(lambda grad, overflow=overflow: grad * overflow)
        scaler.scale(loss / accumulate if divide else loss).backward()
        hook.remove()
        updates = (index + 1) % accumulate == 0
        for optimizer in optimizers if updates else ():
            told.before_update(optimizer, scaler)
            scaler.unscale_(optimizer)
        if updates:
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)
            for optimizer in optimizers:
                scaler.step(optimizer) if scaled else optimizer.step()
                optimizer.zero_grad()
            scaler.update()
            with torch.no_grad():
                average(ids)
        told.end_batch(loss, accumulating=not updates)
    evaluate(model, told)


def assert_same_logs(folder):
    assert_same_scalars(folder / "watched", folder / "told")
    watched, told = read_run(folder / "watched"), read_run(folder / "told")
    for name in ("loss", "grad_norm"):
        ours, theirs = ([value for each in run.signals for value in each.per_step[name]] for run in (watched, told))
        assert ours == pytest.approx(theirs, rel=1e-5, nan_ok=True)
    assert (watched.status, watched.alerts) == ("finished", [])
    assert [each.check for each in watched.findings] == [each.check for each in told.findings]


def compare(folder, make, **loop):
    trained = []
    for name, attach in {"told": Recorder, "watched": watch, "bare": None}.items():
        model = make()
        with attach(model, log_dir=folder / name, every_n_steps=2) if attach else nullcontext() as recorder:
            train(model, recorder if name == "told" else MagicMock(), **loop)
        trained.append(weights(model))
        assert hook_count(model) == 0
    assert_same_weights(*trained[1:])


LOOPS = {
    "targets in the loss alone": (GPT, {}),
    "targets by position": (TakesTargets, {"accumulate": 1}),
    "losses that are not divided": (GPT, {"divide": False}),
    "a scaler that skips an update": (GPT, {"scaled": True, "autocast": True}),
    "two optimizers": (GPT, {"split": True}),
    "reentrant checkpointing": (Checkpointed, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if "alone" in name else pytest.param(name, marks=pytest.mark.slow) for name in LOOPS]
)
def test_it_logs_what_a_recorder_logs(tmp_path, name):
    before = (torch.autograd.backward, torch.amp.GradScaler.step, torch.amp.GradScaler.scale)
    make, loop = LOOPS[name]
    compare(tmp_path, make, **loop)
    assert_same_logs(tmp_path)
    assert (torch.autograd.backward, torch.amp.GradScaler.step, torch.amp.GradScaler.scale) == before
    assert our_threads() == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GPT, TakesTargets])
def test_a_model_that_is_compiled_afterwards(tmp_path, kind):
    for name, attach in {"told": Recorder, "watched": watch}.items():
        with attach(model := kind(layers=2), log_dir=tmp_path / name, every_n_steps=2) as recorder:
            compiled = torch.compile(model, backend="aot_eager", fullgraph=True) if attach is watch else model
            train(compiled, recorder if name == "told" else MagicMock())
    assert_same_logs(tmp_path)


def _on_two_ranks(folder):
    compare(folder, lambda: DistributedDataParallel(GPT()), batches=BATCHES[dist.get_rank() :: 2], accumulate=1)
    model = DistributedDataParallel(GPT())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with watch(model, [PositionLoss()], log_dir=folder / "alone"):
        for ids, targets in BATCHES[dist.get_rank() :: 2]:
            loss_of(model, ids, targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                evaluate(model.module, MagicMock())
            dist.barrier()


@pytest.mark.slow
def test_two_ranks_of_which_one_may_evaluate_alone(tmp_path, on_ranks):
    on_ranks(_on_two_ranks, tmp_path)
    assert_same_logs(tmp_path)
    curves = read_run(tmp_path / "alone").losses
    assert [(curve.step, curve.counts.sum()) for curve in curves if curve.split == "val"] == [(3, 2 * 4 * 9)]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "fabric"])
def test_accelerate_and_fabric(tmp_path, library):
    from accelerate import Accelerator

    with Recorder(model := GPT(), [PositionLoss()], log_dir=tmp_path / "told") as recorder:
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for index, (ids, targets) in enumerate(BATCHES):
            recorder.start_batch((ids, targets))
            (loss_of(model, ids, targets) / 2).backward()
            if index % 2:
                recorder.before_update(optimizer)
                optimizer.step(), optimizer.zero_grad()
            recorder.end_batch(accumulating=index % 2 == 0)
    accelerator, fabric = Accelerator(cpu=True, gradient_accumulation_steps=2), L.Fabric(accelerator="cpu")
    prepare = accelerator.prepare if library == "accelerate" else fabric.setup
    model, optimizer = prepare(model := GPT(), torch.optim.SGD(model.parameters(), 0.05))
    with watch(model, [PositionLoss()], log_dir=tmp_path / "watched") as recorder:
        for index, batch in enumerate(BATCHES):
            with accelerator.accumulate(model):
                loss = cross_entropy(model(batch[0]), batch[1])
                accelerator.backward(loss) if library == "accelerate" else fabric.backward(loss / 2)
                if index % 2 or library == "accelerate":
                    optimizer.step(), optimizer.zero_grad()
    assert recorder.step == 4
    assert_same_scalars(tmp_path / "watched", tmp_path / "told")


def steps(model, batches, after=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for ids, targets in batches:
        loss_of(model, ids, targets).backward()
        optimizer.step(), optimizer.zero_grad()
        after()


def test_other_passes_and_other_models_do_not_count(tmp_path):
    model, other = GPT(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(other.parameters(), 0.1)

    def after():
        other(torch.ones(1)).sum().backward()
        optimizer.step()
        model.eval()
        loss_of(model, *HELD_OUT[0])  # with gradients left on
        with torch.no_grad():
            text = HELD_OUT[0][0][:1, :3]
            for _ in range(3):
                text = torch.cat([text, model(text)[:, -1:].argmax(2)], 1)
            model.train()
            model(HELD_OUT[0][0])

    with watch(model, [PositionLoss()], log_dir=tmp_path) as recorder:
        steps(model, BATCHES[:3], after)
    assert [(curve.split, curve.counts.sum()) for curve in read_run(tmp_path).losses] == [("train", 3 * 4 * 9)]
    assert recorder.step == 3


@pytest.mark.slow
def test_only_a_named_evaluation_is_taken_for_held_out_data(tmp_path):
    for name in ("unnamed", "named"):
        with watch(model := GPT(), log_dir=tmp_path / name) as recorder:
            steps(model, BATCHES[:4])
            with recorder.evaluation("test") if name == "named" else nullcontext(), torch.no_grad():
                for ids, targets in BATCHES[:4]:
                    loss_of(model.eval(), ids, targets)
    unnamed, named = read_run(tmp_path / "unnamed"), read_run(tmp_path / "named")
    assert (unnamed.findings, [each.check for each in named.findings]) == ([], ["validation_in_training"])
    assert [{curve.split for curve in run.losses} - {"train"} for run in (unnamed, named)] == [{"val"}, {"test"}]


def test_master_weights_a_closure_and_a_resume(tmp_path):
    model = GPT()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.05)
    with watch(model, log_dir=tmp_path, every_n_steps=1) as recorder:
        for ids, targets in BATCHES[:2]:
            loss_of(model, ids, targets).backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad, None
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
        torch.save(recorder.state_dict(), saved := io.BytesIO())
    optimizer, state = torch.optim.SGD(model.parameters(), 0.05), torch.load(io.BytesIO(saved.getvalue()))
    with watch(model, log_dir=tmp_path, every_n_steps=1, state=state) as recorder:
        for batch in BATCHES[2:5]:
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: loss_of(model, *batch).backward())
    run = read_run(tmp_path)
    assert [curve.step for curve in run.losses] == [0, 1, 2, 3, 4]
    assert run.scalars["hstats_jump/step/mean"][1].min() > 0


def test_batch_fn_is_given_the_models_arguments(tmp_path):
    def tokens(arguments):
        return Tokens(arguments["ids"], targets=F.pad(arguments["targets"][:, :5], (0, 7), value=-100))

    with watch(model := TakesTargets(), [PositionLoss()], log_dir=tmp_path, batch_fn=tokens):
        steps(model, BATCHES[:2])
    assert read_run(tmp_path).losses[0].counts.sum() == 2 * 4 * 2


def test_misuse_is_reported(tmp_path):
    with pytest.raises(SetupError, match="Did you mean `tokenizer`"):
        watch(GPT(), log_dir=tmp_path, tokeniser=None)
    recorder = watch(model := GPT(), [PositionLoss()], log_dir=tmp_path)
    with pytest.warns(HStatsWarning, match="Remove the calls of `start_batch`"):
        recorder.start_batch(BATCHES[0])
    loss_of(model, *BATCHES[0]).backward()
    with pytest.warns(HStatsWarning, match="saw no call of `torch.optim.Optimizer.step"):
        recorder.close()


SCRIPT = """
import os, sys
import torch
from torch.distributed import destroy_process_group, init_process_group
from lightning_hstats import PositionLoss, watch
from tests.support.models import GPT, token_batches, usual_loss

if has_ranks := "RANK" in os.environ:
    init_process_group("gloo")
watch(model := GPT(), [PositionLoss()], log_dir=sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for batch in token_batches(3):
    usual_loss(model, batch).backward()
    optimizer.step()
if has_ranks:
    destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_closes_by_itself(tmp_path, pytestconfig, monkeypatch, ranks):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--master-port={free_port()}"] if ranks > 1 else []
    subprocess.run([sys.executable, *launcher, tmp_path / "train.py", tmp_path / "logs"], check=True)
    run = read_run(tmp_path / "logs")
    assert (run.status, run.losses[0].counts.sum()) == ("finished", ranks * 3 * 4 * 12)
