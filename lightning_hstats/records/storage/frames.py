"""The frames of an event file: ``size u64 | checksum of the size u32 | an Event | checksum of the Event u32``."""

import struct
from functools import cache

import numpy as np

from lightning_hstats.records.base import Array

HEAD = struct.Struct("<QI")
TAIL = struct.Struct("<I")
_ROW = 512  # bytes


def framed(event: bytes) -> bytes:
    """Wrap a serialised event as TensorBoard does."""
    return HEAD.pack(len(event), checksum(struct.pack("<Q", len(event)))) + event + TAIL.pack(checksum(event))


def checksum(data: bytes) -> int:
    """Compute TensorBoard's masked CRC-32C. Its own loop over bytes is too slow for records of megabytes.

    >>> from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    >>> checksum(data := bytes(range(250)) * 9) == masked_crc32c(data)
    True
    """
    table, (first, second, third, fourth), last = _tables()
    crc, odd = 0xFFFFFFFF, len(data) % _ROW
    for byte in data[:odd]:
        crc = last[(crc ^ byte) & 255] ^ crc >> 8
    if len(data) > odd:
        # A CRC is linear, so a row's is the XOR of what each of its bytes gives at its place.
        rows, places = np.frombuffer(data, np.uint8, offset=odd).reshape(-1, _ROW), np.arange(_ROW) * 256
        for start in range(0, len(rows), 64):
            for row in np.bitwise_xor.reduce(table.take(rows[start : start + 64] + places), axis=1).tolist():
                crc = row ^ first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255] ^ fourth[crc >> 24]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def _tables() -> tuple[Array, list[list[int]], list[int]]:
    """Each byte's CRC at each place of a row, ``[places, 256]``; and its first four rows and its last, as lists."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = last >> 1 ^ (last & 1) * np.uint32(0x82F63B78)
    rows = [last]
    while len(rows) < _ROW:
        rows.append(last[rows[-1] & 255] ^ rows[-1] >> 8)
    table = np.stack(rows[::-1])
    return table, table[:4].tolist(), last.tolist()
