"""Cross-entropy per token, in bounded memory."""

import torch
from torch import Tensor


def token_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The loss in nats and log Z, shaped like ``targets``, from ``[..., vocabulary]`` logits.

    The loss is arbitrary where the target is negative.
    """
    if logits.ndim > 2 and not logits.is_contiguous():  # flattening would copy all logits
        losses, log_z = zip(*map(token_losses, logits, targets), strict=True)
        return torch.stack(losses), torch.stack(log_z)
    words = logits.shape[-1]
    flat, index = logits.reshape(-1, words), targets.reshape(-1, 1).clamp(0, words - 1)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    # A CPU wants a chunk to stay in cache; an accelerator wants few launches.
    rows = max(2, (2**20 if logits.is_cpu else 2**25) // words)
    picked = [
        torch.log_softmax(chunk, -1, dtype=dtype).gather(1, wanted)
        for chunk, wanted in zip(flat.split(rows), index.split(rows), strict=True)
    ]
    loss = (torch.cat(picked) if len(picked) > 1 else picked[0]).neg_()
    return loss.view(targets.shape), (loss + flat.gather(1, index)).view(targets.shape)
