"""Nothing that goes wrong in the outputs reaches training."""

import errno
import os
import signal
import subprocess
import sys
import threading

import pytest

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats.errors import HStatsWarning
from lightning_hstats.outputs import Outputs, dispatch, event_files, images, writer
from lightning_hstats.records.alerts import Alert
from lightning_hstats.records.base import Record, Scalars
from lightning_hstats.records.reading import read_run
from tests.outputs.events import eventually, our_threads, values
from tests.outputs.test_loggers import Keeper

pytestmark = pytest.mark.usefixtures("drawn")


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def tick(step):
    return Scalars(step=step, values={"tick": step})


def told(recwarn):
    return [str(warning.message) for warning in recwarn if warning.category is HStatsWarning]


@pytest.mark.parametrize("place", ["below a file", "read-only", "unknown protocol"])
def test_an_unusable_directory_costs_one_warning(tmp_path, recwarn, place):
    if place == "read-only" and os.geteuid() == 0:
        pytest.skip("root may write anywhere")
    (tmp_path / "file").touch()
    (tmp_path / "locked").mkdir(0o555)
    directory = {"below a file": tmp_path / "file/logs", "read-only": tmp_path / "locked"}.get(place, "nothing://logs")
    keeper = Keeper()
    outputs = Outputs(str(directory), ORIGIN, loggers=[keeper])
    for step in range(300):
        outputs.emit([tick(step)])
    outputs.emit([made_up.jumps(300)])
    outputs.close()

    [message] = told(recwarn)
    assert f"Cannot write to {directory}" in message
    assert (len(keeper.metrics), len(keeper.images)) == (301, 1)
    assert not our_threads()


def test_writing_resumes_with_the_alerts_once_there_is_room(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(writer, "_FIRST_RETRY", 0.01)
    outputs = Outputs(str(tmp_path), ORIGIN)
    with monkeypatch.context() as disk:
        disk.setattr(event_files.LocalFile, "append", full)
        outputs.emit([START, made_up.incident(150)])
        eventually(lambda: told(recwarn))
    eventually(lambda: values(tmp_path, "tensor"))
    outputs.emit([made_up.jumps(199)])
    outputs.close()

    run = read_run(tmp_path)
    assert (len(run.starts), [alert.step for alert in run.alerts], len(run.jumps)) == (1, [150], 1)
    [message] = told(recwarn)
    assert "No space left" in message


@pytest.mark.parametrize(
    "item", [Alert(step=1, kind="spike", signal="mine"), None, Scalars(step="one", values={"a": 1})]
)
def test_no_item_stops_a_worker(tmp_path, recwarn, item):
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, item])
    eventually(lambda: told(recwarn))
    outputs.emit([made_up.jumps(49)])
    outputs.close()

    assert type(item).__name__ in told(recwarn)[0]
    assert (len(read_run(tmp_path).jumps), list(values(tmp_path, "image"))) == (1, ["hstats_jump/cdf"])


def test_a_stuck_disk_bounds_the_queue_and_drops_no_alert(tmp_path, monkeypatch, recwarn):
    free, write = threading.Event(), event_files.LocalFile.append
    monkeypatch.setattr(event_files.LocalFile, "append", lambda *arguments: free.wait() and write(*arguments))
    monkeypatch.setattr(writer, "_LONGEST_WAIT", 0.05)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, *map(tick, range(2000)), made_up.incident(2000)])
    free.set()
    outputs.close()

    assert len(values(tmp_path, "simple_value")["tick"]) <= 2 * writer._ROOM
    assert [alert.step for alert in read_run(tmp_path).alerts] == [2000]
    [message] = told(recwarn)
    assert "too slow" in message


def test_closing_gives_up_on_a_disk_that_stays_stuck(tmp_path, monkeypatch):
    free = threading.Event()
    monkeypatch.setattr(event_files.LocalFile, "append", lambda *_: free.wait())
    monkeypatch.setattr(dispatch, "_CLOSING_PATIENCE", 0.5)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START])
    with pytest.warns(HStatsWarning, match="the last records are lost"):
        outputs.close()
    free.set()
    eventually(lambda: not our_threads())


def test_a_failing_figure_costs_only_itself(tmp_path, monkeypatch, recwarn):
    draw = images.draw
    monkeypatch.setattr(images, "draw", lambda subject: full() if "by_token" in subject.tag else draw(subject))
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, made_up.jsd()])
    outputs.close()

    assert set(values(tmp_path, "image")) == {"hstats_jsd/by_block", "hstats_jsd/by_step"}
    [message] = told(recwarn)
    assert "hstats_jsd/by_token" in message


def test_a_record_that_cannot_be_stored_keeps_its_scalars(tmp_path, recwarn):
    class Foreign(Record):
        def scalars(self):
            return {"mine": 2.0}

    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([START, Foreign(step=1), Foreign(step=2), tick(3)])
    outputs.close()
    outputs.emit([tick(4)])
    outputs.close()

    assert values(tmp_path, "simple_value") == {"mine": [(1, 2.0), (2, 2.0)], "tick": [(3, 3.0)]}
    assert len(told(recwarn)) == 1


ENDLESS_RUN = """
import itertools, sys
from lightning_hstats.outputs import Outputs
from benchmarks.tab import made_up

outputs = Outputs(sys.argv[1], made_up.ORIGIN)
outputs.emit([made_up.START])
for step in itertools.count():
    outputs.emit([made_up.jumps(step, count=50)])
"""


def test_a_killed_run_leaves_whole_records(tmp_path, pytestconfig):
    with subprocess.Popen([sys.executable, "-c", ENDLESS_RUN, tmp_path], cwd=pytestconfig.rootpath) as process:
        try:
            eventually(lambda: len(values(tmp_path, "simple_value").get("hstats_norm/p50", ())) >= 5)
        finally:
            process.send_signal(signal.SIGKILL)
    steps = [record.step for record in read_run(tmp_path).jumps]
    assert len(steps) >= 5
    assert steps == list(range(len(steps)))


def test_records_wait_for_a_quiet_moment_but_not_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_LONGEST_HOLD", 3600)
    outputs = Outputs(str(tmp_path), ORIGIN)
    outputs.emit([tick(0)])
    assert not list(tmp_path.iterdir())
    outputs.start_writing()
    eventually(lambda: len(values(tmp_path, "simple_value").get("tick", ())) == 1)
    monkeypatch.setattr(writer, "_LONGEST_HOLD", 0.01)
    outputs.emit([tick(1)])
    eventually(lambda: len(values(tmp_path, "simple_value").get("tick", ())) == 2)
    outputs.close()
