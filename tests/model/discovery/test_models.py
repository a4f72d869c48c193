"""Models that work with no arguments."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_hstats import HStats, HStatsWarning, read_run
from tests.support import families, reference
from tests.support.checks import check_model, hook_count, of_documents, readouts, train_both
from tests.support.families import FAMILIES, dict_batches, family, with_lora
from tests.support.models import GPT, WORDS, Block, Lit, cross_entropy, token_batches
from tests.support.runs import assert_same_scalars, fit, monitors, scalars


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_hugging_face_family(tmp_path, name):
    module = check_model(tmp_path, lambda: Lit(family(name)), dict_batches(2), families.parts)
    assert read_run(tmp_path).losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)


@pytest.mark.parametrize("adapted", [("q_proj", "down_proj"), ("v_proj", "lm_head")], ids=["blocks", "head"])
@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
def test_lora_is_in_the_states_and_the_readout(tmp_path, adapted):
    check_model(tmp_path, lambda: Lit(with_lora(family(), adapted)), dict_batches(2), families.parts)


class NanoLike(nn.Module):
    """A tied head; the loss inside the model; without targets, only the last place's logits."""

    def __init__(self):
        super().__init__()
        parts = {"wte": nn.Embedding(WORDS, 16), "wpe": nn.Embedding(64, 16), "drop": nn.Dropout(0.0)}
        parts |= {"h": nn.ModuleList(Block(16) for _ in range(3)), "ln_f": nn.LayerNorm(16)}
        self.transformer, self.lm_head = nn.ModuleDict(parts), nn.Linear(16, WORDS, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, idx, targets=None):
        x = self.transformer.drop(self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1])))
        for block in self.transformer.h:
            x = block(x)
        x = self.transformer.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1]]), None
        logits = self.lm_head(x)
        return logits, cross_entropy(logits, targets)


