"""`DataLoss` against sums that are taken token by token, in float64."""

import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import make_dataclass
from enum import Enum
from pathlib import Path
from unittest.mock import patch
from uuid import UUID

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F

from lightning_hstats import DataLoss, HStats, PositionLoss, Recorder, SetupError, SpikeAlerts, Tokens, read_run, watch
from lightning_hstats.records.data import GAP
from tests.support.families import family
from tests.support.models import GPT, WORDS, Letters, Lit, cross_entropy, token_batches
from tests.support.runs import fit, scalars

NAMES = ("web", "code/python", "<b>代码</b>", "rare.v2")
MODEL_FIELDS = ("input_ids", "attention_mask", "position_ids", "labels")
ON_RANKS = {"devices": 3, "strategy": "ddp"}


def documents(count, seed=0, names=NAMES):
    """Texts of 4 to 12 tokens, whose first few are a prompt. Some have no answer, and the last source comes late."""
    draw, made = np.random.default_rng(seed), []
    for index in range(count):
        ids = draw.integers(2, WORDS, draw.integers(4, 13)).tolist()
        prompt = len(ids) if index % 11 == 5 else int(draw.integers(1, 4))
        source = names[draw.integers(len(names) - (index < count // 2))]
        made.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], "source": source, "id": f"d{index}"})
    return made


def padded(rows, side="right"):
    def table(values, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, values)), True, filler, side)

    mask = table([[1] * len(row["labels"]) for row in rows], 0)
    batch = {"input_ids": table([row["input_ids"] for row in rows], 0), "attention_mask": mask}
    batch |= {"labels": table([row["labels"] for row in rows], -100), "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}
    return batch | {name: [row[name] for row in rows] for name in ("source", "id")}


def packed(rows):
    batch = {name: torch.tensor([[t for row in rows for t in row[name]]]) for name in ("input_ids", "labels")}
    batch["position_ids"] = torch.cat([torch.arange(len(row["labels"])) for row in rows])[None]
    return batch | {name: [row[name] for row in rows] for name in ("source", "id")}


LAYOUTS = {"right": padded, "left": lambda rows: padded(rows, "left"), "packed": packed}


def batched(rows, layout="right", size=4):
    return [LAYOUTS[layout](rows[start : start + size]) for start in range(0, len(rows), size)]


def loss_of(model, batch):
    return model(**{name: batch[name] for name in MODEL_FIELDS if name in batch}, use_cache=False).loss


def frozen():
    return Lit(family(), loss_of, lr=0.0)


@torch.no_grad()
def token_losses(model, row):
    """The loss of each token of one text, run alone; NaN where it is not trained."""
    ids, labels = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])
    losses = F.cross_entropy(model(ids[None]).logits[0, :-1].double(), ids[1:], reduction="none")
    return np.array([np.nan, *losses.where(labels[1:] >= 0, np.nan)])


def check_sources(directory, rows, rows_per_window, steps, split="train", named=lambda source: source):
    model, expected = family(), defaultdict(dict)
    for step, start in zip(steps, range(0, len(rows), rows_per_window), strict=True):
        losses = defaultdict(list)
        for row in rows[start : start + rows_per_window]:
            losses[named(row["source"])] += [each for each in token_losses(model, row) if each == each]
        for name, values in losses.items():
            if values:
                expected[f"hstats_source/{split}/{name}/loss"][step] = pytest.approx(np.mean(values), rel=1e-5)
                expected[f"hstats_source/{split}/{name}/tokens"][step] = len(values)
    logged = {tag: dict(zip(*pair, strict=True)) for tag, pair in read_run(directory).scalars.items()}
    assert {tag: values for tag, values in logged.items() if tag.startswith(f"hstats_source/{split}/")} == expected


