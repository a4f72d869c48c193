"""Watches the torch calls of one probe pass for attention and routing, so that the model needs no edit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_hstats.functional.attention import ByQuery, by_query, in_chunks, sdpa_logits, sharpness
from lightning_hstats.health.signals.experts import ExpertChoices, balance, expert_counts
from lightning_hstats.health.signals.flash import flash_arguments, flash_logits
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.probe.flex import flex_logits
from lightning_hstats.records.base import Array
from lightning_hstats.torch_private import is_flex_attention, outside_dispatch_modes

_SOFTMAX = (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
_ATTENDING = {id(each): each for each in (F.scaled_dot_product_attention, *_SOFTMAX)}
_FUNCTIONS = (FunctionType, BuiltinFunctionType, MethodDescriptorType, MethodWrapperType)
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)  # older releases of torch lack it


class _Attention(NamedTuple):
    """One call of attention."""

    block: int
    found: ByQuery
    queries: Tensor  # [batch, queries]: which count. It follows from the shape of `found`
    is_softmax: bool  # the logits were seen only as the input of a softmax


class Observer(TorchFunctionMode):
    """Collects, by block, "max_logit", "min_entropy", "max_load" and "idle_experts". It changes no result.

    Args:
        blocks: The watched blocks.
        token_mask: ``[batch, time]``, true at the probe's tokens.
    """

    def __init__(self, blocks: Sequence[nn.Module], token_mask: Tensor) -> None:
        super().__init__()
        self._blocks, self._token_mask = blocks, token_mask
        self._experts = [expert_counts(block) for block in blocks]
        self._running: tuple[int, ExpertChoices] | None = None
        self._ends: dict[torch.Size, int] = {}  # by the queries' shape, how many come up to the last that counts
        self._attention: list[_Attention] = []
        self._balances: list[tuple[int, tuple[Tensor, Tensor]]] = []  # of each call of a block with experts
        self.error: Exception | None = None  # the first failure of ours, which must not end the pass

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this around the model's call."""
        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                stack.enter_context(block.register_forward_pre_hook(partial(self._before, index)))
                stack.enter_context(block.register_forward_hook(self._after))
            with self:
                yield

    def results(self) -> dict[str, Tensor]:
        """Return ``[blocks]`` values of what was seen: the worst of each block's calls, and NaN where it made none.

        Waits for the device.
        """
        worst: dict[str, Array] = defaultdict(lambda: np.full(len(self._blocks), math.nan, np.float32))
        for name, block, value in self._values():
            worse = np.fmin if name == "min_entropy" else np.fmax
            is_broken = not math.isfinite(value) or worst[name][block] == math.inf
            worst[name][block] = math.inf if is_broken else worse(worst[name][block], value)
        return {name: torch.from_numpy(values).to(self._token_mask.device) for name, values in worst.items()}

    def _values(self) -> Iterator[tuple[str, int, float]]:
        """Yield a signal's name, a block and a value for each call. Calls of one shape are reduced together."""
        alike = defaultdict(list)
        for call in self._attention:
            alike[call.found.top.shape, call.found.top.device].append(call)
        for calls in alike.values():
            tops, entropies = sharpness([call.found for call in calls], calls[0].queries)
            for call, top, entropy in zip(calls, tops.tolist(), entropies.tolist(), strict=True):
                if top == -math.inf:  # none of its queries counts
                    continue
                yield "min_entropy", call.block, entropy
                # Before a softmax, the model may have subtracted each row's maximum. Then the logits are gone.
                if top != 0 or not call.is_softmax:
                    yield "max_logit", call.block, top
        for block, (load, idle) in self._balances:
            yield "max_load", block, float(load)
            yield "idle_experts", block, float(idle)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward and _REDISPATCH:
            with self:  # a mode is off inside the function that it handles
                return _REDISPATCH(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if self._running is not None:
            block, choices = self._running
            try:
                # FlexAttention and FlashAttention are operators, and not functions.
                if id(func) in _ATTENDING or not isinstance(func, _FUNCTIONS):
                    with outside_dispatch_modes():  # the pass's guard would double the cost of our own operators
                        self._see(block, func, args, kwargs)
                elif self._experts[block]:
                    choices.see(func, args, kwargs, result)
            except Exception as error:
                self.error = self.error or error
        return result

    def _before(self, index: int, *_: Any) -> None:
        self._running = index, ExpertChoices(self._experts[index], self._token_mask)

    def _after(self, *_: Any) -> None:
        running, self._running = self._running, None
        if running is not None and running[1].loads is not None:
            self._balances.append((running[0], balance(running[1].loads)))

    def _see(self, block: int, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        if func is F.scaled_dot_product_attention:
            self._see_sdpa(block, dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs)
        elif is_flex_attention(func):
            self._see_logits(block, flex_logits(*args), self._queries(args[0]))
        elif (flash := flash_arguments(func, args, kwargs)) is not None:
            self._see_logits(block, flash_logits(flash), self._flash_queries(flash["q"], flash["k"]))
        elif func in _SOFTMAX:
            given = dict(zip(("input", "dim"), args, strict=False)) | kwargs
            self._see_softmax(block, local_part(given["input"]), given.get("dim"))

    def _see_logits(
        self, block: int, chunks: Iterable[Tensor], queries: Tensor | None, *, is_softmax: bool = False
    ) -> None:
        if queries is not None:
            if queries.shape not in self._ends:  # of a long call, the probe may keep only the start
                self._ends[queries.shape] = int(queries.any(0).nonzero()[-1]) + 1
            rows, time = len(queries), self._ends[queries.shape]
            # A model may fold groups of heads into the batch.
            found = ByQuery(*(each.reshape(rows, -1, time) for each in by_query(chunks, time)))
            self._attention.append(_Attention(block, found, queries[:, :time], is_softmax))

    def _flash_queries(self, query: Tensor, key: Tensor) -> Tensor | None:
        """Its tensors are ``[batch, time, heads, width]``, or ``[tokens, heads, width]`` for rows laid end to end."""
        if query.shape[:-2] != key.shape[:-2]:
            return None
        if query.ndim == 4:
            return self._queries(query.transpose(1, 2))
        if len(query) == self._token_mask.numel():
            return self._token_mask.reshape(1, -1).to(query.device)
        return torch.ones(1, len(query), dtype=torch.bool, device=query.device)  # the padding has been taken out

    def _see_sdpa(self, block: int, given: dict[str, Any]) -> None:
        query, key, mask = local_part(given["query"]), local_part(given["key"]), given.get("attn_mask")
        if (queries := self._queries(query)) is not None:
            if mask is not None and query.ndim != 4:
                mask = self._by_head(mask.expand(*query.shape[:-1], key.shape[-2]))
            if key.shape[:-3] != query.shape[:-3]:
                key = key.expand(*query.shape[:-3], *key.shape[-3:])
            causal, scale = given.get("is_causal", False), given.get("scale")
            self._see_logits(block, sdpa_logits(self._by_head(query), self._by_head(key), mask, causal, scale), queries)

    def _see_softmax(self, block: int, logits: Tensor, dim: int | None) -> None:
        """A softmax over as many keys as there are queries is attention. One more key is a sink."""
        if (queries := self._queries(logits)) is None or dim not in (-1, logits.ndim - 1):
            return
        routes = logits.ndim == 3 and logits.shape[-1] in self._experts[block]
        if logits.shape[-1] - logits.shape[-2] in (0, 1) and not routes:
            self._see_logits(block, in_chunks(self._by_head(logits)), queries, is_softmax=True)

    def _queries(self, tensor: Tensor) -> Tensor | None:
        """Return which queries of a ``[batch..., queries, any]`` tensor are the probe's tokens, if that is clear."""
        rows, time = self._token_mask.shape
        if tensor.ndim < 3 or len(tensor) % rows or tensor.shape[-2] < time or not tensor.numel():
            return None
        virtual = tensor.shape[-2] - time  # tokens, which come first
        return (F.pad(self._token_mask, (virtual, 0)) if virtual else self._token_mask).to(tensor.device)

    def _by_head(self, tensor: Tensor) -> Tensor:
        rows = len(self._token_mask)
        return tensor if tensor.shape[:-3] == (rows,) else tensor.reshape(rows, -1, *tensor.shape[-2:])
