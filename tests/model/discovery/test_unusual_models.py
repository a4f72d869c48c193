"""Encoder-decoders, vision-language models, virtual tokens, several streams, and losses that work in place."""

import numpy as np
import pytest
import torch
from torch import nn

from lightning_hstats import HStats, HStatsWarning, SetupError, Tokens, read_run
from tests.support import families, reference
from tests.support.checks import BOUNDARIES, check_model, readouts, train_both
from tests.support.families import dict_batches, family, with_uneven_norms
from tests.support.models import GPT, WORDS, Lit, cross_entropy, token_batches
from tests.support.runs import fit, monitors

pytestmark = pytest.mark.slow


def check_first_step(directory, model, blocks, batch, ids, token_mask, targets, span=slice(None)):
    """Against the model's own pass on the batch. `span` picks the ids' positions out of the states."""
    output, states = reference.block_outputs(blocks, lambda: model(**batch))
    expected, states, logits = reference.Reference(BOUNDARIES), states[:, :, span], output.logits[:, span]
    for row, real in enumerate(token_mask.bool()):
        expected.add(ids[row, real], states[:, row, real.numpy()], logits[row, real], targets[row, real])
    run = read_run(directory)
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)
    lens = readouts(blocks, lambda _: model(**batch).logits, None).reshape(len(blocks), len(ids), -1, WORDS)
    reference.check_jsd(run.jsd[0], lens[:, :, span][:, token_mask.bool().numpy()], atol=1e-4)
    assert "step" in run.jumps[-1].distance


def seq2seq(name):
    from transformers import AutoConfig, AutoModelForSeq2SeqLM

    sizes = {"vocab_size": WORDS, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
    if name == "t5":
        sizes |= {"d_kv": 8, "d_ff": 16, "num_layers": 4, "num_decoder_layers": 2, "num_heads": 2, "dropout_rate": 0}
    else:
        sizes |= {"encoder_layers": 4, "decoder_layers": 2, "dropout": 0.0, "init_std": 0.3}
        sizes |= {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("attention_heads", "ffn_dim")}
    torch.manual_seed(0)
    return with_uneven_norms(AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(name, **sizes)))


@pytest.mark.parametrize("named", [False, True], ids=["no arguments", "model="])
@pytest.mark.parametrize("length", [8, 11], ids=["equal lengths", "other lengths"])
@pytest.mark.parametrize(("name", "path"), [("t5", "decoder"), ("bart", "model.decoder")])
def test_an_encoder_decoder_is_watched_on_its_decoders_tokens(tmp_path, caplog, name, path, length, named):
    (source,), (labels,) = token_batches(1, length=length), token_batches(1, length=8, seed=1)
    labels[1, 5:] = -100
    mask = (torch.arange(length) < 4).long().expand(4, -1)
    batch = {"input_ids": source * mask, "attention_mask": mask, "labels": labels}
    callback = HStats(monitors(1), model=f"model.{path}" if named else None)
    module = train_both(tmp_path, lambda: Lit(seq2seq(name), lr=0), [batch] * 2, callback)
    decoder = module.model.get_submodule(path)
    ids, blocks = nn.functional.pad(labels[:, :-1], (1, 0)), decoder.block if name == "t5" else decoder.layers
    check_first_step(tmp_path, module.model, blocks, batch, ids, ids >= 0, labels)
    assert read_run(tmp_path).losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    assert "not watched: model." in caplog.text


def test_a_watched_encoder_is_not_given_the_decoders_loss(tmp_path):
    with pytest.warns(HStatsWarning) as warned:
        fit(tmp_path, Lit(seq2seq("t5")), dict_batches(1), HStats(model="model.encoder"))
    run = read_run(tmp_path)
    assert "PositionLoss is disabled" in str(next(each.message for each in warned if each.category is HStatsWarning))
    assert (len(run.losses), len(run.jsd), run.jumps[0].norm.count.tolist()) == (0, 0, [52] * 4)


