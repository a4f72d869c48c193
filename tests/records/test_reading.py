"""Reading runs back: whole, joined across restarts, and despite damage."""

import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.tab import logs, made_up
from lightning_hstats import SetupError, read_run
from lightning_hstats.records.base import End
from lightning_hstats.records.storage import codec


@pytest.mark.parametrize(
    "record",
    [
        logs.start(),
        End(step=9, status="failed", error="KeyError", time=2.0),
        replace(made_up.jumps(layers=2), layers=((0, 0), (0, 1))),
        made_up.incident(),
        *logs.snapshots(49, made_up.ODD_WORDS),
    ],
)
def test_a_record_comes_back_exactly(record):
    packed = codec.Packed(codec.encode(record, made_up.ORIGIN))
    origin, decoded = packed.origin, packed.get()
    assert origin == made_up.ORIGIN
    logs.assert_same(decoded, record)


def test_arrays_drop_into_pandas_and_a_record_shows_in_a_notebook(tmp_path):
    logs.write(tmp_path, [logs.start(), *logs.snapshots(49), made_up.incident()])
    run = read_run(tmp_path)
    assert pd.DataFrame({"T": run.losses[0].positions, "loss": run.losses[0].loss}).shape == (32, 2)
    assert pd.DataFrame(run.signals[0].per_step, index=run.signals[0].steps).index[-1] == 49
    assert pd.DataFrame(run.alerts).step.tolist() == [150]
    for record in (*(each[0] for each in (run.jumps, run.losses, run.jsd, run.paths, run.decoding)), run.incidents[0]):
        assert record.figures()[0].data
        assert "plotly" in record._repr_html_()
    np.testing.assert_array_equal(run.jsd[0].figures()[0].data[0].y, run.jsd[0].mean)


def test_restarts_are_joined_and_a_rollback_keeps_what_it_abandoned(tmp_path):
    logs.write(tmp_path / "version_0", [logs.start(), *map(made_up.loss, (49, 99, 149)), made_up.incident(120)])
    logs.write(tmp_path / "version_1", [logs.start(100, "first", 2.0), *map(made_up.loss, (149, 199))], branch="second")
    run = read_run(tmp_path)
    assert ([curve.step for curve in run.losses], run.alerts) == ([49, 99, 149, 199], [])
    assert [alert.step for alert in run.abandoned["first"].alerts] == [120]


def test_a_file_cut_off_anywhere_gives_the_whole_records(tmp_path):
    ends = [logs.write(tmp_path, [made_up.loss(step, length=8)]).stat().st_size for step in range(3)]
    path = logs.write(tmp_path, [])
    data = path.read_bytes()
    for size in range(ends[0], ends[2] + 1, 7):
        path.write_bytes(data[:size])
        run = read_run(tmp_path)
        assert (len(run.losses), run.skipped) == (sum(end <= size for end in ends), [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda blob: blob[:-1] + b"?", "damaged: its checksum"),
        (lambda blob: b"", "damaged"),
        (lambda blob: blob[:6] + struct.pack("<H", 99) + blob[8:], "newer format, version 99"),
        (lambda blob: blob + bytes(codec.MAX_BYTES), "oversized.*the limit is 128 MiB"),
    ],
)
def test_a_bad_record_is_skipped_with_its_cause(tmp_path, spoil, cause):
    for step in range(3):
        logs.write(tmp_path, [made_up.loss(step)], spoil=spoil if step == 1 else None)
    run = read_run(tmp_path)
    assert [curve.step for curve in run.losses] == [0, 2]
    assert pd.Series(run.skipped).str.contains(cause).tolist() == [True]


@pytest.mark.parametrize("seed", range(20))
def test_random_damage_never_raises_and_never_gives_a_wrong_record(tmp_path, seed):
    records, random = [made_up.loss(step, length=8) for step in range(6)], np.random.default_rng(seed)
    path = logs.write(tmp_path, records)
    data = bytearray(path.read_bytes())
    at = random.integers(len(data) - 20)
    data[at : at + 20] = random.bytes(20)
    path.write_bytes(data)
    found = list(read_run(tmp_path).losses)
    assert len(found) >= 4
    for record in found:
        logs.assert_same(record, records[record.step])


def test_a_flipped_byte_anywhere_in_an_alerts_event_is_reported(tmp_path):
    start = logs.write(tmp_path, [logs.start()]).stat().st_size
    path = logs.write(tmp_path, [made_up.incident(layers=1, steps=1)])
    data = path.read_bytes()
    for at in range(start, len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        assert read_run(tmp_path).skipped, at


def test_no_run_and_several_runs_get_clear_messages(tmp_path):
    with pytest.raises(SetupError, match="does not exist"):
        read_run(tmp_path / "absent")
    with pytest.raises(SetupError, match=r"No HStats runs.*callbacks=\[HStats\(\)\]"):
        read_run(tmp_path)
    for name in "ab":
        logs.write(tmp_path / name, [logs.start()], run_id=name)
    with pytest.raises(SetupError, match="2 unrelated runs"):
        read_run(tmp_path)
    assert read_run(tmp_path, run_id="b").label == "b"
