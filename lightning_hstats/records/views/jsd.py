"""Figures of the JSD between each block's prediction and the model's own."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, MAGENTA, ORANGE, number, token_label
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.layers import aligned, all_names, shown_layers
from lightning_hstats.records.views.cards import Card, Controls, RunRecords, View
from lightning_hstats.records.views.common import (
    STEP,
    block_axis,
    caption,
    legend_key,
    new_probe_guides,
    not_finite_cells,
    over_training,
    shown_steps,
    thinning,
    token_note,
)

_TOKENS = 32  # whose labels fit side by side in a column of a paper
_LENS_BLOCKS = 12
_LENS_ROWS_PER_PANEL = 13
_LETTERS_IN_A_CELL, _LETTERS_ON_HOVER = 10, 80
_BITS = Axis("JSD, bits", range=(0, 1))
_NO_PASSAGE = Figure([], note="This run's probe has no such passage.")


class _Passage(NamedTuple):
    name: str
    tokens: slice
    masked: bool


def cards(runs: Sequence[RunRecords], controls: Controls) -> Iterator[Card]:
    records = controls.snapshot(runs)
    most = max(map(_passages, records.values()), key=len, default=[])
    passage = int(controls.pick("passage", "Probe text", {str(i): each.name for i, each in enumerate(most)}))
    yield Card("Mean JSD by block", partial(_by_block, records), moves=True, tag="hstats_jsd/by_block")
    shares = {"deep_thinking_ratio": "deep-thinking ratio", "settling_depth": "mean settling depth c / n"}
    if any(record.supervised_deep_thinking_ratio is not None for record in records.values()):
        shares = {f"supervised_{path}": f"{name}, supervised tokens" for path, name in shares.items()} | shares
    yield from over_training("Depth of thinking over training", runs, "share", shares)
    for run, record in records.items():
        card = partial(Card, run=run.key, wide=True)
        yield card(
            "JSD by token and block", partial(_by_token, run, record, passage), moves=True, tag="hstats_jsd/by_token"
        )
        if record.top_ids is not None:
            yield card("What each block predicts", partial(_lens, run, record, passage), moves=True)
        if run.has_steps:
            yield card("Mean JSD by block over training", partial(_by_step, run), tag="hstats_jsd/by_step")


def _slimmed(record: JSDSnapshot) -> JSDSnapshot:
    return replace(record, jsd=np.empty((len(record.mean), 0)), text=(), top_ids=None, top_text=None)


def _rows(run: RunRecords, record: JSDSnapshot) -> list[str]:
    return run.row_names(len(record.mean), record.layers)


def _by_block(records: Mapping[RunRecords, JSDSnapshot]) -> Figure:
    names = all_names([_rows(run, record) for run, record in records.items()])
    marks: list[Line | Guide] = []
    notes = ["A block has settled if it is at or below the threshold. Early blocks usually have not yet."]
    deep = defaultdict(list)  # runs, by the places at which their deep blocks begin and end
    for run, record in records.items():
        places = np.array([names.index(name) for name in _rows(run, record)])
        marks += _mean_curves(run, record, places)
        if np.isfinite(record.deep_thinking_ratio):
            ratio = ratio_in_words(record.deep_thinking_ratio, record.supervised_deep_thinking_ratio)
            notes.append(run.says(f"Deep-thinking ratio {ratio}."))
        if record.deep_from <= len(places):
            deep[places[record.deep_from - 1] - 0.5, places[-1] + 0.5].append(run)
    marks += [legend_key("settled", "dot"), legend_key("not settled yet", "ring")]
    # Runs that agree share one threshold line and one band.
    marks += [Guide(at, f"threshold {at:g}", axis="y") for at in {record.threshold for record in records.values()}]
    for (first, last), runs in deep.items():
        if len(runs) == 1 and len(deep) > 1:
            marks.append(Guide(first, runs[0].says("deep"), to=last, colour=runs[0].colour, run=runs[0].key))
        else:
            marks.append(Guide(first, "deep", to=last, colour=GREY, run=" ".join(run.key for run in runs)))
    panel = Panel(marks, block_axis(names), replace(_BITS, range=(-0.04, 1.04)))
    return Figure([panel], subtitle=caption("probe", shown_steps(records)), note=" ".join(notes))


def _mean_curves(run: RunRecords, record: JSDSnapshot, places: np.ndarray) -> list[Line]:
    """Draw the mean by block, with a marker that says whether it has settled."""
    role = "mean JSD"
    if not np.isfinite(record.mean).any():
        return [run.line(places, record.mean, "not finite", role, marker="none")]
    if record.supervised_mean is None:
        mean = record.mean
        lines = [run.line(places, mean, "mean JSD", role, marker="none")]
    else:
        mean = record.supervised_mean
        lines = [
            run.line(places, mean, "supervised tokens", role, marker="none"),
            run.line(places, record.mean, "all tokens", dash="dot", marker="none"),
        ]
    settled = mean <= record.threshold
    for which, marker, size, state in ((settled, "dot", 1.5, "settled"), (~settled, "ring", 1, "not settled yet")):
        text = [state] * int(which.sum())
        lines.append(run.line(places[which], mean[which], "", role, dash="none", marker=marker, size=size, text=text))
    return lines


def ratio_in_words(ratio: float, supervised: float | None) -> str:
    """Give the deep-thinking ratio, and where prompts are masked that of the answers first."""
    if supervised is None:
        return number(ratio)
    return f"{number(supervised)} over supervised tokens, {number(ratio)} over all"


def _passages(record: JSDSnapshot) -> list[_Passage]:
    """Cut the probe's rows into pieces that fit a figure. Where prompts are masked, the answers come first."""
    masked = np.zeros(len(record.rows), bool) if record.supervised is None else ~record.supervised
    passages = []
    for (row, is_masked), alike in groupby(range(len(masked)), lambda token: (record.rows[token], masked[token])):
        tokens, row_start = list(alike), np.searchsorted(record.rows, row)
        for first in tokens[::_TOKENS]:
            stop = min(first + _TOKENS, tokens[-1] + 1)
            name = f"sequence {row}, tokens {first - row_start}–{stop - 1 - row_start}"
            if record.supervised is not None:
                name += " (masked)" if is_masked else " (answer)"
            passages.append(_Passage(name, slice(first, stop), bool(is_masked)))
    return sorted(passages, key=lambda passage: passage.masked)


