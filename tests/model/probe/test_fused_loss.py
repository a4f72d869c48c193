"""A loss that is fused only in training mode must not make all logits in an extra pass, which runs in eval mode."""

import sys
from pathlib import Path
from types import MethodType

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

from benchmarks.checks import parts
from lightning_hstats import Recorder, read_run
from tests.support.models import GPT, token_batches

LIGER = Path(sys.prefix) / "liger"
TOKENS = 140


class FusedInTraining(GPT):
    def forward(self, input_ids, labels, **_packing):
        states = self.norm(self.hidden(input_ids))
        logits = F.linear(states, self.head.weight) if self.training else self.head(states)
        return {"loss": F.cross_entropy(logits[0, :-1], labels[0, 1:])}


def packed(ids):
    """One row as TRL's packing passes it, and an argument that keeps it from being cut."""
    offsets = torch.tensor([0, ids.shape[1]], dtype=torch.int32)
    return {
        "input_ids": ids,
        "labels": ids.clone(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "spans": offsets,
    }


def train(folder, model, head, batches):
    """Return the losses, and the most tokens that the head was given at once in an extra pass."""
    sizes, running, losses = [0], [], []
    model.register_forward_pre_hook(lambda *_: None if model.training else running.append(1))
    model.register_forward_hook(lambda *_: running.clear(), always_call=True)
    head.register_forward_hook(lambda _m, args, _o: sizes.append(args[0].shape[:-1].numel() if running else 0))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(model, log_dir=folder, every_n_steps=1) as recorder:
        for batch in batches:
            recorder.start_batch(batch)
            (loss := model(**batch)["loss"]).backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
            losses.append(loss.item())
    return losses, max(sizes)


def assert_all_is_logged(folder, losses):
    run = read_run(folder)
    np.testing.assert_allclose([curve.mean for curve in run.losses], losses, rtol=1e-4)
    assert len(run.jsd) == len(losses)
    assert "future_leak" in run.checks.passed


def test_a_whole_call_ends_before_the_head(tmp_path):
    model = FusedInTraining(length=TOKENS)
    losses, most = train(tmp_path, model, model.head, list(map(packed, token_batches(2, 1, TOKENS))))
    assert most < TOKENS
    assert_all_is_logged(tmp_path, losses)


def _with_liger(folder, sharded):
    sys.path.append(str(LIGER))
    try:
        from liger_kernel.transformers.model.llama import lce_forward
    finally:
        sys.path.remove(str(LIGER))
    model = parts.hugging_face()
    model.forward = MethodType(lce_forward, model)  # as the Trainer's `use_liger_kernel` does
    for unit in (*model.model.layers, model) if sharded else ():
        fully_shard(unit)
    batches = list(map(packed, parts.text(2, rows=1, length=TOKENS, seed=dist.get_rank())))
    for batch in batches:
        batch["labels"][:, 20:] = -100  # Triton's interpreter is slow
    return train(folder, model, model.lm_head, batches)


@pytest.mark.slow
@pytest.mark.skipif(not LIGER.exists(), reason="`make test-slow` installs Liger")
@pytest.mark.parametrize("sharded", [False, True])
def test_liger_makes_no_logits_for_a_whole_call(tmp_path, on_ranks, sharded):
    losses, most = zip(*on_ranks(_with_liger, tmp_path, sharded), strict=True)
    assert max(most) < TOKENS
    assert_all_is_logged(tmp_path, np.mean(losses, 0))
