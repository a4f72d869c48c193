"""`Recorder` in hand-written loops gives what the callback gives, and leaves training as it is."""

import io
from contextlib import nullcontext

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist

from lightning_hstats import HStats, Monitor, Recorder, read_run
from lightning_hstats.records.base import Scalars
from tests.support.checks import hook_count, our_threads
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, loader, monitors, scalars, weights

BATCHES = token_batches(6)


def train(model, optimizer, batches, recorder=None, backward=torch.Tensor.backward):
    for batch in batches:
        if recorder:
            recorder.start_batch(batch)
        loss = usual_loss(model, batch)
        backward(loss)
        if recorder:
            recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        if recorder:
            recorder.end_batch(loss)


def test_a_plain_loop_with_a_resume(tmp_path):
    module, model = Lit(), GPT()
    fit(tmp_path / "trainer", module, BATCHES, HStats(monitors(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with pytest.raises(KeyboardInterrupt), Recorder(model, monitors(4), log_dir=tmp_path / "loop") as recorder:  # noqa: PT012
        train(model, optimizer, BATCHES[:2], recorder)
        torch.save(recorder.state_dict(), saved := io.BytesIO())
        raise KeyboardInterrupt
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    with Recorder(model, monitors(4), log_dir=tmp_path / "loop", state=state) as recorder:
        train(model, optimizer, BATCHES[2:], recorder)
    assert_same_weights(weights(model), weights(module))
    ours, theirs = (read_run(tmp_path / name).scalars for name in ("loop", "trainer"))
    for tag in (tag for tag in theirs if not tag.startswith(("hstats_cost", "hstats_alerts"))):
        assert [each.tolist() for each in ours[tag]] == [each.tolist() for each in theirs[tag]], tag
    assert (hook_count(model), our_threads()) == (0, [])


def _fabric(directory):
    outcomes = []
    for watched in (False, True):
        fabric, model = L.Fabric(accelerator="cpu", devices=2, strategy="ddp"), GPT()
        fabric.launch()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
        with Recorder(model, monitors(2), log_dir=directory) if watched else nullcontext() as recorder:
            train(model, optimizer, BATCHES[dist.get_rank() :: 2], recorder, fabric.backward)
        outcomes.append(weights(model))
    assert_same_weights(*outcomes)


def test_fabric_on_two_ranks(tmp_path, on_ranks):
    on_ranks(_fabric, tmp_path / "fabric")
    fit(tmp_path / "trainer", Lit(), BATCHES, HStats(monitors(2)), accumulate_grad_batches=2)
    assert_same_scalars(tmp_path / "fabric", tmp_path / "trainer", rtol=1e-3)


def test_a_trainer_from_pytorch_lightning(tmp_path):
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = GPT()

        def training_step(self, batch):
            return usual_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    old, bare = Old(), Lit()
    logger = pytorch_lightning.loggers.TensorBoardLogger(tmp_path / "old", name="", version="")
    options = {"max_epochs": 1, "accelerator": "cpu", "enable_progress_bar": False}
    pytorch_lightning.Trainer(logger=logger, callbacks=[HStats(monitors(2))], **options).fit(old, loader(BATCHES))
    fit(tmp_path / "bare", bare, BATCHES)
    fit(tmp_path / "new", Lit(), BATCHES, HStats(monitors(2)))
    assert_same_scalars(tmp_path / "old", tmp_path / "new")
    assert_same_weights(weights(old), weights(bare))


def test_a_users_own_monitor(tmp_path):
    class LatestLength(Monitor):
        def observe(self, seen):
            self.length = seen.tokens.ids.shape[1]

        def report(self, step):
            return [Scalars(step=step, values={"mine/length": self.length})]

    fit(tmp_path, Lit(), BATCHES, HStats([LatestLength(every_n_steps=3)]))
    assert scalars(tmp_path)["mine/length"] == {2: 12, 5: 12}
