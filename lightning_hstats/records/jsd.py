"""How far each layer's prediction is from the model's own, on the probe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import isfinite

import numpy as np

from lightning_hstats.figures import Axis, Figure, Guide, Heatmap, Line, Panel
from lightning_hstats.figures.style import GREY, MAGENTA, ORANGE, number, token_label
from lightning_hstats.records.base import Array, Record, shown_layers
from lightning_hstats.records.views import (
    STEP,
    Card,
    Choices,
    Snapshots,
    View,
    aligned,
    block_axis,
    legend_key,
    over_training,
    row_names,
    shown_steps,
    thinning,
)

_TOKENS = 32  # whose labels fit side by side in a column of a paper
_BITS = Axis("JSD, bits", range=(0, 1))


@dataclass(frozen=True, kw_only=True, eq=False)
class JSDSnapshot(Record):
    """One snapshot of `LayerJSD`. Tokens with a non-finite readout have depth 0 and are in no mean."""

    KIND = "jsd"
    VIEW = View(
        "layers",
        "Layer JSD",
        40,
        "The JSD says how far a block's own prediction is from the model's final one: 0 bits is the same, 1 is nothing "
        "in common. A token settles where it first drops to the threshold; one that settles late is deep-thinking.",
        "No layer JSD was logged. Add LayerJSD() to the monitors; it logs after its first every_n_steps steps.",
    )
    jsd: Array  # [layers, tokens], bits
    mean: Array  # [layers]
    depth: Array  # [tokens]: the settling depth c, from 1
    token_ids: Array  # [tokens]
    rows: Array  # [tokens]: the probe row of each token
    text: tuple[str, ...]  # per token; its id in angle brackets without a tokenizer
    threshold: float
    depth_fraction: float
    deep_from: int  # the least c that is deep-thinking
    deep_thinking_ratio: float
    settling_depth: float  # mean c / n
    supervised_deep_thinking_ratio: float | None = None  # only where prompts are masked
    supervised_settling_depth: float | None = None

    def scalars(self) -> dict[str, float]:
        values = {f"layer_{layer:02d}": self.mean[layer] for layer in shown_layers(len(self.mean), 16)}
        for name in ("deep_thinking_ratio", "settling_depth"):
            values |= {name: getattr(self, name), f"supervised_{name}": getattr(self, f"supervised_{name}")}
        return {f"hstats_jsd/{name}": float(v) for name, v in values.items() if v is not None and isfinite(v)}

    def block_values(self) -> dict[str, Array]:
        return {"hstats_jsd/mean": self.mean}

    def slimmed(self) -> "JSDSnapshot":
        return replace(self, jsd=np.empty((len(self.mean), 0)), text=())

    @classmethod
    def cards(cls, runs: Sequence[Snapshots], choices: Choices) -> Iterator[Card]:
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
            yield Card("Mean JSD by block over training", steps, run.key, wide=True, tag="hstats_jsd/by_step")


def _by_block(records: Mapping[Snapshots, JSDSnapshot]) -> Figure:
    marks: list[Line | Guide] = []
    notes = ["A block has settled if it is at or below the threshold. Early blocks usually have not yet."]
    for run, record in records.items():
        blocks, settled = np.arange(len(record.mean)), record.mean <= record.threshold
        marks.append(run.line(blocks, record.mean, "mean JSD", marker="none"))
        for which, marker, size, state in ((settled, "dot", 1.5, "settled"), (~settled, "ring", 1, "not settled yet")):
            style = {"dash": "none", "marker": marker, "size": size, "text": [state] * int(which.sum())}
            marks.append(run.line(blocks[which], record.mean[which], "", "mean JSD", **style))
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
    """Cut the probe's rows into pieces that fit a figure."""
    passages = []
    for start, stop in pairwise([*np.flatnonzero(np.diff(record.rows, prepend=-1)), len(record.rows)]):
        for first in range(start, stop, _TOKENS):
            last = min(first + _TOKENS, stop)
            name = f"row {record.rows[start]}, tokens {first - start}–{last - start - 1}"
            passages.append((name, slice(first, last)))
    return passages


def _by_token(record: JSDSnapshot, passage: int) -> Figure:
    if passage >= len(passages := _passages(record)):
        return Figure([], note="This run's probe has no such passage.")
    name, span = passages[passage]
    words, depth = [f"“{token_label(word, 80)}”" for word in record.text[span]], record.depth[span]
    marks: list[Line | Heatmap] = [Heatmap(record.jsd[:, span], _BITS, text=[words] * len(record.mean))]
    deep = depth >= record.deep_from
    for which, kind, colour in (((depth > 0) & ~deep, "settles here", ORANGE), (deep, "deep-thinking", MAGENTA)):
        at = np.flatnonzero(which)
        text = [f"{words[index]} settles" for index in at]
        marks.append(Line(at, depth[at] - 1, kind, colour, dash="none", marker="diamond", size=0.8, text=text))
    x = Axis(range=(-0.5, len(words) - 0.5), names=[token_label(word) for word in record.text[span]])
    note = "A column is the prediction made at its token. ␣ is a space."
    panel = Panel(marks, x, block_axis(row_names(len(record.mean))))
    return Figure([panel], subtitle=f"probe {name}; step {record.step:,}", note=note)


def _by_step(run: Snapshots) -> Figure:
    rows = run.fields("mean")
    means, names = aligned([mean[None] for _, mean in rows])
    panel = Panel([Heatmap(means.T, _BITS, x=[step for step, _ in rows])], STEP, block_axis(names))
    return Figure([panel], subtitle="mean over the probe's tokens", note=thinning([run]))