def check_rows_and_counts(directory, rows, layout="right"):
    if layout == "packed":  # without a mask, what follows a row's last target is padding
        rows = [row for index, row in enumerate(rows) if index % 4 < 3 or max(row["labels"]) >= 0]
    run, model, by_id = read_run(directory), family(), {row["id"]: row for row in rows}
    answered = [row for row in rows if max(row["labels"]) >= 0]
    assert len(run.rows) == len({row.id for row in run.rows}) == min(50, len(answered))
    for found in run.rows:
        row = by_id[found.id]
        losses = token_losses(model, row)
        np.testing.assert_allclose(found.losses, losses, rtol=1e-4)
        assert (found.loss, found.tokens) == (pytest.approx(np.nanmean(losses), rel=1e-5), np.isfinite(losses).sum())
        assert (found.source, found.text) == (row["source"], Letters().decode(row["input_ids"]))
    lengths, counts = [len(row["labels"]) for row in rows], run.counts
    assert (counts.rows, counts.tokens, counts.without_target) == (len(rows), sum(lengths), len(rows) - len(answered))
    assert counts.trained == sum(label >= 0 for row in rows for label in row["labels"])
    assert (counts.longest, counts.cut_off) == (12, lengths.count(12))


def callback(every=4, **options):
    return HStats([DataLoss(every_n_steps=every), SpikeAlerts(every_n_steps=3)], tokenizer=Letters(), **options)


