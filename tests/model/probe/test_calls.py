"""The probe makes no call whose arguments contradict each other."""

import numpy as np
import pytest
import torch

from lightning_hstats import HStats, SetupError, read_run
from tests.support import families, reference
from tests.support.checks import readouts, train_both
from tests.support.families import dict_batches, family
from tests.support.models import GPT, WORDS, Lit, cross_entropy, token_batches
from tests.support.runs import fit, monitors

LONG = token_batches(2, length=201)

#: An extra argument of the model for some ids, and whether it fits them.
EXTRAS = {
    "offsets": (lambda ids: torch.tensor([0, 50, ids.numel()]), lambda ids, extra: extra[-1] == ids.numel()),
    "a length": (lambda ids: ids.shape[1], lambda ids, extra: extra == ids.shape[1]),
    "lengths as a list": (lambda ids: [ids.shape[1]] * len(ids), lambda ids, extra: sum(extra) == ids.numel()),
    "lengths by row": (
        lambda ids: torch.full((len(ids),), ids.shape[1]),
        lambda ids, extra: extra.sum() == ids.numel(),
    ),
    "indices by token": (lambda ids: ids * 0 + ids.shape[1] - 1, lambda ids, extra: extra.max() < ids.shape[1]),
    "an object": (lambda ids: range(ids.shape[1]), lambda ids, extra: len(extra) == ids.shape[1]),
    "weights by token": (lambda ids: ids.float(), lambda ids, extra: extra.shape == ids.shape),
}


def recording(name, calls, soft_cap=False):
    make, fits = EXTRAS[name]

    class Recording(GPT):
        def forward(self, ids, extra):
            calls.append(bool(fits(ids, extra)))
            return super().forward(ids).tanh() * 3 if soft_cap else super().forward(ids)

    return Lit(Recording(), lambda model, b: cross_entropy(model(b[:, :-1], make(b[:, :-1])), b[:, 1:]))


@pytest.mark.slow
@pytest.mark.parametrize("soft_cap", [False, True], ids=["plain", "soft-capped"])
@pytest.mark.parametrize("name", EXTRAS)
def test_every_call_is_consistent_and_the_snapshots_are_right(tmp_path, name, soft_cap):
    calls = []
    callback, options = HStats(monitors(1)[::2]), {"val": LONG[:1], "num_sanity_val_steps": 1}
    module = train_both(tmp_path, lambda: recording(name, calls, soft_cap), LONG, callback, **options)
    assert len(calls) > 10
    assert all(calls)
    run, logits = read_run(tmp_path), reference.gpt_readouts(_plain(module.model), LONG[0][:2, :128])
    reference.check_jsd(run.jsd[-1], np.tanh(logits) * 3 if soft_cap else logits, atol=1e-4)
    assert run.jumps[-1].distance["step"].count.tolist() == [256] * 3


def _plain(model):
    plain = GPT()
    plain.load_state_dict(model.state_dict())
    return plain


def flattened():
    from transformers import DataCollatorWithFlattening

    rows = [{"input_ids": ids[0].tolist()} for n in (150, 60, 90) for ids in token_batches(1, length=n, seed=n)]
    return DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows) | {"use_cache": False}


@pytest.mark.parametrize("given", [False, True], ids=["default probe", "given probe"])
def test_flash_attentions_offsets_always_match_the_tokens(tmp_path, given):
    module, sent, batch = Lit(family()), [], flattened()
    handle = module.model.register_forward_pre_hook(
        lambda _m, _a, kwargs: sent.append((kwargs["input_ids"].numel(), int(kwargs["cu_seq_lens_q"][-1]))),
        with_kwargs=True,
    )
    fit(tmp_path, module, [batch] * 2, HStats(monitors(1), probe=batch if given else None))
    handle.remove()
    assert set(sent) == ({(300, 300)} if given else {(300, 300), (128, 128)})
    snapshot = read_run(tmp_path).jsd[-1]
    expected = reference.layer_jsd(readouts(*families.parts(module.model), batch["input_ids"][:, :128]))
    np.testing.assert_allclose(snapshot.jsd[:, :128], expected, atol=1e-4)
    assert len(snapshot.depth) == (300 if given else 128)


