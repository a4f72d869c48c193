"""The hooks on a user's model. They change nothing, never raise, and trace under `torch.compile`.

eager:     hook ─────────────────────────────► listener(event, site, payload)
compiled:  hook ─► one opaque operator ─(when the graph runs)─► the same listener
"""

import ast
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils.hooks import RemovableHandle

from lightning_hstats.model.nested import tensors_in
from lightning_hstats.model.parts import Parts
from lightning_hstats.model.sharding import is_distributed
from lightning_hstats.model.tree import unwrapped


class Listener(Protocol):
    def __call__(self, event: str, site: int, message: Any, borrowed: bool) -> None:
        """``borrowed`` tensors are a compiler's buffers, which it reuses once the call returns."""


_live: dict[int, Callable[[Any], None]] = {}
_keys = itertools.count()


@torch.library.custom_op("hstats::tap", mutates_args=["clock"], tags=(torch.Tag.cudagraph_unsafe,))
def _tap(clock: Tensor, key: Tensor, form: str, tensors: list[Tensor]) -> None:
    """All taps claim to write to one ``clock``, so that a compiler neither drops nor reorders them.

    ``key`` is a tensor, not a constant, so that blocks can share one compiled graph.
    """
    if deliver := _live.get(int(key.numpy())):
        deliver(_filled(_parsed(form), iter(tensors)))


_parsed = lru_cache(maxsize=256)(ast.literal_eval)


def _form(value: Any, tensors: list[Tensor]) -> str:
    """``value`` as a Python literal with ``...`` for each tensor. What is no literal becomes None."""
    if isinstance(value, Tensor):
        tensors.append(value.detach().full_tensor() if is_distributed(value) else value.detach())
        return "..."
    if isinstance(value, Mapping):
        return "{" + "".join([f"{key!r}:{_form(item, tensors)}," for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "(" + "".join([f"{_form(item, tensors)}," for item in value]) + ")"
    if isinstance(value, (bool, str)) or (isinstance(value, (int, float)) and has_static_value(value)):
        return f"{value!r}".replace("inf", "1e999") if isinstance(value, float) else f"{value!r}"
    return "None"


def _filled(form: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(form, dict):
        return {key: _filled(item, tensors) for key, item in form.items()}
    if isinstance(form, tuple):
        return tuple([_filled(item, tensors) for item in form])
    return next(tensors) if form is ... else form


def block_states(output: Any) -> Tensor | None:
    """The hidden states in what a block returns."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, (list, tuple)):
        return block_states(output[0]) if output else None
    return next(iter(tensors_in(output).values()), None)


def logits_in(output: Any, widths: tuple[int, ...]) -> list[Tensor]:
    """The logits in what a model returns: one tensor, or chunks along time."""
    if isinstance(output, Tensor):
        fits = output.ndim in (2, 3) and output.is_floating_point() and output.shape[-1] in widths
        return [output] if fits else []
    if isinstance(output, Mapping):
        return logits_in(output["logits"] if "logits" in output else tuple(output.values()), widths)
    if isinstance(output, (list, tuple)):
        found = [logits_in(item, widths) for item in output]
        if isinstance(output, list) and all(len(chunk) == 1 for chunk in found):
            return [chunk[0] for chunk in found]
        for logits in found:
            if logits:
                return logits
        return []
    return logits_in(output.logits, widths) if hasattr(output, "logits") else []


def _needs_grad(output: Any) -> bool:
    if isinstance(output, Tensor):
        return output.requires_grad
    if isinstance(output, (Mapping, list, tuple)):
        return any([_needs_grad(item) for item in (output.values() if isinstance(output, Mapping) else output)])  # noqa: C419
    return False


def _inert(*_: Any) -> None:
    """What a hook becomes in a copied or saved model."""


def _make_inert() -> Callable[..., None]:
    return _inert


class _Hook:
    def __init__(self, taps: "Taps", event: str, site: int) -> None:
        self.taps, self.event, self.site = taps, event, site
        self.key = torch.tensor(next(_keys), device="cpu")

    def __call__(self, module: nn.Module, args: Any, rest: Any = None) -> None:
        compiling = torch.compiler.is_compiling()
        if not compiling and not self.taps.listening:
            return
        payload: Any
        if self.event == "enter":
            # DDP and FSDP run `training_step` by passing it off as the module's forward.
            redirected = not compiling and getattr(unwrapped(module).forward, "__name__", "") == "wrapped_forward"
            payload = ((), {}) if redirected else (args, rest)
        elif self.event == "embed":
            payload = args[0] if args else None
        elif self.event == "block":
            payload = block_states(rest)
        else:
            payload = logits_in(rest, self.taps.widths)
        adapter_off = self.taps.adapter is not None and bool(self.taps.adapter.disable_adapters)
        needs_grad = self.event not in ("enter", "embed") and _needs_grad(rest)
        message = (payload, torch.is_grad_enabled(), needs_grad, adapter_off)
        if compiling:
            tensors: list[Tensor] = []
            _tap(self.taps.clock, self.key, _form(message, tensors), tensors)
        else:
            self.taps.listener(self.event, self.site, message, False)

    def deliver(self, message: Any) -> None:
        if self.taps.listening:
            self.taps.listener(self.event, self.site, message, True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_inert, ()


class Taps:
    """Events: "enter" and "exit" for `Parts.callers`, "embed", "block" and "head"; a site is an index of its kind.

    Each message is ``(payload, gradients are enabled, the output needs them, a PEFT adapter is switched off)``.
    """

    def __init__(self, parts: Parts, widths: tuple[int, ...], listener: Listener) -> None:
        self.listener, self.widths = listener, widths
        self.listening = False
        self.clock = torch.zeros(1, device="cpu")
        inner = [module for path in parts.blocks for module in parts.modules[path].modules()]
        self.adapter: Any = next((m for m in inner if isinstance(getattr(m, "disable_adapters", None), bool)), None)
        self._handles: list[RemovableHandle] = []
        self._hooks: list[_Hook] = []
        for site, path in enumerate(parts.callers):
            module = parts.modules[path]
            self._handles.append(module.register_forward_pre_hook(self._hook("enter", site), with_kwargs=True))
            # Before FSDP's own hook, while the head's weights are still gathered.
            self._handles.append(module.register_forward_hook(self._hook("exit", site), prepend=True))
        if parts.embedding:
            self._handles.append(parts.modules[parts.embedding].register_forward_pre_hook(self._hook("embed", 0)))
        for site, path in enumerate(parts.blocks):
            self._handles.append(parts.modules[path].register_forward_hook(self._hook("block", site)))
        if parts.head:
            self._handles.append(parts.modules[parts.head].register_forward_hook(self._hook("head", 0)))
        _forget_compiled_graphs()

    def _hook(self, event: str, site: int) -> _Hook:
        hook = _Hook(self, event, site)
        _live[int(hook.key)] = hook.deliver
        self._hooks.append(hook)
        return hook

    def remove(self) -> None:
        self.listening = False
        for handle in self._handles:
            handle.remove()
        for hook in self._hooks:
            del _live[int(hook.key)]
        self._handles, self._hooks = [], []


def _forget_compiled_graphs() -> None:
    """A graph that was compiled before a hook was added never calls it."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.input_codes.seen:
        torch.compiler.reset()
