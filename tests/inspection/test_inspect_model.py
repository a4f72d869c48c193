"""Looking at a model without training it: by `inspect_model`, by `validate` and `test`, and by the command."""

import numpy as np
import pytest
import torch

from lightning_hstats import HStats, JumpNorms, LayerJSD, SetupError, Trajectories, inspect_model, read_run, read_runs
from lightning_hstats.cli import main
from tests.monitors.test_trajectories import check_paths, normalised
from tests.support import families, reference
from tests.support.checks import BOUNDARIES, hook_count, of_documents, readouts
from tests.support.families import dict_batches, family
from tests.support.models import GPT, WORDS, Lit, pair_batches, token_batches
from tests.support.runs import assert_same_weights, loader, monitors, trainer, weights
from tests.support.stateful import stateful_gpt

BATCHES = token_batches(3)


class Alphabet:
    def encode(self, text):
        return [ord(char) - 96 for char in text]

    def decode(self, ids):
        return "".join(chr(token + 96) for token in ids)


def check(run, model):
    expected = reference.of_gpt(model, BATCHES)
    expected.check_jumps(run.jumps[0])
    reference.check_jsd(run.jsd[0], reference.gpt_readouts(model, BATCHES[0][:, :-1]))
    return expected


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_an_evaluation_without_a_fit_feeds_all_monitors(tmp_path, stage):
    module = Lit().requires_grad_(False)
    callback = HStats([*monitors(50), Trajectories()])
    getattr(trainer(tmp_path, callback), stage)(module, loader(BATCHES), verbose=False)
    run = read_run(tmp_path)
    check(run, module.model).check_loss(run.losses[0])
    check_paths(run.paths[0], normalised(module.model, module.model.blocks))
    assert not run.signals


@pytest.mark.parametrize("wrap", [lambda model: model, Lit], ids=["a model", "a LightningModule"])
def test_pairs_of_ids_and_targets(wrap):
    model = GPT().requires_grad_(False)
    run = inspect_model(wrap(model), iter(pair_batches(3)), monitors=monitors(50))
    check(run, model).check_loss(run.losses[0])


@pytest.mark.parametrize("form", [lambda b: b, lambda b: [b], lambda b: b["input_ids"], lambda b: list(b["input_ids"])])
def test_a_dict_or_a_bare_tensor(tmp_path, form):
    (batch,), model = dict_batches(1), family()
    run = inspect_model(model, form(batch), log_dir=tmp_path)
    expected = of_documents(*families.parts(model), [(ids, ids[1:]) for ids in batch["input_ids"]])
    expected.check_loss(run.losses[0], rtol=1e-4)
    reference.assert_distribution(run.jumps[0].norm, expected.values("norm"), 1e-4)
    assert (len(run.paths), read_run(tmp_path).run_id) == (1, run.run_id)


def test_texts_are_cut_into_rows_and_short_ones_are_probed_whole():
    model, texts = family(), ["abcdefghijklmnopqrstuvw", "hello"]
    listed = [JumpNorms(boundary_ids=BOUNDARIES), *monitors()[1:3]]
    run = inspect_model(model, texts, tokenizer=Alphabet(), monitors=listed, length=10)
    rows = [row for text in texts for row in torch.tensor(Alphabet().encode(text)).split(10)]
    expected = of_documents(*families.parts(model), [(ids, ids[1:]) for ids in rows])
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)
    assert "".join(run.jsd[0].text) == "".join(texts)
    lens = np.concatenate([readouts(*families.parts(model), row[None]) for row in rows], 1)
    reference.check_jsd(run.jsd[0], lens, atol=1e-4)


def test_the_model_is_left_as_it_was():
    model = stateful_gpt(["counter", "weight_in_eval", "router_counts"])
    before, random_state = [*weights(model), *(buffer.clone() for buffer in model.buffers())], torch.get_rng_state()
    assert inspect_model(model, BATCHES).jsd
    assert_same_weights([*before, random_state], [*weights(model), *model.buffers(), torch.get_rng_state()])
    assert (hook_count(model), all(layer.training for layer in model.modules())) == (0, True)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "`data` is empty"),
        (3, {}, "must be texts or batches"),
        ("text", {}, "needs a tokenizer"),
        ("a", {"tokenizer": Alphabet()}, "too short"),
        ("abc", {"tokenizer": Alphabet(), "length": 257}, "`length` may be at most 256"),
        (BATCHES[0].float(), {}, "must contain integer ids"),
        (BATCHES[0] + WORDS, {}, "outside the model's vocabulary"),
        (BATCHES[0], {"monitors": [LayerJSD()], "blocks": ["blocks.0"]}, "LayerJSD cannot run"),
    ],
)
def test_what_cannot_be_inspected_is_refused(data, options, message):
    with pytest.raises(SetupError, match=message):
        inspect_model(model := GPT(), data, **options)
    assert hook_count(model) == 0


