"""Figures of the JSD between each block's prediction and the model's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, MAGENTA, ORANGE, number, token_label
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.layers import aligned, row_names, shown_layers
from lightning_hstats.records.views.cards import (
    STEP,
    Card,
    Controls,
    RunRecords,
    View,
    block_axis,
    legend_key,
    over_training,
    shown_steps,
    thinning,
)

_TOKENS = 32  # whose labels fit side by side in a column of a paper
_LENS_BLOCKS = 12
_BITS = Axis("JSD, bits", range=(0, 1))


def cards(runs: Sequence[RunRecords], choices: Controls) -> Iterator[Card]:
    records = choices.snapshot(runs)
    most = max(map(_passages, records.values()), key=len, default=[])
    passage = int(choices.pick("passage", "Probe text", {str(i): name for i, (name, _) in enumerate(most)}))
    yield Card("Mean JSD by block", partial(_by_block, records), moves=True, tag="hstats_jsd/by_block")
    shares = {"deep_thinking_ratio": "deep-thinking ratio", "settling_depth": "mean settling depth c / n"}
    supervised = {f"supervised_{field}": f"{name}, supervised tokens" for field, name in shares.items()}
    masked = any(record.supervised_deep_thinking_ratio is not None for record in records.values())
    yield over_training("Depth of thinking over training", runs, "share", **(supervised if masked else {}) | shares)
    for run, record in records.items():
        tokens, steps = partial(_by_token, record, passage), partial(_by_step, run)
        yield Card("JSD by token and block", tokens, run.key, moves=True, wide=True, tag="hstats_jsd/by_token")
        if record.top_ids is not None:
            yield Card("What each block predicts", partial(_lens, record, passage), run.key, moves=True, wide=True)
        yield Card("Mean JSD by block over training", steps, run.key, wide=True, tag="hstats_jsd/by_step")


def _slimmed(record: JSDSnapshot) -> JSDSnapshot:
    return replace(record, jsd=np.empty((len(record.mean), 0)), text=(), top_ids=None, top_text=None)


def _by_block(records: Mapping[RunRecords, JSDSnapshot]) -> Figure:
    marks: list[Line | Guide] = []
    notes = ["A block has settled if it is at or below the threshold. Early blocks usually have not yet."]
    for run, record in records.items():
        masked, blocks = record.supervised_mean is not None, np.arange(len(record.mean))
        mean = record.mean if record.supervised_mean is None else record.supervised_mean
        marks.append(run.line(blocks, mean, "supervised tokens" if masked else "mean JSD", "mean JSD", marker="none"))
        marks += [run.line(blocks, record.mean, "all tokens", dash="dot", marker="none")] if masked else []
        settled = mean <= record.threshold
        for which, marker, size, state in ((settled, "dot", 1.5, "settled"), (~settled, "ring", 1, "not settled yet")):
            style = {"dash": "none", "marker": marker, "size": size, "text": [state] * int(which.sum())}
            marks.append(run.line(blocks[which], mean[which], "", "mean JSD", **style))
        ratio, supervised = number(record.deep_thinking_ratio), record.supervised_deep_thinking_ratio
        ratio = ratio if supervised is None else f"{number(supervised)} over supervised tokens, {ratio} over all"
        notes.append(run.says(f"Deep-thinking ratio {ratio}."))
    marks += [legend_key("settled", "dot"), legend_key("not settled yet", "ring")]
    # Runs that agree share one threshold line and one band.
    marks += [Guide(at, f"threshold {at:g}", axis="y") for at in {record.threshold for record in records.values()}]
    regimes = {(record.deep_from, len(record.mean)): run.colour for run, record in records.items()}
    for (first, count), colour in regimes.items():
        marks.append(Guide(first - 1.5, "deep", to=count - 0.5, colour=colour if len(regimes) > 1 else GREY))
    x = block_axis(row_names(max((count for _, count in regimes), default=0)))
    panel = Panel(marks, x, replace(_BITS, range=(-0.04, 1.04)))
    return Figure([panel], subtitle=f"probe; {shown_steps(records)}", note=" ".join(notes))


def _passages(record: JSDSnapshot) -> list[tuple[str, slice]]:
    """Cut the probe's rows into pieces that fit a figure. Where prompts are masked, the answers come first."""
    passages = []
    masked = np.zeros(len(record.rows), bool) if record.supervised is None else ~record.supervised
    edges = np.flatnonzero(np.diff(2 * record.rows + masked, prepend=-1))
    for start, stop in sorted(pairwise([*edges, len(record.rows)]), key=lambda span: masked[span[0]]):
        row, part = (
            record.rows[start],
            "" if record.supervised is None else " (masked)" if masked[start] else " (answer)",
        )
        for first in range(start, stop, _TOKENS):
            last, before = min(first + _TOKENS, stop), np.searchsorted(record.rows, row)
            passages.append((f"row {row}, tokens {first - before}–{last - before - 1}{part}", slice(first, last)))
    return passages


