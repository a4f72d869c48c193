"""One array as compressed bytes, exactly."""

import zlib
from math import prod

import numpy as np

from lightning_hstats.records.base import Array


def pack(array: Array) -> tuple[str, bytes]:
    """The type in which an array is stored, and its bytes. Integers take the narrowest type that holds them."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"A record's arrays hold numbers, but one is of type {array.dtype}.")
    stored = array.dtype
    if stored.kind in "iu" and array.size:
        low, high = int(array.min()), int(array.max())
        stored = np.min_scalar_type(high if low >= 0 else min(low, -high - 1))
    stored = stored.newbyteorder("<")
    # All first bytes, then all second bytes, ...: the high bytes form runs, which is all that Z_RLE looks for.
    planes = np.ascontiguousarray(array, dtype=stored).reshape(-1).view(np.uint8).reshape(-1, stored.itemsize).T
    deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return stored.str, deflate.compress(planes.tobytes()) + deflate.flush()


def unpack(data: bytes | memoryview, dtype: str, stored: str, shape: list[int]) -> Array:
    """The inverse of `pack`. It never inflates more than the shape calls for."""
    width, size = np.dtype(stored).itemsize, prod(shape)
    planes = np.frombuffer(inflate(data, size * width), np.uint8).reshape(width, size)
    interleaved = np.empty((size, width), np.uint8)
    for byte, plane in enumerate(planes):  # several times quicker than copying the transpose
        interleaved[:, byte] = plane
    return interleaved.view(stored).reshape(shape).astype(dtype, copy=False)


def inflate(data: bytes | memoryview, most: int) -> bytes:
    """Decompress at most ``most`` bytes."""
    stream = zlib.decompressobj()
    inflated = stream.decompress(data, most + 1)
    if len(inflated) > most or not stream.eof:
        raise ValueError(f"a part does not end within {most:,} bytes")
    return inflated
