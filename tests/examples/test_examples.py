"""The examples, as a user starts them."""

import runpy
import subprocess
import sys

import pandas as pd
import pytest

from lightning_hstats import read_run
from lightning_hstats.demo.corpus import load_corpus
from tests.outputs.events import values
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(pytestconfig, monkeypatch, tmp_path):
    for seeded in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what the examples set is undone
        monkeypatch.setenv(seeded, "0")

    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples")

    def run(name, *arguments, logdir=tmp_path, usual=True):
        arguments = ["--steps", 2, "--logdir", logdir, *arguments] if usual else arguments
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
        logged = read_run(logdir)
        assert logged.findings == []
        return logged

    return run


def assert_complete(run, tmp_path, blocks):
    [curve] = [curve for curve in run.losses if curve.split == "val"]
    [(_, own_loss)] = values(tmp_path, "simple_value")["val_loss"]
    assert curve.mean == pytest.approx(own_loss, rel=1e-4)
    assert {"token", "segment"} <= set(run.jumps[-1].distance)
    assert len(run.jsd[-1].mean) == blocks
    assert not run.alerts


def test_the_hand_written_gpt(run_example, tmp_path):
    assert_complete(run_example("hand_written_gpt.py"), tmp_path, blocks=4)


@pytest.mark.pretrained
def test_fine_tuning_distilgpt2_on_a_windows_text_file(run_example, tmp_path):
    (tmp_path / "text.txt").write_text(load_corpus()[0][:3000], encoding="utf-8-sig", newline="\r\n")
    run = run_example("finetune_distilgpt2.py", tmp_path / "text.txt", "--batch-size", 1)
    assert_complete(run, tmp_path, blocks=6)
    assert not any("\r" in text for text in run.jsd[-1].text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_text_in_another_encoding_is_refused_with_the_remedy(run_example, tmp_path, encoding):
    (tmp_path / "text.txt").write_text("plain" if encoding == "utf-16-le" else "café au lait", encoding=encoding)
    with pytest.raises(SystemExit, match="Pass its --encoding"):
        run_example("finetune_distilgpt2.py", tmp_path / "text.txt")


def test_a_plain_loop_that_logs_to_a_url(run_example, tmp_path):
    run = run_example("plain_loop.py", logdir=f"memory://{tmp_path.name}/run")
    assert [(curve.split, curve.step, curve.counts.sum()) for curve in run.losses] == [
        ("val", 1, 96 * 128),
        ("train", 1, 2 * 16 * 128),
    ]


def assert_in_table(run, tmp_path):
    (table,) = map(pd.read_csv, tmp_path.rglob("metrics.csv"))
    for tag in ("hstats_jump/token/mean", "hstats_loss/train/mean", "hstats_jsd/layer_00"):
        assert table[tag].dropna().tolist() == pytest.approx(run.scalars[tag][1])
    assert run.scalars["hstats_loss/train/tokens"][1].tolist() == [2 * 16 * 128]


def test_a_fabric_loop(run_example, tmp_path):
    assert_in_table(run_example("fabric_loop.py"), tmp_path)


def test_lightning_cli_from_yaml_keeps_the_url_out_of_its_saved_config(
    run_example, tmp_path, pytestconfig, monkeypatch
):
    monkeypatch.setenv("ALERT_URL", f"json://127.0.0.1:{free_port()}/secret")
    config = (pytestconfig.rootpath / "examples/lightning_cli.yaml").read_text().replace("# notify", "notify")
    (tmp_path / "config.yaml").write_text(config)
    options = ["--trainer.max_steps=2", f"--trainer.default_root_dir={tmp_path}", "--trainer.num_sanity_val_steps=0"]
    run = run_example("lightning_cli.py", "fit", "--config", tmp_path / "config.yaml", *options, usual=False)
    assert run.starts[0].monitors == ("JumpNorms", "PositionLoss", "SpikeAlerts")
    assert run.losses[0].counts.sum() == 2 * 16 * 128
    saved = (tmp_path / "lightning_logs/version_0/config.yaml").read_text()
    assert "env:ALERT_URL" in saved
    assert "secret" not in saved


@pytest.mark.figures
def test_csv_and_offline_weights_and_biases_under_pytorch_lightning(run_example, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert_in_table(run_example("other_loggers.py"), tmp_path)
    (history,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert b"hstats_jump/token/mean" in history.read_bytes()
    assert len(list(history.parent.rglob("*.png"))) == 5


def test_the_recurrent_model(run_example):
    run = run_example("recurrent_depth.py")
    assert (run.paths[-1].axis, len(run.paths[-1].points), len(run.jsd[-1].mean)) == ("recurrence", 16, 18)


def test_the_masked_diffusion_model(run_example):
    run = run_example("masked_diffusion.py")
    assert run.decoding[-1].predictions.shape == (64, 16, 16)
    assert "not causal" in run.losses[-1].no_fit


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_nodes_under_torchrun_agree_with_one_process(pytestconfig, monkeypatch, strategy):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    script = [pytestconfig.rootpath / "examples/compare_ranks.py", "--strategy", strategy]
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={n}", *script], stdout=subprocess.PIPE, text=True) for n in (0, 1)
    ]
    try:
        printed = [node.communicate(timeout=400)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert f"2 ranks under {strategy} agree with one process" in printed[0]


def test_the_hugging_face_trainer(run_example):
    run = run_example("huggingface_trainer.py")
    assert [(curve.split, curve.counts.sum()) for curve in run.losses] == [("val", 96 * 127), ("train", 2 * 8 * 127)]


def test_kurtosis_per_block(run_example):
    assert run_example("kurtosis_per_block.py").signals[0].per_layer["kurtosis"].shape == (2, 4)


def test_the_run_that_is_saved_by_a_rewind(run_example, tmp_path):
    run = run_example("rewind.py", "--steps", 28, "--logdir", tmp_path, usual=False, logdir=tmp_path / "with_rewind")
    assert [(each.alert.step, each.step, each.to_step) for each in run.rewinds] == [(11, 25, 0)]
    assert not read_run(tmp_path / "left_alone").rewinds
    assert (tmp_path / "rewind.png").exists()
