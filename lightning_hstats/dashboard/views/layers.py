"""At which depth the model makes up its mind."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.cards import Card, Choices, Content, having, legend, over_training, thinning
from lightning_hstats.dashboard.runs import Shown, fields, record_at, thinned
from lightning_hstats.records.events import Entry
from lightning_hstats.records.jsd import JSDSnapshot

TITLE = "Layer JSD"
GUIDE = (
    "The JSD says how far a block's own prediction is from the model's final one: 0 bits is the same, 1 is nothing "
    "in common. A token settles where it first drops to the threshold; one that settles late is deep-thinking."
)
MISSING = "No layer JSD was logged. Add LayerJSD() to the monitors; it logs after its first every_n_steps steps."

_TOKENS = 64  # whose labels fit side by side


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    if not (found := having(runs, JSDSnapshot)):
        return
    step = choices.step(found.values())
    records: dict[Shown, JSDSnapshot] = {run: record_at(entries, step) for run, entries in found.items()}
    most = max((_passages(record) for record in records.values()), key=len)
    passage = int(
        choices.pick("passage", "Probe text", {str(i): name for i, (name, _) in enumerate(most)} or {"0": ""})
    )
    yield Card("Mean JSD by block", partial(_by_block, records), moves=True)
    shares = {"deep_thinking_ratio": "deep-thinking ratio", "settling_depth": "mean settling depth c / n"}
    shares["supervised_deep_thinking_ratio"] = "ratio over supervised tokens"
    yield over_training("Depth of thinking over training", found, "share", **shares)
    for run, entries in found.items():
        yield Card("JSD by token and block", partial(_by_token, records[run], passage), run, moves=True, wide=True)
        yield Card("Mean JSD by block over training", partial(_by_step, run, entries), run, wide=True)


def _by_block(records: Mapping[Shown, JSDSnapshot]) -> Content:
    traces, notes = [], []
    for run, record in records.items():
        passed = record.mean <= record.threshold
        name = legend(run, records, f"step {record.step:,}")
        traces.append(
            plots.line(
                range(len(record.mean)),
                record.mean,
                name,
                run.colour,
                mode="lines+markers",
                marker={
                    "size": 10 if len(passed) < 40 else 6,
                    "symbol": ["circle" if p else "x-thin-open" for p in passed],
                },
                hovertext=["passes" if p else "fails" for p in passed],
                hovertemplate=name + "<br>block %{x}: %{y:.3f} bits, %{hovertext}<extra></extra>",
            )
        )
        whose = f"{run.label}: deep" if len(records) > 1 else "Deep"
        notes.append(f"{whose}-thinking ratio {plots.number(record.deep_thinking_ratio)}.")
    # Runs that agree share one threshold line and one band.
    shapes = [
        {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": threshold, "y1": threshold}
        | {"line": {"color": plots.GREY, "dash": "dash", "width": 1.5}}
        | {"label": {"text": f"threshold {threshold:g}", "textposition": "start", "yanchor": "top", "xanchor": "left"}}
        for threshold in {record.threshold for record in records.values()}
    ]
    regimes = {(record.deep_from, len(record.mean)): run.colour for run, record in records.items()}
    shapes += [
        {"type": "rect", "x0": first - 1.5, "x1": blocks - 0.5, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        | {"fillcolor": colour + "26" if len(regimes) > 1 else plots.GREY + "30", "line": {"width": 0}}
        | {"label": {"text": "deep", "textposition": "top center"}}
        for (first, blocks), colour in regimes.items()
    ]
    x = plots.block_axis(max(blocks for _, blocks in regimes))
    figure = plots.figure(traces, x, plots.axis("JSD, bits", range=[-0.04, 1.04]), shapes=shapes)
    return {"figure": figure, "note": " ".join(["● passes the threshold, × fails it.", *notes])}


def _passages(record: JSDSnapshot) -> list[tuple[str, slice]]:
    """The probe's rows, in pieces that fit a figure."""
    passages = []
    for start, stop in pairwise([*np.flatnonzero(np.diff(record.rows, prepend=-1)), len(record.rows)]):
        for first in range(start, stop, _TOKENS):
            last = min(first + _TOKENS, stop)
            passages.append(
                (f"row {record.rows[start]}, tokens {first - start}–{last - start - 1}", slice(first, last))
            )
    return passages


def _by_token(record: JSDSnapshot, passage: int) -> Content:
    passages = _passages(record)
    if passage >= len(passages):
        return {"note": "This run's probe has no such passage."}
    name, span = passages[passage]
    labels, depth = [plots.token(word, 12) for word in record.text[span]], record.depth[span]
    blocks, columns = len(record.mean), np.arange(len(labels))
    words = [plots.token(word, 80) for word in record.text[span]]
    hover = "“%{text}”, block %{y}<br>%{z:.3f} bits"
    traces = [plots.heatmap(columns, range(blocks), record.jsd[:, span], "JSD, bits", hover, zmin=0, zmax=1)]
    traces[0]["text"] = [words] * blocks
    deep = depth >= record.deep_from
    for which, kind, colour in (((depth > 0) & ~deep, "settles here", "white"), (deep, "deep-thinking", plots.ALERT)):
        traces.append(
            plots.line(
                columns[which],
                depth[which] - 1,
                kind,
                colour,
                mode="markers",
                marker={"size": 8, "color": colour, "line": {"color": "#222", "width": 1}},
                hovertext=[f"“{words[i]}” settles at depth {depth[i]} of {blocks}" for i in columns[which]],
                hovertemplate="%{hovertext}<extra></extra>",
            )
        )
    x = plots.axis(
        "", tickvals=columns, ticktext=labels, tickangle=-60, showgrid=False, range=[-0.5, len(labels) - 0.5]
    )
    note = f"Step {record.step:,}, probe {name}. A column is the prediction made at its token."
    return {"figure": plots.figure(traces, x, plots.block_axis(blocks), height=400), "note": note}


def _by_step(run: Shown, entries: Sequence[Entry]) -> Content:
    rows = fields(thinned(entries), "mean")
    means = np.stack([mean for _, mean in rows], axis=1)
    hover = "step %{x:,}, block %{y}<br>%{z:.3f} bits"
    trace = plots.heatmap(
        [entry.step for entry, _ in rows], range(len(means)), means, "JSD, bits", hover, zmin=0, zmax=1
    )
    figure = plots.figure([trace], plots.axis("step", showgrid=False, tickformat=",d"), plots.block_axis(len(means)))
    return {"figure": figure, "note": thinning({run: entries})}
