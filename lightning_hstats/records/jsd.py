"""How far each layer's prediction is from the model's own, on the probe."""

from dataclasses import dataclass
from math import isfinite

from lightning_hstats.records.base import Array, Record, shown_layers


@dataclass(frozen=True, kw_only=True, eq=False)
class JSDSnapshot(Record):
    """One snapshot of `LayerJSD`. Tokens with a non-finite readout have depth 0 and are in no mean."""

    KIND = "jsd"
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
