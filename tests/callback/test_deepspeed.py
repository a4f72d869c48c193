"""ZeRO on two CPU ranks. The Makefile installs DeepSpeed in a folder of its own."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_hstats import HStats, Stability, read_run
from tests.support.models import Lit, token_batches
from tests.support.ranks import RankPool
from tests.support.runs import fit, monitors, scalars

FOLDER = Path(sys.prefix) / "deepspeed"
BATCHES = token_batches(8)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER.exists(), reason="`make test-slow` installs DeepSpeed")]


def on_cpu(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(str(FOLDER))
    import deepspeed
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
    from lightning.pytorch.strategies import deepspeed as module

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    module._DEEPSPEED_AVAILABLE = True

    class OnCPU(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment

        def setup_distributed(self):
            self.set_world_ranks()
            deepspeed.init_distributed("gloo")

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    return OnCPU(stage=stage, logging_batch_size_per_gpu=4, reduce_bucket_size=10_000, allgather_bucket_size=10_000)


def train(directory, stage, watched):
    module = Lit(optimizer=torch.optim.Adam, lr=1e-3)
    callbacks = [HStats([*monitors(2), Stability(every_n_steps=2)])] * watched
    strategy, batches = on_cpu(stage) if stage else "ddp", BATCHES[torch.distributed.get_rank() :: 2]
    fit(directory, module, batches, *callbacks, strategy=strategy, devices=2, gradient_clip_val=0.5)
    return [float(loss) for loss in module.losses]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pool = RankPool(2)
    pool.run(train, directory := tmp_path_factory.mktemp("ddp"), 0, True)
    yield pool, directory
    pool.close()


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_trains_as_without_the_callback_and_logs_what_ddp_logs(tmp_path, ranks, stage):
    pool, ddp = ranks
    assert pool.run(train, tmp_path / "watched", stage, True) == pool.run(train, tmp_path / "bare", stage, False)
    found, expected = scalars(tmp_path / "watched"), scalars(ddp)
    assert expected.keys() - found.keys() == ({"hstats_update/max_ratio"} if stage == 3 else set())
    for tag in (tag for tag in found if tag.startswith("hstats") and "_cost/" not in tag):
        rtol = 0.02 if tag.endswith(("p50", "p99")) or "hstats_norm/layer" in tag else 2e-3
        np.testing.assert_allclose(list(found[tag].values()), list(expected[tag].values()), rtol, 1e-5, err_msg=tag)
    ours, theirs = ([s.per_step["grad_norm"] for s in read_run(each).signals] for each in (tmp_path / "watched", ddp))
    assert np.min(theirs) > 0.5  # so clipping would show
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
