"""The commonest job: TRL's `SFTTrainer` with LoRA on pythia-70m, for 50 steps of 4 short rows."""

import logging
import os
import tempfile
import warnings
from pydoc_data.topics import topics
from time import perf_counter

from benchmarks.cost.shares import timing
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.recorder.engine import Engine

MODEL, STEPS, ROWS, LENGTH = "EleutherAI/pythia-70m", 50, 4, 128
METHODS = [(Engine, name) for name in ("__init__", "start_batch", "before_update", "end_batch")]
HOOKS = [(Capture, name) for name in ("_listen", "_takes_usual", "_before_backward")]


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


def main():
    """It is timed inside one run: between two bare runs of this job, the time differs by 10%."""
    from transformers import TrainerCallback

    from lightning_hstats.huggingface import HStatsCallback

    callback, calls, in_hooks, marks = HStatsCallback(), [], [], []

    class Marks(TrainerCallback):
        def on_step_end(self, *_, **__):
            run = callback._run._engine._run
            marks.append((perf_counter(), sum(calls) + sum(in_hooks) + run.outputs.busy_seconds))

    with tempfile.TemporaryDirectory() as directory, timing(METHODS, calls), timing(HOOKS, in_hooks):
        trainer = make_trainer(directory, [callback, Marks()])
        start = perf_counter()
        trainer.train()
        total = perf_counter() - start
    passed, later = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    first_step, closing = marks[0][1], start + total - marks[-1][0]
    bare = total - first_step - later - closing
    print(f"\nSFTTrainer, LoRA, pythia-70m: a bare step takes {(passed - later) / (STEPS - 1):.2f} s")
    print(f"steps after the first: {passed / (passed - later):.3f}; in all: {total / bare:.3f}")
    print(f"the first step adds {first_step:.1f} s, the others {later:.1f} s, and closing {closing:.1f} s")
