"""The Data view: the loss and the share of each source, what is trained, and the worst samples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lightning_hstats.figures import Axis, Figure, Line, Panel
from lightning_hstats.figures.style import counted, distinct_colour, number, visible
from lightning_hstats.records.data import DataWindow, Row, TokenCounts, worst_rows
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import STEP, token_note

_SOURCES_PER_CARD = 13
_SHARE_HEIGHT = 0.6
_DARKEST_LOSS = 10  # nats

#: By source, ``[steps]`` losses and trained tokens.
_Curves = dict[str, tuple[Any, Any]]


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    for run in controls.series("split", "Split", runs, best="train"):
        yield from _source_cards(run)
    for run in (run.only("train") for run in runs if not controls.for_images):
        if run.items:
            yield from _text_cards(run)


def _source_cards(run: RunRecords) -> Iterator[Card]:
    windows = [window for window in run.fields("sources", "losses", "tokens") if window[1]]
    curves: _Curves = {}
    for index, (_, sources, losses, tokens) in enumerate(windows):
        for name, loss, count in zip(sources, losses, tokens, strict=True):
            if name not in curves:
                curves[name] = np.full(len(windows), np.nan), np.zeros(len(windows))
            curves[name][0][index], curves[name][1][index] = loss, count
    names, split = sorted(curves, key=lambda name: -curves[name][1].sum()), run.items[0].series
    steps, totals = [window[0] for window in windows], np.array([window[3].sum() for window in windows])
    for start in range(0, len(names), _SOURCES_PER_CARD):
        shown = {name: curves[name] for name in names[start : start + _SOURCES_PER_CARD]}
        subtitle = f"{split} data"
        if len(names) > _SOURCES_PER_CARD:
            subtitle += f"; sources {start + 1} to {start + len(shown)} of {len(names)}, by their number of tokens"
        draw = partial(_source_figure, steps, shown, totals, subtitle)
        yield Card("Loss by source", draw, run.key, wide=True, tag=f"hstats_source/{split}/by_step")


def _source_figure(steps: list[int], curves: _Curves, totals: Any, subtitle: str) -> Figure:
    losses, shares = [], []
    for index, (name, (loss, tokens)) in enumerate(curves.items()):
        colour, is_known = distinct_colour(index), np.isfinite(loss)  # a rare source is missing from some windows
        losses.append(Line(np.array(steps)[is_known], loss[is_known], name, colour, key=name))
        shares.append(Line(steps, 100 * tokens / totals, name, colour, key=name))
    share = Axis("trained tokens (%)", from_zero=True)
    is_broken = any((~np.isfinite(loss) & (tokens > 0)).any() for loss, tokens in curves.values())
    panels = [Panel(losses, STEP, "loss (nats)"), Panel(shares, STEP, share, _SHARE_HEIGHT)]
    return Figure(panels, subtitle=subtitle, note="Losses that are not finite are left out." if is_broken else "")


def _text_cards(run: RunRecords) -> Iterator[Card]:
    windows = run.fields("counts", "example", "rows", most=None)
    counts = sum((window[1] for window in windows), TokenCounts())
    example = next((window[2] for window in windows if window[2] is not None), None)
    if counts.rows or example:
        note = "Trained tokens are underlined, and shaded by their loss. The others are only context. "
        note += token_note(example.words if example else (), most=None)
        trained = partial(_what_is_trained, counts, example)
        yield Card("What is trained", partial(Figure, [], note=note), run.key, wide=True, extras=trained)
    if rows := worst_rows(row for window in windows for row in window[3]):
        note = (
            "Samples are ranked by how far their loss is above that of the samples around them in training. "
            f"A token is darkest at a loss of {_DARKEST_LOSS} nats or more. Hover over it for its loss. "
        )
        note += token_note((word for row in rows for word in row.words), most=None)
        listed = partial(_worst, rows)
        yield Card("Worst samples", partial(Figure, [], note=note), run.key, wide=True, extras=listed)


def _what_is_trained(counts: TokenCounts, example: Row | None) -> dict[str, Any]:
    shares, facts = counts.shares(), []
    if shares:
        facts = [
            ("trained", f"{shares['trained']:.1%} of {counted(counts.tokens, 'token')}"),
            ("padding", f"{shares['padding']:.1%} of all positions"),
            ("samples without a target", f"{counts.without_target:,} of {counts.rows:,}"),
            (f"samples cut off at {counted(counts.longest, 'token')}", f"{counts.cut_off:,} of {counts.rows:,}"),
        ]
    return {"facts": facts, "passages": example and [_passage(example, f"The first sample ({_place(example)})")]}


def _worst(rows: list[Row]) -> dict[str, Any]:
    passages = []
    for row in rows:
        loss = f"Loss {number(row.loss)} on {counted(row.tokens, 'token')}, where {number(row.usual_loss)} is typical"
        passages.append(_passage(row, f"{loss} ({_place(row)})"))
    return {"passages": passages}


def _place(row: Row) -> str:
    facts = {
        "source": row.source,
        row.id_name: row.id,
        "step": row.step,
        "epoch": row.epoch,
        "batch": row.batch_idx,
        "sample": row.sample,
        "from position": row.position or None,
        "rank": row.rank or None,
    }
    return ", ".join(f"{name} {value}" for name, value in facts.items() if value is not None)


def _passage(row: Row, heading: str) -> dict[str, Any]:
    return {
        "heading": visible(heading),
        "words": [visible(word) for word in row.words],
        "trained": row.trained.astype(int).tolist(),
        "losses": [round(loss, 2) if np.isfinite(loss) else None for loss in row.losses.tolist()],
        "darkest": _DARKEST_LOSS,
    }


VIEW = View(
    "data",
    "Data",
    35,
    "Which data has a high loss, and which tokens are trained. For the loss by source, add a “source” batch field.",
    cards=cards,
    slimmed=DataWindow.without_text,
)