@pytest.mark.parametrize("documents", [4, 30])
def test_a_packed_call_is_cut_to_the_probes_tokens_however_long_it_is(tmp_path, documents):
    from transformers import DataCollatorWithFlattening

    rows = [{"input_ids": ids.tolist()} for ids in token_batches(1, rows=documents, length=50)[0]]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows) | {"use_cache": False}
    module, sent = Lit(family()), set()

    def note(model, _args, kwargs):
        if not model.training:
            lengths = (kwargs[name].shape[1] for name in ("input_ids", "labels", "position_ids", "seq_idx"))
            sent.add((*set(lengths), *kwargs["cu_seq_lens_k"].tolist(), int(kwargs["max_length_q"])))

    handle = module.model.register_forward_pre_hook(note, with_kwargs=True)
    fit(tmp_path, module, [batch] * 2, HStats(monitors(1)))
    handle.remove()
    assert sent == {(128, 0, 50, 100, 128, 50)}
    third = readouts(*families.parts(module.model), batch["input_ids"][:, 100:128])
    np.testing.assert_allclose(read_run(tmp_path).jsd[-1].jsd[:, 100:], reference.layer_jsd(third), atol=1e-4)


def test_logits_to_keep_as_indices_stay_inside_the_row(tmp_path):
    keep, lengths = torch.tensor([3, 150, 199]), []

    def loss(model, batch):
        return cross_entropy(model(input_ids=batch[:, :-1], logits_to_keep=keep).logits, batch[:, 1:][:, keep])

    module = Lit(family(), loss)
    module.model.model.register_forward_hook(lambda _m, _a, output: lengths.append(output[0].shape[1]))
    fit(tmp_path, module, LONG, HStats(monitors(1)))
    assert set(lengths) == {200}
    reference.check_jsd(read_run(tmp_path).jsd[-1], readouts(*families.parts(module.model), LONG[0][:2, :128]), 1e-4)


def test_a_repeated_call_is_kept_across_a_resume(tmp_path):
    first = fit(tmp_path / "first", recording("offsets", []), LONG, HStats(), enable_checkpointing=True)
    options = {"ckpt_path": first.checkpoint_callback.best_model_path, "max_epochs": 2}
    fit(tmp_path / "second", recording("offsets", []), token_batches(2, length=30, seed=3), HStats(), **options)
    assert read_run(tmp_path / "second").jsd[-1].token_ids.tolist() == LONG[0][:2, :128].flatten().tolist()


IDS = dict_batches(1)[0]["input_ids"]


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        ({"input_ids": IDS[0]}, r"two dimensions.*input_ids \[13\]"),
        (IDS[None], r"two dimensions.*\[1, 4, 13\]"),
        ({"input_ids": IDS.float()}, "integer ids.*float32"),
        ({"input_ids": IDS + WORDS}, "outside the model's vocabulary of 50"),
        ({"input_ids": -IDS}, "id -4.*outside the model's vocabulary"),
        ({"input_ids": IDS[:0]}, "has no tokens"),
        ({"input_ids": IDS, "labels": IDS + WORDS}, "in `labels`, but the model accepts at most 49"),
        ({"input_ids": IDS, "labels": IDS[:, :5]}, r"`labels` has shape \[4, 5\], but the ids have shape \[4, 13\]"),
        ({"input_ids": IDS.repeat(1, 3)}, "sequences of 39 tokens, but the model has 32 positions"),
        ("some text", "needs a tokenizer"),
    ],
)
def test_a_users_probe_is_checked_before_any_pass(tmp_path, probe, message):
    module, modes = Lit(family("gpt2", n_positions=32)), []
    module.model.register_forward_pre_hook(lambda model, _: modes.append(model.training))
    with pytest.raises(SetupError, match=message):
        fit(tmp_path, module, dict_batches(2), HStats(probe=probe))
    assert modes == [True]


def test_a_probe_that_cannot_fill_an_argument_is_refused_with_advice_that_works(tmp_path):
    with pytest.raises(SetupError, match=r"argument `extra`.*`forward_fn`"):
        fit(tmp_path / "refused", recording("offsets", []), LONG, HStats(probe=LONG[0][:1, :9]))

    def forward(module, tokens):
        return module.model(tokens.ids, EXTRAS["offsets"][0](tokens.ids))

    fit(tmp_path / "run", module := recording("offsets", []), LONG, HStats(probe=LONG[0][:1, :9], forward_fn=forward))
    reference.check_jsd(
        read_run(tmp_path / "run").jsd[-1], reference.gpt_readouts(_plain(module.model), LONG[0][:1, :8])
    )


def test_a_probe_may_be_text(tmp_path):
    class Tokenizer:
        def encode(self, text):
            return [ord(char) - 96 for char in text]

        def decode(self, ids):
            return "".join(chr(token + 96) for token in ids)

    fit(tmp_path, module := Lit(), token_batches(2), HStats(probe=["hello", "you"], tokenizer=Tokenizer()))
    snapshot = read_run(tmp_path).jsd[-1]
    assert "".join(snapshot.text) == "helloyou"
    rows = [reference.gpt_readouts(module.model, torch.tensor([Tokenizer().encode(text)])) for text in ("hello", "you")]
    reference.check_jsd(snapshot, np.concatenate(rows, 1))
