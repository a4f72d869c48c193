"""Repeating a training pass with its own arguments, and some tokens changed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_hstats.model.capture.example import MOST_DROPPED, Example
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.stream import first_states, float_tensors
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.operations import Operations
from lightning_hstats.model.probe.runner import Runner
from lightning_hstats.model.probe.template import Template

Cut = tuple[list[int], int]  # the rows to run, and how many tokens of each


class NotRepeatable(Exception):
    """Says why a pass cannot be repeated."""


class PassOutputs(NamedTuple):
    """A pass at the kept positions, in row order. All tensors are ``[positions, width]``, and on the host."""

    layers: list[tuple[int | None, Tensor]]  # the first block's input as None, then each block with its output
    heads: dict[int, Tensor]  # the head's input, by the number of its call
    last: Tensor  # what is nearest to the logits: the input of the head, or the output of the final norm or last block
    is_narrow: bool  # computed in 16 bits


def can_be_cut(runner: Runner, example: Example) -> bool:
    """Whether the example can be repeated on fewer rows and tokens. Raises `NotRepeatable` if not even as a whole."""
    call = _own_call(runner, example)
    if call is None:
        return runner.pass_options.reshape
    has_forward_fn = runner.options.forward_fn is not None
    return runner.pass_options.reshape and not has_forward_fn and not Template(call, example.tokens).unknown


def _own_call(runner: Runner, example: Example) -> Call | None:
    if example.call is not None and example.call.is_repeatable:
        return example.call
    if runner.options.forward_fn is None:
        raise NotRepeatable("the step makes no call of the model that can be repeated")
    return None


class Repeats:
    """Runs an example again.

    Args:
        cut: None repeats the whole call.
        in_training_mode: Whether modules get the modes that they had in the step, and not eval mode.
        cache: Whether the blocks get a cache of keys and values if they had one in the step.
    """

    def __init__(
        self, runner: Runner, example: Example, cut: Cut | None, *, in_training_mode: bool, cache: bool = True
    ) -> None:
        call, tokens = _own_call(runner, example), example.tokens
        template = None if call is None else Template(call, tokens)
        self.uses_own_call = template is not None  #: and not the user's `forward_fn`, which may pass less
        self.rows, self.length = cut or (list(range(len(tokens.ids))), tokens.ids.shape[1])
        if cut is not None:
            part = ProbeBatch(tokens, template.per_row() if template else {}).sliced(self.rows, self.length)
            tokens = part.tokens
            if template is not None:
                call = template.filled(tokens, part.arguments, labels=True)
        in_eval_mode = example.in_eval_mode if in_training_mode else None
        self.tokens, self._call = tokens, call
        self._ids_name = template.ids if template and template.ids not in template.unknown else None
        self._time_first = template is not None and template.time_first
        self.runner = replace(
            runner,
            options=runner.options if call is None else replace(runner.options, forward_fn=None),
            first=replace(runner.first, tokens=tokens, call=call),
            template=template,
            pass_options=replace(
                runner.pass_options, in_eval_mode=in_eval_mode, without_cache=not (cache and example.has_cache)
            ),
        )

    def run(
        self,
        kept: Tensor,
        ids: Tensor | None = None,
        *,
        at_embedding: bool = False,
        operations: Operations | None = None,
    ) -> PassOutputs:
        """Return the outputs where ``kept`` is true.

        Args:
            ids: In place of the example's own. Like ``kept``, they are cut as the pass is.
            at_embedding: Whether only the embedding gets them, since a model may find its padding by the ids.
            operations: Is entered around the pass.
        """
        parts, tokens, call = self.runner.parts, self.tokens, self._call
        tokens = replace(tokens, token_mask=kept.to(tokens.ids.device))
        swapped: list[bool] = []
        pre_hooks: list[tuple[str, Callable[..., Any]]] = []
        hooks: list[tuple[str, Callable[..., Any]]] = []
        at_embedding = ids is not None and call is not None and (at_embedding or self._ids_name is None)
        if ids is not None:
            ids = ids.to(tokens.ids.device)
            if at_embedding:
                pre_hooks += [(parts.embedding, self._swapping(ids, swapped))] if parts.embedding else []
            elif call is not None:
                call = self._with_ids(call, ids)
            else:
                tokens = replace(tokens, ids=ids)

        inputs: list[Tensor | None] = []
        heads: list[Tensor | None] = []
        normed: list[Tensor | None] = []

        def keep_input(_module: nn.Module, args: Any) -> None:
            if all(each is None for each in inputs):
                inputs.append(self._at(kept, first_states(args, {})))

        pre_hooks += [(path, keep_input) for path in parts.blocks]
        if parts.head:
            pre_hooks.append((parts.head, lambda _m, args: heads.append(self._at(kept, first_states(args, {}), True))))
        if (norm := self.runner.hookable_norm) and self.runner.first.losses.head_calls != 1:
            hooks.append((norm, lambda _m, _a, out: normed.extend(self._at(kept, t) for t in float_tensors(out)[:1])))
        if operations is not None:
            hooks += [(path, partial(_note_block, operations, block)) for block, path in enumerate(parts.blocks)]

        batch = ProbeBatch(tokens, call.copied().arguments if call else {}, replays_whole_call=True)
        with nullcontext() if self.runner.pass_options.in_eval_mode is None else _quiet_checkpointing():
            states = self.runner.states(batch, hooks, around=operations, pre_hooks=pre_hooks).states
        if at_embedding and not swapped:
            raise NotRepeatable("the model's embedding is not called on the ids")
        layers: list[tuple[int | None, Tensor]] = [(None, _on_host(each)) for each in inputs if each is not None]
        layers += zip(states.order, _on_host(states.values), strict=True)
        by_call = {index: _on_host(each) for index, each in enumerate(heads) if each is not None}
        last = [*by_call.values(), *(_on_host(each) for each in normed if each is not None), layers[-1][1]][0]
        return PassOutputs(layers, by_call, last, self._is_narrow(states.values.dtype))

    def _at(self, kept: Tensor, states: Tensor | None, may_be_shorter: bool = False) -> Tensor | None:
        """Return the ``kept`` states, or None if they are not one for each token."""
        if states is None:
            return None
        (rows, time), sharding = kept.shape, self.runner.parts.sharding
        if may_be_shorter and type(states) is Tensor and states.ndim == 3 and len(states) == rows:
            missing = time - states.shape[1]
            states = pad(states, (0, 0, 0, missing)) if 0 < missing <= MOST_DROPPED else states
        usual = self.runner.first.shape
        shape = usual.fitted(states.shape, rows, time, sharding)
        if shape is not None and shape.streams_first and not usual.streams_first and len(states) == rows:
            return None  # with as many streams as rows, either could come first
        return None if shape is None else shape.by_token(states, rows, time, sharding)[kept.to(states.device)]

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        weights = self.runner.parts.modules[self.runner.parts.blocks[0]].parameters()
        dtypes = {dtype, self.runner.pass_options.autocast or dtype, *(weight.dtype for weight in weights)}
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
        old = self.tokens.ids

        def hook(_module: nn.Module, args: Any) -> Any:
            for before, after in ((old, ids), (old.T, ids.T)) if args and type(args[0]) is Tensor else ():
                if args[0].shape == before.shape and torch.equal(args[0], before.to(args[0])):
                    swapped.append(True)
                    return (after.to(args[0]), *args[1:])
            return None

        return hook


@contextmanager
def _quiet_checkpointing() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield


def _note_block(operations: Operations, block: int, *_: Any) -> None:
    operations.finished_block = block


def _on_host(values: Tensor) -> Tensor:
    return values.float().cpu()
