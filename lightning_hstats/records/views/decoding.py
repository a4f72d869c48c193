"""Figures of what a decoder predicted and committed."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Panel
from lightning_hstats.figures.style import BLUE, GREEN, GREY, token_label
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import caption, height_for, over_training, token_note

_KINDS = {"unchanged": GREY + "22", "prediction changed": "#f0932b", "committed": BLUE, "answer right": GREEN}
_UNCHANGED, _CHANGED, _COMMITTED, _RIGHT = range(len(_KINDS))
_MOST_HOVERED = 1 << 18  # cells
_PROMPTS_IN_IMAGES = 3
_LETTERS_OF_A_PROMPT, _LETTERS_ON_HOVER = 50, 40


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    records = controls.snapshot(runs)
    options = _prompts(records.values())
    chosen = controls.pick("prompt", "Prompt", options)
    prompts = list(options)[:_PROMPTS_IN_IMAGES] if controls.for_images else [chosen]
    for run, record in records.items():
        for prompt in prompts:
            trace = partial(_trace, run, record, int(prompt))
            yield Card("Decoding trace", trace, run.key, moves=True, wide=True, tag="hstats_decoding/trace")
    yield from over_training("Prompts answered correctly", runs, "share", {"accuracy": "accuracy"})
    moments = {"settled_at": "stays right from", "committed_at": "committed at", "first_match": "first right at"}
    yield from over_training("When the answer is known, and committed", runs, "share of the decoding steps", moments)


def _prompts(records: Collection[Decoding]) -> dict[str, str]:
    """Name each prompt by its end, with a mark for each run that says whether it was answered right."""
    options = {}
    prompts = max((record.prompts for record in records), key=len, default=())
    for index, text in enumerate(prompts):
        marks = ""
        for record in records:
            if record.settled is not None and index < len(record.prompts):
                marks += "✓" if record.settled[index] else "✗"
        options[str(index)] = f"{index} {marks}: {text[-_LETTERS_OF_A_PROMPT:]}"
    return options


def _trace(run: RunRecords, record: Decoding, prompt: int) -> Figure:
    if prompt >= len(record.prompts) or not record.predictions.size:
        return Figure([], note="This run has no such prompt.")
    predictions = record.predictions[prompt].T  # [length, steps]
    length, steps = predictions.shape
    texts = {token: record.words.get(str(token), f"<{token}>") for token in np.unique(predictions).tolist()}
    final = [texts[token] for token in predictions[:, -1].tolist()] if record.words else []  # see `without_text`

    state, kinds = np.full((length, steps), _UNCHANGED), list(_KINDS)[:_RIGHT]
    said, guides = [run.moment(record.step), f"prompt {prompt}"], []
    if record.right is not None and record.answer_spans is not None:
        answer = slice(*record.answer_spans[prompt])
        state[answer, record.right[prompt]] = _RIGHT
        kinds = list(_KINDS)
        said += _about_answer(record, prompt, answer, final)
        guides = [Guide(answer.start - 0.5, "answer", axis="y"), Guide(answer.stop - 0.5, axis="y")]
    state[record.changed[prompt].T] = _CHANGED
    state[record.committed[prompt].T] = _COMMITTED

    hover = []
    if final and state.size <= _MOST_HOVERED:
        labels = {token: f"predicts “{token_label(text, _LETTERS_ON_HOVER)}”" for token, text in texts.items()}
        hover = [[labels[token] for token in row] for row in predictions.tolist()]
    cells = Heatmap(state, x=range(1, steps + 1), kinds=kinds, colours=[_KINDS[kind] for kind in kinds], text=hover)
    names = [f"“{token_label(text)}” at {at}" for at, text in enumerate(final)]
    y = Axis(
        "final token, at its position" if final else "position", whole=True, range=(length - 0.5, -0.5), names=names
    )
    x = Axis("decoding step", whole=True, range=(0.5, steps + 0.5))
    note = (
        f"Prompt: “{record.prompts[prompt]}”. Output, by token: “{'·'.join(final)}”. {token_note(final)}"
        if final
        else ""
    )
    return Figure([Panel([cells, *guides], x, y, height_for(length))], subtitle=caption(*said), note=note)


def _about_answer(record: Decoding, prompt: int, answer: slice, final: list[str]) -> Iterator[str]:
    """Say what was expected, whether and when it was found, and when it was committed."""
    # Older records have only each token's text, from which some tokenizers drop the spaces.
    given = "·".join(final[answer]) if record.given_answers is None else record.given_answers[prompt]
    known_from = 0 if record.settled is None else int(record.settled[prompt])
    if record.answers:
        yield f"expected “{record.answers[prompt]}”"
    elif known_from and final:
        yield f"expected “{given}”"
    if known_from:
        yield f"✓ right: known from decoding step {known_from}"
    else:
        yield f"✗ wrong: it gave “{given}”" if final else "✗ wrong"
    committed = record.committed[prompt, :, answer]  # [steps, tokens]
    if committed.any(0).all():
        yield f"committed at {int(committed.argmax(0).max()) + 1} of {len(committed)}"


VIEW = View(
    "decoding",
    "Decoding",
    60,
    "Decoding runs from left to right, with a row for each output position. Orange is a change of the top "
    "prediction, blue a commit, green the whole answer being right. Green before blue is an answer known early.",
    "No decoding traces were logged. For a masked-diffusion model, add DecodingTrace(...) to the monitors.",
    cards=cards,
)
