"""The hooks on a user's model. They change nothing, trace under `torch.compile`, and are in no copy or export.

eager:     hook ─────────────────────────────► listener(event)
compiled:  hook ─► one opaque operator ─(when the graph runs)─► the same listener
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lightning_hstats import torch_private
from lightning_hstats.model.capture.compiled import Channel
from lightning_hstats.model.discovery.logits import log_probs_in, logits_in, loss_in
from lightning_hstats.model.discovery.module_kinds import is_scripted
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.stream import first_states, float_tensors, state_like
from lightning_hstats.model.discovery.tree import unwrapped

Kind = Literal["enter", "exit", "embed", "block", "norm", "head"]


class Event(NamedTuple):
    """One call of a hook.

    ======  ============================  =====================================
    kind    ``taken``                     ``given``
    ======  ============================  =====================================
    enter   ``(args, kwargs)``
    exit    the loss and ``log_probs``    the logits, as a list of chunks
    embed   the ids                       the embeddings, unless compiled
    block   the states, if there are any  the outputs that could be states
    norm    its inputs of states' shape
    head    the states                    the logits, as a list of chunks
    ======  ============================  =====================================
    """

    kind: Kind
    site: int  # an index into `Parts.callers`, `Parts.blocks` or `Parts.norms`
    taken: Any
    given: Any
    grad_enabled: bool
    needs_grad: bool  # the output is part of an autograd graph
    adapter_off: bool  # a PEFT adapter is switched off, as for a reference pass
    has_cache: bool  # a block is given a cache of keys and values, or is told to use one
    borrowed: bool  # the tensors are a compiler's buffers, which it reuses once the listener returns


class PassHooks:
    """Hooks on the parts of a model until `remove`. They report to `listener`, while that is not None.

    Args:
        takes_usual: Is offered the kind, site and output of an eager call first. If it returns True, no event is made.
    """

    def __init__(self, parts: Parts, takes_usual: Callable[[Kind, int, Any], bool]) -> None:
        self.listener: Callable[[Event], None] | None = None
        self.takes_usual = takes_usual
        self.logit_widths = parts.logit_widths
        inner = [module for path in parts.blocks for module in parts.modules[path].modules()]
        self.adapter: Any = next((m for m in inner if isinstance(getattr(m, "disable_adapters", None), bool)), None)
        self.cache_type = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
        self._attached: list[tuple[nn.Module, _Hook, Any]] = []
        clock = torch.zeros(1, device="cpu")
        places: dict[Kind, Any] = {"enter": parts.callers, "exit": parts.callers, "embed": [parts.embedding]}
        places |= {"block": parts.blocks, "norm": parts.norms, "head": [parts.head]}
        for kind, paths in places.items():
            for site, path in enumerate(paths):
                if path is not None and not is_scripted(parts.modules[path]):
                    self._attach(parts.modules[path], _Hook(self, kind, site, clock))
        if torch_private.has_compiled_graphs():  # a graph that was compiled before a hook was added never calls it
            torch.compiler.reset()

    def _attach(self, module: nn.Module, hook: "_Hook") -> None:
        if hook.kind in ("enter", "norm"):
            handle = module.register_forward_pre_hook(hook, with_kwargs=True)
        else:  # "exit" comes before FSDP's own hook, while the head's weights are still gathered
            handle = module.register_forward_hook(hook, with_kwargs=True, prepend=hook.kind == "exit")
        self._attached.append((module, hook, handle))
        torch_private.hide_hooks(module, _is_ours)

    def remove(self) -> None:
        self.listener = None
        attached, self._attached = self._attached, []
        for module, hook, handle in attached:
            handle.remove()
            hook.channel.close()
            torch_private.show_hooks(module, _is_ours)


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, _Hook)


class _Hook:
    def __init__(self, hooks: PassHooks, kind: Kind, site: int, clock: Tensor) -> None:
        self.hooks, self.kind, self.site = hooks, kind, site
        self.channel = Channel(lambda message: self._report(message, borrowed=True), clock)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        compiling = torch.compiler.is_compiling()
        if compiling:
            if torch.compiler.is_exporting():
                return
        elif (
            self.hooks.listener is None
            or torch_private.is_tracing()
            or self.hooks.takes_usual(self.kind, self.site, output)
        ):
            return
        taken: Any = None
        given: Any = None
        if self.kind == "enter":
            # DDP and FSDP run `training_step` by passing it off as the module's forward.
            redirected = not compiling and getattr(unwrapped(module).forward, "__name__", "") == "wrapped_forward"
            taken = ((), {}) if redirected else (args, kwargs)
        elif self.kind == "exit":
            taken, given = (loss_in(output), log_probs_in(output)), logits_in(output, self.hooks.logit_widths)
        elif self.kind == "embed":
            taken = args[0] if args else next(iter(kwargs.values()), None)
            given = None if compiling else output
        elif self.kind == "norm":
            taken = state_like(float_tensors(args) + float_tensors(kwargs))
        else:
            taken = first_states(args, kwargs)
            is_head = self.kind == "head"
            given = logits_in(output, self.hooks.logit_widths) if is_head else state_like(float_tensors(output), taken)
        adapter_off = self.hooks.adapter is not None and bool(self.hooks.adapter.disable_adapters)
        needs_grad = output is not None and self.kind != "embed" and _needs_grad(output)
        # A compiler that saw the block's number would make another graph for the first block.
        has_cache = (
            self.kind == "block" and (compiling or self.site == 0) and _has_cache(args, kwargs, self.hooks.cache_type)
        )
        message = (taken, given, torch.is_grad_enabled(), needs_grad, adapter_off, has_cache)
        if compiling:
            self.channel.send(message)
        else:
            self._report(message, borrowed=False)

    def _report(self, message: Any, *, borrowed: bool) -> None:
        if self.hooks.listener is not None:
            self.hooks.listener(Event._make((self.kind, self.site, *message, borrowed)))


def _has_cache(args: Any, kwargs: Any, cache_type: Any) -> bool:
    caches = [each for each in (*args, *kwargs.values()) if isinstance(each, cache_type)]
    return len(caches) > 0 or kwargs.get("use_cache") is True


def _needs_grad(output: Any) -> bool:
    if isinstance(output, Tensor):
        return output.requires_grad
    if isinstance(output, (Mapping, list, tuple)):
        return any([_needs_grad(item) for item in (output.values() if isinstance(output, Mapping) else output)])  # noqa: C419
    return False
