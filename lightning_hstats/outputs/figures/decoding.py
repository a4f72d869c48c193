"""When each position's prediction changed, when it was committed, and when the answer was right."""

import numpy as np
from matplotlib.colors import to_rgba_array

from lightning_hstats.outputs.figures.lettering import TOKEN_SIZE, shortened, token_label, width
from lightning_hstats.outputs.figures.scale import Scale, whole
from lightning_hstats.outputs.figures.sheet import (
    BLUE,
    ORANGE,
    TOP,
    Key,
    Panel,
    Sheet,
    legend_height,
)
from lightning_hstats.records.base import Array
from lightning_hstats.records.decoding import Decoding

_PROMPTS = 3
_LABELLED = 48  # positions up to which each shows its final token
_CELLS = 256  # along either axis: a finer grid would fall between the pixels
_GREEN = "#8ED8A8"  # light, so that blue stands out on it
_COLOURS = to_rgba_array(["white", _GREEN, ORANGE, BLUE])  # a later one covers an earlier one
_HEIGHT = 1.6


def decoding_trace(record: Decoding) -> Sheet:
    """A panel for each of the first prompts."""
    prompts, steps, length = record.predictions.shape
    shown = range(min(prompts, _PROMPTS))
    labels = [_final_tokens(record, prompt) if steps and length <= _LABELLED else [] for prompt in shown]
    foot = max((0.2 + width(label, TOKEN_SIZE) for row in labels for label in row), default=0.5)
    keys = [("top-1 prediction changed", ORANGE), ("committed", BLUE)]
    keys += [] if record.right is None else [("whole answer right", _GREEN)]
    pitch = 0.2 + _HEIGHT + foot
    height = TOP + len(shown) * pitch + legend_height(3, 3)
    sheet = Sheet(height, f"Decoding trace, step {record.step:,}", _headline(record, len(shown)))
    for prompt in shown:
        top = TOP + 0.2 + prompt * pitch
        x = whole(-0.5, max(length, 1) - 0.5, "output position")
        x = Scale(x.low, x.high, list(enumerate(labels[prompt]))) if labels[prompt] else x
        y = whole(max(steps, 1) + 0.5, 0.5, "decoding step", most=5)
        panel = Panel(sheet, (0.7, top, 6.2, top + _HEIGHT), x, y, grid=False, upright=not labels[prompt])
        if steps and length:
            rows, columns = np.arange(0, steps, -(-steps // _CELLS)), np.arange(0, length, -(-length // _CELLS))
            marks = np.maximum.reduceat(np.maximum.reduceat(_marks(record, prompt), rows, 0), columns, 1)
            panel.cells(np.append(columns, length) - 0.5, np.append(rows, steps) + 0.5, _COLOURS[marks])
        sheet.text(0.7, top - 0.1, shortened(record.prompts[prompt].strip(), 4.1, 8.5))
        if record.settled is not None:
            settled = record.settled[prompt]
            sheet.text(6.2, top - 0.1, f"settles at step {settled}" if settled else "ends wrong", ha="right")
    square = {"marker": "s", "markersize": 8, "linestyle": ""}
    sheet.legend([Key(label, square | {"color": colour}) for label, colour in keys], 3)
    return sheet


def _marks(record: Decoding, prompt: int) -> Array:
    """``[steps, length]``: indices of the colours."""
    marks = np.zeros(record.predictions.shape[1:], dtype=np.int8)
    if record.right is not None and record.answer_spans is not None:
        marks[record.right[prompt], slice(*record.answer_spans[prompt])] = 1
    marks[record.changed[prompt]] = 2
    marks[record.committed[prompt]] = 3
    return marks


def _final_tokens(record: Decoding, prompt: int) -> list[str]:
    return [token_label(record.words.get(str(token), f"<{token}>")) for token in record.predictions[prompt, -1]]


def _headline(record: Decoding, shown: int) -> str:
    note = f"{shown} of {len(record.prompts)} prompts, by output position."
    if record.accuracy is not None:
        note += f" Of all, {record.accuracy:.0%} end right"
        note += "." if record.settled_at is None else f", settled after {record.settled_at:.0%} of the steps."
    return note