def test_a_hand_written_encoder_decoder(tmp_path):
    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
            self.both = nn.Transformer(16, 2, 2, 2, 16, 0.0, batch_first=True)

        def forward(self, src, tgt):
            mask = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1])
            return self.head(self.both(self.embed(src), self.embed(tgt), tgt_mask=mask))

    (source,), (text,) = token_batches(1, length=12, seed=1), token_batches(1)
    module = Lit(Translator(), lambda model, b: cross_entropy(model(b[0], b[1][:, :-1]), b[1][:, 1:]), lr=0)
    fit(tmp_path, module, [(source, text)], HStats(monitors(1)))
    run = read_run(tmp_path)
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    assert run.jsd[0].token_ids.tolist() == text[:, :-1].flatten().tolist()


def test_a_vision_language_model_is_watched_on_its_language_blocks(tmp_path, caplog):
    from transformers import CLIPVisionConfig, LlavaConfig, LlavaForConditionalGeneration

    def make():
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
        vision = CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
        torch.manual_seed(0)
        config = LlavaConfig(vision_config=vision, text_config=family().config, image_token_index=0)
        return Lit(LlavaForConditionalGeneration(config), lr=0)

    (ids,) = token_batches(1)
    ids[:, 1:5] = 0
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100), "pixel_values": torch.randn(4, 3, 8, 8)}
    model = train_both(tmp_path, make, [batch] * 2).model
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    check_first_step(tmp_path, model, model.model.language_model.layers, batch, ids, ids >= 0, targets)
    assert "not watched: model.model.vision_tower" in caplog.text


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", ["PromptTuning", "PromptEncoder", "PrefixTuning"])
def test_virtual_tokens_are_context_and_are_not_counted(tmp_path, kind, name):
    import peft

    def make():
        config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return Lit(peft.get_peft_model(family(name), config), lr=0)

    (ids,) = token_batches(1)
    mask = torch.arange(13) < torch.tensor([13, 9, 13, 5])[:, None]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    model = train_both(tmp_path, make, [batch] * 2, val=[batch]).model
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    check_first_step(tmp_path, model, families.parts(model)[0], batch, ids, mask, targets, slice(-13, None))
    assert [curve.mean for curve in read_run(tmp_path).losses] == pytest.approx([read_run(tmp_path).losses[0].mean] * 3)


class Prompted(GPT):
    def __init__(self, place):
        super().__init__()
        self.place, self.soft = place, nn.Parameter(torch.randn(3, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, ids):
        x, place = self.embed(ids), min(self.place, ids.shape[1])
        x = torch.cat([x[:, :place], self.soft.expand(len(ids), -1, -1), x[:, place:]], 1)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def prompted(place):
    def loss(model, batch):
        logits = model(batch[:, :-1])
        return cross_entropy(torch.cat([logits[:, :place], logits[:, place + 3 :]], 1), batch[:, 1:])

    return Lit(Prompted(place), loss)


@pytest.mark.parametrize("place", [0, 12], ids=["before", "after"])
def test_hand_written_soft_prompts(tmp_path, place):
    module = train_both(tmp_path, lambda: prompted(place), token_batches(2))
    assert read_run(tmp_path).losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)


