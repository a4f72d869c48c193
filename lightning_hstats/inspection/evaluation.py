"""Runs a model on batches, while an `Inspector` watches."""

from collections.abc import Iterable, Mapping
from inspect import Parameter, signature
from typing import Any

from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.inspection import texts
from lightning_hstats.model.discovery.nested import last_name, outline, tensors_in, with_tensors
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tokens import Tokens, find_ids
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.probe.given import check_ids
from lightning_hstats.model.probe.isolation import isolated
from lightning_hstats.recorder.inspector import Inspector


def evaluate(inspector: Inspector, batches: Iterable[Any], options: Options) -> None:
    """Make one evaluation of ``batches``, none of which changes the model."""
    parts, index = inspector.context.model, -1
    device = parts.compute_device()
    inspector.start_evaluation("val", 1)
    for index, given in enumerate(batches):
        is_one_row = isinstance(given, Tensor) and given.ndim == 1
        batch = with_tensors(given[None] if is_one_row else given, lambda _, tensor: tensor.to(device))
        tokens = options.batch_fn(batch) if options.batch_fn else _tokens_in(batch)
        check_ids("`data`", tokens.ids, parts, accepted_length=texts.SHORTEST_POSITION_TABLE)
        inspector.start_evaluation_batch(batch, None, index)
        with isolated([parts.root], parts.sharding, device):
            if options.forward_fn is not None:
                options.forward_fn(unwrapped(parts.root), tokens)
            else:
                _call(parts, batch, tokens.ids)
        inspector.end_evaluation_batch()
    if index < 0:
        raise SetupError("`data` is empty: it contains no text and no batch.")
    inspector.end_evaluation()


def _tokens_in(batch: Any) -> Tokens:
    tensors = tensors_in(batch)
    ids_name = find_ids(tensors)
    if ids_name is None:
        raise SetupError(f"`data` must contain integer ids of shape [batch, time], but a batch is {outline(batch)}.")
    mask = next((tensor for name, tensor in tensors.items() if last_name(name) == "attention_mask"), None)
    return Tokens(tensors[ids_name], mask)


def _call(parts: Parts, batch: Any, ids: Tensor) -> None:
    """Call the outermost module that has a forward: with a dict's entries that it takes, or else with the ids."""
    callers = [parts.modules[path] for path in parts.callers]
    # A LightningModule's own `forward` only raises.
    callers = [
        each for each in callers if not type(unwrapped(each)).forward.__qualname__.startswith("LightningModule.")
    ]
    if not callers:
        raise SetupError("No module above the blocks has a `forward`. Pass `forward_fn=lambda module, tokens: ...`.")
    module = callers[0]
    parameters = signature(type(unwrapped(module)).forward).parameters
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    named = {k: v for k, v in batch.items() if takes_any or k in parameters} if isinstance(batch, Mapping) else {}
    if any(value is ids for value in named.values()):
        module(**named)
    else:
        module(ids, **named)
