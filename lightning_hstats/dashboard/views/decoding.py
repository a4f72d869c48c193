"""When a masked-diffusion model knows its answer."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from lightning_hstats.dashboard import plots
from lightning_hstats.dashboard.cards import Card, Choices, Content, having, over_training
from lightning_hstats.dashboard.runs import Shown, record_at
from lightning_hstats.records.alerts import plain
from lightning_hstats.records.decoding import Decoding

TITLE = "Decoding"
GUIDE = (
    "Decoding runs from left to right, with a row for each output position. Orange is a change of the top prediction, "
    "blue a commit, green the whole answer being right. Green that starts before blue is an answer known early."
)
MISSING = "No decoding traces were logged. For a masked-diffusion model, add DecodingTrace(...) to the monitors."

_COLOURS = {"answer right": plots.GOOD, "prediction changed": "#f0932b", "committed": "#2f7ed8"}
_MOST_HOVERED = 1 << 18  # cells


def cards(runs: Sequence[Shown], choices: Choices) -> Iterator[Card]:
    if not (found := having(runs, Decoding)):
        return
    step = choices.step(found.values())
    records: dict[Shown, Decoding] = {run: record_at(entries, step) for run, entries in found.items()}
    prompts = max((record.prompts for record in records.values()), key=len)
    prompt = int(choices.pick("prompt", "Prompt", {str(i): plain(f"{i}: {p[-50:]}") for i, p in enumerate(prompts)}))
    for run, record in records.items():
        yield Card("Decoding trace", partial(_trace, record, prompt), run, moves=True, wide=True)
    yield over_training("Prompts that end right", found, "share", accuracy="accuracy")
    moments = {"settled_at": "stays right from", "first_match": "first right at"}
    yield over_training("When the answer is known", found, "share of the decoding steps", **moments)


def _trace(record: Decoding, prompt: int) -> Content:
    if prompt >= len(record.prompts):
        return {"note": "This run has no such prompt."}
    predictions = record.predictions[prompt].T  # [length, steps]
    length, steps = predictions.shape
    state = np.zeros((length, steps))  # 0, or the colour's number from 1; later ones cover earlier ones
    said, shapes = [f"Step {record.step:,}."], []
    if record.right is not None and record.answer_spans is not None and record.settled is not None:
        start, stop = record.answer_spans[prompt]
        state[start:stop, record.right[prompt]] = 1
        box = {"x0": 0.5, "x1": steps + 0.5, "y0": start - 0.5, "y1": stop - 0.5, "name": "answer", "showlegend": True}
        shapes.append({"type": "rect", "line": {"color": plots.GOOD, "width": 2}, **box})
        settled = record.settled[prompt]
        said.append(f"The answer stays right from decoding step {settled} of {steps}." if settled else "It ends wrong.")
    state[record.changed[prompt].T] = 2
    state[record.committed[prompt].T] = 3
    texts = {token: record.words.get(str(token), f"<{token}>") for token in np.unique(predictions).tolist()}
    words = {token: plots.token(word) for token, word in texts.items()}
    scale = [[(i + end) / 4, c] for i, c in enumerate([plots.GREY + "22", *_COLOURS.values()]) for end in (0, 1)]
    gap = 1 if max(length, steps) <= 64 else 0
    style = {"colorscale": scale, "zmin": -0.5, "zmax": 3.5, "showscale": False, "xgap": gap, "ygap": gap}
    traces = [plots.heatmap(range(1, steps + 1), range(length), state, "", "step %{x}, position %{y}", **style)]
    if predictions.size <= _MOST_HOVERED:
        traces[0]["text"] = [[words[token] for token in row] for row in predictions.tolist()]
        traces[0]["hovertemplate"] = "step %{x}, position %{y}<br>predicts “%{text}”<extra></extra>"
    for name, colour in list(_COLOURS.items())[0 if shapes else 1 :]:
        traces.append(
            plots.line([np.nan], [np.nan], name, colour, mode="markers", marker={"symbol": "square", "size": 12})
        )
    final = predictions[:, -1].tolist()
    rows = list(range(0, length, -(-length // 32)))
    labels = {"tickvals": rows, "ticktext": [f"“{words[final[row]]}” at {row}" for row in rows]}
    x = plots.axis("decoding step", showgrid=False, range=[0.5, steps + 0.5], dtick=-(-steps // 16))
    y = plots.axis("output position, with its final token", showgrid=False, range=[length - 0.5, -0.5]) | labels
    return {
        "facts": [("prompt", plain(record.prompts[prompt])), ("output", plain("·".join(texts[t] for t in final)))],
        "figure": plots.figure(traces, x, y, shapes=shapes, height=max(340, 120 + 14 * len(rows))),
        "note": " ".join(said),
    }
