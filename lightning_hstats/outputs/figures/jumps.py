"""The empirical CDFs of the jumps."""

from typing import Any

import numpy as np

from lightning_hstats.outputs.figures.scale import Scale, linear, logarithmic, number
from lightning_hstats.outputs.figures.sheet import BLUE, GREEN, GREY, ORANGE, TOP, Key, Panel, Sheet, legend_height
from lightning_hstats.records.base import Array
from lightning_hstats.records.jumps import Jumps

_COLOURS = {"token": BLUE, "step": ORANGE, "segment": GREEN}


def jump_cdf(record: Jumps) -> Sheet:
    """All levels of the last block on one log axis: distances solid, norm changes dashed."""
    curves: list[tuple[Array, Array, dict[str, Any]]] = []
    keys, spans, notes, layers = [], [], [], set()
    for kind, levels, dashes in (
        ("distance", record.distance, "-"),
        ("norm change", record.norm_change, (0, (3, 1.5))),
    ):
        for level, values in levels.items():
            if (layer := values.last_layer) is None:
                continue
            layers.add(layer)
            x, share = values.cdf(layer)
            style: dict[str, Any] = {"color": _COLOURS.get(level, GREY), "linestyle": dashes}
            curves.append((x, share, style))
            spans.append(_without_left_tail(x, share))
            median = f"median {number(values.p50[layer])}" if values.count[layer] else "none finite"
            keys.append(Key(f"{level} {kind}: {median}", style))
            if kind == "distance":
                apart = {"zero": values.zeros[layer], "not finite": values.non_finite[layer]}
                also = ", ".join(f"{int(count):,} {name}" for name, count in apart.items() if count)
                notes.append(f"{int(values.count[layer]):,} {level}" + (f" ({also})" if also else ""))
    floor = 0.0 if record.rounding_floor is None else float(record.rounding_floor[-1])
    floor_style: dict[str, Any] = {"color": GREY, "linestyle": ":"}
    if floor > 0:
        keys.insert(len(notes), Key(f"16-bit rounding floor (step): {number(floor)}", floor_style))

    block = f"block {layers.pop()}" if len(layers) == 1 else "the last block"
    title = f"Jumps of the hidden state in {block}, step {record.step:,}"
    sheet = Sheet(3.7 + legend_height(len(keys), 2), title, "Jumps counted: " + (", ".join(notes) or "none"))
    x_scale = logarithmic([*spans, floor], "distance ‖b − a‖, or norm change |‖b‖ − ‖a‖|")
    y_scale = Scale(-0.02, 1.02, linear([0, 1]).ticks, "share of jumps below")
    panel = Panel(sheet, (0.7, TOP, 6.2, 3.2), x_scale, y_scale)
    for x, share, style in curves:
        panel.line(x, share, **style)
    if floor > 0:
        panel.upright(floor, **floor_style)
    if not any(span.size for span in spans):
        panel.say("no jump above zero")
    sheet.legend(keys, 2)
    return sheet


def _without_left_tail(x: Array, share: Array) -> Array:
    """Norm changes near zero reach down for decades, in a line too flat to see."""
    return x[max(int(np.searchsorted(share, share[0] + 0.005)) - 1, 0) :] if x.size else x
