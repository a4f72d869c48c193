"""Finding the model that a loop without a trainer trains, and watching it."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import get_worker_info

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.discovery.parts import find_parts
from lightning_hstats.model.discovery.tree import past_data_parallel
from lightning_hstats.recorder.trial import trial_of_this_process
from lightning_hstats.recorder.watching import watch
from lightning_hstats.trial_folder import TrialFolder


class ModelFinder:
    """Watches the first model that is called with gradients and that an optimizer trains.

    Calls inside a compiled function cannot be seen, so such a model is watched from its first update on.
    """

    def __init__(self, folder: TrialFolder) -> None:
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self._folder, self._updates = folder, 0
        self._tried: WeakSet[nn.Module] = WeakSet()
        self._problem = "No module contains the optimizer's parameters."
        self._hooks = ExitStack()
        self._hooks.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_update)))
        call = nn.Module.__call__

        # A global forward hook would come too late to add hooks to the call that it reports.
        def noticing_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled():
                self._before_call(module)
            return call(module, *args, **kwargs)

        nn.Module.__call__ = noticing_call  # type: ignore[method-assign]
        self._hooks.callback(setattr, nn.Module, "__call__", call)

    def close(self) -> None:
        self._hooks.close()

    def _before_call(self, module: nn.Module) -> None:
        if self._is_done():
            self.close()
            return
        if module in self._tried:
            return
        held = held_by(self.optimizers)
        if any(id(each) in held and each.requires_grad for each in module.parameters()):
            self._tried.update(module.modules())
            if not self._watch_best([module], needs_head=True):
                self._watch_best(_modules_that(lambda other: any(each is module for each in other.modules())))

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_done():
            return
        held, self._updates = held_by([optimizer]), self._updates + 1

        def is_trained(module: nn.Module) -> bool:
            return any(id(each) in held for each in module.parameters())

        def has_gradients(module: nn.Module) -> bool:  # the optimizer may hold master weights
            return any(each.grad is not None for each in module.parameters())

        if self._updates == 1:
            self._watch_best(_modules_that(is_trained) or _modules_that(has_gradients))
        if not self._is_done() and self._updates >= self._folder.steps:
            self._folder.give_up(f"{self._problem} To pass overrides, call `lightning_hstats.watch` in the script.")

    def _is_done(self) -> bool:
        trial = trial_of_this_process()
        return get_worker_info() is not None or trial is None or trial.is_taken

    def _watch_best(self, modules: list[nn.Module], *, needs_head: bool = False) -> bool:
        """Watch the first that has blocks and a head, or else the last that has blocks."""
        held, best = set(held_by(self.optimizers)), None
        for module in modules:
            try:
                parts = find_parts(past_data_parallel(module), Options(), held)
            except SetupError as error:
                self._problem = str(error)
                continue
            if parts.head is not None or not needs_head:
                best = module
            if parts.head is not None:
                break
        if best is not None:
            watch(best, log_dir=self._folder.logs)
        return best is not None


def _modules_that(condition: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """Return such modules of this process, the smallest first, and a wrapper before what it wraps."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module) and hasattr(each, "training"))
    return sorted(filter(condition, modules), key=lambda each: (len([*each.parameters()]), -len([*each.modules()])))