def test_a_nanogpt_like_model(tmp_path):
    check_model(
        tmp_path,
        lambda: Lit(NanoLike(), lambda model, batch: model(batch[:, :-1], batch[:, 1:])[1]),
        token_batches(2),
        lambda model: (model.transformer.h, lambda ids: model(ids, ids)[0]),
    )


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first, self.embed = batch_first, nn.Embedding(WORDS, 16)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=batch_first, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, norm=nn.LayerNorm(16), enable_nested_tensor=False)
        self.head = nn.Linear(16, WORDS)
        nn.init.normal_(self.head.weight, std=0.7)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[self.batch_first])
        return self.head(self.encoder(self.embed(ids), mask=mask, is_causal=True))

    def batch_first_logits(self, ids):
        return self(ids) if self.batch_first else self(ids.T).transpose(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4, 12], ids=["oblong", "square"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_own_encoder_in_either_order(tmp_path, batch_first, rows):
    check_model(
        tmp_path,
        lambda: Lit(
            Encoder(batch_first), lambda model, b: cross_entropy(model.batch_first_logits(b[:, :-1]), b[:, 1:])
        ),
        token_batches(2, rows=rows),
        lambda model: (model.encoder.layers, model.batch_first_logits),
    )


class Held(GPT):
    def __init__(self, holder):
        super().__init__()
        self.listed = list(self.blocks)
        del self.blocks
        if holder == "attributes":
            self.first, self.second, self.third = self.listed
        elif holder == "dict":
            self.layers = nn.ModuleDict({str(index): block for index, block in enumerate(self.listed)})
        else:
            self.layers = nn.Sequential(*self.listed)
        self.blocks = self.listed


@pytest.mark.parametrize("holder", ["dict", "sequential", "attributes"])
def test_blocks_in_any_container(tmp_path, holder):
    check_model(tmp_path, lambda: Lit(Held(holder)), token_batches(2), lambda model: (model.listed, model))


def test_a_model_of_one_block(tmp_path):
    check_model(tmp_path, lambda: Lit(GPT(layers=1)), token_batches(2), lambda model: (model.blocks, model))


def test_a_model_that_is_one_sequential(tmp_path):
    def make():
        layers = [nn.Embedding(WORDS, 16), *(Block(16) for _ in range(3)), nn.LayerNorm(16), nn.Linear(16, WORDS)]
        return Lit(nn.Sequential(*layers))

    check_model(tmp_path, make, token_batches(2), lambda model: (list(model)[1:4], model))


class Late(Lit):
    def __init__(self):
        super().__init__(nn.Identity())
        self.hooks = set()

    def configure_model(self):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        if isinstance(self.model, nn.Identity):
            self.model = GPT()
            self.model.blocks = nn.ModuleList(map(checkpoint_wrapper, self.model.blocks))

    def on_train_batch_end(self, *_):
        self.hooks |= {hook_count(block) for block in self.model.blocks}


def test_a_model_built_in_configure_model_is_hooked_once_under_its_own_names(tmp_path):
    module = train_both(tmp_path / "late", Late, token_batches(2))
    fit(tmp_path / "plain", Lit(), token_batches(2), HStats(monitors(1)))
    assert_same_scalars(tmp_path / "late", tmp_path / "plain")
    assert module.hooks == {1}
    assert read_run(tmp_path / "late").starts[0].blocks == tuple(f"model.blocks.{i}" for i in range(3))


class Fused(GPT):
    """As with Liger's kernel: training takes the head's weight, and never calls it."""

    def forward(self, ids, labels=None):
        states = self.norm(self.hidden(ids))
        return self.head(states) if labels is None else cross_entropy(F.linear(states, self.head.weight), labels)


def test_a_fused_loss_that_never_calls_the_head(tmp_path):
    def make():
        return Lit(Fused(), lambda model, batch: model(batch[:, :-1], labels=batch[:, 1:]))

    check_model(tmp_path, make, token_batches(2), lambda model: (model.blocks, model))


def test_a_step_that_calls_the_head_itself(tmp_path):
    class Body(GPT):
        def forward(self, ids):
            return self.norm(self.hidden(ids))

    def make():
        return Lit(Body(), lambda model, batch: cross_entropy(model.head(model(batch[:, :-1])), batch[:, 1:]))

    check_model(tmp_path, make, token_batches(2), lambda model: (model.blocks, lambda ids: model.head(model(ids))))


def test_a_model_without_a_head_gets_jumps_and_alerts(tmp_path):
    class Headless(GPT):
        def forward(self, ids):
            return self.hidden(ids)

    module, batches = Lit(Headless(), lambda model, batch: model(batch).square().mean(), lr=0), token_batches(1)
    del module.model.head
    with pytest.warns(HStatsWarning) as warned:
        fit(tmp_path, module, batches, HStats())
    assert [str(each.message).split()[1] for each in warned if each.category is HStatsWarning] == [
        "PositionLoss",
        "LayerJSD",
    ]
    run, expected = read_run(tmp_path), reference.Reference()
    states = reference.block_outputs(module.model.blocks, lambda: module.model(batches[0]))[1]
    for row, ids in enumerate(batches[0]):
        expected.add(ids, states[:, row])
    expected.check_jumps(run.jumps[0])
    assert run.signals[0].steps.tolist() == [0]


class Preferring(Lit):
    """DPO, against a frozen copy or against the model itself with its adapter off."""

    def __init__(self, adapter):
        super().__init__(with_lora(family()) if adapter else family())
        if not adapter:  # registered first, and not frozen: only the optimizer tells them apart
            policy = self._modules.pop("model")
            self.frozen, self.model = family(seed=1), policy

    def training_step(self, batch, batch_idx):
        def margin(model):
            chosen, rejected = (
                -cross_entropy(model(input_ids=batch[key]).logits[:, :-1], batch[key][:, 1:])
                for key in ("chosen", "rejected")
            )
            return chosen - rejected

        if hasattr(self, "frozen"):
            with torch.no_grad():
                before = margin(self.frozen)
        else:
            with self.model.disable_adapter():
                before = margin(self.model).detach()
        return -F.logsigmoid(margin(self.model) - before)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.model.parameters() if p.requires_grad], lr=0.01)


@pytest.mark.parametrize("adapter", [False, True], ids=["second model", "disabled adapter"])
def test_dpo_counts_the_policys_two_passes_and_no_reference_pass(tmp_path, adapter):
    pairs = zip(token_batches(2), token_batches(2, length=9, seed=1), strict=True)
    batches = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    train_both(tmp_path, lambda: Preferring(adapter), batches)
    documents = [(row, row[1:]) for ids in batches[0].values() for row in ids]
    expected, run = of_documents(*families.parts(Preferring(adapter).model), documents), read_run(tmp_path)
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)


def test_a_teacher_is_not_watched(tmp_path):
    class Distilling(Lit):
        def __init__(self):
            super().__init__()
            self.teacher = GPT(layers=5, seed=1).requires_grad_(False)

        def training_step(self, batch, batch_idx):
            ids = batch[:, :-1]
            return cross_entropy(self.model(ids), batch[:, 1:]) + F.mse_loss(
                self.teacher(ids), torch.zeros(()).expand(4, 12, WORDS)
            )

    check_model(tmp_path, Distilling, token_batches(2), lambda model: (model.blocks, model))


@pytest.mark.parametrize("cache", [True, False])
def test_generation_during_validation_is_not_counted(tmp_path, cache):
    class Generating(Lit):
        def validation_step(self, batch, batch_idx):
            self.model.generate(batch["input_ids"][:, :4], max_new_tokens=3, do_sample=False, use_cache=cache)
            return self.model(**batch).loss

    val = dict_batches(2, seed=1)
    module = train_both(tmp_path, lambda: Generating(family()), dict_batches(2), val=val)
    documents = [(row, row[1:]) for batch in val for row in batch["input_ids"]]
    (curve,) = [curve for curve in read_run(tmp_path).losses if curve.split == "val"]
    of_documents(*families.parts(module.model), documents).check_loss(curve, rtol=1e-4)


