"""Cross-entropy per token, in bounded memory."""

import torch
from torch import Tensor


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loss in nats and log Z, shaped like ``targets``, from ``[..., vocabulary]`` logits.

    The loss is arbitrary where the target is negative.
    """
    words = logits.shape[-1]
    # A CPU wants a chunk to stay in cache; an accelerator wants few launches.
    rows = max(2, (2**20 if logits.is_cpu else 2**25) // words)
    index = targets.clamp(0, words - 1)[..., None]
    if targets.numel() <= rows:
        picked = _log_probabilities(logits, index)
    else:
        scattered = logits.ndim == 3 and not logits.is_contiguous()  # flattening would copy them all
        parts = zip(logits, index, strict=True) if scattered else [(logits.reshape(-1, words), index.reshape(-1, 1))]
        chunks = [each for part, wanted in parts for each in zip(part.split(rows), wanted.split(rows), strict=True)]
        picked = torch.cat([_log_probabilities(*chunk) for chunk in chunks]).view(index.shape)
    loss = picked.neg_()
    return loss[..., 0], (loss + logits.gather(-1, index))[..., 0]


def _log_probabilities(logits: Tensor, index: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1, dtype=torch.promote_types(logits.dtype, torch.float32)).gather(-1, index)
