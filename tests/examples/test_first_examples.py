"""The hand-written GPT and the fine-tune run as a user starts them, and log the model's own loss."""

import runpy
import sys

import pytest

from lightning_hstats import read_run
from lightning_hstats.demo.corpus import read_text
from tests.outputs.events import values

pytestmark = pytest.mark.filterwarnings("error::lightning_hstats.errors.HStatsWarning")


@pytest.fixture
def run_example(pytestconfig, monkeypatch, tmp_path):
    for seeded in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that what the examples set is undone
        monkeypatch.setenv(seeded, "0")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--steps", "2", "--logdir", str(tmp_path), *map(str, arguments)])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / name), run_name="__main__")
        return read_run(tmp_path)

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
    (tmp_path / "text.txt").write_text(read_text()[0][:3000], encoding="utf-8-sig", newline="\r\n")
    run = run_example("finetune_distilgpt2.py", tmp_path / "text.txt", "--batch-size", 1)
    assert_complete(run, tmp_path, blocks=6)
    assert not any("\r" in text for text in run.jsd[-1].text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_text_in_another_encoding_is_refused_with_the_remedy(run_example, tmp_path, encoding):
    (tmp_path / "text.txt").write_text("plain" if encoding == "utf-16-le" else "café au lait", encoding=encoding)
    with pytest.raises(SystemExit, match="Pass its --encoding"):
        run_example("finetune_distilgpt2.py", tmp_path / "text.txt")