def test_a_hand_written_sampling_loop_during_validation_is_not_counted(tmp_path):
    class Sampling(Lit):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            ids = batch[:, :3]
            for _ in range(4):
                ids = torch.cat([ids, self.model(ids)[:, -1:].argmax(-1)], dim=1)

    val = token_batches(2, seed=1)
    module = train_both(tmp_path, Sampling, token_batches(2), val=val)
    (curve,) = [curve for curve in read_run(tmp_path).losses if curve.split == "val"]
    reference.of_gpt(module.model, val).check_loss(curve)


def test_a_masked_model_has_unshifted_targets_and_no_power_law(tmp_path):
    def masked(ids):
        hidden = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)) < 0.5
        return {"input_ids": ids.masked_fill(hidden, 0), "labels": ids.masked_fill(~hidden, -100)}

    def make():
        return Lit(GPT(causal=False), lambda model, batch: cross_entropy(model(batch["input_ids"]), batch["labels"]))

    batches = list(map(masked, token_batches(2, rows=16)))
    module = train_both(tmp_path, make, batches)
    run, model = read_run(tmp_path), GPT(causal=False)
    expected = of_documents(model.blocks, model, zip(*batches[0].values(), strict=True))
    expected.check_jumps(run.jumps[0])
    expected.check_loss(run.losses[0])
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]))
    assert "not causal" in run.losses[0].no_fit
    assert not any(tag.endswith(("alpha", "in_context")) for tag in scalars(tmp_path))
    reference.check_jsd(run.jsd[-1], readouts(module.model.blocks, module.model, batches[0]["input_ids"]))


def test_overrides_choose_among_two_trained_models(tmp_path):
    class Pair(Lit):
        def __init__(self):
            super().__init__()
            self.other = GPT(layers=2, seed=1)

        def training_step(self, batch, batch_idx):
            return self.loss_fn(self.other, batch) + self.loss_fn(self.model, batch)

    callback = HStats(monitors(1), model="model", blocks="blocks", final_norm="norm", head="model.head")
    check_model(tmp_path, Pair, token_batches(2), lambda model: (model.blocks, model), callback=callback)


def test_forward_fn_serves_a_step_that_runs_the_parts_itself(tmp_path):
    def logits(model, ids):
        return model.head(model.norm(model.hidden(ids)))

    def make():
        return Lit(GPT(), lambda model, batch: cross_entropy(logits(model, batch[:, :-1]), batch[:, 1:]))

    callback = HStats(monitors(1), forward_fn=lambda module, tokens: logits(module.model, tokens.ids))
    check_model(tmp_path, make, token_batches(2), lambda model: (model.blocks, model), callback=callback)


def test_litgpt_with_its_collator_and_chunked_logits(tmp_path):
    litgpt = pytest.importorskip("litgpt")
    from litgpt.data import get_sft_collate_fn
    from litgpt.lora import GPT as LoraGPT
    from litgpt.lora import Config
    from litgpt.utils import chunked_cross_entropy

    def loss(model, batch):
        logits = model(batch["input_ids"], lm_head_chunk_size=4)
        logits[-1] = logits[-1][..., :-1, :]
        return chunked_cross_entropy(logits, batch["labels"][..., 1:])

    def make():
        sizes = {"n_layer": 3, "n_embd": 32, "n_head": 2, "block_size": 32, "padded_vocab_size": WORDS}
        return Lit(LoraGPT(Config(**sizes, lora_r=2, lora_query=True)), loss)

    rows = [ids[0, :length] for ids, length in zip(token_batches(3, length=14), (14, 6, 9), strict=True)]
    counts = {"raw": 0, "raw_plus_prompt_template": 0}
    labels = [torch.cat([torch.full((2,), -100), ids[2:]]) for ids in rows]
    samples = [{"input_ids": x, "labels": y, "token_counts": counts} for x, y in zip(rows, labels, strict=True)]
    module = train_both(tmp_path / "tuned", make, [get_sft_collate_fn()(samples)] * 2)
    torch.manual_seed(0)
    model, run = make().model, read_run(tmp_path / "tuned")
    expected = of_documents(model.transformer.h, model, [(x, y[1:]) for x, y in zip(rows, labels, strict=True)])
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)
    np.testing.assert_allclose(run.losses[0].mean, module.losses[0], rtol=1e-5)

    config = litgpt.Config(n_layer=3, n_embd=32, n_head=2, block_size=32, padded_vocab_size=WORDS)
    check_model(
        tmp_path / "pretraining",
        lambda: Lit(litgpt.GPT(copy.copy(config))),
        token_batches(2),
        lambda model: (model.transformer.h, model),
    )
