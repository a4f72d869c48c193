"""`inspect_model`: one evaluation run that feeds all monitors."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.inspection.series import CheckpointSeries
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.records.reading import Run, read_run

ModelsByStep = Iterable[tuple[int, nn.Module]] | Mapping[int, nn.Module]


def inspect_model(
    model: nn.Module | ModelsByStep,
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
    """Run the monitors on a model and some data, without training or changing the model.

    Args:
        model: Any model that `HStats` supports. It runs on its current device, in eval mode. For a series of
            checkpoints, pass ``(step, model)`` pairs. A generator that yields them in step order keeps only one model
            in memory.
        data: One or more strings, or one or more batches. A batch is a dict of the model's arguments, a pair of ids and
            targets, or a tensor of ids. Pass one pair inside a list.
        tokenizer: Any object with ``encode(text)`` and ``decode(ids)``. Required for strings.
        monitors: A list that replaces the default monitors: `JumpNorms`, `PositionLoss`, `LayerJSD`, `Trajectories`
            and `Checks`.
        extra: Additional monitors. Each replaces any monitor of the same class.
        every_n_steps: Has no effect here, because each monitor reports once.
        log_dir: Where to keep the run for TensorBoard. By default, it is not kept.
        length: The maximum sequence length for strings. By default 1,024, or the model's limit if that is lower.
        options: `probe` and the overrides. See `HStats`.

    Returns:
        A `Run` with records at step 0, or at the checkpoints' steps. Its loss curves have the split "val".

    Example:
        >>> import torch
        >>> from lightning_hstats import JumpNorms
        >>> layers = [nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(3)]
        >>> model = nn.Sequential(nn.Embedding(20, 8), *layers, nn.Linear(8, 20))
        >>> run = inspect_model(model, torch.arange(20).view(2, 10), monitors=[JumpNorms()])
        >>> run.jumps[0].distance["token"].count.tolist()
        [18, 18, 18]
    """
    if isinstance(model, str | bytes | os.PathLike) or not isinstance(model, nn.Module | Iterable):
        raise SetupError(
            f"`model` must be a loaded model, but is {model!r:.60}. Load it with `from_pretrained` first, or pass a "
            "name or a folder to the command `lightning-hstats inspect`."
        )
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory()) if log_dir is None else log_dir
        series = CheckpointSeries(
            tokenizer=tokenizer,
            monitors=monitors,
            extra=extra,
            every_n_steps=every_n_steps,
            log_dir=directory,
            is_kept=log_dir is not None,
            length=length,
            options=options,
        )
        if isinstance(model, nn.Module):
            series.inspect(0, model, data)
        else:
            if isinstance(data, Iterable) and not isinstance(data, Tensor | Mapping | str):
                data = list(data)  # every checkpoint gets the same, also from a generator or a loader that shuffles
            for pair in _in_order(model):
                series.inspect(*_step_and_model(pair), data)
                del pair  # before a generator loads the next
                series.release()
        if series.run_id is None:
            raise SetupError("`model` is empty: it contains no `(step, model)` pair.")
        return read_run(directory, run_id=series.run_id)


def _in_order(checkpoints: ModelsByStep) -> Iterable[Any]:
    """Sort checkpoints that are all in memory anyway. Others must come in order."""
    if isinstance(checkpoints, Mapping):
        checkpoints = list(checkpoints.items())
    if isinstance(checkpoints, list | tuple):
        return sorted(map(_step_and_model, checkpoints), key=lambda pair: pair[0])
    return checkpoints


def _step_and_model(pair: Any) -> tuple[int, nn.Module]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], nn.Module)):
        raise SetupError(f"`model` must be a loaded model or `(step, model)` pairs, but contains {pair!r:.60}.")
    return whole_number("step", pair[0], least=0), pair[1]
