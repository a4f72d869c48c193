"""Real models, against published values."""

import numpy as np
import pytest
import torch

from lightning_hstats import DecodingTrace, HStats, JumpNorms, LayerJSD, PositionLoss, Trajectories, read_run
from tests.monitors.test_trajectories import check_paths
from tests.support import reference
from tests.support.models import Lit
from tests.support.runs import fit, scalars

pytestmark = pytest.mark.pretrained

TEXT = (
    "A farmer has twelve eggs. She sells five of them at the market. Then her hens lay nine more. "
    "Now she has sixteen eggs."
)


def frozen(model, tokenizer, trained):
    """Only one small parameter has a gradient, to save time; at a rate of zero it does not move either."""
    model.requires_grad_(False).get_parameter(trained).requires_grad_(True)
    module = Lit(model.eval(), lr=0)
    module.tokenizer = tokenizer
    return module


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_gpt2_gives_the_reference_values(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name).double(), AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([tokenizer.encode(TEXT)])
    callback = HStats([JumpNorms(), PositionLoss(), LayerJSD(), Trajectories()])
    module = frozen(model, tokenizer, "transformer.ln_f.bias")
    fit(tmp_path, module, [{"input_ids": ids, "labels": ids}], callback, precision="64-true")

    logged, run = {tag: values[0] for tag, values in scalars(tmp_path).items()}, read_run(tmp_path)
    expected = {
        "hstats_jump/token/count": 28,
        "hstats_jump/token/mean": 211.553,
        "hstats_jump/token/max": 474.470,
        "hstats_norm_change/token/mean": 54.453,
        "hstats_norm_change/token/max": 149.846,
        "hstats_jump/segment/count": 3,
        "hstats_jump/segment/mean": np.mean([80.442, 65.773, 51.824]),
        "hstats_jump/segment/max": 80.442,
    }
    assert {tag: logged[tag] for tag in expected} == pytest.approx(expected, abs=6e-4)
    means = [0.7766, 0.7850, 0.7749, 0.7665, 0.7365, 0.7118, 0.6581, 0.6250, 0.5216, 0.4089, 0.2594, 0]
    expected = {f"hstats_jsd/layer_{layer:02d}": mean for layer, mean in enumerate(means)}
    expected |= {"hstats_jsd/settling_depth": 0.6236, "hstats_jsd/deep_thinking_ratio": 6 / 29}
    expected |= {"hstats_loss/train/mean": 3.7708}
    assert {tag: logged[tag] for tag in expected} == pytest.approx(expected, abs=6e-5)
    np.testing.assert_allclose(run.losses[0].loss[:3], [11.1552, 3.7326, 11.1105], atol=6e-5)

    states = reference.block_outputs(model.transformer.h, lambda: model(ids))[1][:, 0]
    with torch.no_grad():
        check_paths(run.paths[0], model.transformer.ln_f(torch.from_numpy(states)).transpose(0, 1).numpy(), atol=1e-3)
    assert "".join(run.paths[0].text) == TEXT


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_distilbert_as_a_denoiser(tmp_path):
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    clean = torch.tensor([tokenizer.encode(TEXT)])
    hidden = torch.arange(clean.shape[1]) % 5 == 2
    batch = {
        "input_ids": clean.masked_fill(hidden, tokenizer.mask_token_id),
        "labels": clean.masked_fill(~hidden, -100),
    }
    prompts = ["[CLS] the united states of", "[CLS] he was born in new york"]
    answers = ["america", "city"]
    trace = DecodingTrace(prompts=prompts, answers=answers, length=2, suffix="[SEP]")
    module = frozen(model, tokenizer, "vocab_layer_norm.bias")
    fit(tmp_path, module, [batch], HStats([trace, PositionLoss(), LayerJSD()]))

    run = read_run(tmp_path)
    (record,), right = run.decoding, []
    for prompt, answer, predictions, commits in zip(
        prompts, answers, record.predictions, record.committed, strict=True
    ):
        ids = torch.tensor([tokenizer.encode(f"{prompt} [MASK] [MASK] [SEP]", add_special_tokens=False)])
        assert predictions[0].tolist() == model(ids).logits[0, -3:-1].argmax(-1).tolist()
        first, other = commits[0].argmax(), commits[1].argmax()
        ids[0, first - 3] = int(predictions[0, first])
        ids[0, other - 3] = model(ids).logits[0, other - 3].argmax()
        assert predictions[1].tolist() == ids[0, -3:-1].tolist()
        right.append(tokenizer.decode(ids[0, -3]) == answer)
    assert record.accuracy == np.mean(right) > 0
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    assert "not causal" in run.losses[0].no_fit
    assert run.jsd[0].mean[-1] == 0 < run.jsd[0].mean[-2] < run.jsd[0].mean[0]
