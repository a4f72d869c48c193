"""Each source's loss as a signal."""

from dataclasses import replace
from functools import cache

import numpy as np

from lightning_hstats.metrics.data import SourceSums
from lightning_hstats.records.alerts import Signals
from lightning_hstats.records.signals import SOURCE_LOSS, Signal

_LEAST_TOKENS = 16  # of a source in a step; the mean of fewer says little


@cache
def _declared(source: str) -> Signal:
    # In nats: a source may have one row in a step, and where its loss is low, a hard row can have several times that.
    return Signal(f"{SOURCE_LOSS}/{source}", scale="linear", least_change=2, least_lasting=1, tag="")


def with_sources(signals: Signals, window: SourceSums) -> Signals:
    """Add the sources' losses from a merged window to the signals of the same steps."""
    by_name, losses = window.read(), {}
    for source in window.names[1:]:  # the first is a mix of all sources that have no name
        total, scored, _ = by_name.get(source, np.zeros((window.slots, 3)))[signals.steps % window.slots].T
        is_known = (scored >= _LEAST_TOKENS) & np.isfinite(total)
        losses[_declared(source)] = np.where(is_known, total / np.maximum(scored, 1), np.nan).astype(np.float32)
    per_step = signals.per_step | {signal.name: values for signal, values in losses.items()}
    return replace(signals, declared=(*signals.declared, *losses), per_step=per_step)
