"""Figures of what a decoder predicted and committed."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Panel
from lightning_hstats.figures.style import BLUE, GREEN, GREY, token_label
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View, over_training

_KINDS = {"unchanged": GREY + "22", "prediction changed": "#f0932b", "committed": BLUE, "answer right": GREEN}
_MOST_HOVERED = 1 << 18  # cells


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    records = choices.snapshot(runs)
    options = {}
    for index, text in enumerate(max((record.prompts for record in records.values()), key=len, default=())):
        ends = [r.settled[index] for r in records.values() if r.settled is not None and index < len(r.prompts)]
        options[str(index)] = f"{index} {''.join('✓' if end else '✗' for end in ends)}: {text[-50:]}"
    chosen = choices.pick("prompt", "Prompt", options)
    for (run, record), prompt in product(records.items(), list(options)[:3] if choices.still else [chosen]):
        trace = partial(_trace, record, int(prompt))
        yield Card("Decoding trace", trace, run.key, moves=True, wide=True, tag="hstats_decoding/trace")
    yield over_training("Prompts that end right", runs, "share", accuracy="accuracy")
    moments = {"settled_at": "stays right from", "committed_at": "committed at", "first_match": "first right at"}
    yield over_training("When the answer is known, and committed", runs, "share of the decoding steps", **moments)


def _trace(record: Decoding, prompt: int) -> Figure:
    if prompt >= len(record.prompts) or not record.predictions.size:
        return Figure([], note="This run has no such prompt.")
    predictions, committed = record.predictions[prompt].T, record.committed[prompt].T  # [length, steps]
    texts = {token: record.words.get(str(token), f"<{token}>") for token in np.unique(predictions).tolist()}
    (length, steps), final = predictions.shape, [texts[token] for token in predictions[:, -1].tolist()]
    state = np.zeros((length, steps))  # an index of `_KINDS`; later ones cover earlier ones
    said, guides = [f"step {record.step:,}", f"prompt {prompt}"], []
    if record.right is not None and record.answer_spans is not None and record.settled is not None:
        span, known = slice(*record.answer_spans[prompt]), int(record.settled[prompt])
        state[span, record.right[prompt]] = 3
        got, done = "".join(final[span]), int(committed[span].argmax(1).max()) + 1
        expected = record.answers[prompt] if record.answers else got if known else None
        said += [f"expected “{expected}”"] if expected is not None else []
        said += [f"✓ right: known from decoding step {known}" if known else f"✗ wrong: it gave “{got}”"]
        said += [f"committed at {done} of {steps}"] if committed[span].any(1).all() else []
        edges = (span.start - 0.5, "answer"), (span.stop - 0.5, "")
        guides = [Guide(at, label, axis="y", colour=GREY) for at, label in edges]
    state = np.where(committed, 2, np.where(record.changed[prompt].T, 1, state))
    labels = {token: f"predicts “{token_label(text, 40)}”" for token, text in texts.items()}
    hover = [[labels[token] for token in row] for row in predictions.tolist()] if state.size <= _MOST_HOVERED else []
    kinds = list(_KINDS)[: 4 if guides else 3]
    cells = Heatmap(state, x=range(1, steps + 1), kinds=kinds, colours=[_KINDS[kind] for kind in kinds], text=hover)
    names = [f"“{token_label(text)}” at {at}" for at, text in enumerate(final)]
    y = Axis("output position, with its final token", whole=True, range=(length - 0.5, -0.5), names=names)
    x = Axis("decoding step", whole=True, range=(0.5, steps + 0.5))
    note = f"Prompt: “{record.prompts[prompt]}” Output, by token: “{'·'.join(final)}”"
    return Figure([Panel([cells, *guides], x, y, np.clip(length / 18, 1, 2.7))], subtitle="; ".join(said), note=note)


VIEW = View(
    "decoding",
    "Decoding",
    60,
    "Decoding runs from left to right, with a row for each output position. Orange is a change of the top "
    "prediction, blue a commit, green the whole answer being right. Green before blue is an answer known early.",
    "No decoding traces were logged. For a masked-diffusion model, add DecodingTrace(...) to the monitors.",
    cards=cards,
)
