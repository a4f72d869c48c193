"""Matplotlib figures of records. They use no pyplot and change no global setting, so any thread may draw them."""

from lightning_hstats.outputs.figures.alert import alert_signals
from lightning_hstats.outputs.figures.decoding import decoding_trace
from lightning_hstats.outputs.figures.jsd import jsd_by_block, jsd_by_step, jsd_by_token
from lightning_hstats.outputs.figures.jumps import jump_cdf
from lightning_hstats.outputs.figures.loss import loss_by_position, loss_by_step
from lightning_hstats.outputs.figures.paths import path_distance, path_grid

__all__ = [
    "alert_signals",
    "decoding_trace",
    "jsd_by_block",
    "jsd_by_step",
    "jsd_by_token",
    "jump_cdf",
    "loss_by_position",
    "loss_by_step",
    "path_distance",
    "path_grid",
]