def _by_token(run: RunRecords, record: JSDSnapshot, index: int) -> Figure:
    passages = _passages(record)
    if index >= len(passages):
        return _NO_PASSAGE
    passage = passages[index]
    words, jsd, depth = record.text[passage.tokens], record.jsd[:, passage.tokens], record.depth[passage.tokens]
    hover = [
        [f"predicts “{token_label(top, _LETTERS_ON_HOVER)}”" for top in row]
        for row in record.top_tokens(passage.tokens)
    ]
    marks: list[Line | Heatmap] = [Heatmap(jsd, _BITS, text=hover), *not_finite_cells(~np.isfinite(jsd))]
    deep = depth >= record.deep_from
    for which, name, colour in (((depth > 0) & ~deep, "settles here", ORANGE), (deep, "deep-thinking", MAGENTA)):
        if which.any():
            at = np.flatnonzero(which)
            marks.append(Line(at, depth[at] - 1, name, colour, dash="none", marker="diamond", size=0.8))
    x = Axis("token", range=(-0.5, len(words) - 0.5), names=[token_label(word) for word in words])
    note = f"A column is the prediction made at its token. {token_note(words)}"
    subtitle = caption(f"probe {passage.name}", run.moment(record.step))
    return Figure([Panel(marks, x, block_axis(_rows(run, record)))], subtitle=subtitle, note=note)


def _by_step(run: RunRecords) -> Figure:
    rows = run.fields("mean", "supervised_mean", "layers")
    steps, means, supervised_means, own_layers = zip(*rows, strict=True)
    tokens = "tokens"
    if all(mean is not None for mean in supervised_means):
        means, tokens = supervised_means, "supervised tokens"
    layers = [run.layers_of(len(mean), own) for mean, own in zip(means, own_layers, strict=True)]
    # Infinity tells a value that is not finite from a block that did not run.
    z, names = aligned([np.where(np.isfinite(mean), mean, np.inf)[None] for mean in means], layers)
    marks = [Heatmap(z.T, _BITS, x=steps), *not_finite_cells(np.isinf(z.T), steps)]
    subtitle = f"mean over the probe's {tokens}"
    return Figure(
        [Panel([*marks, *new_probe_guides(run)], STEP, block_axis(names))], subtitle=subtitle, note=thinning([run])
    )


def _lens(run: RunRecords, record: JSDSnapshot, index: int) -> Figure:
    passages = _passages(record)
    if index >= len(passages):
        return _NO_PASSAGE
    passage, rows = passages[index], shown_layers(len(record.mean), _LENS_BLOCKS)
    words, tops = record.text[passage.tokens], record.top_tokens(passage.tokens)
    jsd = record.jsd[rows, passage.tokens].T  # [tokens, blocks]
    finite = np.isfinite(jsd)  # elsewhere the top token is arbitrary
    text = [
        [token_label(tops[row][token], _LETTERS_IN_A_CELL) if finite[token, at] else "" for at, row in enumerate(rows)]
        for token in range(len(words))
    ]
    names = _rows(run, record)
    x = Axis("block", names=[names[row] for row in rows])
    y = Axis("token", range=(len(words) - 0.5, -0.5), names=[token_label(word) for word in words])
    marks = [Heatmap(jsd, _BITS, text=text, printed=True), *not_finite_cells(~finite)]
    signs = token_note([*words, *(word for row in rows for word in tops[row])], _LETTERS_IN_A_CELL)
    note = f"Each row is a token of the probe. A cell is what that block predicts next, as in a logit lens. {signs}"
    panel = Panel(marks, x, y, max(len(words) / _LENS_ROWS_PER_PANEL, 0.8))
    return Figure([panel], subtitle=caption(f"probe {passage.name}", run.moment(record.step)), note=note)


VIEW = View(
    "layers",
    "Layer JSD",
    40,
    "The Jensen-Shannon divergence (JSD) compares a block's prediction with the model's final one, from 0 bits "
    "(equal) to 1 (no overlap). A token settles where it first drops to the threshold. One that settles late is "
    "deep-thinking.",
    "No layer JSD was logged. Add LayerJSD() to the monitors; it logs after its first every_n_steps steps.",
    cards=cards,
    slimmed=_slimmed,
)
