"""Whether a block's backward pass is the derivative of its forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_hstats.health.checks.deep import DeepFamily, longest_row
from lightning_hstats.health.checks.family import Review
from lightning_hstats.health.checks.repeats import Repeats
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.stream import first_states, float_tensors, state_like
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.probe.operations import InFloat32, Operations
from lightning_hstats.model.probe.runner import Runner

_TOKENS = 16
_DIRECTIONS = 5
_STEPS = (1e-3, 1e-2, 2e-4)  # of the values' size. Small ones cross fewer kinks, and large ones round less
_SAME, _WRONG = 2e-3, 5e-3  # relative errors. Sound blocks are mostly below 1e-4, and wrong ones start near 2e-2
_OVER_NOISE = 4


class _Mismatch(NamedTuple):
    error: float
    noise: float  # between two step sizes
    custom: list[str]  # the functions in the block that have a backward pass of their own
    is_deliberate: bool


class WrongBackward(DeepFamily):
    checks = ("wrong_backward",)

    def examine(self, review: Review, runner: Runner, batch: TrainedBatch) -> None:
        parts, outcomes, is_busy = self.run.model, dict[int, _Mismatch | Exception | None](), list[bool]()

        def before(block: int) -> Callable[..., None]:
            def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
                if block in outcomes or is_busy:
                    return
                is_busy.append(True)
                try:
                    outcomes[block] = _test_block(unwrapped(module), args, kwargs)
                except Exception as error:
                    outcomes[block] = error
                is_busy.clear()

            return hook

        repeats = Repeats(
            runner, batch.example, longest_row(runner, batch, _TOKENS), in_training_mode=True, cache=False
        )
        kept = torch.zeros(len(repeats.rows), repeats.length, dtype=torch.bool)
        with ExitStack() as hooks:
            for block, path in enumerate(parts.blocks):
                hooks.enter_context(parts.modules[path].register_forward_pre_hook(before(block), with_kwargs=True))
            repeats.run(kept)
        for block, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                review.skip(f"block {block} cannot run by itself in float32: {outcome!r:.100}", *self.checks)
            elif outcome is not None:
                self._judge(review, block, outcome)
        if outcomes and "wrong_backward" not in review.reasons:
            review.passes(*self.checks)

    def _judge(self, review: Review, block: int, mismatch: _Mismatch) -> None:
        if not mismatch.error > max(_WRONG, _OVER_NOISE * mismatch.noise):
            review.skip(f"the finite differences of block {block} are too noisy", *self.checks)
        elif mismatch.is_deliberate or not mismatch.custom:  # torch's own derivatives are right
            review.skip(f"block {block} stops gradients or uses a straight-through estimator", *self.checks)
        else:
            review.find(
                "wrong_backward",
                "error",
                "A block's backward pass is not the derivative of its forward pass, so the gradients are wrong.",
                evidence=(
                    f"in block {block}, it differs from a finite difference by {mismatch.error:.2g}, with a noise of "
                    f"{mismatch.noise:.1g}"
                ),
                advice=f"Test {', '.join(f'`{name}`' for name in mismatch.custom)} with `torch.autograd.gradcheck`.",
                layer=block,
            )


def _test_block(block: nn.Module, args: Any, kwargs: Any) -> _Mismatch | None:
    """Test the gradient of the block's input, and then that of its trained weights. None means that both are right."""
    given = first_states(args, kwargs)
    if given is None:
        raise ValueError("it takes no hidden states")
    states = given.detach().float().clone().requires_grad_()
    operations = InFloat32(1, 1)

    def forward() -> Tensor:
        copied = with_tensors((args, kwargs), lambda _, each: states.clone() if each is given else each.clone())
        with operations, torch.autocast(states.device.type, enabled=False):
            return state_like(float_tensors(block.forward(*copied[0], **copied[1])), states)[0].float()

    trained = [each for each in block.parameters() if each.requires_grad and each.dtype == torch.float32]
    mismatch = _compare(forward, [states], operations, has_residual=True)
    if mismatch is None and trained:
        mismatch = _compare(forward, list(trained), operations, has_residual=False)
    return mismatch


