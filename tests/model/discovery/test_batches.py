"""However documents are laid out in a batch, they give the statistics of the documents alone."""

import re

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.utils.rnn import pad_sequence

from lightning_hstats import HStats, HStatsWarning, JumpNorms, SetupError, Tokens, read_run
from tests.support import families, reference
from tests.support.checks import BOUNDARIES, of_documents, train_both
from tests.support.families import family
from tests.support.models import GPT, Lit, cross_entropy, token_batches
from tests.support.runs import assert_same_scalars, fit, monitors

END = 49
DOCUMENTS = [
    torch.cat([ids[0, :length], torch.tensor([END])])
    for ids, length in zip(token_batches(4, words=END), (12, 5, 9, 8), strict=True)
]


def padded(rows, value, side="right"):
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def with_mask(pad, side):
    mask = padded(map(torch.ones_like, DOCUMENTS), 0, side)
    return {
        "input_ids": padded(DOCUMENTS, pad, side),
        "attention_mask": mask,
        "labels": padded(DOCUMENTS, -100, side),
        "position_ids": (mask.cumsum(1) - 1).clamp_min(0),
    }


def packed():
    rows = [DOCUMENTS[:2], DOCUMENTS[2:]]
    ids = torch.stack([torch.cat(row) for row in rows])
    positions = torch.stack([torch.cat([torch.arange(len(ids)) for ids in row]) for row in rows])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.clone(), "use_cache": False}


def check(directory, expected):
    run = read_run(directory)
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)
    return run


LAYOUTS = {
    "right": with_mask(0, "right"),
    "left": with_mask(0, "left"),
    "right, with the end-of-text id": with_mask(END, "right"),
    "left, with the end-of-text id": with_mask(END, "left"),
    "labels on the padding": with_mask(0, "right") | {"labels": padded(DOCUMENTS, 0)},
    "no mask": {"input_ids": padded(DOCUMENTS, END), "labels": padded(DOCUMENTS, -100)},
    "packed": packed(),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_padded_and_packed_documents_count_as_the_documents_alone(tmp_path, layout):
    train_both(tmp_path, lambda: Lit(family()), [LAYOUTS[layout]] * 2)
    run = check(tmp_path, of_documents(*families.parts(family()), [(ids, ids[1:]) for ids in DOCUMENTS]))
    assert run.jsd[0].token_ids.tolist() == torch.cat(DOCUMENTS).tolist()


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_an_accelerators_segments_respect_padding_and_documents_too(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("lightning_hstats.functional.devices.HOST", None)
    fit(tmp_path, Lit(family()), [LAYOUTS[layout]], HStats(monitors(1)))
    check(tmp_path, of_documents(*families.parts(family()), [(ids, ids[1:]) for ids in DOCUMENTS]))


def test_pad_id_marks_padding_where_nothing_else_does(tmp_path):
    train_both(tmp_path, Lit, [padded(DOCUMENTS, 0)] * 2, HStats(monitors(1), pad_id=0))
    model = GPT()
    check(tmp_path, of_documents(model.blocks, model, [(ids[:12], ids[1:]) for ids in DOCUMENTS]))


@pytest.mark.parametrize("splits", [True, False])
def test_an_end_of_text_token_splits_documents_only_as_document_end_id(tmp_path, splits):
    batch, model = packed()["input_ids"], GPT()
    train_both(tmp_path, Lit, [batch] * 2, HStats(monitors(1), document_end_id=END if splits else None))
    logits, states = reference.block_outputs(model.blocks, lambda: model(batch[:, :-1]))
    expected = reference.Reference(BOUNDARIES)
    for row, first in enumerate(DOCUMENTS[::2]):
        for start, stop in ((0, len(first)), (len(first), None)) if splits else ((0, None),):
            span = slice(start, stop)
            expected.add(batch[row, :-1][span], states[:, row, span], logits[row, span], batch[row, span][1:])
    check(tmp_path, expected)


CHAT_LABELS = [torch.cat([torch.full((3,), -100), ids[3:]]) for ids in DOCUMENTS]
CHATS = with_mask(0, "right") | {"labels": padded(CHAT_LABELS, -100)}


def of_chats(blocks, forward):
    return of_documents(blocks, forward, [(ids, each[1:]) for ids, each in zip(DOCUMENTS, CHAT_LABELS, strict=True)])


def test_an_ignored_prompt_is_context_but_has_no_loss(tmp_path):
    module = train_both(tmp_path, lambda: Lit(family()), [CHATS] * 2)
    run = check(tmp_path, of_chats(*families.parts(family())))
    assert run.losses[0].positions[0] == 3
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)
    snapshot = run.jsd[0]
    supervised = torch.cat([(targets.roll(-1) >= 0) for targets in CHAT_LABELS]).numpy()
    assert snapshot.supervised_settling_depth == pytest.approx(snapshot.depth[supervised].mean() / 3)


def test_lengths_may_change_from_step_to_step(tmp_path):
    batches = [token_batches(1, rows=rows, length=length)[0] for rows, length in ((2, 5), (1, 40), (3, 2), (4, 17))]
    train_both(tmp_path, lambda: Lit(lr=0), batches, HStats(monitors(4)))
    check(tmp_path, reference.of_gpt(GPT(), batches))


def test_unusual_keys_are_read_from_the_models_own_call(tmp_path):
    def loss(model, batch):
        text = batch["sample"]
        return model(text["tok"], attention_mask=text["keep"], labels=batch["gold"]).loss

    usual = with_mask(0, "right")
    batch = {"id": torch.arange(4), "sample": {"keep": usual["attention_mask"], "tok": usual["input_ids"]}}
    train_both(tmp_path, lambda: Lit(family(), loss), [batch | {"gold": usual["labels"], "note": ["a"] * 4}] * 2)
    check(tmp_path, of_documents(*families.parts(family()), [(ids, ids[1:]) for ids in DOCUMENTS]))


def unrelated_targets():
    batches = list(zip(token_batches(2), token_batches(2, seed=1), strict=True))
    return batches, GPT()


def test_without_known_targets_there_is_no_loss_curve_and_a_line_says_so(tmp_path):
    batches, _ = unrelated_targets()
    with pytest.warns(HStatsWarning, match="PositionLoss is disabled: .*no loss curve.*batch_fn"):
        fit(tmp_path, Lit(), batches, HStats())
    run = read_run(tmp_path)
    assert not run.losses
    assert run.jumps[0].norm.count.tolist() == [2 * 4 * 13] * 3
    with pytest.raises(SetupError, match=r"PositionLoss cannot run.*batch_fn"):
        fit(tmp_path / "listed", Lit(), batches, HStats(monitors()))


def test_batch_fn_names_the_targets(tmp_path):
    batches, model = unrelated_targets()
    callback = HStats(monitors(1), batch_fn=lambda batch: Tokens(batch[0], targets=batch[1]))
    train_both(tmp_path, Lit, batches, callback)
    check(tmp_path, of_documents(model.blocks, model, zip(*batches[0], strict=True)))


def test_a_step_that_slices_the_logits_instead_of_the_ids(tmp_path):
    def make():
        return Lit(GPT(), lambda model, batch: cross_entropy(model(batch)[:, :-1], batch[:, 1:]))

    batches, model = token_batches(2), GPT()
    module = train_both(tmp_path, make, batches)
    run = check(tmp_path, of_documents(model.blocks, model, [(row, row[1:]) for row in batches[0]]))
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)


