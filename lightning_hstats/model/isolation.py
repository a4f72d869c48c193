"""Running a user's modules without leaving a trace on training."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Dropout off, no gradients, and no compiled code."""
    # The flags are set directly: a module's own `train()` may merge or move weights.
    training = [module for module in root.modules() if module.training]
    # Weights cast without gradients would stay in autocast's cache, and be used for training.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)
        for module in training:
            module.training = True


@contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """The same random numbers each time, and training's own put back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    cpu_state = torch.get_rng_state()
    device_state = accelerator.get_rng_state(device) if accelerator else None
    try:
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if accelerator:
            accelerator.set_rng_state(torch.Generator(device).manual_seed(0).get_state(), device)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)


@contextmanager
def full_precision() -> Iterator[None]:
    """Float32 matrix products in float32. Torch has two switches for this, and refuses to read a mix of them."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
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


@contextmanager
def isolated(root: nn.Module, device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    """All of the above, for a probe pass."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(evaluating(root))
        stack.enter_context(fixed_randomness(device))
        stack.enter_context(full_precision())
        stack.enter_context(torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code would skip the probe's hooks
        # On its fast path torch's own encoder passes nested tensors between its layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield
