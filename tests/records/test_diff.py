"""`lightning-hstats diff` on real runs, into each of which one change is planted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_hstats import Recorder, SpikeAlerts, Stability, watch
from lightning_hstats.cli import main
from tests.support.families import family
from tests.support.models import GPT, cross_entropy, token_batches

SAMPLES = Path(__file__).parents[1] / "samples"
ONSET = 7


def train(directory, change=None, steps=12, layers=3, **hyperparameters):
    model = GPT(layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Recorder(model, [SpikeAlerts(), Stability()], log_dir=directory, hyperparameters=hyperparameters) as recorder:
        for step, ids in enumerate(token_batches(steps)):
            now = change if step == ONSET else None
            if now == "block":
                model.blocks[1].register_forward_hook(lambda _m, _a, out: out * 1.004, prepend=True)
            elif now == "backward":
                model.blocks[1].down.weight.register_hook(lambda gradient: gradient * 2)
            elif now == "rate":
                optimizer.param_groups[0]["lr"] = 0.02
            elif now == "nan":
                model.blocks[2].up.bias.data[0] = torch.nan
            ids = {"data": ids.flip(1), "order": ids.flip(0)}.get(now, ids)
            recorder.start_batch(ids)
            loss = cross_entropy(model(ids[:, :-1]), ids[:, 1:]) * (1.1 if now == "loss" else 1)
            loss.backward()
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
    return str(directory)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning_hstats.outputs.images.draw", lambda subject: None)
        return train(tmp_path_factory.mktemp("base"), lr=0.01, seed=0)


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main(["diff", *map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("change", "signal", "layer"),
    [
        ("data", "data", None),
        ("block", "norm", 1),
        ("nan", "norm", 2),
        ("loss", "loss", None),
        ("backward", "block_grad_norm", 1),
        ("rate", "learning_rate", None),
    ],
)
def test_what_comes_first_in_a_step_is_named(tmp_path, base, diff, change, signal, layer):
    code, found = diff(base, train(tmp_path, change))
    assert (code, found["step"], found["signal"], found["layer"]) == (1, ONSET, signal, layer)
    assert found["same_data"] == (change != "data")
    assert [gap["step"] for gap in found["gaps"]] == [7, 8, 11]


def test_the_text_gives_the_size_the_growth_and_the_hyperparameters(tmp_path, base, capsys):
    other = train(tmp_path, "block", lr=0.01, seed=1)
    capsys.readouterr()
    assert main(["diff", base, other]) == 1
    text = capsys.readouterr().out
    assert text.startswith("Same data. Equal until step 6. At step 7 the typical norm of block 1 differs by 0.4% (")
    assert "and later blocks follow." in text
    assert text.endswith("  seed: 0 vs. 1\n")


def test_equal_runs_agree_on_the_steps_that_both_have(tmp_path, base, diff):
    code, found = diff(base, train(tmp_path, steps=9))
    assert (code, found["step"], found["signal"], found["layer"], found["same_data"]) == (0, None, None, None, True)
    assert found["summary"].endswith("agree on 9 steps. One run has steps 0 to 11, the other steps 0 to 8.")


def test_a_tolerance_allows_for_another_order_of_the_rows_but_not_for_other_data(tmp_path, base, diff):
    code, found = diff(base, train(tmp_path / "order", "order"), "--tolerance", 1e-3)
    assert (code, found["same_data"]) == (0, True)
    assert diff(base, train(tmp_path / "data", "data"), "--tolerance", 0.9)[0] == 1


def test_documents_are_the_same_data_however_they_are_packed(tmp_path, diff):
    for rows in (1, 4):
        model = family(vocab_size=5000)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with watch(model, [SpikeAlerts()], log_dir=tmp_path / str(rows)):
            for ids in token_batches(3, words=5000):
                labels, positions = ids.index_fill(1, torch.tensor([0]), -100), torch.arange(13).repeat(4)
                batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
                model(**{name: each.view(rows, -1) for name, each in batch.items()}, use_cache=False).loss.backward()
                optimizer.step(), optimizer.zero_grad()
    code, found = diff(tmp_path / "1", tmp_path / "4", "--tolerance", 1e-3)
    assert (code, found["same_data"]) == (0, True)


def test_models_of_different_depths(tmp_path, base, diff):
    code, found = diff(base, train(tmp_path, layers=2))
    assert (code, found["step"], found["signal"]) == (1, 0, "blocks")


def test_runs_of_earlier_releases(base, diff):
    for sample in ("v1", "v2/rewound", "v3"):
        assert diff(SAMPLES / sample, SAMPLES / sample)[0] == 0
        assert diff(SAMPLES / sample, base)[0] == 1
    code, found = diff(SAMPLES / "v1", SAMPLES / "v3")
    assert (code, found["same_data"]) == (1, None)


def test_runs_that_cannot_be_compared(tmp_path, base, capsys):
    assert main(["diff", base, str(tmp_path / "missing")]) == 2
    assert "does not exist" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["diff", base, base, "--tolerance", "nan"])


def test_it_loads_no_torch(base):
    code = "import sys; from lightning_hstats.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "diff", base, base], check=True)
