"""The commonest job: TRL's `SFTTrainer` with LoRA on pythia-70m, for 50 steps of 4 short rows."""

import logging
import os
import tempfile
import warnings
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks.cost.training import ratio
from benchmarks.cost.turns import take_turns

MODEL, STEPS, ROWS, LENGTH = "EleutherAI/pythia-70m", 50, 4, 128


def make_trainer(directory, callbacks):
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}
    import datasets
    import transformers
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", "HStats")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars(), transformers.logging.disable_progress_bar()
    paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    rows = datasets.Dataset.from_dict({"text": [text for text in paragraphs if len(text) > 300][: STEPS * ROWS]})
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    quiet["bf16"] = False  # most CPUs only emulate it, many times slower
    settings = SFTConfig(directory, per_device_train_batch_size=ROWS, max_steps=STEPS, max_length=LENGTH, **quiet)
    trainer = SFTTrainer(MODEL, settings, train_dataset=rows, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.remove_callback(transformers.PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def train(is_monitored, clock):
    """Turns: the first step with all that starts, one for each later step, and what ends."""
    from transformers import TrainerCallback

    from lightning_hstats.huggingface import HStatsCallback

    class Turns(TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.end_turn()

    with tempfile.TemporaryDirectory() as directory:
        trainer = make_trainer(directory, [HStatsCallback(), Turns()] if is_monitored else [Turns()])
        clock.end_turn()
        trainer.train()
        clock.end_turn()


def compare():
    arms = {"bare": False, "bare, again": False, "HStatsCallback()": True}
    seconds = {
        name: np.array(turns) for name, turns in take_turns({n: partial(train, m) for n, m in arms.items()}).items()
    }
    bare = seconds.pop("bare")
    print(f"\nSFTTrainer, LoRA, pythia-70m: a bare step takes {np.median(bare) * 1000:.0f} ms\n")
    print("| arm | steps after the first | in all | first step | last step | end |\n|---|---|---|---|---|---|")
    for name, ours in seconds.items():
        extra = " | ".join(f"{each:+.1f} s" for each in (ours - bare)[[0, -2, -1]])
        print(f"| {name} | {ratio(ours[1:-1], bare[1:-1])} | {ours.sum() / bare.sum():.3f} | {extra} |", flush=True)
