"""Whether activation checkpointing recomputes what the forward pass computed. It only observes real steps."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_hstats import torch_private
from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review
from lightning_hstats.health.checks.learning import depends_on_mode
from lightning_hstats.model.capture.passes import Step
from lightning_hstats.model.discovery.parameters import is_dense
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.stream import float_tensors

# The first step compiles, and what starts at zero hides dropout for a while.
_OBSERVED_STEPS = (1, 24)
_SAMPLE = 256  # values of an output
_MOST_CALLS = 64  # of a module in a step
_DIFFERENT, _DIFFERENT_SHARE = 0.1, 0.05  # of a typical value; of the values. A router's flip changes fewer


class Recomputation(Family):
    """Its hooks are global, so that no copy of the model takes them along. They are on for two steps of a run."""

    checks = ("recompute_differs",)
    needs_sequences = False

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._hooks = ExitStack()
        self._paths: dict[int, str] = {}  # of the modules in blocks, by their id
        self._device = torch.device("cpu")
        self._is_compiled = False
        self._reset()

    def _reset(self) -> None:
        self._outputs: dict[str, list[Tensor]] = defaultdict(list)
        self._states: dict[str, list[int]] = defaultdict(list)  # of the random generator, at each forward call
        self._draws: set[str] = set()  # the modules that have advanced it
        self._other_state: set[str] = set()  # those that were recomputed from a state that no forward call had
        self._recomputed: list[tuple[str, Tensor, list[Tensor]]] = []  # each with the forward pass's samples
        self._has_recomputed = False

    def start_step(self, steps_seen: int) -> None:
        self._hooks.close()
        if steps_seen not in _OBSERVED_STEPS:
            return
        self._is_compiled = torch_private.has_compiled_graphs()  # a new hook would make them compile again
        if not self._is_compiled:
            parts = self.run.model
            inner = (each for block in parts.blocks for each in parts.modules[block].named_modules(prefix=block))
            self._paths = {id(module): weights.without_wrappers(path) for path, module in inner}
            self._device = parts.compute_device()
            self._hooks.enter_context(register_module_forward_pre_hook(self._before))
            self._hooks.enter_context(register_module_forward_hook(self._after))

    def end_step(self, step: Step) -> None:
        self._hooks.close()
        self._outputs.clear()
        self._states.clear()

    def close(self) -> None:
        self._hooks.close()

    def _before(self, module: nn.Module, _args: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._paths:
            return
        path = self._paths[id(module)]
        with torch_private.outside_dispatch_modes():
            state = self._random_state()
        if not torch_private.in_backward():
            self._states[path].append(state)
            return
        self._has_recomputed = True
        if path in self._draws and state not in self._states[path] and any(map(depends_on_mode, module.modules())):
            self._other_state.add(path)

    def _after(self, module: nn.Module, _args: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or id(module) not in self._paths:
            return
        path, found = self._paths[id(module)], float_tensors(output)[:1]
        # Selective checkpointing counts operators, and must find the same ones when it recomputes.
        with torch_private.outside_dispatch_modes(), torch.no_grad():
            if not torch_private.in_backward() and self._states[path][-1:] != [self._random_state()]:
                self._draws.add(path)
            if not found or not is_dense(found[0]) or len(self._states[path]) > _MOST_CALLS:
                return
            sample = weights.sample(found[0], _SAMPLE)
        if torch_private.in_backward():
            self._recomputed.append((path, sample, list(self._outputs[path])))
        else:
            self._outputs[path].append(sample)

    def _random_state(self) -> int:
        is_host = self._device.type == "cpu"
        state = torch.get_rng_state() if is_host else torch.get_device_module(self._device).get_rng_state(self._device)
        return hash(state.numpy().tobytes())

    def review(self, review: Review) -> None:
        recomputed, other_state, has_recomputed = self._recomputed, self._other_state, self._has_recomputed
        self._reset()
        if not has_recomputed:
            if self._is_compiled:
                review.skip("the run is compiled, which hides recomputation from hooks", *self.checks)
            elif review.steps_seen > _OBSERVED_STEPS[0]:
                review.skip("no block was recomputed", *self.checks)
            return
        differing = [path for path, sample, earlier in recomputed if _differs_from_all(sample, earlier)]
        if not differing and not other_state:
            review.passes(*self.checks)
            return
        layer = weights.first_block(self.run.model, [*differing, *other_state])
        in_block = [path for path in differing if weights.block_of(self.run.model, path) == layer]
        evidence = f"block {layer} has dropout, and was recomputed with a different RNG state"
        review.find(
            "recompute_differs",
            "error",
            "Activation checkpointing does not reproduce the forward pass, so the gradients are wrong.",
            evidence=f"`{in_block[0]}` returned a different output in the backward pass" if in_block else evidence,
            advice=(
                "Keep `preserve_rng_state=True`. A block must not use its own random generator, or read state that "
                "changes between its forward and backward passes."
            ),
            layer=layer,
        )


def _differs_from_all(sample: Tensor, earlier: list[Tensor]) -> bool:
    """A module may run several times in a step, so a recomputation can belong to any of its calls."""
    alike = [each for each in earlier if each.shape == sample.shape]
    if not alike or len(sample) < _SAMPLE // 8:
        return False
    values = torch.stack([sample, *alike]).float().cpu()
    is_different = (values[1:] - values[0]).abs() > _DIFFERENT * values[0].abs().mean()
    return bool(is_different.float().mean(1).min() > _DIFFERENT_SHARE)