def test_a_loss_mask_that_cannot_be_seen_is_pointed_out(tmp_path, caplog):
    module = Lit(GPT(), lambda model, batch: cross_entropy(model(batch[:, :-1])[:, -1:], batch[:, -1:]))
    fit(tmp_path, module, token_batches(1), HStats())
    assert "If the step uses other targets, pass `batch_fn`" in caplog.text


def test_an_ignored_id_is_pointed_out_once_the_model_has_learnt(tmp_path, caplog):
    def loss(model, batch):
        return torch.nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:], ignore_index=0)

    module = Lit(GPT(), loss, lr=0.3)
    for parameter in module.model.head.parameters():
        torch.nn.init.zeros_(parameter)
    fit(tmp_path, module, [padded(DOCUMENTS, 0)] * 20, HStats(monitors(5)))
    assert re.findall(r"at step (\d+), a batch's mean cross-entropy", caplog.text) == ["4"]


def in_pieces(*pieces):
    def loss(model, batch):
        return sum(cross_entropy(model(batch["input_ids"][at])[:, :-1], batch["labels"][at][:, 1:]) for at in pieces)

    return Lit(GPT(), loss)


@pytest.mark.parametrize("pieces", [[np.s_[:, :13]], [np.s_[:2], np.s_[2:]], [np.s_[:1, :13], np.s_[1:, :10]]])
def test_labels_and_mask_are_cut_as_the_step_cuts_the_ids(tmp_path, pieces):
    wide = {name: torch.nn.functional.pad(t, (0, 5), value=-100 * (name == "labels")) for name, t in CHATS.items()}
    train_both(tmp_path, lambda: in_pieces(*pieces), [wide] * 2)
    model = GPT()
    check(tmp_path, of_chats(model.blocks, model))


