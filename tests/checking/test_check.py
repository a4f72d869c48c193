"""`lightning-hstats check` on unchanged scripts, each in a process of its own."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lightning_hstats import Finding, cli, read_run
from lightning_hstats.checking.result import Result
from tests.support.ranks import free_port

MODEL = """
import atexit, copy, os, sys
from pathlib import Path
import torch
from torch import nn
from torch.nn import functional as F

class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.norm, self.qkv, self.mix, self.causal = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16), causal

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, 2)
        return x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal(self)))

class GPT(nn.Module):
    def __init__(self, causal=lambda block: True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(50, 16), nn.Sequential(Block(causal), Block(causal))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 50)

    def forward(self, idx, targets=None):
        logits = self.head(self.norm(self.blocks(self.embed(idx))))
        return logits if targets is None else F.cross_entropy(logits.mT, targets)

generator = torch.Generator().manual_seed(int(os.environ.get("RANK", 0)))
TEXT = torch.randint(50, (400, 4, 13), generator=generator)
atexit.register(Path("saved at exit").touch)
"""
NANO = """
import wandb
wandb.init(mode="offline")
raw = GPT({causal})
teacher, average = GPT(), copy.deepcopy(raw)
optimizers = [torch.optim.AdamW(raw.blocks.parameters()), torch.optim.SGD(
    [*raw.embed.parameters(), *raw.norm.parameters(), *raw.head.parameters()], 0.1)]
model, scaler = {wrap}, torch.amp.GradScaler("cpu")
batches = iter(torch.utils.data.DataLoader(TEXT, batch_size=None, num_workers=1))
teacher(TEXT[0])
try:
    for step in range(100):
        if step % 2 == 0:
            model.eval()
            with torch.no_grad():
                model(TEXT[step, :, :-1], TEXT[step, :, 1:])
            model.train()
        for _ in range(2):
            rows = next(batches)
            scaler.scale(model(rows[:, :-1], rows[:, 1:]) / 2).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        print("update", step, os.getpid())
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
except BaseException:
    Path("saved on error").touch()
finally:
    Path("saved").touch()
"""
LOOP = """
model = GPT()
optimizer = torch.optim.AdamW(model.parameters())
for rows in TEXT[:{steps}]:
    F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LIGHTNING = """
import lightning as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GPT(lambda block: False)

    def training_step(self, rows):
        return self.model(rows[:, :-1], rows[:, 1:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
"""
slow = pytest.mark.slow


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc"))


def assert_sound(result, steps):
    assert (result["exit_code"], result["problem"], result["found"], result["steps"]) == (0, None, [], steps)
    assert {"future_leak", "labels_not_shifted", "gradients_not_cleared"} <= set(result["checks"]["passed"])


@slow
def test_a_loop_is_ended_after_its_steps_and_nothing_after_it_runs(check):
    script = MODEL + NANO.format(causal="", wrap="raw")
    result, printed = check(script, "--steps", "5", command=["sh", "-c", f"{sys.executable} -m train; touch uploaded"])
    assert_sound(result, 5)
    updates = [line.split() for line in printed.splitlines() if line.startswith("update")]
    assert [step for _, step, _ in updates] == list("01234")
    assert files() == []
    with suppress(psutil.NoSuchProcess):  # a process that stays is caught by the test's timeout
        while psutil.Process(int(updates[0][2])).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


@slow
def test_a_leak_in_training_mode_alone_is_found_in_a_compiled_model(check):
    wrap = "torch.compile(raw, backend='aot_eager', fullgraph=True)"
    script = MODEL + NANO.format(causal="lambda block: not block.training", wrap=wrap)
    result, _ = check(script, "--steps", "3", "--logdir", "logs")
    assert (result["exit_code"], result["found"]) == (1, ["future_leak"])
    assert read_run("logs").losses[-1].step == 2


@slow
def test_a_step_that_is_compiled_as_a_function_is_watched_from_its_second_call(check):
    script = """
model = GPT()
optimizer = torch.optim.AdamW(model.parameters())
loss = torch.compile(lambda rows: model(rows[:, :-1], rows[:, 1:]), backend="aot_eager", fullgraph=True)
for rows in TEXT:
    loss(rows).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    assert_sound(check(MODEL + script, "--steps", "4")[0], 4)


@slow
def test_ranks_under_torchrun(check):
    script = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(GPT())
optimizer = torch.optim.AdamW(model.parameters())
for rows in TEXT:
    model.module(rows[:, :-1], rows[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
Path("saved").touch()
"""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result, _ = check(MODEL + script, "--steps", "5", command=[*torchrun, f"--master-port={free_port()}", "train.py"])
    assert (result["exit_code"], result["steps"], files()) == (1, 5, [])
    assert [finding["ranks"] != [] for finding in result["findings"]] == [True]


