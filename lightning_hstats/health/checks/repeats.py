"""Repeating a training pass with some tokens changed, in training's mode and with its arguments."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_hstats.health.checks.changes import TokenChange
from lightning_hstats.model.capture.example import Example
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.stream import first_states, float_tensors
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.outside_state import restoring_outside_state
from lightning_hstats.model.probe.runner import Hooks, Runner
from lightning_hstats.model.probe.template import Template
from lightning_hstats.records.base import Array

_DROPOUT = (F.dropout, F.dropout1d, F.dropout2d, torch.dropout)


class NotRepeatable(Exception):
    """Says why a pass cannot be repeated."""


class PassOutputs(NamedTuple):
    """A pass at the kept positions, in row order."""

    values: list[Array]  # each [positions, width]: the first block's input, each block's output, the head's input
    blocks: list[int | None]  # the block that gave each; None before and after the blocks
    is_narrow: bool  # computed in 16 bits


class _WithoutDropout(TorchFunctionMode):
    """Equal seeds are not enough: an expert draws as many numbers as it gets tokens, which moves all later draws."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return args[0] if func in _DROPOUT and args else func(*args, **kwargs or {})


class Repeats:
    """Runs an example again: only ``rows`` and their first ``length`` tokens, if the model's call can be cut."""

    def __init__(self, runner: Runner, example: Example, rows: list[int], length: int) -> None:
        call, tokens, forward_fn = example.call, example.tokens, runner.options.forward_fn
        if call is not None and not call.is_repeatable:
            call = None
        if call is None and forward_fn is None:
            raise NotRepeatable("the step makes no call of the model that can be repeated")
        template = None if call is None else Template(call, tokens)
        self.uses_own_call = template is not None  #: and not the user's `forward_fn`, which may pass less
        self.rows, self.length = list(range(len(tokens.ids))), tokens.ids.shape[1]
        if runner.pass_options.reshape and (template is None or (forward_fn is None and not template.unknown)):
            unit = runner.parts.sharding.tensor_ranks
            self.rows, self.length = rows, min(self.length, -(-length // unit) * unit)
            part = ProbeBatch(tokens, template.per_row() if template else {}).sliced(rows, self.length)
            tokens = part.tokens
            if template is not None:
                call = template.filled(tokens, part.arguments, labels=True)
        self._tokens, self._call = tokens, call
        self._ids_name = template.ids if template and template.ids not in template.unknown else None
        self._time_first = template is not None and template.time_first
        self._runner = replace(
            runner,
            options=runner.options if call is None else replace(runner.options, forward_fn=None),
            first=replace(runner.first, tokens=tokens, call=call),
            template=template,
            pass_options=replace(runner.pass_options, in_eval_mode=example.in_eval_mode),
        )

    def run(self, kept: Tensor, change: TokenChange | None = None) -> PassOutputs:
        """Return the outputs where ``kept`` is true. ``change`` is cut as the pass is."""
        parts, tokens, call = self._runner.parts, self._tokens, self._call
        tokens = replace(tokens, token_mask=kept.to(tokens.ids.device))
        rows, time = kept.shape
        ends: dict[str, Tensor] = {}  # the first block's input, and the head's
        swapped: list[bool] = []
        pre_hooks: list[tuple[str, Callable[..., Any]]] = []
        at_embedding = change is not None and call is not None and (change.at_embedding or self._ids_name is None)
        if change is not None:
            ids = change.ids.to(tokens.ids.device)
            if at_embedding:
                pre_hooks += [(parts.embedding, self._swapping(ids, swapped))] if parts.embedding else []
            elif call is not None:
                call = self._with_ids(call, ids)
            else:
                tokens = replace(tokens, ids=ids)

        def keep(name: str, states: Tensor | None) -> None:
            shape = (
                None if states is None else self._runner.first.shape.fitted(states.shape, rows, time, parts.sharding)
            )
            if states is not None and shape is not None and name not in ends:
                ends[name] = shape.by_token(states, rows, time, parts.sharding)[kept.to(states.device)]

        for path in parts.blocks:
            pre_hooks.append((path, lambda _module, args: keep("input", first_states(args, {}))))
        if parts.head:
            pre_hooks.append((parts.head, lambda _module, args: keep("head", first_states(args, {}))))
        hooks: Hooks = []
        norm = self._runner.hookable_norm
        if norm and self._runner.first.losses.head_calls != 1:  # no call of the head takes all tokens
            hooks = [(norm, lambda _module, _args, output: keep("head", next(iter(float_tensors(output)), None)))]
        batch = ProbeBatch(tokens, call.copied().arguments if call else {}, replays_whole_call=True)
        with warnings.catch_warnings(), restoring_outside_state(parts):
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # from checkpointing
            states = self._runner.states(batch, hooks, around=_WithoutDropout(), pre_hooks=pre_hooks).states
        if at_embedding and not swapped:
            raise NotRepeatable("the model's embedding is not called on the ids")
        before, after = ([_on_host(ends[name])] if name in ends else [] for name in ("input", "head"))
        return PassOutputs(
            values=[*before, *_on_host(states.values), *after],
            blocks=[*(None for _ in before), *states.order, *(None for _ in after)],
            is_narrow=self._is_narrow(states.values.dtype),
        )

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        weights = self._runner.parts.modules[self._runner.parts.blocks[0]].parameters()
        dtypes = {dtype, self._runner.pass_options.autocast or dtype, *(weight.dtype for weight in weights)}
        return any(each.itemsize < 4 for each in dtypes)

    def _with_ids(self, call: Call, ids: Tensor) -> Call:
        def swap(name: str, tensor: Tensor) -> Tensor:
            if name != self._ids_name:
                return tensor
            changed = tensor.clone()
            by_row = changed.T if self._time_first else changed
            by_row[:, : ids.shape[1]] = ids  # a model that shifts the ids itself is given one more
            return changed

        return replace(call, arguments=with_tensors(call.arguments, swap))

    def _swapping(self, ids: Tensor, swapped: list[bool]) -> Callable[..., Any]:
        old = self._tokens.ids

        def hook(_module: nn.Module, args: Any) -> Any:
            for before, after in ((old, ids), (old.T, ids.T)) if args and type(args[0]) is Tensor else ():
                if args[0].shape == before.shape and torch.equal(args[0], before.to(args[0])):
                    swapped.append(True)
                    return (after.to(args[0]), *args[1:])
            return None

        return hook


def _on_host(values: Tensor) -> Array:
    return values.float().cpu().numpy()
