"""TRL's trainers, whose fused head gives log-probabilities and no logits."""

import json
import os
from unittest.mock import patch

import numpy as np
import pytest
import torch

from lightning_hstats import PositionLoss, SpikeAlerts, Stability, read_run
from lightning_hstats.cli import main
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.model.capture.losses import from_head
from tests.huggingface.support import SETTINGS, assert_sound, logged
from tests.support import families, reference
from tests.support.checks import of_documents, readouts
from tests.support.families import family
from tests.support.models import WORDS, token_batches
from tests.support.runs import assert_same_weights, weights

pytestmark = pytest.mark.slow

ROWS = torch.cat(token_batches(6)).clamp_min(2)  # 0 pads, and 1 ends a text
SCALED = {
    "granite": {"logits_scaling": 8.0},
    "cohere": {"logit_scale": 0.25},
    "gemma2": {"final_logit_softcapping": 3.0},
}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{index:02}": index for index in range(WORDS)}, "w02"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w00", eos_token="w01")


def text(ids):
    return "".join(f" w{index:02}" for index in ids.tolist())


def train(kind, directory, model, columns, *callbacks, arguments=(), evaluated=None, **settings):
    import trl
    from datasets import Dataset

    with patch.dict(os.environ):
        config = getattr(trl, f"{kind}Config")(str(directory), **SETTINGS | {"bf16": False} | settings)
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=config,
            train_dataset=Dataset.from_dict(columns),
            eval_dataset=evaluated and Dataset.from_dict(evaluated),
            processing_class=tokenizer(),
            callbacks=list(callbacks),
            **dict(arguments),
        )
        trainer.train()
    return trainer


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", SCALED)
def test_sft_of_a_model_that_scales_its_logits(tmp_path, name, bf16):
    callback = HStatsCallback(extra=[PositionLoss(every_n_steps=1)])
    columns = {"input_ids": ROWS.tolist()}
    with patch.object(from_head, "run_head", wraps=from_head.run_head) as run_head:
        trainer = train("SFT", tmp_path, family(name, **SCALED[name]), columns, callback, bf16=bf16)
    assert run_head.call_count == 1  # later losses are the model's own
    run = assert_sound(tmp_path)
    np.testing.assert_allclose(
        [curve.mean for curve in run.losses], logged(trainer, "loss"), rtol=5e-3 if bf16 else 1e-4
    )
    expected = of_documents(*families.parts(family(name, **SCALED[name])), [(row, row[1:]) for row in ROWS[:4]])
    expected.check_loss(run.losses[0], rtol=0.05 if bf16 else 1e-4)
    trained = family(name, **SCALED[name]).eval()
    trained.load_state_dict(trainer.model.state_dict())
    reference.check_jsd(run.jsd[-1], readouts(*families.parts(trained), ROWS[:4]), atol=1e-4)
    assert not run.has_other_objective


def test_sft_with_lora_and_masked_prompts_trains_as_without_us_and_probes_held_out_rows(tmp_path):
    columns = {"prompt": [text(row[:5]) for row in ROWS], "completion": [text(row[5 : 7 + row[0] % 6]) for row in ROWS]}
    held_out = {"prompt": columns["prompt"][:2], "completion": columns["completion"][-2:]}
    options = {"evaluated": held_out, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    bare, watched = (
        train("SFT", tmp_path / place, families.with_lora(family()), columns, *callbacks, **options)
        for place, callbacks in (("bare", []), ("run", [HStatsCallback(every_n_steps=1)]))
    )
    assert_same_weights(weights(bare.model), weights(watched.model))
    run = assert_sound(tmp_path / "run", ["frozen_random_weights"])  # as this base is
    np.testing.assert_allclose(run.scalars["hstats_loss/train/mean"][1], logged(watched, "loss"), rtol=1e-4)
    np.testing.assert_allclose(run.scalars["hstats_loss/val/mean"][1], logged(watched, "eval_loss"), rtol=1e-4)
    assert run.jsd[0].token_ids.tolist() == [each for row in watched.eval_dataset["input_ids"] for each in row]
    assert run.jsd[0].supervised is not None


def report(directory, capsys, *flags):
    capsys.readouterr()
    assert main(["report", str(directory), "-o", str(directory / "report.html"), *flags]) == 0
    return capsys.readouterr().out


def test_under_dpo_the_report_headlines_its_loss_and_names_ours(tmp_path, capsys):
    columns = {
        "prompt": [text(row[:5]) for row in ROWS],
        "chosen": [text(row[5:9]) for row in ROWS],
        "rejected": [text(row[9:]) for row in ROWS],
    }
    arguments = {"ref_model": family("granite")}
    held_out = {"prompt": [" w05 w06"], "chosen": [" w07"], "rejected": [" w08"]}
    trainer = train(
        "DPO", tmp_path, family("granite"), columns, HStatsCallback(), arguments=arguments, evaluated=held_out
    )
    run = assert_sound(tmp_path)
    assert run.jsd[0].token_ids.tolist() == [5, 6, 7, 1, 5, 6, 8, 1]
    assert run.jsd[0].supervised.tolist() == [False, True, True, False] * 2
    np.testing.assert_allclose(run.signals[0].per_step["loss"], logged(trainer, "loss"), rtol=1e-4)
    theirs, ours = np.mean(logged(trainer, "loss")), run.losses[-1].mean
    # Each answer has 4 tokens and an end.
    assert ours == pytest.approx(
        -np.mean([logged(trainer, f"logps/{n}") for n in ("chosen", "rejected")]) / 5, rel=1e-4
    )
    loss = json.loads(report(tmp_path, capsys, "--json"))["runs"][0]["loss"]["train"]
    assert (loss["mean"], loss["next_token"]["mean"]) == pytest.approx((theirs, ours), rel=1e-4)
    lines = report(tmp_path, capsys)
    assert f"train loss: {theirs:.3g} (steps " in lines
    assert f"train next-token loss: {ours:.3g} nats" in lines
    assert "not the loss that is trained on" in run.figures("loss")[0].layout.title.text


def test_grpo_that_collapses_raises_an_alert(tmp_path, capsys):
    def reward(completion_ids, **_):
        return [float(np.mean(np.array(ids) == 7)) for ids in completion_ids]

    callback = HStatsCallback(extra=[Stability(every_n_steps=5), SpikeAlerts()])
    trainer = train(
        "GRPO",
        tmp_path,
        family(initializer_range=0.02, num_hidden_layers=2),
        {"prompt": [text(row[: 2 + row[0] % 3]) for row in ROWS]},
        callback,
        arguments={"reward_funcs": reward},
        **{"per_device_train_batch_size": 8, "num_generations": 8, "max_completion_length": 4, "max_steps": 60},
        **{"optim": "adamw_torch", "learning_rate": 0.02, "temperature": 0.8, "gradient_checkpointing": False},
    )
    stalls = not any(logged(trainer, "grad_norm")[25:])  # once all completions are equal, none has an advantage
    run = assert_sound(tmp_path, ["no_gradient"] if stalls else [])
    entropy = logged(trainer, "entropy")
    assert entropy[0] > 3
    assert entropy[-1] < 0.1
    assert [alert.cause for alert in run.alerts] == ["collapse"]
    np.testing.assert_allclose(run.to_pandas("signals")["loss"], logged(trainer, "loss"), atol=1e-5)
    assert "train next-token loss: " in report(tmp_path, capsys)
    assert read_run(tmp_path).has_other_objective
