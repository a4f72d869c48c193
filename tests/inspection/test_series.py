"""A series of checkpoints is one run."""

import json
import weakref

import numpy as np
import pytest
import torch

from lightning_hstats import JumpNorms, SetupError, Trajectories, inspect_model, read_run, read_runs
from lightning_hstats.cli import main
from lightning_hstats.figures.interactive import to_json
from tests.dashboard.test_pages import contents, runs_in
from tests.support import reference
from tests.support.families import family
from tests.support.models import GPT, token_batches

pytestmark = pytest.mark.slow

BATCHES = token_batches(2)
IDS = torch.tensor([[1, 2, 3, 1, 2, 2, 1]])


def gpt_at(step):
    model = GPT().requires_grad_(False)
    for parameter in model.blocks[1].parameters():
        parameter.mul_(1 + step / 100)
    return model


def states(model):
    return reference.block_outputs(model.blocks, lambda: model(BATCHES[0]))[1].reshape(3, -1, model.head.in_features)


def test_pairs_are_one_run_that_holds_one_model_at_a_time(tmp_path):
    made = []

    def load(step):
        assert [earlier() for earlier in made] == [None] * len(made)
        model = gpt_at(step)
        made.append(weakref.ref(model))
        return model

    extra = [JumpNorms(), Trajectories(axis="training")]
    run = inspect_model(((step, load(step)) for step in (0, 53, 106)), iter(BATCHES), extra=extra, log_dir=tmp_path)
    assert [record.step for record in run.losses] == run.paths[-1].points.tolist() == [0, 53, 106]
    for step, curve in zip((0, 53, 106), run.losses, strict=True):
        np.testing.assert_allclose(curve.loss, inspect_model(gpt_at(step), BATCHES).losses[0].loss, rtol=1e-6)
    first, last = states(gpt_at(0)), states(gpt_at(106))
    moved = np.median(np.linalg.norm(last - first, axis=-1) / np.linalg.norm(first, axis=-1), axis=1)
    np.testing.assert_allclose(run.jumps[-1].since_start, moved, atol=1e-5)
    assert (run.jumps[-1].start_step, run.jumps[0].since_start) == (0, None)
    cards = contents("jumps", runs_in(tmp_path))
    assert cards["Median distance over training"]["figure"]["data"][0]["x"].tolist() == [0, 53, 106]
    assert cards["Change since the start, by block"]["subtitle"] == "probe; step 106"


def test_a_list_is_sorted_and_one_model_has_no_step(tmp_path):
    run = inspect_model([(9, GPT()), (2, GPT())], BATCHES[0], monitors=[JumpNorms()])
    assert [(record.step, record.start_step) for record in run.jumps] == [(2, None), (9, 2)]
    run = inspect_model(GPT(), BATCHES[0], log_dir=tmp_path)
    assert run.jumps[0].figures()[0].layout.title.text.endswith("<sup>block 2</sup>")
    for view in ("overview", "jumps", "loss", "layers", "trajectories"):
        assert "step 0" not in to_json(contents(view, runs_in(tmp_path)))


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (lambda: [], "is empty"),
        (lambda: [GPT()], "or `.step, model.` pairs"),
        (lambda: [(1.5, GPT())], "`step`"),
        (lambda: iter([(5, GPT()), (3, GPT())]), "step 3 follows 5"),
    ],
)
def test_what_is_no_series_is_refused(series, message):
    with pytest.raises(SetupError, match=message):
        inspect_model(series(), BATCHES[0], monitors=[JumpNorms()])


def save(folder, seed=None, tokenizer=True):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if seed is not None:
        family(seed=seed).save_pretrained(folder)
    if tokenizer:
        inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate("?abc")}, "?"))
        inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)


def inspect(tmp_path, *arguments):
    (tmp_path / "text").write_text("a b c a b b a")
    options = ["--text", tmp_path / "text", "--logdir", tmp_path / "runs", "-o", tmp_path / "report.html"]
    assert main(["inspect", *map(str, [*arguments, *options])]) == 0


def check_losses(run, steps):
    expected = [family(seed=step).eval()(IDS, labels=IDS).loss.item() for step in steps]
    assert [curve.step for curve in run.losses] == steps
    assert [curve.mean for curve in run.losses] == pytest.approx(expected, rel=1e-5)
    assert run.jumps[-1].start_step == steps[0]


@pytest.mark.parametrize("given", ["folder", "checkpoints"])
def test_the_command_takes_a_trainers_folder(tmp_path, given):
    out = tmp_path / "out"
    for step in (106, 53):
        save(out / f"checkpoint-{step}", step, tokenizer=False)
    save(out, 160)
    (out / "trainer_state.json").write_text(json.dumps({"global_step": 160}))
    inspect(tmp_path, *([out] if given == "folder" else sorted(out.glob("checkpoint-*"))))
    [(name, run)] = read_runs(tmp_path / "runs").items()
    assert name == "out"
    check_losses(run, [53, 106, 160] if given == "folder" else [53, 106])


def test_the_command_takes_revisions_on_the_hub(tmp_path, monkeypatch):
    """They lie in a cache of the hub's own layout, and nothing is fetched."""
    repository = tmp_path / "hub/models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    for step in (1000, 8):
        (repository / f"refs/step{step}").write_text(f"{step:040}")
        save(repository / f"snapshots/{step:040}", step)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    inspect(tmp_path, "org/tiny@step1000", "org/tiny@step8")
    check_losses(read_run(tmp_path / "runs"), [8, 1000])
