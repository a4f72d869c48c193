"""Training text stays in the log directory, and no credential is repeated."""

import io
import re
from pathlib import Path

import fsspec
import pytest
import torch
from PIL import Image

import lightning_hstats
from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats import HStats, Recorder, Rewind, SetupError, SpikeAlerts, read_run
from lightning_hstats.cli import main
from lightning_hstats.errors import HStatsWarning, WarnOnce, without_credentials
from lightning_hstats.figures.static import render
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.outputs import Outputs, images
from lightning_hstats.outputs.gallery import subjects
from lightning_hstats.outputs.notifier import Notifier
from tests.outputs.test_trackers import Private
from tests.support.models import GPT, Lit, token_batches, usual_loss
from tests.support.runs import events, fit, trainer
from tests.test_huggingface import trainer as hugging_face_trainer

SHOWS_TEXT, PLAIN = (2, 2), (1, 1)  # the sizes of the pictures


@pytest.fixture
def marked_figures(monkeypatch):
    """A picture's size says whether any part of its figure holds the text."""

    def draw(subject):
        shows_text = "confid" in repr([(card.title, card.figure()) for card in subject.cards])
        Image.new("RGB", SHOWS_TEXT if shows_text else PLAIN).save(file := io.BytesIO(), "png")
        return file.getvalue()

    monkeypatch.setattr(images, "draw", draw)


class Pictures:
    def __init__(self):
        self.sizes = {}

    def log_metrics(self, metrics, step):
        pass

    def log_image(self, key, images, step):
        self.sizes[key] = images[0].size


def stored_sizes(directory):
    found = events(directory)
    return {tag: (found.Images(tag)[-1].width, found.Images(tag)[-1].height) for tag in found.Tags()["images"]}


def records_with_text():
    words = [f"confid{index}" for index in range(len(made_up.WORDS))]
    makers = made_up.jsd, made_up.paths, made_up.decoding
    return [make(step, words=words) for step in (49, 99) for make in makers]


@pytest.mark.usefixtures("marked_figures")
@pytest.mark.parametrize("share_text", [False, True])
def test_a_logger_gets_every_figure_and_text_only_if_it_is_shared(tmp_path, share_text):
    outputs = Outputs(str(tmp_path), ORIGIN, loggers=[logger := Pictures()], share_text=share_text)
    outputs.emit([START, *records_with_text(), made_up.jumps(), made_up.incident(text=("confid",) * 3)])
    outputs.close()
    stored = stored_sizes(tmp_path)
    with_text = {tag for tag, size in stored.items() if size == SHOWS_TEXT}
    assert with_text == {"hstats_jsd/by_token", "hstats_path/grid", "hstats_path/distance", "hstats_decoding/trace"}
    assert logger.sizes == (stored if share_text else dict.fromkeys(stored, PLAIN))


def test_figures_without_text_show_positions_and_no_ids():
    figures = {
        subject.tag: subject.cards[0].figure()
        for record in records_with_text()[:3]
        for subject in subjects([record.without_text()])
    }
    assert list(figures["hstats_jsd/by_token"].panels[0].x.names[:3]) == ["#0", "#1", "#2"]
    assert list(figures["hstats_path/distance"].panels[0].y.names[:3]) == ["#0", "#1", "#2"]
    assert figures["hstats_decoding/trace"].panels[0].y.label == "position"
    assert not re.search(r"<\d+>", repr(figures))
    assert render(figures["hstats_decoding/trace"]).startswith(b"\x89PNG")