def test_labels_of_copied_rows_are_not_replaced_by_the_next_ids(tmp_path):
    with pytest.warns(HStatsWarning, match="no loss curve: `batch.labels` looks like labels"):
        fit(tmp_path, in_pieces([0, 2], [1, 3]), [CHATS], HStats())
    assert not read_run(tmp_path).losses


@pytest.mark.parametrize(("pieces", "told"), [(([0, 2], [1, 3]), True), ((np.s_[:2], np.s_[2:]), False)])
def test_a_mask_that_cannot_be_used_is_pointed_out(tmp_path, caplog, pieces, told):
    fit(tmp_path, in_pieces(*pieces), [LAYOUTS["labels on the padding"]], HStats([JumpNorms()]))
    assert ("`attention_mask` could not be matched with the ids" in caplog.text) == told


def test_a_loader_may_reuse_its_buffer(tmp_path):
    overwrite = LambdaCallback(on_train_batch_end=lambda _trainer, _module, _outputs, batch, _index: batch.fill_(-1))
    fit(tmp_path, Lit(lr=0), token_batches(4), HStats(monitors(4)), overwrite)
    check(tmp_path, reference.of_gpt(GPT(), token_batches(4)))


def test_a_probe_from_a_reused_validation_buffer_keeps_its_tokens(tmp_path):
    module, val = Lit(), token_batches(2, seed=1)
    expected = val[0][:, :-1].clone()
    overwrite = LambdaCallback(on_validation_batch_end=lambda _trainer, _module, _outputs, batch, _i: batch.fill_(1))
    fit(tmp_path, module, token_batches(2), HStats(), overwrite, val=val, num_sanity_val_steps=2)
    _, snapshot = read_run(tmp_path).jsd
    assert snapshot.token_ids.tolist() == expected.flatten().tolist()
    reference.check_jsd(snapshot, reference.gpt_readouts(module.model, expected))


def on_embeddings(model, batch):
    embeddings = model.get_input_embeddings()(batch["input_ids"])
    return model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss


def test_a_call_on_embeddings_is_read_but_not_repeated(tmp_path):
    with pytest.warns(HStatsWarning, match="Pass `forward_fn"):
        fit(tmp_path, Lit(family(), on_embeddings, lr=0), [CHATS], HStats())
    of_chats(*families.parts(family())).check_loss(read_run(tmp_path).losses[0], rtol=1e-4)


def test_with_forward_fn_a_call_on_embeddings_gives_what_ids_give(tmp_path):
    callback = HStats(monitors(), forward_fn=lambda module, t: module.model(t.ids, attention_mask=t.mask).logits)
    fit(tmp_path / "embeddings", Lit(family(), on_embeddings), [CHATS] * 4, callback)
    fit(tmp_path / "ids", Lit(family()), [CHATS] * 4, HStats(monitors()))
    assert_same_scalars(tmp_path / "embeddings", tmp_path / "ids")


@pytest.mark.parametrize("form", ["labels", "pair", "bare"])
def test_a_packed_row_keeps_a_last_token_that_is_also_the_pad_id(tmp_path, form):
    ids = packed()["input_ids"]
    batch = {
        "labels": {"input_ids": ids, "labels": ids.clone()},
        "pair": (ids[:, :-1], ids[:, 1:].clone()),
        "bare": ids,
    }
    module = Lit(family()) if form == "labels" else Lit()
    fit(tmp_path, module, [batch[form]], HStats(monitors(1), pad_id=END))
    run = read_run(tmp_path)
    assert run.jumps[0].norm.count[0] == ids.numel() - 2 * (form != "labels")
    assert run.losses[0].counts.sum() == ids.numel() - 2
    assert run.losses[0].mean == pytest.approx(float(module.losses[0]), rel=1e-5)


def test_a_supervised_end_of_text_token_before_the_padding_is_kept(tmp_path):
    fit(tmp_path, Lit(family()), [LAYOUTS["no mask"]], HStats(monitors(1), pad_id=END))
    check(tmp_path, of_documents(*families.parts(family()), [(ids, ids[1:]) for ids in DOCUMENTS]))


class Bytes:
    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


def test_characters_that_span_several_tokens_are_stored_whole(tmp_path):
    text = "我们 für 😀."
    batch = torch.tensor([[0x80, *text.encode(), 0xE6, 1]])
    fit(tmp_path, Lit(GPT(words=256)), [batch], HStats(tokenizer=Bytes()))
    stored = read_run(tmp_path).jsd[0].text
    assert "".join(stored) == f"<128>{text}<230>"
    assert stored[1:7] == ("", "", "我", "", "", "们")
