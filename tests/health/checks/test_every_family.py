"""The checks on every causal family in `transformers` that can be built small, each finding against brute force."""

from contextlib import suppress

import pytest
import torch

from benchmarks.checks.parts import loop
from lightning_hstats import SetupError, read_run

IDS = torch.randint(5, 100, (2, 24), generator=torch.Generator().manual_seed(0))
PLACES = torch.arange(24).expand(2, -1)
#: Row 0 holds two documents, or starts with padding.
BATCHES = {
    "document_leak": {"position_ids": torch.stack([PLACES[0] % 12, PLACES[1]])},
    "padding_leak": {"attention_mask": (torch.tensor([[6], [0]]) <= PLACES).long()},
}


def batch_for(check):
    mask = BATCHES[check].get("attention_mask", torch.ones_like(IDS))
    return BATCHES[check] | {"input_ids": IDS * mask, "labels": IDS.masked_fill(mask == 0, -100)}


def moves(model, batch, changed, watched):
    """Whether some other token at any one of row 0's `changed` places moves its `watched` logits."""

    def logits(ids):
        torch.manual_seed(0)
        with torch.no_grad():
            return model(**batch | {"input_ids": ids}).logits[0, -24:][watched]

    before = logits(batch["input_ids"])
    for place in changed:
        ids = batch["input_ids"].clone()
        ids[0, place] = 5 + (ids[0, place] + 7) % 95
        if (logits(ids) - before).abs().max() > 1e-6 * before.std():
            return True
    return False


def decodes_otherwise(model):
    """Whether the logits of `generate` differ from those of one pass over what it has generated."""
    settings = {
        "max_new_tokens": 5,
        "do_sample": False,
        "use_cache": True,
        "eos_token_id": -1,
        "suppress_tokens": [0, 1],
    }
    made = model.eval().generate(IDS[:1, :8], **settings, output_logits=True, return_dict_in_generate=True)
    whole = model(made.sequences[:, :-1], use_cache=False).logits[0, 7:]
    return (torch.cat(made.logits) - whole).abs().max() > 1e-4 * whole.std()


def is_confirmed(finding, model, batch):
    if finding.check == "cache_mismatch":
        return decodes_otherwise(model)
    if finding.check == "random_in_eval":
        return not torch.equal(model.eval()(**batch).logits, model(**batch).logits)
    if finding.check == "rows_mix":
        flipped = {name: each.flip(0) for name, each in batch.items()}
        other = batch | {"input_ids": batch["input_ids"].index_fill(0, torch.tensor([0]), 7)}
        base, *variants = (model.eval()(**each).logits for each in (batch, flipped, other))
        return max((base[1] - each).abs().max() for each in (variants[0][0], variants[1][1])) > 1e-5 * base.std()
    if finding.check == "future_leak":
        return any(moves(model, batch, [place], slice(6, place)) for place in range(7, 24))
    if finding.check == "document_leak":
        return moves(model, batch, range(12), slice(12, None))
    if finding.check == "padding_leak":
        return moves(model, batch, range(6), slice(6, None))
    output = model(**batch)  # a few families expect their labels shifted already
    same = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), batch["labels"].flatten())
    return finding.check == "labels_not_shifted" and torch.allclose(output.loss, same)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.filterwarnings("ignore")
def test_every_finding_on_a_family_is_true(tmp_path):
    from tests.support.every_family import CLASSES, tiny

    runs, found, false, raised = 0, {}, {}, {}
    for name in (name for kind, name in CLASSES if kind == "causal"):
        for fill in (False, True):
            try:
                model = tiny("causal", name, fill)
                model(**batch_for("padding_leak")).loss.backward()
                break
            except Exception:
                model = None
        for check in BATCHES if model is not None else ():
            folder, batch = tmp_path / name / check, batch_for(check)
            try:
                model(**batch)
            except Exception:
                continue  # it takes no positions
            try:
                model.zero_grad()
                is_deep = check == "padding_leak"  # the last run, which also has activation checkpointing
                if is_deep and model.supports_gradient_checkpointing:
                    with suppress(ValueError):
                        model.gradient_checkpointing_enable()
                optimizer = torch.optim.SGD(model.parameters(), 1e-3)
                loop(folder, model, [batch] * (1 + is_deep), optimizer=optimizer, deep=is_deep)
            except SetupError:
                continue
            run, runs = read_run(folder), runs + 1
            raised |= {(name, each): why for each, why in run.checks.not_made.items() if "raised" in why}
            for finding in run.findings:
                found.setdefault(finding.check, set()).add(name)
                if not is_confirmed(finding, model, batch):
                    false[name, finding.check] = str(finding)
    print(runs, "runs;", {check: (len(names), sorted(names)[:8]) for check, names in found.items()}, raised)
    assert runs > 250
    assert false == {}
    assert len(raised) < 0.02 * runs
