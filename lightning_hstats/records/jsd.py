"""How far each layer's prediction is from the model's own, on the probe."""

from dataclasses import dataclass, replace
from math import isfinite
from typing import Self

import numpy as np

from lightning_hstats.records.base import Array, Record
from lightning_hstats.records.layers import shown_layers

_LOGGED_LAYERS = 16  # as scalars; the record holds all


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
    supervised: Array | None = None  # [tokens], bool: the prediction made there has a loss
    supervised_mean: Array | None = None  # [layers]
    top_ids: Array | None = None  # [layers, tokens]: what each block would predict
    top_text: dict[str, str] | None = None  # str(id) -> text, for those ids
    layers: tuple[tuple[int, int], ...] | None = None  # (block, call) of each row; None where row == block

    def top_tokens(self, tokens: slice = slice(None)) -> list[list[str]]:
        """Return the text that each block would predict, by block and token. Records of 0.1.0 have none."""
        if self.top_ids is None:
            return []
        texts = self.top_text or {}
        return [[texts.get(str(token), f"<{token}>") for token in row] for row in self.top_ids[:, tokens].tolist()]

    def without_text(self) -> Self:
        positions = np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)  # in each token's own row
        return replace(self, text=tuple(f"#{at}" for at in positions), top_ids=None, top_text=None)

    def scalars(self) -> dict[str, float]:
        values = {f"layer_{layer:02d}": self.mean[layer] for layer in shown_layers(len(self.mean), _LOGGED_LAYERS)}
        for name in ("deep_thinking_ratio", "settling_depth"):
            values |= {name: getattr(self, name), f"supervised_{name}": getattr(self, f"supervised_{name}")}
        return {f"hstats_jsd/{name}": float(v) for name, v in values.items() if v is not None and isfinite(v)}

    def block_values(self) -> dict[str, Array]:
        values = {"hstats_jsd/mean": self.mean}
        if self.supervised_mean is not None:
            values["hstats_jsd/supervised_mean"] = self.supervised_mean
        return values
