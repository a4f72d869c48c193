"""Inspects one model after another into one run."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.inspection import texts
from lightning_hstats.inspection.evaluation import evaluate
from lightning_hstats.model.discovery.parts import Parts, find_parts
from lightning_hstats.model.discovery.tree import past_data_parallel, unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary, tokenizer_of
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.inspector import Inspector
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings, inspection_defaults, options_from


@dataclass(kw_only=True)
class CheckpointSeries:
    """The checkpoints of one training, or a single model. See `inspect_model` for the arguments."""

    log_dir: str | os.PathLike[str]
    is_kept: bool = True
    tokenizer: Any = None
    monitors: Sequence[Monitor] | None = None
    extra: Sequence[Monitor] = ()
    every_n_steps: int | None = None
    length: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._carried: dict[str, Any] = {}  # from one checkpoint to the next, as over a resume
        self._last_step = -1
        self._blocks: int | None = None

    @property
    def run_id(self) -> str | None:
        """None until a model was inspected."""
        return self._carried.get("run_id")

    def inspect(
        self, step: int, model: nn.Module, data: Any, progress: Callable[[Iterable[Any]], Iterable[Any]] = iter
    ) -> None:
        """Add what the monitors see of ``model`` on ``data`` to the run. ``progress`` may wrap the batches."""
        if step <= self._last_step:
            raise SetupError(f"The steps of a series must increase, but step {step:,} follows {self._last_step:,}.")
        root = past_data_parallel(model)
        options = options_from({"tokenizer": tokenizer_of(self.tokenizer, unwrapped(root)), **self.options})
        settings = Settings(
            monitors=self.monitors,
            extra=self.extra,
            every_n_steps=self.every_n_steps,
            options=options,
            defaults=inspection_defaults,
        )
        parts = find_parts(root, options)
        if self._blocks not in (None, len(parts.blocks)):
            raise SetupError(
                f"The model of step {step:,} has {len(parts.blocks)} blocks, but the earlier ones have "
                f"{self._blocks}. Inspect different models separately."
            )
        batches, settings = self._batches(data, parts, settings)
        info = RunInfo(
            log_dir=self.log_dir,
            is_kept=self.is_kept,
            saved=self._carried,
            step=step,
            stage="validate",
            inspects=True,
            alone=True,
        )
        inspector = Inspector(root, settings, info, strict=True)
        try:
            evaluate(inspector, progress(batches), settings.options)
            self._carried = inspector.state_dict() | {"monitors": inspector.monitor_states()}
        except BaseException as error:
            inspector.close(error)
            raise
        inspector.close()
        self._last_step, self._blocks = step, len(parts.blocks)

    def release(self) -> None:
        """Let go of the latest model, which the user's own monitors and reference cycles would keep in memory."""
        for monitor in (*(self.monitors or ()), *self.extra):
            vars(monitor).pop("context", None)
        gc.collect()

    def _batches(self, data: Any, parts: Parts, settings: Settings) -> tuple[Iterable[Any], Settings]:
        """Return the batches, and settings that have a probe of the same text if ``data`` is text."""
        items = [data] if isinstance(data, Tensor | Mapping | str) else data
        if not isinstance(items, Iterable):
            raise SetupError(f"`data` must be texts or batches, but is {data!r:.60}.")
        first, items = texts.peek(items)
        if not isinstance(first, str):
            return items, settings
        options = settings.options
        rows = texts.rows_of(items, Vocabulary(options.tokenizer, None), texts.row_length(parts, self.length))
        if options.probe is None:
            settings = replace(settings, options=replace(options, probe=texts.probe_of(rows, parts)))
        return [texts.batch_of(row, parts) for row in rows], settings
