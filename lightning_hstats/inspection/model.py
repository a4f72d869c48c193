"""`inspect_model`: one evaluation run that feeds all monitors."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.inspection import texts
from lightning_hstats.model.discovery.nested import describe, last_name, tensors_in, with_tensors
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import Parts, find_parts
from lightning_hstats.model.discovery.tokens import Tokens, find_ids
from lightning_hstats.model.discovery.tree import past_data_parallel, unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary, tokenizer_of
from lightning_hstats.model.probe.given import check_ids
from lightning_hstats.model.probe.isolation import isolated
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.recorder.inspector import Inspector
from lightning_hstats.recorder.run_info import RunInfo
from lightning_hstats.recorder.settings import Settings, inspection_defaults, options_from
from lightning_hstats.records.reading import Run, read_run


def inspect_model(
    model: nn.Module,
    data: Any,
    *,
    tokenizer: Any = None,
    monitors: Sequence[Monitor] | None = None,
    extra: Sequence[Monitor] = (),
    every_n_steps: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    length: int | None = None,
    **options: Any,
) -> Run:
    """Run a model on some data, without training or changing it, and return what the monitors saw.

    Args:
        model: Any model that `HStats` serves. It runs where it is, in eval mode.
        data: One or more texts; or batches, each a dict of the model's arguments, a pair of ids and targets, or a
            tensor of ids; or one such tensor or dict.
        tokenizer: Anything with ``encode(text)`` and ``decode(ids)``. Texts need it.
        monitors: By default `JumpNorms`, `PositionLoss`, `LayerJSD` and `Trajectories`.
        extra: Monitors on top of those. One of a class that is already there takes its place.
        every_n_steps: As for `HStats`. It changes nothing here, since each monitor reports once.
        log_dir: Where to keep the run for TensorBoard. By default it is not kept.
        length: Texts are cut into rows of at most so many tokens. By default 1,024, or the model's limit if lower.
        options: `probe` and the overrides, as for `HStats`.

    Returns:
        A run at step 0, whose loss curve has the split "val".

    Example:
        >>> import torch
        >>> layers = [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(3)]
        >>> model = nn.Sequential(nn.Embedding(20, 8), *layers, nn.Linear(8, 20))
        >>> run = inspect_model(model, torch.arange(20).view(2, 10), monitors=[JumpNorms()])
        >>> run.jumps[0].distance["token"].count.tolist()
        [18, 18, 18]
    """
    if not isinstance(model, nn.Module):
        raise SetupError(
            f"`model` must be a loaded model, but is {model!r:.60}. Load it with `from_pretrained` first, or pass a "
            "name or a folder to the command `lightning-hstats inspect`."
        )
    root = past_data_parallel(model)
    chosen = options_from({"tokenizer": tokenizer_of(tokenizer, unwrapped(root)), **options})
    settings = Settings(
        monitors=monitors, extra=extra, every_n_steps=every_n_steps, options=chosen, defaults=inspection_defaults
    )
    parts = find_parts(root, chosen)
    batches = [data] if isinstance(data, Tensor | Mapping | str) else data
    if not isinstance(batches, Iterable):
        raise SetupError(f"`data` must be texts or batches, but is {data!r:.60}.")
    first, batches = texts.peek(batches)
    if isinstance(first, str):
        rows = texts.rows_of(batches, Vocabulary(chosen.tokenizer, None), texts.row_length(parts, length))
        batches = [texts.batch_of(row, parts) for row in rows]
        if chosen.probe is None:
            settings = replace(settings, options=replace(chosen, probe=texts.probe_of(rows, parts)))
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory()) if log_dir is None else log_dir
        info = RunInfo(log_dir=directory, is_kept=log_dir is not None, stage="validate", inspects=True, alone=True)
        inspector = Inspector(root, settings, info, strict=True)
        try:
            _evaluate(inspector, batches, settings.options)
        except BaseException as error:
            inspector.close(error)
            raise
        inspector.close()
        return read_run(directory, run_id=inspector.context.origin.run_id)


def _evaluate(inspector: Inspector, batches: Iterable[Any], options: Options) -> None:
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
        raise SetupError("`data` is empty: it holds no text and no batch.")
    inspector.end_evaluation()


def _tokens_in(batch: Any) -> Tokens:
    tensors = tensors_in(batch)
    ids_name = find_ids(tensors)
    if ids_name is None:
        raise SetupError(f"`data` must hold integer ids shaped [batch, time], but a batch is {describe(batch)}.")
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
