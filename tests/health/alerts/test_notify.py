"""Notifications, to a server on loopback."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hstats import HStats, HStatsWarning, SetupError, SpikeAlerts
from tests.health.alerts.faults import BATCHES, Faulty
from tests.support.checks import our_threads
from tests.support.runs import fit

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            made.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            made.may_answer.wait()
            self.send_response(made.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    made = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.received, made.status, made.may_answer = [], 200, threading.Event()
    made.url = f"json://127.0.0.1:{made.server_port}/{SECRET}"
    made.may_answer.set()
    threading.Thread(target=made.serve_forever, args=(0.01,)).start()
    yield made
    made.may_answer.set()
    made.shutdown()
    made.server_close()


class Private:
    def decode(self, ids):
        return "@channel private words"


def test_only_what_persists_is_sent_without_text_and_the_url_reaches_no_file(tmp_path, server, caplog):
    monitor = SpikeAlerts(notify=[server.url])
    callbacks = HStats([monitor], tokenizer=Private()), ModelCheckpoint(tmp_path)
    fit(tmp_path, Faulty([101, *range(118, 130)]), BATCHES, *callbacks, enable_checkpointing=True)
    assert caplog.text.count("HStats alert") == 2
    (message,) = server.received
    assert message["title"] == "HStats: spike at step 118: typical norm of block 1, and it persists"
    assert not any(word in message["message"] for word in ("private", "token id"))
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert SECRET not in caplog.text + repr(vars(monitor)) + repr(message) + repr(written)
    assert not our_threads()


def test_a_nan_is_sent_once_to_a_url_from_the_environment(tmp_path, server, monkeypatch):
    monkeypatch.setenv("ALERT_URL", server.url)
    fit(tmp_path, Faulty([0], math.nan), BATCHES[:30], HStats([SpikeAlerts(notify=["env:ALERT_URL"])]))
    assert [message["title"] for message in server.received] == [
        "HStats: non-finite value at step 0: typical norm of block 1"
    ]


def test_a_service_that_never_answers_holds_up_no_step(tmp_path, server, monkeypatch):
    class Impatient(SpikeAlerts):
        def check(self):
            monkeypatch.setattr("lightning_hstats.outputs.notifier.TIME_LIMIT", 2.0)

    server.may_answer.clear()
    module = Faulty([0], math.nan)
    with pytest.warns(HStatsWarning, match="did not answer within 2 seconds") as warned:
        fit(tmp_path, module, BATCHES[:5], HStats([Impatient(notify=server.url, every_n_steps=1)]))
    assert len(module.losses) == 5
    assert not any(SECRET in str(each.message) for each in warned)
    assert not our_threads()


def test_a_test_message_says_whether_it_arrived(server):
    monitor = SpikeAlerts(notify=[server.url])
    monitor.send_test_message()
    assert server.received[0]["title"] == "HStats: test message"
    server.status = 403
    with pytest.raises(SetupError, match=r"^A message could not be delivered to `notify\[0\]`\.$"):
        monitor.send_test_message()


@pytest.mark.parametrize(
    ("url", "message"), [(f"nothing://{SECRET}", "does not understand"), ("env:UNSET_", "not set")]
)
def test_a_bad_url_is_refused_at_the_start_without_being_shown(tmp_path, url, message):
    with pytest.raises(SetupError, match=message) as raised:
        fit(tmp_path, Faulty(), BATCHES, HStats([SpikeAlerts(notify=[url])]))
    assert SECRET not in str(raised.value)
