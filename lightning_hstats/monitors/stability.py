"""`Stability`: the signals that lie behind loss spikes, so that an alert can name its likely cause."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hstats.errors import WarnOnce
from lightning_hstats.health.signals.collector import StepSummary
from lightning_hstats.health.signals.observer import Observer
from lightning_hstats.health.signals.predictions import measure_predictions
from lightning_hstats.health.signals.weights import nan_as_inf
from lightning_hstats.health.signals.window import SignalWindow
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.base import Record, Scalars
from lightning_hstats.records.signals import Signal

_WEIGHTS_EVERY = 5  # steps between two norms of all weights
_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_per_block = partial(Signal, per="block", tag="")
_gradient = partial(Signal, merge="root_of_sum", least_change=50, tag="")
_weights = partial(Signal, merge="root_of_sum", bad="either", least_change=1.2, tag="")

_PROBED = (
    _per_block("max_logit", merge="max", scale="asinh", least_change=5, limit=1000),
    _per_block("min_entropy", merge="min", bad="low", scale="linear", least_change=1),
    _per_block("max_load", merge="max", least_change=2),
    _per_block("idle_experts", merge="max", scale="linear", least_change=0.3, limit=0.49),
    Signal("output_entropy", bad="low", least_change=4, limit=0.2, tag=""),
    Signal("probe_loss", bad=None, tag=""),
)
_ON_PROBE = tuple(replace(signal, on_probe=True) for signal in _PROBED)
_UPDATE = _per_block("update_ratio", merge="norm_ratio", least_change=3, least_lasting=2.5)
_LOGGED = (*_ON_PROBE, _UPDATE, _per_block("grad_norm", merge="root_of_sum"))
_TAGS = {
    "max_logit": "hstats_attention/max_logit",
    "min_entropy": "hstats_attention/min_entropy",
    "update_ratio": "hstats_update/max_ratio",
    "grad_norm": "hstats_gradient/norm",
    "max_load": "hstats_router/max_load",
}


class Stability(Monitor):
    """Measures attention logits, expert load, output entropy, and the size of updates, weights and gradients.

    `SpikeAlerts` checks these signals, and uses them to name an alert's likely cause. Updates and gradients are
    measured on every step, and weights on every fifth, without a host sync.

    Args:
        every_n_steps: How often to measure attention, experts and output entropy on the probe, and to log the scalars.

    Example:
        >>> from lightning_hstats import HStats, SpikeAlerts
        >>> callback = HStats([Stability(every_n_steps=25), SpikeAlerts()])
    """

    wants = frozenset({"gradients", "probe"})
    needs_training = may_be_late = True
    signals = (
        *_ON_PROBE,
        _UPDATE,
        _gradient("block_grad_norm", per="block"),
        _gradient("embedding_grad_norm"),
        _gradient("head_grad_norm"),
        _weights("weight_norm", per="block"),
        _weights("outer_weight_norm"),
    )

    def __init__(self, *, every_n_steps: int = 50) -> None:
        super().__init__(every_n_steps=every_n_steps)

    def start(self, context: Context) -> None:
        super().start(context)
        model = context.model
        if model.sharding.hides_parameters and context.ranks.rank == 0:
            context.say(
                "HStats: ZeRO 3 partitions the weights between passes, so weight norms and updates are not measured."
            )
        self._window = SignalWindow(_LOGGED, slots=1).to(context.device)
        self._latest: dict[str, Tensor] = {}
        self._optimised: list[str] = []  # of the embedding and the head, in this step
        self._not_held: dict[str, list[nn.Parameter]] = {}  # by no optimizer, by module, as first seen in this window
        self._probed, self._described, self._warn = False, context.ranks.rank > 0, WarnOnce()

    @property
    def _blocks(self) -> list[nn.Module]:
        return [self.context.model.modules[path] for path in self.context.blocks]

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        if not self.context.updates_in_backward:
            self.context.weights.remember()
        model = self.context.model  # by the end of the step, the loop may have cleared all gradients
        self._optimised = [path for path in (model.embedding, model.head) if path and self._is_optimised(path)]

    def measure_step(self, step: Step) -> dict[str, Tensor]:
        measured = {}
        if (updates := self.context.weights.update_squares()) is not None:
            # A loss scaler skips the update after an overflow.
            measured["update_ratio"] = updates.where(updates[0].any(), np.nan) if step.loss_scaled else updates
        if self.context.updates_in_backward:
            self.context.weights.remember()
        if step.grad_squares is not None:
            squares, model = nan_as_inf(step.grad_squares), self.context.model
            measured["block_grad_norm"] = squares[:-3]
            if model.embedding in self._optimised:
                measured["embedding_grad_norm"] = squares[-3]
            if model.head in self._optimised:
                measured["head_grad_norm"] = squares[-2]
        weights = self.context.weights.squares() if (step.index + 1) % _WEIGHTS_EVERY == 0 else None
        if weights is not None:
            measured |= {"weight_norm": weights[:-1], "outer_weight_norm": weights[-1]}
        # A run's first values tell logits that have grown from those that a pretrained model came with.
        self._probed = (step.index + 1) % self.every_n_steps == 0 or step.index == 0
        if self._probed:
            measured |= self._on_probe()
        total = {} if step.grad_square is None else {"grad_norm": step.grad_square}
        self._latest = measured | total
        return measured

    def _is_optimised(self, path: str) -> bool:
        """False if a module has gradients that no optimizer holds. Only those of optimizers are measured."""
        if path not in self._not_held or any(map(_is_trained, self._not_held[path])):
            held = held_by(self.context.optimizers)
            parameters = self.context.model.modules[path].parameters()
            self._not_held[path] = [each for each in parameters if id(each) not in held]
        return not any(map(_is_trained, self._not_held[path]))

    def flush(self) -> None:
        self._not_held.clear()
        self._window.reset()  # it holds the latest step alone
        self._window.update([StepSummary(0, [], _on_host(self._latest))], len(self._blocks))

    def windows(self) -> Mapping[str, Mergeable]:
        return {"latest": self._window}

    def report(self, step: int) -> Iterable[Record]:
        values = self._window.read()[1]
        if not self._probed:  # the run has ended between two logging steps
            sees_all_heads = self.context.model.sharding.tensor_mesh is None
            values |= dict.fromkeys((signal.name for signal in _ON_PROBE), np.zeros(0))
            if sees_all_heads:
                values |= _on_host(self._on_probe())
        scalars = {}
        for name, tag in _TAGS.items():
            known = values[name][~np.isnan(values[name])]
            if len(known) and np.isfinite(known).all():
                scalars[tag] = float(known.min() if name == "min_entropy" else known.max())
        return [Scalars(step=step, values=scalars)] if scalars else []

    def close(self) -> None:
        self._latest, self._not_held = {}, {}

    def _on_probe(self) -> dict[str, Tensor]:
        probe = self.context.probe
        if not probe.usable:
            if probe.problem and not self._described:
                self._described = True
                self.context.say("HStats: attention and experts are not measured, since there is no probe.")
            return {}
        try:
            observer = Observer(self._blocks, probe.tokens.token_mask)
            with probe.saving_once():
                probe.run(around=observer.watching())
                predictions = measure_predictions(probe) if probe.can_read else {}
        except NoProbe:
            return {}
        if observer.error is not None:
            self._warn("Attention and experts could not be measured on the probe", observer.error)
            return predictions
        results = observer.results()
        if not self._described:
            self._described = True
            self._say_what_is_hidden(results.get("max_logit"))
        return results | predictions

    def _say_what_is_hidden(self, logits: Tensor | None) -> None:
        unseen = [True] * len(self._blocks) if logits is None else logits.isnan().tolist()
        attending = [any(_ATTENTION.search(type(m).__name__) for m in block.modules()) for block in self._blocks]
        hidden = [str(index) for index, pair in enumerate(zip(unseen, attending, strict=True)) if all(pair)]
        if hidden or all(unseen):
            self.context.say(
                f"HStats: no attention logits are logged{'' if all(unseen) else ' for blocks ' + ', '.join(hidden)}. "
                "They need softmax attention that is eager, or that uses SDPA, FlexAttention or FlashAttention."
            )


def _is_trained(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.grad is not None


def _on_host(values: dict[str, Tensor]) -> dict[str, Any]:
    return {name: value.cpu().double().numpy() for name, value in values.items()}
