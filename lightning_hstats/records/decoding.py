"""What a decoder predicted and committed, step by step."""

from dataclasses import dataclass, replace
from typing import Self

from lightning_hstats.records.base import Array, Record


@dataclass(frozen=True, kw_only=True, eq=False)
class Decoding(Record):
    """One snapshot of `DecodingTrace`. Decoding steps count from 1."""

    KIND = "decoding"
    predictions: Array  # [prompts, steps, length]: top-1 ids; -1 where there is none, which reads as "" in `words`
    changed: Array  # [prompts, steps, length], bool
    committed: Array  # [prompts, steps, length], bool: committed at this very step
    prompts: tuple[str, ...]
    words: dict[str, str]  # str(id) -> text, for the ids in `predictions`
    answers: tuple[str, ...] | None = None  # the expected text, by prompt
    answer_spans: Array | None = None  # [prompts, 2]: start and stop in the generated part
    right: Array | None = None  # [prompts, steps], bool: the whole span is right
    settled: Array | None = None  # [prompts]: the step from which it stays right; 0 if it ends wrong
    accuracy: float | None = None
    settled_at: float | None = None  # mean s / steps over the prompts that end right
    first_match: float | None = None  # likewise, of the first step at which the span is right
    committed_at: float | None = None  # likewise, of the step that commits the span's last token
    given_answers: tuple[str, ...] | None = None  # the text in each answer's span at the end

    def without_text(self) -> Self:
        return replace(self, prompts=("",) * len(self.prompts), words={}, answers=None, given_answers=None)

    def scalars(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in ("accuracy", "settled_at", "first_match", "committed_at")}
        return {f"hstats_decoding/{name}": value for name, value in values.items() if value is not None}
