"""Weights & Biases offline, and MLflow on a local folder, under each host."""

import json
import math
import struct
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_hstats import HStats, Recorder, read_run, read_runs
from lightning_hstats.huggingface import HStatsCallback
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import fit, scalars
from tests.test_huggingface import Spoiling, trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("drawn")]

BATCHES = token_batches(4)
LOSS = "hstats_loss/train/mean"


class Private:
    def decode(self, ids):
        return "confidential" * len(ids)


def spoil(model):
    next(model.parameters()).data.fill_(math.nan)


class Spoilt(Lit):
    """It sees later tokens, which is a finding, and its weights break at step 3, which is an alert."""

    def __init__(self, hub_token="hf_private"):
        super().__init__(GPT(causal=False))
        self.save_hyperparameters()

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            spoil(self)


def under_lightning(directory, logger):
    fit(directory, Spoilt(), BATCHES, HStats(every_n_steps=2, tokenizer=Private()), logger=logger)


def in_a_loop(directory, logger):
    model = GPT(causal=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"loggers": [logger], "hyperparameters": {"hub_token": "hf_private"}, "tokenizer": Private()}
    with Recorder(model, log_dir=directory / "hstats_logs/loop", every_n_steps=2, **options) as recorder:
        for step, batch in enumerate(BATCHES):
            if step == 3:
                spoil(model)
            recorder.start_batch(batch)
            loss = usual_loss(model, batch)
            loss.backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)


def under_the_trainer(directory, *callbacks, **settings):
    made = trainer(directory, Spoiling(3, spoil), *callbacks, max_steps=4, run_name="brisk-otter", **settings)
    made.train()
    return made


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("WANDB_MODE", "offline")  # Lightning's logger changes it
    import wandb

    yield wandb
    wandb.teardown()


def sent_to(wandb):
    """End the run, and return its rows of history and its alerts from the file that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    folder = Path(wandb.run.dir).parent
    wandb.finish()
    data, records, payload = next(folder.glob("*.wandb")).read_bytes(), [], b""
    header, block, place = 7, 32768, 7  # LevelDB's log format
    while place + header <= len(data):
        if -place % block < header:
            place += -place % block
        _, length, kind = struct.unpack_from("<IHB", data, place)
        payload += data[place + header : place + header + length]
        place += header + length
        if kind in (1, 4):  # whole, or the last part
            records.append(Record.FromString(payload))
            payload = b""
    histories = [record.history.item for record in records if record.HasField("history")]
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in histories]
    return rows, [record.alert for record in records if record.HasField("alert")]


def check_wandb(directory, rows, alerts, axis, offset):
    run = read_run(directory)
    assert run.label == "brisk-otter"
    assert {row[axis] - offset: row[LOSS] for row in rows if LOSS in row} == dict(zip(*run.scalars[LOSS], strict=True))
    counts = next(row[key] for row in rows if (key := "hstats_log10_norm/layer_02.values") in row)
    assert sum(counts) == run.jumps[0].norm.counts[2].sum()
    assert any(key.startswith("hstats_jump/cdf") for row in rows for key in row)
    assert [alert.level for alert in alerts] == ["ERROR"] * (len(run.findings) + len(run.alerts))
    assert "step 3" in alerts[-1].title
    assert "confidential" in str(run.alerts[0])
    assert "confidential" not in str(alerts)
    assert "hf_private" not in str(run.hyperparameters)
    return run


@pytest.mark.parametrize("host", [under_lightning, in_a_loop])
def test_wandb_through_its_logger(tmp_path, wandb, host):
    host(tmp_path, WandbLogger("brisk-otter", tmp_path, offline=True, config={"swept": 3}))
    rows, alerts = sent_to(wandb)
    run = check_wandb(tmp_path, rows, alerts, "trainer/global_step", 0)
    assert "future_leak" in alerts[0].title
    assert run.hyperparameters["swept"] == 3
    (key,) = read_runs(tmp_path)
    assert key.startswith("hstats_logs/")


def test_wandb_and_tensorboard_through_report_to(tmp_path, wandb, capsys):
    callback = HStatsCallback(every_n_steps=2, tokenizer=Private())
    made = under_the_trainer(tmp_path, callback, report_to=["wandb", "tensorboard"], hub_token="hf_private")
    assert "hstats" not in str(made.state.log_history) + capsys.readouterr().out
    rows, alerts = sent_to(wandb)
    run = check_wandb(tmp_path, rows, alerts, "train/global_step", 1)
    assert [row["train/global_step"] for row in rows if "train/loss" in row] == [1, 2, 3, 4]
    assert (run.hyperparameters["learning_rate"], run.hyperparameters["hidden_size"]) == (0.01, 32)
    assert scalars(next(tmp_path.glob("runs/*")))[LOSS][2] == pytest.approx(run.losses[0].mean)


@pytest.mark.parametrize("share_text", [False, True])
def test_wandb_gets_no_text_from_the_console_or_from_synced_event_files(
    tmp_path, wandb, caplog, monkeypatch, share_text
):
    monkeypatch.chdir(tmp_path)  # it uploads only event files below the working directory
    wandb.init(sync_tensorboard=True)
    try:
        fit(tmp_path / "logs", Spoilt(), BATCHES, HStats(every_n_steps=2, tokenizer=Private(), share_text=share_text))
        uploads = Path(wandb.run.dir)
        rows, _ = sent_to(wandb)
    finally:
        wandb.tensorboard.unpatch()
    assert any(LOSS in row for row in rows)
    uploaded = b"".join(path.read_bytes() for path in uploads.rglob("*tfevents*"))
    assert LOSS.encode() in uploaded
    assert (b"confidential" in uploaded) == (b"hstats_record/" in uploaded) == share_text
    assert "non-finite value at step 3" in caplog.text
    assert ("confidential" in caplog.text) == share_text
    run = read_run(tmp_path / "logs")
    assert "confidential" in str(run.alerts[0])
    assert run.jsd[0].text[0] == "confidential"


@pytest.mark.parametrize("host", [under_lightning, in_a_loop, under_the_trainer])
def test_mlflow(tmp_path, monkeypatch, host):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := (tmp_path / "store").as_uri())
    mlflow.set_tracking_uri(store)
    if host is under_the_trainer:
        host(tmp_path, HStatsCallback(every_n_steps=2, tokenizer=Private()), report_to=["mlflow"])
    else:
        host(tmp_path, MLFlowLogger("tests", "brisk-otter", store))
    client, run = mlflow.MlflowClient(store), read_run(tmp_path)
    (theirs,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    offset = int(host is under_the_trainer)
    points = {point.step - offset: point.value for point in client.get_metric_history(theirs.info.run_id, LOSS)}
    assert points == dict(zip(*run.scalars[LOSS], strict=True))
    assert run.label == "brisk-otter"
    assert list(tmp_path.glob(f"store/**/artifacts/images/hstats_jump*cdf*step*{3 + offset}*.png"))
    (alert,) = tmp_path.glob("store/**/artifacts/hstats_alerts/step_0000003_*.txt")
    assert run.alerts[0].summary in alert.read_text()
    assert "confidential" not in alert.read_text()
    assert len(list(tmp_path.glob("store/**/artifacts/hstats_findings/*.txt"))) == len(run.findings)