@pytest.fixture
def folders(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["?", "a", "b", "é"])}, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for seed, name in enumerate(("one/final", "two/final")):
        family(seed=seed).save_pretrained(tmp_path / name)
        PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path / name)
    return [str(tmp_path / "one/final"), str(tmp_path / "two/final")]


@pytest.mark.slow
def test_the_command_overlays_models(tmp_path, folders, capsys):
    (tmp_path / "text").write_text("a b\né a b b a", encoding="utf-8-sig", newline="\r\n")
    options = ["--text", tmp_path / "text", "--logdir", tmp_path / "runs", "-o", tmp_path / "report.html"]
    assert main(["inspect", *folders, *map(str, options)]) == 0
    ids = torch.tensor([1, 2, 3, 1, 2, 2, 1])
    for seed, run in enumerate(runs := read_runs(tmp_path / "runs").values()):
        of_documents(*families.parts(family(seed=seed)), [(ids, ids[1:])]).check_loss(run.losses[0], rtol=1e-4)
    assert len(runs) == 2
    assert "final-2" in (tmp_path / "report.html").read_text()
    assert "100%" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_applies_an_adapter_to_its_base_model(tmp_path, folders):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=2, lora_alpha=64, init_lora_weights=False, target_modules="all-linear")
    (tuned := get_peft_model(AutoModelForCausalLM.from_pretrained(folders[0]), config)).save_pretrained(tmp_path / "a")
    (tmp_path / "text").write_text("a b é a b b a", encoding="utf-8")
    options = ["--text", tmp_path / "text", "--logdir", tmp_path / "runs", "-o", tmp_path / "report.html"]
    assert main(["inspect", folders[0], str(tmp_path / "a"), *map(str, options)]) == 0
    ids = torch.tensor([[1, 2, 3, 1, 2, 2, 1]])
    base, adapted = (read_runs(tmp_path / "runs")[name].losses[0].mean for name in ("final", "a"))
    assert adapted == pytest.approx(tuned.eval()(ids, labels=ids).loss.item(), rel=1e-5)
    assert adapted != pytest.approx(base, rel=1e-3)


@pytest.mark.parametrize(("absent", "message"), [("tokenizer", "has no tokenizer"), ("head", "lack `lm_head.weight`")])
def test_the_command_refuses_what_transformers_would_make_up(tmp_path, folders, capsys, absent, message):
    if absent == "head":
        family("llama", tie_word_embeddings=False).model.save_pretrained(folder := folders[0])
    else:
        family("gpt2").save_pretrained(folder := str(tmp_path / "bare"))
    (tmp_path / "text").write_text("a b a")
    assert main(["inspect", folder, "--text", f"{tmp_path}/text", "-o", f"{tmp_path}/report.html"]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_texts_may_come_from_a_generator():
    run = inspect_model(GPT(), iter(["abc", "abcde"]), tokenizer=Alphabet())
    assert run.losses[0].counts.tolist() == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (b"", 0, "is empty"),
        (b" \n", 0, "is empty"),
        ("a é".encode("cp1252"), 0, "not UTF-8"),
        ("a b".encode("utf-16"), 0, "not UTF-8"),
        ("a b".encode("utf-16-le"), 0, "not UTF-8"),
        (None, 0, "is not a file"),
        (b"a b", None, "Cannot load the model"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, folders, capsys, content, model, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    capsys.readouterr()
    assert (
        main(["inspect", str(tmp_path / "absent") if model is None else folders[0], "--text", f"{tmp_path}/text"]) == 2
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_every_record_names_the_calls_of_a_looped_block_alike():
    class Looped(GPT):
        def hidden(self, ids):
            x = self.embed(ids)
            for index in (0, 1, 1, 2):
                x = self.blocks[index](x)
            return x

    run = inspect_model(Looped(), BATCHES[0])
    assert run.jsd[0].layers == run.paths[0].layers == run.jumps[0].layers == ((0, 0), (1, 0), (1, 1), (2, 0))