def _by_token(record: JSDSnapshot, passage: int) -> Figure:
    if passage >= len(passages := _passages(record)):
        return Figure([], note="This run's probe has no such passage.")
    name, span = passages[passage]
    words, depth = [f"“{token_label(word, 80)}”" for word in record.text[span]], record.depth[span]
    tops = record.top_tokens(span)
    hover = [[f"{word} → “{token_label(top, 80)}”" for word, top in zip(words, row, strict=True)] for row in tops]
    marks: list[Line | Heatmap] = [Heatmap(record.jsd[:, span], _BITS, text=hover or [words] * len(record.mean))]
    deep = depth >= record.deep_from
    for which, kind, colour in (((depth > 0) & ~deep, "settles here", ORANGE), (deep, "deep-thinking", MAGENTA)):
        at = np.flatnonzero(which)
        text = [f"{words[index]} settles" for index in at]
        marks.append(Line(at, depth[at] - 1, kind, colour, dash="none", marker="diamond", size=0.8, text=text))
    x = Axis(range=(-0.5, len(words) - 0.5), names=[token_label(word) for word in record.text[span]])
    note = "A column is the prediction made at its token. ␣ is a space."
    panel = Panel(marks, x, block_axis(row_names(len(record.mean))))
    return Figure([panel], subtitle=f"probe {name}; step {record.step:,}", note=note)


def _by_step(run: RunRecords) -> Figure:
    rows = run.fields("mean", "supervised_mean")
    masked = all(row[2] is not None for row in rows)
    means, names = aligned([row[1 + masked][None] for row in rows])
    panel = Panel([Heatmap(means.T, _BITS, x=[row[0] for row in rows])], STEP, block_axis(names))
    return Figure([panel], subtitle=f"mean over the probe's {'supervised ' * masked}tokens", note=thinning([run]))


def _lens(record: JSDSnapshot, passage: int) -> Figure:
    if passage >= len(passages := _passages(record)):
        return Figure([], note="This run's probe has no such passage.")
    (name, span), blocks = passages[passage], shown_layers(len(record.mean), _LENS_BLOCKS)
    words = [token_label(word) for word in record.text[span]]
    tops = record.top_tokens(span)
    text = [[token_label(tops[block][token], 10) for block in blocks] for token in range(len(words))]
    cells = Heatmap(record.jsd[blocks, span].T, _BITS, text=text, printed=True)
    x, y = Axis("block", names=list(map(str, blocks))), Axis(range=(len(words) - 0.5, -0.5), names=words)
    note = "A row is a token of the probe, and a cell the token that the block would predict there, as in a logit lens."
    panel = Panel([cells], x, y, max(len(words) / 13, 0.8))
    return Figure([panel], subtitle=f"probe {name}; step {record.step:,}", note=note)


VIEW = View(
    "layers",
    "Layer JSD",
    40,
    "The JSD says how far a block's own prediction is from the model's final one: 0 bits is the same, 1 is nothing "
    "in common. A token settles where it first drops to the threshold; one that settles late is deep-thinking.",
    "No layer JSD was logged. Add LayerJSD() to the monitors; it logs after its first every_n_steps steps.",
    cards=cards,
    slimmed=_slimmed,
)
