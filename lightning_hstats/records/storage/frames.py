"""The frames of an event file: ``size u64 | checksum of the size u32 | an Event | checksum of the Event u32``."""

import struct

import google_crc32c

HEAD = struct.Struct("<QI")
TAIL = struct.Struct("<I")
_MASK = 0xA282EAD8  # which the format adds to each rotated CRC


def framed(event: bytes) -> bytes:
    """Wrap a serialised event as TensorBoard does."""
    return HEAD.pack(len(event), masked_crc(struct.pack("<Q", len(event)))) + event + TAIL.pack(masked_crc(event))


def masked_crc(data: bytes) -> int:
    """Compute TensorBoard's masked CRC-32C. Its own loop over bytes is too slow for records of megabytes.

    >>> from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    >>> data = bytes(range(250)) * 9
    >>> masked_crc(data) == masked_crc32c(data)
    True
    """
    crc: int = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return (rotated + _MASK) & 0xFFFFFFFF
