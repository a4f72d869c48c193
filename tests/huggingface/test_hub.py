"""What a Trainer uploads to the Hub holds none of our logs."""

import shutil
from concurrent.futures import Future
from pathlib import Path

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from lightning_hstats import read_run, read_runs
from lightning_hstats.cli import main
from lightning_hstats.errors import HStatsWarning
from lightning_hstats.huggingface import HStatsCallback
from tests.outputs.test_trackers import Private, spoil
from tests.support.runs import monitors
from tests.test_huggingface import Spoiling, trainer

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[1] / "samples/v1"


@pytest.fixture
def uploaded(monkeypatch):
    """The contents by path of all that would be uploaded. Nothing is sent."""
    files = {}

    def upload_folder(_api, *, folder_path, ignore_patterns=None, path_in_repo="", **_):
        paths = [path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*") if path.is_file()]
        for path in filter_repo_objects(paths, ignore_patterns=ignore_patterns):
            files[Path(path_in_repo, path).as_posix()] = Path(folder_path, path).read_bytes()
        (done := Future()).set_result(None)
        return done

    def init_hf_repo(made, **_):
        made.hub_model_id, made.push_in_progress = "me/model", None

    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("transformers.Trainer.init_hf_repo", init_hf_repo)
    monkeypatch.setattr("transformers.Trainer.create_model_card", lambda *_, **__: None)  # it looks up the base model
    return files


def test_no_push_holds_our_logs_or_training_text(tmp_path, uploaded):
    settings = {"push_to_hub": True, "hub_strategy": "all_checkpoints", "save_strategy": "steps", "save_steps": 2}
    callback = HStatsCallback(monitors(1), tokenizer=Private())
    made = trainer(tmp_path, Spoiling(3, spoil), callback, max_steps=4, report_to=["tensorboard"], **settings)
    made.train()
    made.push_to_hub()
    assert "checkpoint-2/model.safetensors" in uploaded
    assert not [path for path in uploaded if "hstats" in path and not path.endswith("/hstats_state.pt")]
    assert any(path.startswith("runs/") and b"hstats_jsd/" in content for path, content in uploaded.items())
    assert not [path for path, data in uploaded.items() if b"confidential" in data or b"hstats_record/" in data]
    assert list(read_runs(tmp_path)) == ["_hstats"]
    assert "confidential" in str(read_run(tmp_path).alerts[0])
    assert list(tmp_path.glob("_hstats/alert_batches/*"))
    assert main(["report", str(tmp_path), "--json"]) == 0


def test_a_resume_joins_the_run_in_the_earlier_folder_and_does_not_publish_it(tmp_path, uploaded):
    trainer(tmp_path, HStatsCallback(monitors(1)), max_steps=2, save_strategy="steps", save_steps=2).train()
    (tmp_path / "_hstats").rename(tmp_path / "hstats")
    made = trainer(tmp_path, HStatsCallback(monitors(1)), max_steps=4)
    made.train(resume_from_checkpoint=True)
    made.push_to_hub()
    assert [record.step for record in read_run(tmp_path).jsd] == [0, 1, 2, 3]
    assert "config.json" in uploaded
    assert not [path for path in uploaded if "hstats" in path]


def test_earlier_logs_are_moved_whole_beside_newer_ones(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "hstats")
    (tmp_path / "_hstats").mkdir()
    (tmp_path / "_hstats/alerts.jsonl").write_text("newer")
    trainer(tmp_path, HStatsCallback(monitors(1)), max_steps=1).train()
    (moved,) = tmp_path.glob("_hstats/earlier-*")
    assert not (tmp_path / "hstats").exists()
    assert (moved / "alerts.jsonl").read_text() == (SAMPLE / "alerts.jsonl").read_text()
    assert (tmp_path / "_hstats/alerts.jsonl").read_text() == "newer"
    assert len(read_runs(tmp_path)) == 2


def test_a_folder_of_that_name_that_holds_no_logs_stays(tmp_path):
    (tmp_path / "hstats").mkdir()
    (tmp_path / "hstats/notes.txt").write_text("mine")
    trainer(tmp_path, HStatsCallback(monitors(1)), max_steps=1).train()
    assert (tmp_path / "hstats/notes.txt").exists()


def test_a_chosen_folder_that_will_be_pushed_gets_a_warning(tmp_path, uploaded):
    trainer(tmp_path, HStatsCallback(monitors(1), log_dir=tmp_path / "_mine"), max_steps=1, push_to_hub=True).train()
    with pytest.warns(HStatsWarning, match="will be pushed to the Hub"):
        trainer(tmp_path, HStatsCallback(monitors(1), log_dir=tmp_path / "mine"), max_steps=1, push_to_hub=True).train()
