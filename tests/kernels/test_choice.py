"""Which path a run takes, and that its records do not depend on that."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

from benchmarks.cost import counts
from benchmarks.cost.workloads import GPT2
from lightning_hstats import HStats, HStatsWarning, SetupError, read_run
from lightning_hstats.kernels.choice import Kernels, PassMeter
from tests.support import reference
from tests.support.models import Lit, token_batches
from tests.support.runs import assert_same_scalars, fit, monitors

triton_path = pytest.importorskip("lightning_hstats.kernels.triton_path")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these run in Triton's interpreter")
BATCHES = token_batches(2, rows=2, length=9)


def check_run(directory, caplog, path, module=None, **options):
    module = module or Lit(lr=0)
    with caplog.at_level(logging.DEBUG, "lightning.pytorch.hstats"):
        fit(directory, module, BATCHES, HStats(monitors()), **options)
    assert f"kernels: {path}" in caplog.text
    run, expected = read_run(directory), reference.of_gpt(module.model, BATCHES)
    expected.check_jumps(run.jumps[0])
    expected.check_loss(run.losses[0])


@pytest.mark.slow
@pytest.mark.parametrize(("forced", "path"), [("", "torch"), ("torch", "torch"), (" Triton", "triton")])
def test_the_variable_chooses_the_path_and_the_start_names_it(tmp_path, caplog, monkeypatch, forced, path):
    monkeypatch.setenv("HSTATS_KERNELS", forced)
    try:
        check_run(tmp_path, caplog, path, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_kernels_run_beside_a_compiled_model(tmp_path, monkeypatch):
    for path in ("torch", "triton"):
        monkeypatch.setenv("HSTATS_KERNELS", path)
        (module := Lit()).model.compile(fullgraph=True, backend="aot_eager")
        fit(tmp_path / path, module, BATCHES, HStats(monitors()))
    assert_same_scalars(tmp_path / "triton", tmp_path / "torch")


def test_an_unknown_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HSTATS_KERNELS", "cuda")
    with pytest.raises(SetupError, match="HSTATS_KERNELS is 'cuda'"):
        fit(tmp_path, Lit(), BATCHES, HStats())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong result", "no build", "no build for the model's width", "no interpreter"])
def test_kernels_that_fail_give_way_with_one_warning(tmp_path, caplog, monkeypatch, fault):
    launch = triton_path.launch

    def faulty(kernel, programs, *arguments, **constants):
        if fault == "no build" or (fault == "no build for the model's width" and constants.get("WIDTH") == 16):
            raise RuntimeError("ptxas failed")
        launch(kernel, programs, *arguments, **constants)
        if fault == "wrong result" and "VOCAB_SIZE" in constants:
            arguments[2].mul_(1.001)

    monkeypatch.setenv("HSTATS_KERNELS", "triton")
    monkeypatch.setattr(triton_path, "launch", faulty)
    if fault == "no interpreter":
        monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.warns(HStatsWarning, match="slower torch path") as caught:
        check_run(tmp_path, caplog, "torch")
    assert sum(each.category is HStatsWarning for each in caught) == 1


@pytest.mark.slow
def test_bytes_and_launches_of_a_block():
    assert counts.bytes_per_state("triton", torch.bfloat16) == (pytest.approx(2, abs=0.05), 1)
    assert counts.bytes_per_logit("triton") == pytest.approx(2, abs=0.05)
    assert counts.bytes_per_state("torch", torch.bfloat16)[0] <= 12


@pytest.mark.slow
def test_a_step_of_gpt2_small_on_padded_rows_takes_at_most_64_launches():
    assert counts.launches("triton", replace(GPT2, padded=True))[0] <= 64


@pytest.mark.slow
def test_kernels_compile_for_an_a100_and_an_h100_without_spills(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.build"]
    built = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    assert len(built) == 2 * (1 + 7 + 4 + 8 + 4)
    assert {name: stack for name, (_, stack) in built.items() if stack} == {}


def test_a_tensor_that_wraps_another_reaches_no_kernel(monkeypatch):
    """A row-parallel layer returns one, and its address is 0."""
    monkeypatch.setenv("HSTATS_KERNELS", "triton")
    values, targets = torch.randn(2, 5, 16), torch.randint(16, (2, 5))
    wrapped = [AsyncCollectiveTensor(values), TwoTensor(values, values.clone())]
    assert [each.data_ptr() for each in wrapped] == [0, 0]
    kernels = Kernels()
    assert [kernels.fuses(each) for each in (values, *wrapped)] == [True, False, False]
    meter = PassMeter(kernels, None)
    meter.add(wrapped[0])
    torch.testing.assert_close(meter.result().norms[0], values.norm(dim=-1))
    losses, _ = kernels.token_losses(AsyncCollectiveTensor(values), targets)
    torch.testing.assert_close(losses, torch.nn.functional.cross_entropy(values.mT, targets, reduction="none"))
