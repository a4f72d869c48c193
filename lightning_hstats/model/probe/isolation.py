"""The conditions under which a user's modules are run, and which leave no trace on training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from lightning_hstats.model.discovery.module_kinds import is_scripted
from lightning_hstats.model.discovery.sharding import Sharding
from lightning_hstats.model.probe.flex import flex_in_chunks
from lightning_hstats.model.probe.randomness import OwnRandomness
from lightning_hstats.model.probe.transaction import SaveOnce, transaction
from lightning_hstats.process_wide import shared
from lightning_hstats.torch_private import has_compiled_graphs, modules_in, parameter_table


@contextmanager
def isolated(
    modules: Sequence[nn.Module],
    sharding: Sharding,
    device: torch.device,
    *inputs: Any,
    save_once: SaveOnce | None = None,
) -> Iterator[None]:
    """Run modules in eval mode, without gradients and on fixed random numbers. Restore them, and ``inputs``, after."""
    with ExitStack() as stack:
        inner = modules_in(modules)
        kinds = set(map(type, inner))
        parameters = chain.from_iterable(parameter_table(each).values() for each in inner)
        devices = {device, *(parameter.device for parameter in parameters if parameter is not None)}
        randomness = stack.enter_context(OwnRandomness(devices))
        roots = [*modules, *inputs]
        stack.enter_context(
            transaction(roots, sharding, before_operator=randomness.before_operator, save_once=save_once)
        )
        stack.enter_context(torch.no_grad())
        # Weights cast without gradients would stay in autocast's cache, and be used for training.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if any(issubclass(kind, nn.MultiheadAttention) for kind in kinds):
            # Torch's own encoder has a fast path that passes our hooks by. Any mode keeps this thread off it.
            stack.enter_context(BaseTorchFunctionMode())
        stack.callback(_restore_modes, [(module, module.training) for module in inner])
        logging = {kind for kind in kinds if hasattr(kind, "log_dict")}
        for module in inner:
            _set_training(module, False)
            if type(module) in logging:  # a LightningModule would add the pass to the user's metrics
                vars(module).update(log=_ignore, log_dict=_ignore)
        yield


@contextmanager
def exact_and_eager(device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    """Run uncompiled and in the weights' own precision, or under ``autocast`` for kernels that take no float32."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(_full_precision(device.type))
        stack.enter_context(torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False))
        if has_compiled_graphs():  # they would skip the probe's hooks
            stack.enter_context(_uncompiled())
        stack.enter_context(flex_in_chunks())
        yield


def call_on_its_device(module: nn.Module, states: Tensor, sharding: Sharding) -> Any:
    """Call a module on ``states``, which a model that is spread over devices would have moved to it."""
    weight = next(module.parameters(), None)
    if weight is not None and not weight.is_meta and not sharding.gathers_parameters:  # else a hook brings the weight
        states = states.to(weight.device)
    return module(states)


def set_modes(root: nn.Module, in_eval_mode: Sequence[nn.Module]) -> None:
    """Inside `isolated`, and only after the last training step: put all other modules into training mode."""
    evaluating = set(map(id, in_eval_mode))
    for module in root.modules():
        _set_training(module, id(module) not in evaluating)


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:
        _set_training(module, training)


def _set_training(module: nn.Module, training: bool) -> None:
    """Set it directly: a module's own `train()` may merge or move weights."""
    if is_scripted(module):
        module.training = training
    else:
        vars(module)["training"] = training  # several times quicker than a module's `__setattr__`


def _ignore(*_args: Any, **_kwargs: Any) -> None:
    pass


@shared
@contextmanager
def _uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


@shared
@contextmanager
def _full_precision(device_type: str) -> Iterator[None]:
    """Float32 matrix products in float32. Torch has two switches for this, and refuses to read a mix of them."""
    on_gpu, on_cpu = backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    if (on_gpu if device_type == "cuda" else on_cpu).fp32_precision in ("ieee", "none"):
        yield
        return
    each = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "highest"
    try:
        torch.set_float32_matmul_precision("highest")
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, each, strict=True):
            backend.fp32_precision = precision