def loop(model, recorder, steps, before_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(token_batches(steps)):
        before_step(step)
        recorder.start_batch(batch, batch_idx=step)
        (loss := usual_loss(model, batch)).backward()
        recorder.before_update(optimizer)
        optimizer.step()
        optimizer.zero_grad()
        recorder.end_batch(loss)


@pytest.mark.slow
@pytest.mark.usefixtures("marked_figures")
@pytest.mark.parametrize("asked", [{}, {"share_text": True}])
@pytest.mark.parametrize("host", ["Lightning", "loop", "Hugging Face"])
def test_each_host_shares_text_only_if_asked(tmp_path, monkeypatch, host, asked):
    logger, options = Pictures(), {"tokenizer": Private(), "log_dir": tmp_path} | asked
    if host == "Lightning":
        theirs = trainer(tmp_path).logger
        theirs.log_image = logger.log_image
        fit(tmp_path, Lit(), token_batches(1), HStats(**options | {"log_dir": tmp_path / "own"}), logger=theirs)
    elif host == "loop":
        with Recorder(model := GPT(), loggers=[logger], **options) as recorder:
            loop(model, recorder, 1)
    else:
        monkeypatch.setattr("lightning_hstats.huggingface.hstats.trackers_of", lambda trainer: [logger])
        hugging_face_trainer(tmp_path, HStatsCallback(**options), max_steps=1).train()
    assert logger.sizes["hstats_jsd/by_token"] == (SHOWS_TEXT if asked else PLAIN)


def test_share_text_is_a_flag():
    with pytest.raises(SetupError, match="`share_text` must be True or False"):
        HStats(share_text="no")


@pytest.mark.usefixtures("drawn")
def test_credentials_in_urls_are_in_no_message_record_state_or_report(tmp_path, monkeypatch, caplog, capsys):
    sent = []
    monkeypatch.setattr(Notifier, "problem", lambda self, message=None: sent.append(message))
    root = f"memory://me:hunter2@{tmp_path.name}"
    model, states = GPT(), []
    alerts = SpikeAlerts(every_n_steps=8, notify="json://me:hunter2@localhost")

    def before_step(step):
        if step == 4:
            fsspec.filesystem("memory").pipe_file(f"{root}/good.pt", b"weights")
            states.append(recorder.state_dict(checkpoint=f"{root}/good.pt"))
        if step == 9:
            model.blocks[0].up.weight.data.fill_(float("nan"))
        if step == 11:
            states.append(recorder.state_dict(checkpoint=f"{root}/later.pt"))

    with Recorder(model, extra=[alerts], log_dir=f"{root}/logs", recovery=Rewind(every_n_steps=2)) as recorder:
        loop(model, recorder, 14, before_step)
    run = read_run(f"{root}/logs")
    assert run.alerts[0].checkpoint == f"memory://…@{tmp_path.name}/good.pt"
    assert run.alerts[0].batch_file.startswith("memory://…@")
    assert any("run: memory://…@" in message["body"] for message in filter(None, sent))
    assert main(["report", f"{root}/logs", "--json", "--output", str(tmp_path / "report.html")]) == 0
    assert main(["report", f"{root}/missing"]) == 1
    files = fsspec.filesystem("memory").cat(f"{root}/logs", recursive=True, on_error="omit").values()
    everything = [*files, states, sent, run.alerts, run.rewinds, caplog.text, capsys.readouterr()]
    assert "hunter2" not in repr(everything) + (tmp_path / "report.html").read_text()


def test_a_warning_repeats_no_credentials_from_an_error():
    with pytest.warns(HStatsWarning, match="Cannot write to ftp://…@host") as warnings:
        WarnOnce()("Cannot write to ftp://me:hunter2@host", OSError("x" * 280 + " ftp://me:hunter2hunter2@host"))
    assert "hunter2" not in str(warnings[0].message)


@pytest.mark.parametrize(
    "url",
    ["https://hunter2@host/x", "s3://id:a/hunter2@bucket", "ftp://me:p@hunter2@host:21/x", "https://host/x?sig=hunter2",
     "simplecache::sftp://me:hunter2@host/x", "abfs://me:hunter2@account.dfs.core.windows.net/x"],
)  # fmt: skip
def test_each_kind_of_credential_is_hidden(url):
    assert "hunter2" not in without_credentials(f"to {url}.")


@pytest.mark.parametrize(
    "url", ["/logs/a@b", "s3://bucket/run@2", "hdfs://node:8020/a@b", "abfs://logs@account.dfs.core.windows.net/x"]
)
def test_a_url_without_credentials_is_unchanged(url):
    assert without_credentials(url) == url


def test_no_advice_installs_a_package_of_our_name():
    """It is not on PyPI, so the name could be a stranger's."""
    root = Path(lightning_hstats.__file__).parents[1]
    patterns = "lightning_hstats/**/*.py", "lightning_hstats/**/*.js", "docs/*.md", "examples/*.py", "*.md"
    texts = [path.read_text() for pattern in patterns for path in root.glob(pattern)]
    assert any("pip install apprise" in text for text in texts)
    assert not [found for text in texts for found in re.findall(r"install\s+(?:-\S+\s+)*\W?lightning.hstats", text)]