@slow
def test_accelerate_launch(check):
    script = """
from accelerate import Accelerator
accelerator, model = Accelerator(gradient_accumulation_steps=2), GPT()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for index, rows in enumerate(TEXT):
    with accelerator.accumulate(model):
        print("batch", index)
        accelerator.backward(model(rows[:, :-1], targets=rows[:, 1:]))
        optimizer.step()
        optimizer.zero_grad()
"""
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", "train.py"]
    result, printed = check(MODEL + script, "--steps", "5", command=launch)
    assert_sound(result, 5)
    assert ("batch 9\n" in printed, "batch 10\n" in printed) == (True, False)


@slow
def test_a_short_lightning_run_makes_no_final_save(check):
    script = """
L.Trainer(max_epochs=1, logger=False).fit(Module(), torch.utils.data.DataLoader(TEXT[:3], batch_size=None))
Path("saved").touch()
"""
    result, _ = check(MODEL + LIGHTNING + script)
    assert (result["exit_code"], result["found"], result["steps"], files()) == (1, ["future_leak"], 3, [])


@slow
def test_a_script_with_our_callback_is_watched_once_and_keeps_what_it_ignores(check):
    script = """
from lightning_hstats import Checks, HStats
callback = HStats([Checks(ignore="future_leak")], log_dir="own", name="own")
L.Trainer(callbacks=[callback], logger=False).fit(Module(), torch.utils.data.DataLoader(TEXT, batch_size=None))
"""
    result, printed = check(MODEL + LIGHTNING + script, "--steps", "2")
    assert (result["exit_code"], printed.count("found 2 blocks"), files()) == (0, 1, [])
    assert "ignore" in result["checks"]["not_made"]["future_leak"]


@slow
def test_trl_makes_no_final_save(check):
    script = """
    import torch
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(50)}, unk_token="1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    rows = Dataset.from_dict({"input_ids": [[*row, 2] for row in torch.randint(3, 50, (32, 12)).tolist()]})
    config = SFTConfig("out", num_train_epochs=1, use_cpu=True, bf16=False, report_to="wandb")
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    """
    assert_sound(check(script)[0], 4)
    assert files() == []


@slow
@pytest.mark.parametrize(("end", "code"), [("", 0), ("sys.exit(3)", 2), ("raise KeyError('lost')", 2)])
def test_a_loop_that_ends_before_the_steps(check, end, code):
    result, printed = check(MODEL + LOOP.format(steps=5) + end)
    assert result["exit_code"] == code
    if not code:
        assert_sound(result, 5)
    else:
        assert ("status 3" if "exit" in end else "KeyError: 'lost'") in printed.splitlines()[-1]


@slow
def test_a_model_without_blocks_is_ended_with_the_reason(check):
    script = MODEL + LOOP.format(steps=100).replace("GPT()", "nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))")
    result, _ = check(script)
    assert (result["exit_code"], "Found no stack of blocks" in result["problem"], files()) == (2, True, [])


def test_a_script_that_never_trains_keeps_its_sitecustomize_and_loads_no_torch(check, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'theirs'")
    result, printed = check("import sys, sitecustomize; print(sitecustomize.NAME, 'torch' in sys.modules)")
    assert (result["exit_code"], "before it trained" in result["problem"]) == (2, True)
    assert printed.startswith("theirs False\n")


def test_a_command_that_is_missing_or_fails(check, capfd):
    assert "could not be started" in check("", command=["./missing"])[0]["problem"]
    assert "status 1, after ZeroDivisionError" in check("1 / 0")[0]["problem"]
    assert cli.main(["check", "--"]) == 2
    assert "Pass the command" in capfd.readouterr().err


def test_the_package_is_inert_in_other_processes():
    code = "import sys; assert not [name for name in sys.modules if name.startswith('lightning_hstats')]"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)


def test_a_warning_fails_only_a_strict_check():
    finding = Finding(
        check="padding_in_loss", severity="warning", step=0, summary="Padding is trained.", advice="Mask."
    )
    result = Result(steps=3, findings=[finding], passed=["a"], not_made={"b": "too few steps", "c": "too few steps"})
    assert [result.exit_code(strict=strict) for strict in (False, True)] == [0, 1]
    assert result.as_text().splitlines() == [
        "skipped: b, c (too few steps)",
        "ruled out: a",
        "warning at step 0 (padding_in_loss): Padding is trained.",
        "    advice: Mask.",
        "Checked 3 steps: 0 errors, 1 warning, 1 passed, 2 skipped.",
    ]