def _compare(
    forward: Callable[[], Tensor], leaves: list[Tensor], operations: Operations, *, has_residual: bool
) -> _Mismatch | None:
    """Compare ``<u, Jv>`` from central differences with ``<Jᵀu, v>`` from autograd, for random ``u`` and ``v``."""
    with torch.enable_grad():
        output = forward()
    if not output.requires_grad:
        return None
    custom, passes_through = _watch_custom_functions(output)
    generator = torch.Generator(output.device).manual_seed(0)
    weights = [torch.randn(output.shape, generator=generator, device=output.device) for _ in range(_DIRECTIONS)]
    by_autograd, residual = [], []
    for seed, weight in enumerate(weights):
        gradients = torch.autograd.grad(output, leaves, weight, retain_graph=True, materialize_grads=True)
        by_autograd.append(sum(float((g * v).sum()) for g, v in zip(gradients, _direction(leaves, seed), strict=True)))
        if has_residual and output.shape == leaves[0].shape:
            residual.append(float((weight * next(_direction(leaves, seed))).sum()))
    expected = torch.tensor(by_autograd, device="cpu")
    # The residual connection's part is right in any case, and would hide the rest.
    size = min(float(each.abs().mean()) for each in (expected, expected - torch.tensor(residual or 0.0, device="cpu")))

    estimates: list[Tensor] = []
    for step in _STEPS:
        differences = [_difference(forward, leaves, seed, step) for seed in range(_DIRECTIONS)]
        estimates.append(torch.tensor([float((d * u).sum()) for d, u in zip(differences, weights, strict=True)]))
        size = max(size, 0.01 * float(estimates[-1].abs().mean()), 1e-30)
        if (estimates[-1] - expected).abs().median() <= _SAME * size:
            return None
    error = min(float((each - expected).abs().median()) for each in estimates)
    noise = min(float((each - estimates[0]).abs().median()) for each in estimates[1:])
    is_deliberate = bool(passes_through) or operations.quantizes or operations.stops_gradients
    return _Mismatch(error / size, noise / size, custom, is_deliberate)


def _direction(leaves: list[Tensor], seed: int) -> Iterator[Tensor]:
    """Draw it again for each use, since it is as large as the block's weights."""
    for index, leaf in enumerate(leaves):
        generator = torch.Generator(leaf.device).manual_seed(1 + seed + _DIRECTIONS * index)
        size = leaf.detach().square().mean().sqrt().clamp_min(1e-3)
        yield size * torch.randn(leaf.shape, generator=generator, device=leaf.device)


def _difference(forward: Callable[[], Tensor], leaves: list[Tensor], seed: int, step: float) -> Tensor:
    originals, outputs = [leaf.data for leaf in leaves], []
    try:
        for sign in (1, -1):
            for leaf, original, direction in zip(leaves, originals, _direction(leaves, seed), strict=True):
                leaf.data = original + sign * step * direction
            outputs.append(forward())
    finally:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.data = original
    return (outputs[0] - outputs[1]) / (2 * step)


def _watch_custom_functions(output: Tensor) -> tuple[list[str], list[str]]:
    """Return their names, and a list that the backward pass fills with those that only scale or mask a gradient."""
    custom, passes_through = dict[str, None](), list[str]()

    def watch(node: Any) -> None:
        def hook(inputs: Any, outputs: Any) -> None:
            made, given = (next((each for each in side if each is not None), None) for side in (inputs, outputs))
            if made is not None and given is not None and made.shape == given.shape:
                ratios = (made / given)[(made != 0) & (given != 0)]
                if not len(ratios) or (ratios - ratios.median()).abs().median() <= 1e-5 * ratios.median().abs():
                    passes_through.append(node.name())

        node.register_hook(hook)

    waiting, seen = [output.grad_fn], set[Any]()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            if isinstance(node, BackwardCFunction) or "CppNode" in node.name():
                custom[node.name().removesuffix("Backward")] = None
                watch(node)
    return list(custom), passes_through
