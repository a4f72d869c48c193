"""Event files of made-up records, written straight to the disk."""

from dataclasses import replace

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.tab import made_up
from lightning_hstats.records.base import Origin
from lightning_hstats.records.storage.codec import record_summary
from lightning_hstats.records.storage.frames import framed


def write(directory, records, run_id="run", branch="first", spoil=None, time=1):
    """Append to a branch's file, and return its path. `spoil` changes each blob."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"events.out.tfevents.1.{branch}"
    with path.open("ab") as file:
        if not file.tell():
            file.write(framed(Event(file_version="brain.Event:2").SerializeToString()))
        for record in records:
            summary = record_summary(record, Origin(run_id=run_id, branch=branch))
            blobs = summary.value[0].tensor.string_val
            blobs[0] = spoil(blobs[0]) if spoil else blobs[0]
            file.write(framed(Event(wall_time=time, step=record.step, summary=summary).SerializeToString()))
    return path


def as_version_99(blob):
    return blob[:6] + b"\x63\x00" + blob[8:]


def start(step=0, parent=None, time=1.0):
    return replace(made_up.START, step=step, parent=parent, time=time)


def signals(step, layers=4, steps=50):
    return replace(made_up.incident(step - 9, layers, steps, factor=1.0).signals, alerts=0)


def snapshots(step, words=made_up.WORDS, factor=1.0):
    """One record of each monitor."""
    return [
        signals(step),
        made_up.jumps(step, count=200, factor=factor),
        made_up.loss(step, length=32, factor=factor),
        made_up.data(step, words),
        made_up.jsd(step, layers=4, tokens=12, words=words),
        made_up.paths(step, points=6, tokens=12, words=words),
        made_up.decoding(step, prompts=2, length=12, words=words),
    ]


def assert_same(actual, expected):
    """Records, field by field."""
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict) or hasattr(expected, "__dataclass_fields__"):
        actual, expected = (each if isinstance(each, dict) else vars(each) for each in (actual, expected))
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(actual[key], value)
    elif isinstance(expected, tuple) and expected and hasattr(expected[0], "__dataclass_fields__"):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected
