"""However a step is executed, training is unchanged and the values are those of the plain run."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from lightning_hstats import HStats, read_run
from tests.support import reference
from tests.support.checks import train_both
from tests.support.families import dict_batches, family
from tests.support.models import GPT, Lit, token_batches
from tests.support.runs import assert_same_scalars, assert_same_weights, fit, monitors, scalars, trainer, weights

pytestmark = pytest.mark.slow


def plain(directory, batches, every=1, make=Lit, **options):
    fit(directory / "plain", make(), batches, HStats(monitors(every)), **options)
    return directory / "plain"


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_identical_with_dropout_shuffling_and_accumulation(tmp_path, precision):
    outcomes = []
    for callbacks in ([], [HStats(monitors(1))]):
        torch.manual_seed(0)
        module = Lit(GPT(dropout=0.2), optimizer=torch.optim.AdamW)
        data, val = (DataLoader(torch.cat(token_batches(n)), 4, shuffle=True) for n in (5, 2))
        options = {"accumulate_grad_batches": 2, "precision": precision, "num_sanity_val_steps": 1, "max_epochs": 2}
        trainer(tmp_path, *callbacks, **options).fit(module, data, val)
        outcomes.append((weights(module), torch.get_rng_state()))
    assert_same_weights(outcomes[0][0], outcomes[1][0])
    assert torch.equal(outcomes[0][1], outcomes[1][1])
    assert len(read_run(tmp_path).jsd) == 6


@pytest.mark.parametrize(
    ("precision", "rtol"), [("64-true", 1e-5), ("bf16-mixed", 0.02), ("bf16-true", 0.02), ("16-true", 0.003)]
)
def test_every_precision_gives_the_float32_values_to_its_rounding(tmp_path, precision, rtol):
    batches = token_batches(2)
    train_both(tmp_path, Lit, batches, precision=precision)
    run, expected = read_run(tmp_path), reference.of_gpt(GPT(), batches[:1])
    np.testing.assert_allclose(run.jumps[0].distance["token"].mean, expected.values("distance/token").mean(1), rtol)
    np.testing.assert_allclose(run.losses[0].mean, np.mean(list(expected.losses.values())), rtol)
    wide = read_run(plain(tmp_path.with_name(f"{tmp_path.name}-32"), batches))
    np.testing.assert_allclose(run.jsd[0].mean, wide.jsd[0].mean, atol=max(rtol, 1e-4))
    assert not run.alerts


def test_a_loss_scaler_changes_no_signal(tmp_path):
    def scaled():
        return L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**8))

    batches, modules = token_batches(3), [Lit(), Lit()]
    fit(tmp_path / "bare", modules[0], batches, plugins=scaled())
    fit(tmp_path / "scaled", modules[1], batches, HStats(monitors(3)), plugins=scaled())
    assert_same_weights(*map(weights, modules))
    ours, wide = (read_run(each).signals[0].per_step for each in (tmp_path / "scaled", plain(tmp_path, batches, 3)))
    for name in ("loss", "grad_norm"):
        np.testing.assert_allclose(ours[name], wide[name], rtol=0.01)


class Logging(Lit):
    def training_step(self, batch, batch_idx):
        self.log("own", 1.0)
        return super().training_step(batch, batch_idx)


def test_accumulating_4_over_10_batches_logs_on_the_steps_of_self_log(tmp_path):
    batches = token_batches(10)
    train_both(tmp_path, lambda: Logging(lr=0), batches, accumulate_grad_batches=4)
    run = read_run(tmp_path)
    assert [record.step for record in run.jumps] == list(scalars(tmp_path)["own"]) == [0, 1, 2]
    for step in range(3):
        expected = reference.of_gpt(GPT(), batches[4 * step : 4 * step + 4])
        expected.check_jumps(run.jumps[step])
        expected.check_loss(run.losses[step])
        assert run.signals[step].per_step["loss"] == pytest.approx(run.losses[step].mean, rel=1e-5)


class Manual(Lit):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.log("own", 1.0)
        self.manual_backward(self.loss_fn(self.model, batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [torch.optim.SGD(half, lr=self.lr) for half in (parameters[:9], parameters[9:])]


def test_manual_optimization_with_two_optimizers(tmp_path):
    batches = token_batches(3)
    train_both(tmp_path / "manual", Manual, batches)
    assert_same_scalars(tmp_path / "manual", plain(tmp_path, batches))
    assert list(scalars(tmp_path / "manual")["own"]) == [0, 1, 2]
    for ours, theirs in zip(*(read_run(tmp_path / name).signals for name in ("manual", "plain")), strict=True):
        for name in ("loss", "grad_norm"):
            np.testing.assert_allclose(ours.per_step[name], theirs.per_step[name], rtol=1e-5)


def test_an_optimizer_without_a_learning_rate(tmp_path):
    from transformers import Adafactor

    def adafactor(parameters, lr):
        return Adafactor([{"params": parameters[:3]}, {"params": parameters[3:]}])

    train_both(tmp_path, lambda: Lit(optimizer=adafactor), token_batches(2))
    assert np.isnan(read_run(tmp_path).signals[0].per_step["learning_rate"]).all()


_KEEPING_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": _KEEPING_PRODUCTS},
}


class Recomputing(GPT):
    def __init__(self, way):
        super().__init__()
        self.way = way

    def hidden(self, ids):
        x = self.embed(ids) + self.places(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = checkpoint(block, x, **CHECKPOINTING[self.way]) if self.training else block(x)
        return x


@pytest.mark.parametrize("way", CHECKPOINTING)
def test_activation_checkpointing(tmp_path, way):
    batches = token_batches(2)
    train_both(tmp_path / "saving", lambda: Lit(Recomputing(way)), batches)
    assert_same_scalars(tmp_path / "saving", plain(tmp_path, batches))


def test_hugging_faces_gradient_checkpointing(tmp_path):
    def make():
        module = Lit(family())
        module.model.gradient_checkpointing_enable()
        return module

    train_both(tmp_path / "saving", make, dict_batches(2))
    assert_same_scalars(tmp_path / "saving", plain(tmp_path, dict_batches(2), make=lambda: Lit(family())))


class Stateless(Lit):
    def training_step(self, batch, batch_idx):
        return self.loss_fn(self.model, batch)


def compiled(scope, backend, model=None):
    torch.compiler.reset()
    module, options = Stateless(model), {"backend": backend, "fullgraph": True}
    if scope == "module":
        return torch.compile(module, **options)
    if scope == "model":
        module.model = torch.compile(module.model, **options)
    elif scope == "blocks":
        module.model.blocks = torch.nn.ModuleList(torch.compile(block, **options) for block in module.model.blocks)
    else:
        for block in module.model.blocks:
            block.compile(**options)
    return module


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("scope", ["module", "model", "blocks", "blocks in place"])
def test_compiled_with_fullgraph(tmp_path, scope, backend):
    batches = token_batches(3)
    train_both(tmp_path / "compiled", lambda: compiled(scope, backend), batches, exact=backend != "inductor")
    assert_same_scalars(tmp_path / "compiled", plain(tmp_path, batches), rtol=1e-3)


def test_compiled_with_activation_checkpointing(tmp_path):
    batches = token_batches(2)
    train_both(tmp_path / "compiled", lambda: compiled("model", "aot_eager", Recomputing("non-reentrant")), batches)
    assert_same_scalars(tmp_path / "compiled", plain(tmp_path, batches), rtol=1e-3)


def test_a_compiled_hugging_face_model(tmp_path):
    batches, val = dict_batches(2), dict_batches(1, seed=1)
    train_both(tmp_path / "compiled", lambda: compiled("model", "aot_eager", family()), batches, val=val)
    assert_same_scalars(tmp_path / "compiled", plain(tmp_path, batches, make=lambda: Lit(family()), val=val), 1e-3)


def test_a_model_that_was_compiled_and_run_before_the_fit(tmp_path):
    batches, module = token_batches(2), compiled("model", "eager")
    module.loss_fn(module.model, batches[0])
    fit(tmp_path / "compiled", module, batches, HStats(monitors(1)))
    assert_same_scalars(tmp_path / "compiled", plain(tmp_path, batches))


@pytest.mark.parametrize("scope", ["model", "blocks", "blocks in place"])
def test_compilations_level_off_under_changing_lengths(tmp_path, scope):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    batches = [token_batches(1, length=5 + step % 11, seed=step)[0] for step in range(30)]
    fit(tmp_path / "compiled", compiled(scope, backend, GPT(layers=10)), batches, HStats(monitors(10)))
    # One for the first length, and one for any. Compiled in place, a block's hook is a graph of its own.
    assert len(graphs) == (4 if scope == "blocks in place" else 2)
    assert_same_scalars(tmp_path / "compiled", plain(tmp_path, batches, 10, lambda: Lit(GPT(layers=10))))
