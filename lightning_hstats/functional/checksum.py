"""A checksum of tensors' bits, which unlike a sum of floats is exact and the same each time."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

_COLUMNS = 1021  # a prime, so that the checksum changes when values move by whole rows
_PRIME, _MODULUS = 2**31 - 1, 2**55 - 55
_SCRAMBLE, _PER_TENSOR = 1_103_515_245, 31  # multipliers, as in common generators and hashes


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a plain tensor's values as one row of bytes: a view, where it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)  # one element may have any stride


def checksum(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Reduce the shapes and bits of some plain tensors to one integer on ``device``, without waiting for it."""
    layout = zlib.crc32(ascii([(part.shape, part.dtype) for part in parts]).encode())
    total = torch.full((), layout + 1, dtype=torch.int64, device=device)
    for part in parts:
        data = as_bytes(part)
        fits = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
        words = data.view(torch.int32) if fits and len(data) else data
        whole = len(words) - len(words) % _COLUMNS
        sums = torch.cat([words[:whole].view(-1, _COLUMNS).sum(0, dtype=words.dtype), words[whole:]]).long()
        # Weights that grow evenly would give all shifts of a pattern one sum.
        weights = (torch.arange(1, len(sums) + 1, device=sums.device) * _SCRAMBLE % _PRIME) ** 2 % _PRIME
        total = (total * _PER_TENSOR + (sums * weights).sum().to(device)) % _MODULUS
    return total
