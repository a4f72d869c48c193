"""Checks the standard errors of the loss curve: how often two of them cover the value of all documents.

distilgpt2, which is downloaded, scores documents of prose and code once. Samples are then drawn with replacement.
"""

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.alerts.models import PRETRAINED, token_ids
from lightning_hstats.functional.power_law import NoFit, fit_power_law
from lightning_hstats.metrics import LossByPosition
from lightning_hstats.records.loss import band_of

DOCUMENTS, LENGTH, SAMPLES = 200, 128, 1000


@torch.no_grad()
def score_documents():
    """Return ``[DOCUMENTS, LENGTH]`` losses."""
    model, losses = AutoModelForCausalLM.from_pretrained(PRETRAINED), []
    for name in ("prose", "code"):
        text = token_ids(name, "distilgpt2")
        for start in np.linspace(0, len(text) - LENGTH - 1, DOCUMENTS // 2).astype(int):
            ids = text[start : start + LENGTH + 1]
            losses.append(F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none"))
    return torch.stack(losses)


def curve_of(losses):
    """Each row gets targets of its own, so that a document that was drawn twice counts as two."""
    metric, position = LossByPosition(), torch.arange(LENGTH).expand_as(losses)
    metric.add(losses, torch.zeros_like(losses), torch.randint(50_000, losses.shape), position, length=LENGTH)
    return metric.curve(0, "val")


def coverage(losses, size):
    """Return the share of samples that cover, by document and as independent predictions."""
    whole, hits = curve_of(losses), {}
    last = band_of(whole.positions) == band_of(whole.positions[-2])
    for _ in range(SAMPLES):
        curve = curve_of(losses[torch.randint(len(losses), (size,))])
        spread, score = curve.token_spread, curve.in_context_error
        dot = curve.errors.bands[-2], spread / np.sqrt(curve.counts[last].sum())
        cases = {
            "mean": (curve.mean - whole.mean, curve.mean_error, spread / np.sqrt(curve.counts.sum())),
            "a late dot": ((curve.loss - whole.loss)[last].mean(), *dot),
            "in-context score": (curve.in_context - whole.in_context, score, score),
        }
        try:
            independent = fit_power_law(curve.positions, curve.loss, curve.counts)
        except NoFit:
            independent = None
        for name in ("floor", "scale", "alpha") if curve.fit and independent else ():
            errors = (getattr(fit, f"{name}_error") for fit in (curve.fit, independent))
            cases[name] = (getattr(curve.fit, name) - getattr(whole.fit, name), *errors)
        for name, (miss, *errors) in cases.items():
            hits.setdefault(name, []).append([abs(miss) <= 2 * error for error in errors])
    return {name: np.mean(each, 0) for name, each in hits.items()}


def main():
    torch.manual_seed(0)
    losses = score_documents()
    for size in (16, 64, 512):
        cells = [f"{name} {ours:.0%} ({plain:.0%})" for name, (ours, plain) in coverage(losses, size).items()]
        print(f"{size} documents (in brackets, as independent predictions): {', '.join(cells)}")


if __name__ == "__main__":
    main()
