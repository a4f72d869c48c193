import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hstats import HStats, PositionLoss, read_run
from lightning_hstats.model.probe.casts import CastOnce
from tests.support import reference
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import fit


class Casts(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._to_copy.default and args[0].data_ptr() == self.address
        return operator(*args, **kwargs or {})


class Fused(GPT):
    def forward(self, ids, labels=None):
        states = self.norm(self.hidden(ids))
        return self.head(states) if labels is None else states.square().mean()


@pytest.mark.parametrize("logits_at_once", [400, 2**24])
def test_under_a_fused_loss_the_head_is_cast_once_a_step(tmp_path, monkeypatch, logits_at_once):
    monkeypatch.setattr("lightning_hstats.model.capture.losses.from_head._LOGIT_BYTES_ON_HOST", 2 * logits_at_once)
    monkeypatch.setattr("lightning_hstats.torch_private.outside_dispatch_modes", torch.no_grad)
    module, batches = Lit(Fused(), lambda model, b: model(b[:, :-1], labels=b[:, 1:]), lr=0), token_batches(3)
    counts = []
    with Casts(module.model.head.weight) as casts:
        note = LambdaCallback(on_train_batch_end=lambda *_: counts.append(casts.count))
        fit(tmp_path, module, batches, HStats([PositionLoss(run_head_every_n_steps=1)]), note, precision="bf16-mixed")
    assert counts[2] - counts[1] == 1
    reference.of_gpt(module.model, batches).check_loss(read_run(tmp_path).losses[-1], rtol=0.02)


def test_a_copy_that_is_changed_in_place_is_not_handed_out_again():
    head = nn.Linear(3, 2)
    with torch.no_grad(), CastOnce([head]):
        first, second = (head.weight.double().mul_(2) for _ in range(2))
    assert torch.equal(first, 2 * head.weight.double())
    assert torch.equal(second, first)