def test_virtual_tokens_inside_the_text_are_refused_with_advice_that_works(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot match the blocks' output.*`batch_fn`"):
        fit(tmp_path / "refused", prompted(6), token_batches(2), HStats())

    def tokens(batch):
        ids, targets = (torch.cat([t[:, :6], t[:, :3] * 0 - 100, t[:, 6:]], 1) for t in (batch[:, :-1], batch[:, 1:]))
        return Tokens(ids.clamp_min(0), mask=ids >= 0, targets=targets)

    fit(tmp_path / "run", module := prompted(6), token_batches(1), HStats(batch_fn=tokens))
    run = read_run(tmp_path / "run")
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    assert len(run.jsd[0].depth) == 48


def test_the_streams_of_gemma_3n_count_as_one_wide_state(tmp_path):
    from transformers import Gemma3nForCausalLM, Gemma3nTextConfig

    def make():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        sizes |= {"num_key_value_heads": 2, "head_dim": 8, "hidden_size_per_layer_input": 4, "laurel_rank": 2}
        config = Gemma3nTextConfig(vocab_size=WORDS, vocab_size_per_layer_input=WORDS, num_kv_shared_layers=0, **sizes)
        torch.manual_seed(0)
        return Lit(Gemma3nForCausalLM(config), lr=0)

    batches = dict_batches(2)
    module = train_both(tmp_path, make, batches)
    model, ids, run = module.model, batches[0]["input_ids"], read_run(tmp_path)
    states = reference.block_outputs(model.model.layers, lambda: model(ids))[1]  # [layers, streams, batch, time, width]
    reference.assert_distribution(run.jumps[0].norm, np.sqrt((states**2).sum((1, 4))).reshape(3, -1), rtol=1e-4)
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    reference.check_jsd(run.jsd[0], readouts(model.model.layers, lambda ids: model(ids).logits, ids), atol=1e-4)


class InPlaceLoss(torch.autograd.Function):
    """Leaves the gradient in the logits, as memory-saving losses do."""

    @staticmethod
    def forward(ctx, logits, targets, spoil):
        loss, ctx.gradient = cross_entropy(logits, targets), logits.softmax(-1)
        ctx.gradient.scatter_add_(-1, targets[..., None], -torch.ones_like(logits)).div_(targets.numel())
        spoil(logits.data, ctx.gradient)
        return loss

    @staticmethod
    def backward(ctx, _):
        return ctx.gradient, None, None


SPOILING = {
    "gradient": lambda logits, gradient: logits.copy_(gradient),
    "exponentials": lambda logits, _: logits.sub_(logits.amax(-1, keepdim=True)).exp_(),
    "log-probabilities": lambda logits, _: logits.sub_(logits.logsumexp(-1, keepdim=True)),
    "anything": lambda logits, _: logits.mul_(-3),
}


def overwriting(spoil, after_head=lambda logits: logits):
    class Overwriting(GPT):
        def forward(self, ids, labels=None):
            logits = after_head(super().forward(ids))
            return logits if labels is None else (InPlaceLoss.apply(logits, labels, SPOILING[spoil]), logits)

    return Lit(Overwriting(), lambda model, batch: model(batch[:, :-1], batch[:, 1:])[0])


@pytest.mark.parametrize("spoil", SPOILING)
def test_a_loss_that_overwrites_the_logits(tmp_path, spoil):
    batches = token_batches(2)
    module = check_model(
        tmp_path, lambda: overwriting(spoil), batches, lambda model: (model.blocks, model), val=batches
    )
    (curve,) = [curve for curve in read_run(tmp_path).losses if curve.split == "val"]
    reference.of_gpt(module.model, batches).check_loss(curve)


def test_overwritten_logits_that_are_not_the_heads_give_no_curve(tmp_path):
    with pytest.warns(HStatsWarning, match="PositionLoss is disabled: the model keeps no full logits"):
        fit(tmp_path, overwriting("gradient", lambda logits: logits * 0.5), token_batches(2), HStats())
    assert not read_run(tmp_path).losses


@pytest.mark.parametrize(
    "change", [lambda t: t.mul_(0.3), lambda t: t.add_(torch.arange(WORDS) / 9)], ids=["scale", "bias"]
)
def test_a_change_in_place_that_is_part_of_the_model_counts(tmp_path, change):
    class Changing(GPT):
        def forward(self, ids):
            return change(super().forward(ids))

    check_model(tmp_path, lambda: Lit(Changing()), token_batches(2), lambda model: (model.blocks, model))


def test_a_complex_parameter_is_in_the_gradient_norm(tmp_path):
    def make():
        module = Lit(loss_fn=lambda model, b: cross_entropy(model(b[:, :-1]), b[:, 1:]) + model.phase.abs().sum())
        module.model.phase = nn.Parameter(torch.tensor([3 + 4j, 1j]))
        return module

    fit(tmp_path, make(), token_batches(1), HStats())
    (module := make()).loss_fn(module.model, token_batches(1)[0]).backward()
    expected = torch.cat([p.grad.abs().flatten() for p in module.parameters()]).norm()
    assert read_run(tmp_path).signals[0].per_step["grad_norm"][0] == pytest.approx(float(expected), rel=1e-5)
