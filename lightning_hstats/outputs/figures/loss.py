"""Loss against position, and against training step. Both take one split's curves, grouped by the gallery."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_hstats.outputs.figures.scale import Scale, linear, logarithmic, number
from lightning_hstats.outputs.figures.sheet import RAMP, TOP, Key, Panel, Sheet, legend_height
from lightning_hstats.outputs.gallery import position_group
from lightning_hstats.records.base import shown_layers
from lightning_hstats.records.loss import LossCurve

_POSITION = "position T (tokens of context)"


def loss_by_position(history: Sequence[LossCurve]) -> Sheet:
    """A few snapshots, each with its fit."""
    curves = [history[index] for index in shown_layers(len(history), 6)]
    note = "Dots: means over neighbouring positions. Lines: the fitted power law, its exponent ± standard error."
    sheet = Sheet(3.7 + legend_height(len(curves), 2), f"Loss by position, {history[-1].split}", note)
    x = _counting(logarithmic([1, *(curve.positions for curve in curves)], _POSITION, most=9))
    panel = Panel(sheet, (0.7, TOP, 6.2, 3.2), x, linear([curve.loss for curve in curves], "loss L(T) (nats)"))
    keys = []
    for curve, colour in zip(curves, RAMP(np.linspace(1, 0, len(curves)))[::-1], strict=True):
        dots = {"color": colour, "marker": "o", "markersize": 3.2}
        if fit := curve.fit:
            positions = np.geomspace(curve.positions[0], curve.positions[-1], 64)
            panel.line(positions, fit(positions), color=colour, linewidth=1.2)
            panel.dots(curve.positions, curve.loss, **dots)
            formula = f"{fit.floor:.2f} + {number(fit.scale)} T".replace("-", "−")
            keys.append(Key(f"step {curve.step:,}: {formula}", dots, f"−{fit.alpha:.2f} ± {fit.alpha_error:.2f}"))
        else:
            dots |= {"linestyle": ":", "linewidth": 0.8}
            panel.line(curve.positions, curve.loss, **dots)
            keys.append(Key(f"step {curve.step:,}: the data fix no exponent", dots))
    if not any(np.isfinite(curve.loss).any() for curve in curves):
        panel.say("no finite loss")
    sheet.legend(keys, 2)
    return sheet


def loss_by_step(history: Sequence[LossCurve]) -> Sheet:
    """A curve for each doubling of the position."""
    positions = np.concatenate([curve.positions for curve in history])
    ends = [positions.min(), positions.max()] if positions.size else []
    groups = np.intersect1d(position_group(np.array([*ends, *2.0 ** np.arange(32)])), position_group(positions))
    losses = np.full((len(groups), len(history)), np.nan)
    for column, curve in enumerate(history):
        _, rows, points = np.intersect1d(groups, position_group(curve.positions), return_indices=True)
        losses[rows, column] = curve.loss[points]
    steps = np.maximum([curve.step for curve in history], 0.5)  # step 0 needs a place on the log axis

    note = "A curve for each doubling of the position, averaged over its neighbours."
    sheet = Sheet(3.8, f"Loss by training step, {history[-1].split}", note)
    x = _counting(logarithmic([steps], "training step"))
    panel = Panel(sheet, (0.7, TOP, 5.4, 3.3), x, linear([losses], "loss (nats)"))
    colours = _counting(logarithmic([positions], _POSITION, margin=0))
    for group, loss in zip(groups, losses, strict=True):
        colour = RAMP(float(colours(positions[position_group(positions) == group].mean())))
        panel.line(steps, loss, color=colour, linewidth=1.3, marker="o" if len(steps) <= 24 else "", markersize=3)
    sheet.colour_bar(panel.right, panel.top, panel.bottom, colours, RAMP)
    if not np.isfinite(losses).any():
        panel.say("no finite loss")
    return sheet


def _counting(scale: Scale) -> Scale:
    return replace(scale, ticks=[(at, text) for at, text in scale.ticks if at % 1 == 0])
