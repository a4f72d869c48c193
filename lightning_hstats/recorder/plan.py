"""What each step has to do. It is decided at start-up, and is the same on all ranks."""

from dataclasses import dataclass, replace
from functools import cached_property

from lightning_hstats.model.discovery.description import Description
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.monitors.base import Monitor, defining


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Until start-up is done, a plan does less. Afterwards only `without_readout` and a failed monitor change it."""

    description: Description
    probe: Probe
    active: tuple[Monitor, ...]  # the monitors that are on
    observers: tuple[Monitor, ...]  # those that are shown the driver's batches
    extra_passes: bool  # False under `probe=False`
    has_layers: bool  # some rank has run the blocks, so their rows are known
    is_final: bool = False  # all ranks have

    def without_readout(self, reason: str) -> "Plan":
        """The final norm and head have turned out not to give the model's logits, so nothing may rely on them."""
        description = replace(self.description, no_losses=reason, has_unproven_logits=False)
        return replace(self, description=description, probe=self.probe.without_readout())

    @cached_property
    def wants(self) -> frozenset[str]:
        return frozenset(want for monitor in self.active for want in monitor.wants)

    @cached_property
    def monitors(self) -> tuple[Monitor, ...]:
        """The monitors that are shown steps, and report."""
        return self.observers if self.has_layers else ()

    @cached_property
    def preparing(self) -> tuple[Monitor, ...]:
        """The monitors that use the probe before an update."""
        return defining("before_step", self.observers) if self.is_final else ()

    @cached_property
    def reporting_first(self) -> tuple[Monitor, ...]:
        """The monitors that also report after a new run's first step."""
        return tuple(monitor for monitor in self.observers if monitor.reports_first_step and self.is_final)

    @cached_property
    def observing_passes(self) -> tuple[Monitor, ...]:
        return defining("observe", self.observers)

    @cached_property
    def measuring_blocks(self) -> tuple[Monitor, ...]:
        return defining("measure_block", self.observers)

    @cached_property
    def reads_states(self) -> bool:
        return bool(self.measuring_blocks) or any("norms" in monitor.wants for monitor in self.observers)

    @cached_property
    def reads_losses(self) -> bool:
        return "losses" in self.wants and not self.description.divided_by

    @cached_property
    def head_periods(self) -> tuple[int, ...]:
        """Where the model makes no logits, we run its head on the training steps that these divide."""
        return tuple(monitor.run_head_every_n_steps for monitor in self.observers if "losses" in monitor.wants)

    def may_run_head(self, step: int | None) -> bool:
        """Whether we may make logits for a batch of a training ``step``, or else of an evaluation."""
        if not self.extra_passes or self.description.no_losses or self.description.divided_by:
            return False
        return step is None or not self.is_final or any((step + 1) % period == 0 for period in self.head_periods)
