"""Each block's JSD to the last: its mean, by token, and over training."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import numpy as np
from matplotlib.colors import to_rgba

from lightning_hstats.outputs.figures.lettering import TOKEN_SIZE, token_label, width
from lightning_hstats.outputs.figures.scale import Scale, linear, whole
from lightning_hstats.outputs.figures.sheet import (
    BLUE,
    INK,
    ORANGE,
    RED,
    TOP,
    Key,
    Panel,
    Sheet,
    legend_height,
)
from lightning_hstats.records.jsd import JSDSnapshot

_TOKENS = 40
_BITS = linear([0, 1], "JSD to the last block (bits)", margin=0)
_DEEP = "#F9E3D3"


def jsd_by_block(record: JSDSnapshot) -> Sheet:
    """The mean per block, with the threshold, who passes it, and the deep regime."""
    blocks = np.arange(len(record.mean))
    sheet = Sheet(3.7 + legend_height(4, 2), f"Mean JSD by block, step {record.step:,}", _headline(record))
    y = Scale(0, 1.02, _BITS.ticks, _BITS.label)
    panel = Panel(sheet, (0.7, TOP, 6.2, 3.2), _blocks(len(blocks), most=16), y)
    panel.cells([record.deep_from - 1.5, panel.x.high], [y.low, y.high], [to_rgba(_DEEP)], zorder=0)
    size = float(np.clip(260 / max(len(blocks), 1), 3.5, 7))
    passing: dict[str, Any] = {"color": BLUE, "marker": "o", "linestyle": "", "markersize": size}
    failing = passing | {"color": ORANGE, "marker": "s"}
    threshold: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 1}
    panel.line([panel.x.low, panel.x.high], [record.threshold] * 2, **threshold)
    panel.line(blocks, record.mean, color="#999999", linewidth=1.2)
    for chosen, style in ((record.mean > record.threshold, failing), (record.mean <= record.threshold, passing)):
        panel.dots(blocks[chosen], record.mean[chosen], zorder=4, **style)
    if not np.isfinite(record.mean).any():
        panel.say("no finite readout")
    keys = [
        Key("fails: above the threshold", failing),
        Key("passes: at or below it", passing),
        Key(f"threshold, {record.threshold:g} bits", threshold),
        Key(f"deep regime, from block {record.deep_from - 1}", {"color": _DEEP, "linewidth": 7}),
    ]
    sheet.legend(keys, 2)
    return sheet


def jsd_by_token(record: JSDSnapshot) -> Sheet:
    """The probe's first tokens, each with the block at which it settles."""
    jsd, depth = record.jsd[:, :_TOKENS], record.depth[:_TOKENS]
    layers, tokens = jsd.shape
    labels = [token_label(text) for text in record.text[:tokens]]
    note = f"The first {tokens} of {record.jsd.shape[1]:,} probe tokens; a column is the prediction made at its token."
    foot = 0.12 + max((width(label, TOKEN_SIZE) for label in labels), default=0)
    sheet = Sheet(3.3 + foot + legend_height(2, 2), f"JSD by token and block, step {record.step:,}", note)
    x = Scale(-0.5, max(tokens, 1) - 0.5, list(enumerate(labels)))
    panel = Panel(sheet, (0.7, TOP, 5.4, 3.3), x, _blocks(layers), grid=False, upright=False)
    panel.heatmap(np.arange(tokens + 1) - 0.5, np.arange(layers + 1) - 0.5, jsd, _BITS)
    for start in np.flatnonzero(np.diff(record.rows[:tokens])):
        panel.upright(start + 0.5, color="white")
    ring = {"marker": "o", "linestyle": "", "markersize": 4.5, "markeredgewidth": 0.6, "markeredgecolor": INK}
    early, deep = ring | {"markerfacecolor": "white"}, ring | {"markerfacecolor": RED, "markeredgecolor": "white"}
    for chosen, style in (((depth > 0) & (depth < record.deep_from), early), (depth >= record.deep_from, deep)):
        panel.dots(np.flatnonzero(chosen), depth[chosen] - 1, zorder=4, **style)
    if not tokens:
        panel.say("no tokens")
    sheet.legend([Key(f"settles: first at or below {record.threshold:g} bits", early), Key("deep-thinking", deep)], 2)
    return sheet


def jsd_by_step(history: Sequence[JSDSnapshot]) -> Sheet:
    """The mean per block of each snapshot, which fills the steps that are nearest to it."""
    layers = max(len(record.mean) for record in history)
    means = np.full((layers, len(history)), np.nan)
    for column, record in enumerate(history):
        means[: len(record.mean), column] = record.mean
    steps = np.array([record.step for record in history])
    first, last = np.diff(steps)[[0, -1]] if len(steps) > 1 else (1, 1)
    edges = np.array([steps[0] - first / 2, *(steps[1:] + steps[:-1]) / 2, steps[-1] + last / 2])
    edges[0] = max(edges[0], -0.5)

    sheet = Sheet(3.8, "Mean JSD by block over training", f"At step {steps[-1]:,}: {_headline(history[-1]).lower()}")
    x = whole(edges[0], edges[-1], "training step", most=6)
    panel = Panel(sheet, (0.7, TOP, 5.4, 3.3), x, _blocks(layers), grid=False)
    panel.heatmap(edges, np.arange(layers + 1) - 0.5, means, _BITS)
    return sheet


def _blocks(layers: int, most: int = 12) -> Scale:
    return whole(-0.5, max(layers, 1) - 0.5, "block", most=most)


def _headline(record: JSDSnapshot) -> str:
    if not isfinite(record.deep_thinking_ratio):
        return "No token has a finite readout."
    return f"Deep-thinking ratio {record.deep_thinking_ratio:.2f}, mean settling depth c/n {record.settling_depth:.2f}."
