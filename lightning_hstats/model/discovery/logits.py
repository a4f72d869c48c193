"""Finding the logits in what a model returns, and lining them up with the token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def logits_in(output: Any, widths: tuple[int, ...]) -> list[Tensor]:
    """Return the logits in what a model returns: one tensor, chunks along time, or none."""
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


def loss_in(output: Any) -> Tensor | None:
    """Return the scalar loss in what a model returns, if there is one."""
    if isinstance(output, Tensor):
        return output if output.ndim == 0 and output.is_floating_point() else None
    if isinstance(output, (list, tuple)):
        for item in output:
            if isinstance(item, Tensor) and item.ndim == 0:
                return loss_in(item)
        return None
    loss = _field(output, "loss")
    return None if loss is None else loss_in(loss)


def log_probs_in(output: Any) -> Tensor | None:
    """Return the ``[batch, time]`` log-probabilities of the targets, which a fused head gives in place of logits."""
    log_probs = _field(output, "log_probs")
    return log_probs if log_probs is not None and log_probs.ndim == 2 else None


def _field(output: Any, name: str) -> Tensor | None:
    value = output[name] if isinstance(output, Mapping) and name in output else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def batch_first(
    chunks: Sequence[Tensor], rows: int, time: int, *, time_first: bool, offset: int | None
) -> list[Tensor]:
    """Return chunks of logits as ``[rows, some time, vocabulary]`` without virtual tokens; none if they do not fit."""
    shaped = []
    for chunk in chunks:
        if chunk.ndim == 2 and len(chunk) == rows * time:
            chunk = chunk.unflatten(0, (time, rows) if time_first else (rows, time))
        if chunk.ndim == 3 and chunk.shape[1] == rows and (time_first or len(chunk) != rows):
            chunk = chunk.transpose(0, 1)
        if chunk.ndim != 3 or len(chunk) != rows:
            return []
        shaped.append(chunk[:, offset : offset + time] if offset is not None and chunk.shape[1] > time else chunk)
    return shaped


def are_probabilities(logits: Tensor) -> bool:
    """Whether a loss has turned logits into probabilities or their gradient, in place. Waits for the device.

    Either leaves no value outside -1 to 1, and at most one negative value for each token.
    """
    sample = logits[:4, :: -(-logits.shape[1] // 16)].float()
    return bool(sample.any() and sample.abs().max() <= 1 and (sample < 0).sum(-1).max() <= 1 and sample.shape[-1] > 7)