@pytest.mark.parametrize("device", ["cpu", None], ids=["host", "the code of an accelerator"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_sources_rows_and_counts_under_accumulation(tmp_path, monkeypatch, layout, device):
    monkeypatch.setattr("lightning_hstats.functional.devices.HOST", device)
    monkeypatch.setattr("lightning_hstats.model.capture.backlog.MOST_PASSES", 5)
    rows, held_out = documents(96), documents(12, seed=1)
    batches = batched(rows, layout)
    fit(tmp_path, frozen(), batches, callback(), val=batched(held_out, layout), accumulate_grad_batches=2)
    check_sources(tmp_path, rows, 32, [3, 7, 11])
    check_sources(tmp_path, held_out, 12, [11], "val")
    check_rows_and_counts(tmp_path, rows, layout)
    run = read_run(tmp_path)
    assert run.counts.padding == sum(batch["input_ids"].numel() for batch in batches) - run.counts.tokens
    for found in run.rows:
        batch, index = batches[found.batch_idx], int(found.id[1:])
        assert (found.step, found.epoch, found.batch_idx, found.rank) == (index // 8, 0, index // 4, 0)
        assert batch["input_ids"][found.sample, found.position :][:4].tolist() == rows[index]["input_ids"][:4]
    assert scalars(tmp_path)["hstats_source/train/web/tokens"].keys() == {3, 7, 11}
    example = run.data[0].example
    assert (run.data[0].step, example.id) == (0, "d0")
    assert example.trained.tolist() == [label >= 0 for label in rows[0]["labels"]]


def test_each_step_has_its_sources_losses_as_signals(tmp_path):
    rows = documents(96, names=("a", "b", "b"))
    fit(tmp_path, frozen(), batched(rows, size=16), callback())
    table, model = read_run(tmp_path).to_pandas("signals"), family()
    for step in range(6):
        losses = [token_losses(model, row) for row in rows[16 * step : 16 * step + 16] if row["source"] == "b"]
        assert table["source_loss/b"][step] == pytest.approx(np.nanmean(np.concatenate(losses)), rel=1e-5)


def test_a_plain_loop_need_not_give_the_model_its_sources(tmp_path):
    rows, held_out, model = documents(48), documents(8, seed=1), family()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, [DataLoss(every_n_steps=3)], log_dir=tmp_path, tokenizer=Letters()):
        for index, batch in enumerate(batched(rows)):
            loss_of(model, batch).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for other in batched(held_out):
                loss_of(model.eval(), other)
    check_sources(tmp_path, rows, 24, [2, 5])
    check_sources(tmp_path, held_out, 8, [5], "val")
    check_rows_and_counts(tmp_path, rows)


def _train_a_share(directory, rows, layout, **options):
    batches = batched(rows, layout)[dist.get_rank() :: 3] if dist.is_initialized() else batched(rows, layout)
    saving = ModelCheckpoint(directory / "saved", "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(directory, frozen(), batches, callback(), saving, enable_checkpointing=True, **options)


@pytest.mark.parametrize("layout", ["right", "packed"])
def test_ranks_that_see_different_sources_in_different_orders(tmp_path, on_ranks, layout):
    rows = documents(96)
    for index, row in enumerate(rows):
        row["source"] = row["source"] if index % 4 else f"only on rank {index // 4 % 3}"
    on_ranks(_train_a_share, tmp_path, rows, layout, size=3, **ON_RANKS)
    check_sources(tmp_path, rows, 48, [3, 7])
    check_rows_and_counts(tmp_path, rows, layout)
    assert [row.rank for row in read_run(tmp_path).rows] == [
        int(row.id[1:]) // 4 % 3 for row in read_run(tmp_path).rows
    ]


def many_sources():
    rows = [row for row in documents(120) if max(row["labels"]) >= 0][:96]
    return [row | {"source": f"s{index * 37 % 96:02}"} for index, row in enumerate(rows)]


def check_the_first_64(directory, rows):
    first = sorted(range(96), key=lambda index: (index // 12, rows[index]["source"]))[:64]
    named = {rows[index]["source"] for index in first}
    check_sources(directory, rows, 48, [3, 7], named=lambda source: source if source in named else "other")


def test_sources_past_the_64th_are_other(tmp_path):
    _train_a_share(tmp_path, many_sources(), "right", accumulate_grad_batches=3)
    check_the_first_64(tmp_path, many_sources())


def test_ranks_give_names_to_the_same_64_sources_as_one_process(tmp_path, on_ranks):
    on_ranks(_train_a_share, tmp_path, many_sources(), "right", size=3, **ON_RANKS)
    check_the_first_64(tmp_path, many_sources())


def _two_epochs(directory, rows, **options):
    class Epochs(list):
        """Each epoch has other rows, so that a resume needs no state of the loader."""

        def __getitem__(self, index):
            return super().__getitem__(index + 3 * module.current_epoch)

        def __len__(self):
            return 3

    module, size = frozen(), 4 if dist.is_initialized() else 12
    batches = batched(rows, size=size)[dist.get_rank() :: 3] if dist.is_initialized() else batched(rows, size=size)
    saving = ModelCheckpoint(directory / "saved", "{epoch}", save_top_k=-1)
    fit(directory, module, Epochs(batches), callback(), saving, enable_checkpointing=True, max_epochs=2, **options)


def check_resumed(directory, rows):
    assert len(read_run(directory).starts) == 2
    check_sources(directory, rows, 48, [3, 5])
    check_rows_and_counts(directory, rows)


def test_a_resume_inside_a_window(tmp_path):
    rows = documents(72)
    _two_epochs(tmp_path, rows)
    before = [row.id for row in read_run(tmp_path).rows if row.step < 3]
    _two_epochs(tmp_path, rows, ckpt_path=tmp_path / "saved/epoch=0.ckpt")
    check_resumed(tmp_path, rows)
    assert set(before[:20]) <= {row.id for row in read_run(tmp_path).rows}


def test_a_resume_on_three_ranks(tmp_path, on_ranks):
    rows = documents(72)
    on_ranks(_two_epochs, tmp_path, rows, size=3, **ON_RANKS)
    on_ranks(_two_epochs, tmp_path, rows, size=3, ckpt_path=tmp_path / "saved/epoch=0.ckpt", **ON_RANKS)
    check_resumed(tmp_path, rows)


def hugging_face_settings(directory, **settings):
    from tests.huggingface.support import SETTINGS

    return SETTINGS | {"output_dir": str(directory), "learning_rate": 0.0, "gradient_accumulation_steps": 2} | settings


def _train_with_hugging_face(directory, rows):
    from transformers import Trainer, TrainingArguments

    from lightning_hstats.huggingface import HStatsCallback

    arguments = TrainingArguments(**hugging_face_settings(directory, remove_unused_columns=False))
    ours = HStatsCallback([DataLoss(every_n_steps=2)], tokenizer=Letters())

    def collate(rows):
        return {"domain" if name == "source" else name: value for name, value in padded(rows).items()}

    Trainer(family(), arguments, collate, rows, callbacks=[ours]).train()


@pytest.mark.slow
def test_the_hugging_face_trainer(tmp_path):
    _train_with_hugging_face(tmp_path, documents(48))
    check_sources(tmp_path, documents(48), 16, [1, 3, 5])
    check_rows_and_counts(tmp_path, documents(48))


def test_the_hugging_face_trainer_on_three_ranks(tmp_path, on_ranks):
    on_ranks(_train_with_hugging_face, tmp_path, documents(96), size=3)
    check_sources(tmp_path, documents(96), 48, [1, 3])
    check_rows_and_counts(tmp_path, documents(96))


@pytest.mark.slow
@pytest.mark.parametrize("padding_free", [False, True])
def test_the_recipe_for_sft_trainer(tmp_path, padding_free):
    from datasets import Dataset
    from trl import SFTConfig

    from tests.huggingface.test_trl import tokenizer

    page = (Path(__file__).parents[2] / "docs/data.md").read_text()
    (recipe,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "SFTTrainer" in code)
    rows = [row for row in documents(48) if max(row["labels"]) >= 0][:40]
    data = Dataset.from_list(rows)
    with patch.dict("os.environ"):
        settings = hugging_face_settings(tmp_path, bf16=False, padding_free=padding_free, max_length=None)
        model = family()
        model.config.use_cache = False
        exec(recipe, {"model": model, "args": SFTConfig(**settings), "data": data, "tokenizer": tokenizer()})
    check_sources(tmp_path, rows, 40, [4])


IDS = token_batches(1, rows=4, length=9)[0]


def sources_of(directory, batch, loss_fn=lambda model, batch: cross_entropy(model(IDS[:, :-1]), IDS[:, 1:]), **options):
    fit(directory, Lit(loss_fn=loss_fn), [batch], HStats([DataLoss()], **options))
    window = read_run(directory).data[-1]
    return dict(zip(window.sources, window.tokens.tolist(), strict=True))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"domain": torch.tensor([7, 2**40, 7, -1])}, {"7": 16, str(2**40): 8}),
        ({"channel": np.array(["a", "b", "a", "a"])}, {"a": 24, "b": 8}),
        ({"dataset": "all"}, {"all": 32}),
        ({"meta": {"source": (3, None, np.int64(3), "")}}, {"3": 16}),
        ({"source": ["other", "a\nb", "other", "other"]}, {"other": 24, "a\nb": 8}),
        ({"source": ["a", "b", "c", "d"], "target": ["A", "B", "C", "D"]}, {}),
        ({"source": ["a sentence with as many words as this is no name"] * 4}, {}),
        ({"source": [0, -1, 1, -1]}, {"0": 8, "1": 8}),
        ({"source": [Enum("Kind", "WEB CODE").WEB] * 4}, {"WEB": 32}),
        ({"source": ["Yes", "No", "a", "Thank you ."]}, {}),
        ({"source": np.array(["今天天气很好。"] * 4)}, {}),
        ({"source": ["Call Bob"] * 4, "summary": ["Bob"] * 4}, {}),
        ({"source": torch.rand(4), "domain": ["a"] * 4}, {"a": 32}),
    ],
)
def test_the_forms_that_a_field_takes(tmp_path, fields, expected):
    assert sources_of(tmp_path, {"input_ids": IDS, **fields}) == expected


def test_a_field_that_does_not_fit_the_rows_is_reported(tmp_path, caplog):
    assert sources_of(tmp_path, {"input_ids": IDS, "source": ["a", "b"]}) == {}
    assert "`source` does not hold one name or integer for each sample" in caplog.text


def test_a_field_that_has_held_sentences_stays_ignored(tmp_path):
    batches = [{"input_ids": IDS, "source": [text] * 4} for text in ("It is a sentence.", "Secret")]
    module = Lit(loss_fn=lambda model, batch: cross_entropy(model(IDS[:, :-1]), IDS[:, 1:]))
    fit(tmp_path, module, batches, HStats([DataLoss()]))
    assert read_run(tmp_path).data[-1].sources == ()


@pytest.mark.parametrize(
    ("given", "expected"),
    [(torch.tensor([-1, -(2**62), 0, 1]), [-1, -(2**62), 0, 1]), ([UUID(int=1)] * 4, [str(UUID(int=1))] * 4)],
)
def test_the_table_has_the_batchs_own_ids(tmp_path, given, expected):
    sources_of(tmp_path, {"input_ids": IDS, "index": given, "source": "a\udcff"})
    table = read_run(tmp_path).to_pandas("rows").sort_values("sample")
    assert (table["index"].tolist(), set(table["source"])) == (expected, {"a\\udcff"})


@pytest.mark.parametrize("kind", [dict, make_dataclass("Batch", ["ids", "source"])])
def test_a_plain_loop_that_has_looked_at_its_first_batch_before(tmp_path, kind):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    loader = (kind(ids=ids, source=[name] * 4) for ids, name in zip(token_batches(3), "abc", strict=True))
    example = kind(ids=token_batches(1)[0], source=["a"] * 4)  # noqa: F841
    with watch(model, [DataLoss()], log_dir=tmp_path):
        for batch in loader:
            ids = (batch["ids"] if kind is dict else batch.ids).clone()
            cross_entropy(model(ids[:, :-1]), ids[:, 1:]).backward(), optimizer.step(), optimizer.zero_grad()
    window = read_run(tmp_path).data[-1]
    assert (window.sources, window.tokens.tolist()) == (("a", "b", "c"), [48] * 3)


def test_a_step_that_cuts_its_batch_into_parts(tmp_path):
    def in_parts(model, batch):
        return sum(cross_entropy(model(part[:, :-1]), part[:, 1:]) for part in batch["input_ids"].split([3, 1]))

    assert sources_of(tmp_path, {"input_ids": IDS, "source": list("aabc")}, in_parts) == {"a": 16, "b": 8, "c": 8}


@pytest.mark.parametrize("convert", [torch.tensor, list, lambda table: [list(map(str, row)) for row in table]])
def test_sources_for_each_token(tmp_path, convert):
    table = [[0] * 3 + [1] * 5, [1] * 8, [2, 0] * 4, [0] * 8]

    def tokens(ids):
        return Tokens(ids[:, :-1], targets=ids[:, 1:], sources=convert(table))

    assert sources_of(tmp_path, IDS, batch_fn=tokens) == {str(k): n for k, n in Counter(np.ravel(table)).items()}
    losses = F.cross_entropy(GPT()(IDS[:, :-1]).transpose(1, 2), IDS[:, 1:], reduction="none").detach()
    expected = [float(losses[torch.tensor(table) == source].mean()) for source in range(3)]
    np.testing.assert_allclose(read_run(tmp_path).data[-1].losses, expected, rtol=1e-5)


def test_sources_of_a_wrong_shape_are_refused_at_the_start(tmp_path):
    with pytest.raises(
        SetupError, match=r"`Tokens\.sources` must hold a name or an integer for each of the 4 sequences"
    ):
        sources_of(tmp_path, IDS, batch_fn=lambda ids: Tokens(ids[:, :-1], targets=ids[:, 1:], sources=["a", "b"]))


def test_a_long_row_keeps_its_start_and_its_end(tmp_path):
    (ids,) = token_batches(1, rows=2, length=601)
    fit(tmp_path, Lit(GPT(layers=1, length=600)), [ids], HStats([DataLoss()], tokenizer=Letters()))
    for row in read_run(tmp_path).rows:
        text = ids[row.sample].tolist()
        assert row.text == Letters().decode(text[:257]) + GAP + Letters().decode(text[-257:])
        assert (row.tokens, len(row.words), len(row.losses)) == (600, 515, 515)


def prose(steps, seed=0):
    """Batches of 8 rows of English, a byte to a token. The last two rows are of a source of their own."""
    from pydoc_data.topics import topics

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    starts = torch.randint(len(text) - 33, (steps, 8, 1), generator=torch.Generator().manual_seed(seed))
    return [{"text": rows, "source": ["books"] * 6 + ["web"] * 2} for rows in text[starts + torch.arange(33)]]


def learn(directory, batches, *monitors):
    def loss_fn(model, batch):
        return cross_entropy(model(batch["text"][:, :-1]), batch["text"][:, 1:])

    module = Lit(GPT(layers=1, words=256), loss_fn, optimizer=torch.optim.Adam)
    fit(directory, module, batches, HStats([DataLoss(), *monitors]))
    return read_run(directory)


def noise(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(shape[0]))


@pytest.mark.slow
def test_three_random_rows_among_1600_come_first_and_the_first_steps_do_not_fill_the_list(tmp_path):
    batches, planted = prose(200), [(41, 0), (99, 7), (170, 3)]
    for (step, sample), row in zip(planted, noise(3, 33), strict=True):
        batches[step]["text"][sample] = row
    run = learn(tmp_path, batches, PositionLoss())
    table = run.to_pandas("rows")
    assert sorted(zip(table["step"][:3], table["sample"][:3], strict=True)) == planted
    assert {"step", "epoch", "batch_idx", "sample", "rank", "source", "loss", "tokens", "text"} <= set(table)
    assert (table["step"] < 10).sum() <= 10
    assert sum(len(window.rows) for window in run.data) < 3 * 50


def test_short_rows_do_not_win_by_noise(tmp_path):
    rows = [{"input_ids": ids.tolist(), "source": "a", "id": i} for i, ids in enumerate(torch.cat(token_batches(40)))]
    for row in rows:
        row["labels"] = [-100] * (12 if row["id"] % 2 else 1) + row["input_ids"][12 if row["id"] % 2 else 1 :]
    model = family()
    worst = rows[50]["input_ids"]
    for place in range(1, 13):  # each token is a rather unlikely one
        worst[place] = int(model(torch.tensor([worst[:place]])).logits[0, -1].argsort()[3])
    rows[50]["labels"] = [-100, *worst[1:]]
    fit(tmp_path, frozen(), batched(rows), callback(every=50))
    first, *others = read_run(tmp_path).rows
    assert first.id == 50
    assert any(row.loss > first.loss for row in others)


def test_a_row_that_comes_in_every_epoch_is_listed_once(tmp_path):
    fit(tmp_path, frozen(), batched(documents(16)), callback(), max_epochs=5)
    assert sorted(row.id for row in read_run(tmp_path).rows) == sorted(f"d{i}" for i in range(16) if i != 5)


@pytest.mark.slow
def test_one_source_that_turns_into_noise_raises_one_alert(tmp_path):
    batches = prose(150)
    for batch, rows in zip(batches[120:123], noise(3, 2, 33), strict=False):
        batch["text"][6:] = rows
    run = learn(tmp_path, batches, SpikeAlerts())
    (alert,) = run.alerts
    assert (alert.step, alert.source, alert.cause, alert.ended) == (120, "web", "data", "passed")
    assert alert.sample in (6, 7)
    assert json.loads((tmp_path / "alerts.jsonl").read_text().splitlines()[0])["source"] == "web"
    (saved,) = json.loads(Path(alert.batch_file).read_text())["batches"]
    assert (saved["sources"], saved["labels"]) == (batches[120]["source"], batches[120]["text"][:, 1:].tolist())
    assert [(each.step, each.source) for each in SpikeAlerts().replay(run)] == [(120, "web")]
    assert alert.signal == "source_loss/web"
    assert [SpikeAlerts(ignore=name).replay(run) for name in ("source_loss", "source_loss/web")] == [[], []]


@pytest.mark.pretrained
def test_a_pretrained_model_finds_answers_that_are_swapped():
    from benchmarks.worst_rows import SWAPPED, places_of_swapped, repeating

    assert sum(place <= SWAPPED for place in places_of_swapped(repeating)) >= 10


def test_an_evaluation_that_raised_leaves_nothing_to_the_next(tmp_path):
    model = family()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    trained, lost, counted = (padded(documents(4, seed, (name, name))) for seed, name in enumerate(("a", "lost", "b")))

    def run(recorder, batch):
        recorder.start_batch(batch)
        return model(**{name: batch[name] for name in MODEL_FIELDS}).loss

    def evaluate(recorder, batches, error=None):
        with recorder.evaluation(), torch.no_grad():
            for batch in batches:
                run(recorder, batch), recorder.end_batch()
            if error:
                raise error

    with Recorder(model, [DataLoss(), PositionLoss()], log_dir=tmp_path) as recorder:
        for batches, error in (([lost], None), ([lost, counted], KeyError()), ([counted], None)):
            (loss := run(recorder, trained)).backward()
            recorder.before_update(optimizer), recorder.end_batch(loss)
            with suppress(KeyError):
                evaluate(recorder, batches, error)
    logged, targets = read_run(tmp_path), int((counted["labels"][:, 1:] >= 0).sum())
    last = [each for each in logged.data if each.split == "val"][-1]
    assert (last.sources, last.tokens.tolist()) == (("b",), [targets])
    assert [each for each in logged.losses if each.split == "val"][-1].counts.sum() == targets
