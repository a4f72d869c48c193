"""Numbers, flags, names and paths are stored. All other text can be compared, and not read."""

import base64
import json
import random
import string
import uuid
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import lightning as L
import pytest

from benchmarks.tab import logs
from lightning_hstats import HStats, read_run
from lightning_hstats.cli import main
from lightning_hstats.records.hyperparameters import stored_form, without_secrets
from tests.support.models import Lit, token_batches
from tests.support.runs import loader, trainer


@dataclass
class Database:
    host: str
    password: str


def holding(secret):
    """Each way to pass a secret that looks like any short name."""
    keys = "hub_token HF_TOKEN hftoken wandb_api_key apiKey APIKEY db.password aws_secret_access_key auth pw dbpass"
    keys += " credentials.user slack_webhook_url token_for_hub client_secret Authorization wandb_key ssh_passphrase"
    return [
        *({key: secret} for key in keys.split()),
        {"slack_url": f"https://hooks.example.com/T0/B0/{secret}"},
        {"slack": f"hooks.example.com/T0/B0/{secret}"},
        {"alert_url": f"slack://A/B/{secret}"},
        {"db": f"host=x password={secret}"},
        {"db": f"server=x;pwd={secret}"},
        {"db": f"me:{secret}@host/db"},
        {"proxy": f"me:{secret}"},
        {"cmd": f"train.py --hf_token {secret}"},
        {"cmd": f"--token={secret}"},
        {"cmd": f"/bin/train -p {secret}"},
        {"argv": ["--token", secret]},
        {"argv": ("-p", secret, object())},
        {"env": [f"HF_TOKEN={secret}"]},
        {"env": {"WHATEVER": secret}},
        {"extra": f"HF_TOKEN={secret}"},
        {"variables": [{"name": "HF_TOKEN", "value": secret}]},
        {"pairs": [("password", secret)]},
        {"hf_tokens": [secret]},
        {"hub": f"hf_{secret}"},
        {"headers": {"X-Id": secret}},
        {"data": f"s3://me:{secret}@bucket/x"},
        {"data": f"s3://me:a/{secret}@bucket/x"},
        {"data": f"gs://bucket/x?sig={secret}"},
        {"data": f"/mnt/token={secret}/x"},
        {"data": Path(f"https://me:{secret}@host/x")},
        {"config": json.dumps({"token": secret})},
        {"prompt": f"The patient {secret} was admitted"},
        {"db": Database("x", secret)},
        {"args": Namespace(hub=Namespace(token=secret))},
        {"outer": [{"inner": {"api_keys": {secret}}}]},
        {"weights": {f"https://me:{secret}@host/x": 0.5}},
    ]


@pytest.mark.parametrize(("one", "other"), list(zip(holding("otter"), holding("heron"), strict=True)))
def test_a_secret_cannot_be_read_and_runs_that_differ_in_it_differ(one, other):
    stored = stored_form(one)
    assert "otter" not in str(stored)
    assert stored == stored_form(one) != stored_form(other)
    assert without_secrets(stored) == stored


def test_numbers_and_flags_are_kept_under_any_key_except_for_a_password():
    given = {"experts_per_token": 4, "d_key": 64, "add_bos_token": True, "max_tokens": 4096, "pad_token": None}
    given |= {"use_auth": False, "password_length": 8, "pin_memory": True, "key.dim": 2048, "hf_token": ""}
    assert stored_form(given) == given
    assert stored_form({"stop_tokens": [1, 2]}) == {"stop_tokens": "[1, 2]"}
    assert "123456" not in str(stored_form({"db": {"password": 123456}}))


