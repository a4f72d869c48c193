"""A model that is spread over devices in one process, as by `device_map="auto"`, logs what it logs on one."""

import math

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.nn import functional as F

from lightning_hstats import Recorder, Rewind, Trajectories, read_run
from lightning_hstats.functional import devices
from tests.huggingface.support import assert_sound
from tests.support.devices import FIRST, HOST, SECOND, Devices, place
from tests.support.families import dict_batches, family
from tests.support.models import GPT, Letters
from tests.support.runs import assert_same_scalars

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _as_on_accelerators(monkeypatch):
    monkeypatch.setattr(devices, "HOST", "none")


def dispatched(name, first, second):
    model = family(name, tie_word_embeddings=False)
    inner = model.model
    places = {inner.embed_tokens: first, inner.rotary_emb: first, inner.layers[0]: first}
    places |= dict.fromkeys([*inner.layers[1:], inner.norm, model.lm_head], second)
    for module, device in places.items():
        place(module, device)
        add_hook_to_module(module, AlignDevicesHook(device, place_submodules=False))
        place(module, device)
    return add_hook_to_module(model, AlignDevicesHook(first, io_same_device=True))


class ByHand(GPT):
    """It moves the states itself, also before the head, and may fuse its loss."""

    def __init__(self, first, second):
        super().__init__()
        self.devices = [first, second, second]
        place(self, first)
        for module in (*self.blocks[1:], self.norm):
            place(module, second)

    def forward(self, input_ids, labels=None):
        x = self.embed(input_ids) + self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block, device in zip(self.blocks, self.devices, strict=True):
            x = block(x.to(device))
        x = self.norm(x).to(self.devices[0])
        if labels is None:
            return self.head(x)
        return {"loss": F.cross_entropy(F.linear(x, self.head.weight)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def train(directory, kind, first, second, spoil_at=None):
    with Devices():
        model = ByHand(first, second) if kind == "by hand" else dispatched(kind, first, second)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        options = {"recovery": Rewind(every_n_steps=2), "tokenizer": Letters(), "extra": [Trajectories()]}
        with Recorder(model, log_dir=directory, every_n_steps=2, **options) as recorder:
            for step, batch in enumerate(dict_batches(2 if spoil_at is None else spoil_at + 3)):
                if step == spoil_at:
                    list(model.parameters())[-3].data.fill_(math.nan)
                batch = {name: tensor.to(first) for name, tensor in batch.items()}
                recorder.start_batch(batch)
                loss = model(**batch)["loss"]
                loss.backward()
                recorder.before_update(optimizer)
                optimizer.step()
                optimizer.zero_grad()
                recorder.end_batch(loss)
        return all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "by hand"])
def test_the_values_are_those_on_one_device(tmp_path, kind):
    train(tmp_path / "one", kind, HOST, HOST)
    train(tmp_path / "two", kind, FIRST, SECOND)
    assert_same_scalars(tmp_path / "two", tmp_path / "one", rtol=1e-6)
    run = assert_sound(tmp_path / "two")
    assert {"hstats_jump/step/mean", "hstats_jsd/layer_00", "hstats_loss/train/mean"} <= run.scalars.keys()
    assert run.checks.passed == read_run(tmp_path / "one").checks.passed


def test_a_rewind_restores_every_device(tmp_path):
    assert train(tmp_path, "by hand", FIRST, SECOND, spoil_at=20)
    assert len(read_run(tmp_path).rewinds) == 1
