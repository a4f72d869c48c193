"""Runs as tables, and sweeps."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.tab import logs, made_up
from lightning_hstats import SetupError, read_run, read_runs
from lightning_hstats.records.reading.names import LONGEST, short_names


@pytest.fixture
def sweep(tmp_path):
    for index, name in enumerate(("small", "large")):
        records = [logs.start(time=index), *logs.snapshots(49), *logs.snapshots(99, factor=1 + index)]
        logs.write(tmp_path / name, records, name)
    return read_runs(tmp_path)


def test_the_tables_hold_the_records_values(sweep):
    run = sweep["large"]
    scalars, blocks, signals = (run.to_pandas(values) for values in ("scalars", "blocks", "signals"))
    assert (scalars.index.tolist(), set(scalars)) == ([49, 99], set(run.scalars))
    assert scalars.loc[99, "hstats_jump/token/p99"] == run.jumps[1].distance["token"].p99[-1]
    assert blocks.loc[99, "hstats_jump/step/p50"].tolist() == run.jumps[1].distance["step"].p50.tolist()
    assert blocks.loc[(49, 2), "hstats_jsd/mean"] == run.jsd[0].mean[2]
    assert signals.index.tolist() == list(range(100))
    assert signals.loc[50:, "norm/block_3"].tolist() == run.signals[1].per_layer["norm"][:, 3].tolist()
    assert signals.loc[:49, "loss"].tolist() == run.signals[0].per_step["loss"].tolist()
    assert sweep.to_pandas().loc["large"].equals(scalars)


def test_tables_of_a_looped_model_and_of_an_empty_run(tmp_path):
    logs.write(tmp_path, [logs.start()])
    assert all(read_run(tmp_path).to_pandas(values).empty for values in ("scalars", "blocks", "signals"))
    logs.write(tmp_path, [replace(made_up.jumps(layers=2, count=9), layers=((0, 0), (0, 1)))])
    assert read_run(tmp_path).to_pandas("blocks").index.tolist() == [(49, 0, 0), (49, 0, 1)]


def test_the_table_of_signals_leaves_out_what_only_the_rules_need(tmp_path):
    record = logs.signals(49)
    facts = dict.fromkeys(["checksum", "saved_rate", "mid_epoch", "epoch"], np.zeros(50))
    logs.write(tmp_path, [logs.start(), replace(record, per_layer={}, per_step=record.per_step | facts)])
    assert list(read_run(tmp_path).to_pandas("signals")) == ["loss", "grad_norm", "learning_rate", "epoch"]


@pytest.mark.parametrize(
    ("labels", "telling"),
    [
        (["a_long_name_of_a_sweep_lr_1_wd_2", "a_long_name_of_a_sweep_lr_2_wd_1"], ["lr 1 wd 2", "lr 2 wd 1"]),
        ([f"{'x' * 30}{seed}{'y' * 30}" for seed in (17, 28)], ["17", "28"]),
        (
            [f"{kind}_on_all_of_the_web_seed={seed}" for kind in ("gpt", "big_llama") for seed in (1, 2)],
            ["gpt"] * 2 + ["big"] * 2,
        ),
        (
            [f"llama_small_cosine_warmup=2000_batch=512_rate={r}_decay=0.1_seed=0" for r in (1, 2)] + ["z" * 40],
            ["rate=1", "rate=2", "z"],
        ),
    ],
)
def test_a_name_is_never_cut_at_what_tells_it_apart(labels, telling):
    names = short_names(labels)
    assert all(part in name and "#" not in name for part, name in zip(telling, names, strict=True)), names


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["warmup_too_high/version_0", "base/version_0 (ema)"], ["warmup_too_high", "base (ema)"]),
        (["lightning_logs/version_0", "lightning_logs/version_1"], ["version_0", "version_1"]),
        (["small/_hstats", "large/lightning_logs/version_3", "hstats"], ["small", "large", "hstats"]),
        (
            ["no_gradient_clipping_and_a_high_learning_rate/version_0", "base"],
            ["no_gradient_clipping_and_a…", "base"],
        ),
    ],
)
def test_a_name_loses_a_loggers_folders_first_and_is_cut_between_words(labels, names):
    assert short_names(labels) == names


def test_pandas_is_optional_and_unknown_words_are_refused(sweep, monkeypatch):
    with pytest.raises(SetupError, match="'blocks'"):
        sweep["small"].to_pandas("layers")
    with pytest.raises(SetupError, match="'jumps'"):
        sweep.figures("jump")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        sweep.to_pandas()


def test_figures_overlay_the_runs_of_a_sweep(sweep):
    assert list(sweep) == ["small", "large"]
    curves = {trace.name: trace for trace in sweep.figures("layers", step=99)[0].data}
    for name, run in sweep.items():
        np.testing.assert_array_equal(curves[f"{name}: mean JSD"].y, run.jsd[1].mean)
    assert len(sweep["small"].figures("jumps", block=1)) == 7
    assert repr(sweep).splitlines() == ["<2 runs>", "  small: open, 0 alerts", "  large: open, 0 alerts"]


@pytest.mark.parametrize("pattern", ["{}_lr={}_{}", "{}/lr-{}/{}", "{},lr_{},{}", "{}{}{}"])
def test_short_names_keep_what_tells_runs_apart(pattern):
    rates = ["1e-3", "3e-3", "0.01"]
    names = short_names(
        [pattern.format("pretrain_gpt2_small_openwebtext" * 2, r, "warmup=2000/version_0") for r in rates]
    )
    assert len(set(names)) == 3
    assert all(len(name) <= LONGEST + 3 for name in names)
    assert pattern == "{}{}{}" or all(rate in name for rate, name in zip(rates, names, strict=True))