NAMES = """
meta-llama/Llama-3.1-8B-Instruct adamw_torch gpt2 bf16-mixed cuda:0 1e-4 mistralai/Mixtral-8x7B-v0.1 me
HuggingFaceTB/SmolLM2-135M Qwen/Qwen3-30B-A3B Qwen2ForSequenceClassification GPT2LMHeadModel T5ForConditionalGeneration
cognitivecomputations/dolphin-2.9 TinyLlama/TinyLlama-1.1B-Chat-v1.0 flash_attention_2 torch.optim.AdamW float8_e4m3fn
/data/openwebtext/train.bin ./data ../runs/2025-01-01_12-00-00 ~/corpus.txt s3://bucket/c4/train-00000-of-01024.parquet
C:\\data\\train.txt data/*.jsonl shard-{000..127}.tar /data/lang=en/tokens.bin epoch=3-step=1200.ckpt q_proj,v_proj
wikitext-103-raw-v1 CAUSAL_LM RMSNorm lr3e-4_bs256_wd0.1 lr3e-4-1e-5-2e-6-3e-7 llama2x7b Qwen2VLForConditionalGeneration
/scratch/ab1234/tokenizer.json runs/Jan01_12-00-00_node17 GPTNeoXForCausalLM 日本語/データ
unsloth/Qwen2.5-VL-7B-Instruct-bnb-4bit TheBloke/CodeLlama-7B-GPTQ allenai/OLMoE-1B-7B-0924-SFT
HuggingFaceH4/ultrachat_200k GSAI-ML/LLaDA-8B-Instruct deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
openbmb/MiniCPM-2B-sft-bf16 allenai/OLMo-2-1124-7B
"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_or_a_path_stays_readable(name):
    given = {"model": name, "tokenizer": name, "author": name, "args.data_path": name}
    assert stored_form(given) == given


def test_paths_and_lists_of_names_stay_readable():
    given = {"root": Path("/My Files/x"), "targets": ["query", "key", "value"], "saved": ("embed_tokens", "lm_head")}
    stored = stored_form(given | {"long": list(range(1000, 2000))})
    assert without_secrets(stored) == stored
    assert stored.pop("long").endswith("1030, 1031, '...']")
    assert list(stored.values()) == ["/My Files/x", "['query', 'key', 'value']", "['embed_tokens', 'lm_head']"]


def test_generated_keys_are_hidden_under_a_harmless_key_and_as_keys():
    rng = random.Random(0)
    for _ in range(300):
        for key in (
            rng.randbytes(20).hex(),
            str(uuid.UUID(int=rng.getrandbits(128))),
            base64.b64encode(rng.randbytes(30)).decode(),
            base64.urlsafe_b64encode(rng.randbytes(32)).decode().rstrip("="),
            "hf_" + "".join(rng.choices(string.ascii_letters, k=34)),
            "".join(rng.choices(string.ascii_letters + string.digits, k=32)),
            "".join(rng.choices(string.ascii_lowercase, k=24)),
        ):
            assert key not in str(stored_form({"name": key, "names": [key], "limits": {key: 1}}))


def test_a_short_password_cannot_be_singled_out():
    fingerprints = Counter(stored_form({"password": f"{pin:04d}"})["password"] for pin in range(10_000))
    assert min(fingerprints.values()) > 15


def test_training_arguments(tmp_path):
    from transformers import TrainingArguments

    arguments = TrainingArguments("out/run", hub_token="otter", optim="adamw_torch", use_cpu=True, report_to=[])
    stored = stored_form({"args": arguments})
    assert (stored["args.optim"], stored["args.output_dir"]) == ("adamw_torch", "out/run")
    assert [key for key, value in stored.items() if "<hidden" in f"{key}{value}"] == ["args.hub_token"]


@pytest.mark.parametrize(("of_module", "of_data"), [(True, False), (False, True)])
def test_hyperparameters_that_are_not_for_loggers_are_not_stored(tmp_path, of_module, of_data):
    class Module(Lit):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters(logger=of_module)

    class Data(L.LightningDataModule):
        def __init__(self, rows):
            super().__init__()
            self.save_hyperparameters(logger=of_data)

        def train_dataloader(self):
            return loader(token_batches(1))

    trainer(tmp_path, HStats(), limit_val_batches=0).fit(Module(16), datamodule=Data(4))
    stored = read_run(tmp_path).hyperparameters
    assert ("width" in stored, "rows" in stored, stored["trainer.max_epochs"]) == (of_module, of_data, 1)


def test_a_report_hides_what_an_earlier_release_stored_whole(tmp_path, capsys):
    for index, secret in enumerate(["otter", "heron"]):
        settings = {"cmd": f"train.py --token {secret}", "argv": str(["--token", secret]), "optim": "sgd"}
        start = replace(logs.start(time=index), hyperparameters=settings)
        logs.write(tmp_path / str(index), [start, logs.signals(49)], run_id=str(index))
    main(["report", str(tmp_path), "--json"])
    main(["report", str(tmp_path), "--output", str(tmp_path / "report.html")])
    printed = capsys.readouterr().out
    assert '"optim": "sgd"' in printed
    assert "cmd=<hidden" in printed
    assert "otter" not in printed
