"""Records of any size, made without a model."""

import numpy as np

from lightning_hstats.records.alerts import Alert, Incident, Signals
from lightning_hstats.records.base import Origin, Start
from lightning_hstats.records.data import DataWindow, Row, TokenCounts
from lightning_hstats.records.decoding import Decoding
from lightning_hstats.records.jsd import JSDSnapshot
from lightning_hstats.records.jumps import BINS, BINS_PER_DECADE, LOWEST_DECADE, Distribution, Jumps
from lightning_hstats.records.loss import LossCurve, PowerLaw
from lightning_hstats.records.trajectories import Paths

ORIGIN = Origin(run_id="run", branch="branch")
START = Start(step=0, parent=None, time=1.0, stage="fit", blocks=("a", "b"), parameters=9, ranks=1, monitors=())
WORDS = tuple(f" {word}" for word in ["A", "farmer", "has", "twelve", "eggs", "and", "sells", "five", "of", "them"])
ODD_WORDS = (r"$\frac{$", "$x^2$", "\n", "\x1b[31m", "\x00", "中文", "🙂", "\ud800", "\u202e", "", "  ", "W" * 500)


def text(tokens, words=WORDS):
    return tuple(words[index % len(words)] for index in range(tokens))


def distribution(values):
    """``values`` is ``[layers, n]``."""
    edges = 10.0 ** (np.arange(BINS + 1) / BINS_PER_DECADE + LOWEST_DECADE)
    rows = [row[np.isfinite(row)] for row in values]

    def each(statistic):
        return np.array([statistic(row) if row.size else np.nan for row in rows])

    return Distribution(
        first_bin=0,
        counts=np.array([np.histogram(row, edges)[0] for row in rows]),
        zeros=(values == 0).sum(1),
        non_finite=(~np.isfinite(values)).sum(1),
        count=np.isfinite(values).sum(1),
        mean=each(np.mean),
        p50=each(np.median),
        p99=each(lambda row: np.quantile(row, 0.99)),
        max=each(np.max),
    )


def jumps(step=49, layers=4, count=2000, factor=1.0, floor=None):
    random = np.random.default_rng(step)
    sizes = {"token": 30, "step": 0.4, "segment": 14}
    values = {level: factor * size * random.lognormal(0, 0.4, (layers, count)) for level, size in sizes.items()}
    return Jumps(
        step=step,
        distance={level: distribution(v) for level, v in values.items()},
        norm_change={level: distribution(v * random.uniform(0, 0.3, v.shape)) for level, v in values.items()},
        norm=distribution(values["token"]),
        first_pairs=distribution(values["token"][:, :1]),
        later_pairs=distribution(values["token"][:, 1:]),
        since_start=np.linspace(0.1, 0.4, layers),
        start_step=0,
        rounding_floor=None if floor is None else np.full(layers, floor),
    )


def loss(step=49, length=256, split="val", factor=1.0, fitted=True):
    positions = np.arange(1, length + 1)
    fit = PowerLaw(
        floor=2 + 20 / (step + 20) ** 0.5,
        scale=3.2,
        alpha=0.47,
        floor_error=0.1,
        scale_error=0.1,
        alpha_error=0.05,
        r2=0.9,
    )
    values = factor * (fit(positions) + np.random.default_rng(step).normal(0, 0.08, length))
    return LossCurve(
        step=step,
        split=split,
        positions=positions,
        loss=values,
        counts=np.full(length, 8),
        mean=3.0,
        log_z=9.0,
        non_finite=0,
        fit=fit if fitted else None,
        no_fit=None if fitted else "flat",
        in_context=None,
        in_context_positions=None,
    )


def jsd(step=49, layers=12, tokens=64, factor=1.0, words=WORDS):
    speed = np.random.default_rng(step).uniform(0.5, 6, tokens) * np.log(step + 2) / 4
    values = factor * (1 - (np.arange(1, layers + 1)[:, None] / layers) ** speed)
    depth = np.where(np.isfinite(values).all(0), (values <= 0.5).argmax(0) + 1, 0)
    return JSDSnapshot(
        step=step,
        jsd=values,
        mean=values.mean(1) if tokens else np.full(layers, np.nan),
        depth=depth,
        token_ids=np.arange(tokens),
        rows=np.arange(tokens) // 30,
        text=text(tokens, words),
        threshold=0.5,
        depth_fraction=0.85,
        deep_from=int(np.ceil(0.85 * layers)),
        deep_thinking_ratio=0.2 * factor,
        settling_depth=0.6 * factor,
        top_ids=np.add.outer(np.arange(layers), np.arange(tokens)) % len(words),
        top_text={str(index): word for index, word in enumerate(words)},
    )


