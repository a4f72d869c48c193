"""Cross-entropy per token, in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loss in nats and log Z, shaped like ``targets``, from ``[..., vocabulary]`` logits.

    The loss is arbitrary where the target is negative.
    """
    vocab_size = logits.shape[-1]
    # A CPU wants a chunk to stay in cache; an accelerator wants few launches.
    rows = max(2, (2**20 if on_host(logits) else 2**25) // vocab_size)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    index = targets.clamp(0, vocab_size - 1).unsqueeze(-1).contiguous()
    if targets.numel() <= rows:
        picked = torch.log_softmax(logits, -1, dtype=dtype).gather(-1, index)
    else:
        # Small results that are allocated between large temporaries can keep malloc from reusing any of those.
        picked, scratch = logits.new_empty(index.shape, dtype=dtype), logits.new_empty(rows, vocab_size, dtype=dtype)
        for chunk, wanted, into in _chunks(rows, logits, index, picked):
            logs = torch.log_softmax(chunk, -1, dtype=dtype, out=scratch[: len(chunk)])
            torch.gather(logs, 1, wanted, out=into)
    loss = picked.neg_()
    return loss[..., 0], (loss + logits.gather(-1, index))[..., 0]


def _chunks(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same ``[up to rows, last]`` views of each tensor."""
    if tensors[0].ndim > 2 and not tensors[0].is_contiguous():  # flattening would copy it
        for each in zip(*tensors, strict=True):
            yield from _chunks(rows, *each)
    else:
        yield from zip(*(tensor.flatten(0, -2).split(rows) for tensor in tensors), strict=True)
