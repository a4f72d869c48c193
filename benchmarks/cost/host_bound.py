"""A step that is almost all dispatch, as on a GPU with a small batch: there the host's time counts in full.

The model is GPT-2 with all 12 blocks and a width of 8. A bare loop and a watched one take turns.
"""

import logging
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.cost.floor import measure_states
from benchmarks.cost.peers import PEERS
from benchmarks.cost.turns import take_turns
from lightning_hstats import Recorder, watch

FIRST, WORDS = 100, 256
TURN = 20  # steps. A turn starts on cold caches, which in a real run no step does


def make(lora):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_head": 2, "vocab_size": WORDS, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False))
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    return model.train(), torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)


def bare(model, optimizer, directory):
    def step(batch):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, nullcontext()


def hand_written(model, optimizer, directory):
    """Each block's norms and distances, and the norm of each gradient."""
    for module in model.modules():
        if type(module).__name__ == "GPT2Block":
            module.register_forward_hook(lambda _block, _args, output: measure_states(output))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer.register_step_pre_hook(lambda *_: (torch.nn.utils.get_total_norm([p.grad for p in trained]), None)[1])
    return bare(model, optimizer, directory)


def recorded(model, optimizer, directory):
    recorder = Recorder(model, log_dir=directory)

    def step(batch):
        recorder.start_batch(batch, epoch=0, batch_idx=recorder.step)
        loss = model(**batch).loss
        loss.backward()
        recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_batch(loss)

    return step, recorder


def watched(model, optimizer, directory):
    return bare(model, optimizer, directory)[0], watch(model, log_dir=directory)


def with_peer(kind, model, optimizer, directory):
    """The peers are Lightning callbacks, so this loop calls their hooks."""
    peer, module, logger = kind(), SimpleNamespace(model=model), TensorBoardLogger(directory)
    trainer = SimpleNamespace(global_step=0, optimizers=[optimizer], default_root_dir=directory, logger=logger)
    peer.on_train_start(trainer, module)

    def step(batch):
        peer.on_train_batch_start(trainer, module, batch["input_ids"], trainer.global_step)
        loss = model(**batch).loss
        peer.on_before_backward(trainer, module, loss)
        loss.backward()
        peer.on_before_optimizer_step(trainer, module, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        trainer.global_step += 1
        peer.on_train_batch_end(trainer, module, loss, batch, trainer.global_step)

    return step, nullcontext()


ARMS = {"bare": bare, "bare, again": bare, "hand-written hooks": hand_written, "Recorder": recorded, "watch": watched}
# OLMo-core's monitor raises an error on the outputs of a Hugging Face model.
PEER_ARMS = {"bare": bare} | {name: partial(with_peer, PEERS[name]) for name in ("torch-module-monitor", "trainscope")}


def batches(steps):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        ids = torch.randint(1, WORDS, (2, 16), generator=generator)
        yield {"input_ids": ids, "labels": ids.clone()}


def train(arm, lora, steps, clock):
    """Each step from the `FIRST` on is a lap."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        step, context = arm(*make(lora), directory)
        with context:
            for index, batch in enumerate(batches(FIRST + steps)):
                step(batch)
                if index < FIRST - 1:
                    continue
                if index % TURN == 0 or index in (FIRST - 1, FIRST + steps - 1):
                    clock.end_turn()
                else:
                    clock.lap()


def main(steps=1000, variants=(False, True), arms=ARMS):
    import transformers  # noqa: F401  (once, before the arms are forked)

    for lora in variants:
        seconds = take_turns({name: partial(train, arm, lora, steps) for name, arm in arms.items()})
        base = np.array(seconds.pop("bare"))
        print(f"\nGPT-2 of width 8{' with LoRA' if lora else ''}: a bare step takes {np.median(base) * 1000:.1f} ms\n")
        print("| arm | added to the median step | added to the mean step |\n|---|---|---|")
        for name, turns in seconds.items():
            # Each step against its twin in the bare turn beside it, since a shared machine changes its speed.
            print(f"| {name} | {np.median(turns / base) - 1:.0%} | {np.mean(turns) / base.mean() - 1:.0%} |")