def paths(step=49, points=24, tokens=16, components=6, factor=1.0, words=WORDS):
    phase = np.random.default_rng(step).uniform(0, 6, (tokens, 1, components))
    calls = np.arange(points)[:, None]
    states = factor * 0.85**calls * np.cos(0.6 * calls + phase)
    return Paths(
        step=step,
        axis="recurrence",
        points=np.arange(points),
        projected=states - states.mean(1, keepdims=True),
        distance=np.linalg.norm(states - states[:, -1:], axis=2),
        explained=0.5 ** np.arange(1, components + 1),
        token_ids=np.arange(tokens),
        text=text(tokens, words),
        last_move=0.013,
        mean_cosine=0.4,
    )


def decoding(step=49, prompts=4, length=16, words=WORDS, answers=True):
    random = np.random.default_rng(step)
    steps = np.arange(length)[:, None]
    commit = np.array([random.permutation(length) for _ in range(prompts)]).reshape(prompts, 1, length)
    known = {
        "answer_spans": np.tile([length // 2, length // 2 + 3], (prompts, 1)),
        "right": np.tile(length // 3 <= steps.T, (prompts, 1)),
        "settled": np.full(prompts, length // 3 + 1),
        "accuracy": 0.75,
        "settled_at": 0.4,
    }
    return Decoding(
        step=step,
        predictions=random.integers(len(words), size=(prompts, length, length)),
        changed=(random.random((prompts, length, length)) < 0.15) & (steps < commit),
        committed=steps == commit,
        prompts=("".join(words),) * prompts,
        words={str(index): word for index, word in enumerate(words)},
        **(known if answers else {}),
    )


def incident(step=150, layers=4, steps=60, factor=8.0, **fields):
    random = np.random.default_rng(step)
    at = np.arange(step + 10 - steps, step + 10)
    per_layer = {
        name: size * (1 + np.arange(layers) / layers) * random.lognormal(0, 0.02, (steps, layers))
        for name, size in {"norm": 10, "norm_max": 30, "jump": 8, "jump_max": 20, "first_norm": 90}.items()
    }
    for values in per_layer.values():
        values[at == step, layers // 2 :] *= factor
    per_step = {"loss": random.normal(3, 0.1, steps), "grad_norm": np.where(at == step, 9 * factor, 1.0)}
    per_step["learning_rate"] = np.full(steps, 3e-4)
    alert = {"step": step, "kind": "spike", "signal": "norm", "layer": layers // 2, "rank": 0, "batch_idx": step}
    signals = Signals(step=step + 9, steps=at, per_layer=per_layer, per_step=per_step)
    return Incident(step=step + 9, alert=Alert(**(alert | fields)), signals=signals)


def data(step=49, words=WORDS):
    losses = np.linspace(0, 12, len(words), dtype=np.float32)
    place = {"step": step, "epoch": 0, "batch_idx": step, "sample": 1, "position": 0, "rank": 0}
    batch = {"source": words[0], "id_name": "id", "id": words[1]}
    text = {"words": tuple(words), "trained": losses > 2, "losses": np.where(losses > 2, losses, np.nan)}
    row = Row(**place, **batch, **text, loss=7.0, tokens=9, usual_loss=3.0, score=1 + step / 100, checksum=step)
    return DataWindow(
        step=step,
        split="train",
        sources=tuple(words[:3]),
        losses=np.array([2.0, 3.0, 4.0]) + 10 / (step + 10),
        tokens=np.array([600, 300, 100]),
        counts=TokenCounts(tokens=2000, trained=1000, padding=500, rows=50, without_target=2, cut_off=5, longest=50),
        rows=(row,),
        example=row,
    )
