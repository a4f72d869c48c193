"""Host memory for snapshots: how much is free, and copying to it beside the device's work."""

import socket
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from lightning_hstats.distributed import Ranks, Share

_BLOCK = 64 << 20  # bytes; pinned memory is handed out in powers of two, so one large buffer could take twice its size
_WITH_STREAMS = ("cuda", "xpu")
# A control group's limit, its use, and the part of that which is only cached files: versions 2 and 1.
_CONTROL_GROUPS = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class HostMemory:
    """Hands out blocks of bytes, and takes them back for the next snapshot."""

    def __init__(self, device: torch.device) -> None:
        self._pinned = device.type in _WITH_STREAMS
        self._spare: list[Tensor] = []
        self._streams: dict[torch.device, torch.Stream] = {}
        self._busy: set[torch.device] = set()  # whose side stream may still be reading

    def allocate(self, size: int) -> list[Tensor]:
        """Return blocks that hold ``size`` bytes together."""
        blocks = []
        for length in (min(_BLOCK, size - start) for start in range(0, size, _BLOCK)):
            spare = next((index for index, block in enumerate(self._spare) if len(block) == length), None)
            if spare is None:
                blocks.append(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=self._pinned))
            else:
                blocks.append(self._spare.pop(spare))
        return blocks

    def recycle(self, blocks: list[Tensor]) -> None:
        """Offer blocks to `allocate`, in place of those that it has not used."""
        self._spare = blocks

    @contextmanager
    def copying_from(self, device: torch.device, *, beside: bool) -> Iterator[bool]:
        """Enclose copies to the host, and give their ``non_blocking``. Those ``beside`` training run until `join`."""
        queued = self._pinned and device.type in _WITH_STREAMS
        if not (queued and beside):
            yield queued
            return
        stream = self._streams.get(device) or self._streams.setdefault(device, torch.Stream(device))
        self._busy.add(device)
        stream.wait_stream(torch.accelerator.current_stream(device))
        with stream:
            yield True

    def join(self) -> None:
        """Let the device's later work wait for the copies. The host does not wait."""
        while self._busy:
            device = self._busy.pop()
            torch.accelerator.current_stream(device).wait_stream(self._streams[device])


def pieces(blocks: list[Tensor], start: int, size: int) -> Iterator[tuple[Tensor, slice]]:
    """Yield the views of ``blocks`` that hold ``size`` bytes from ``start`` on, each with its place among those."""
    done = 0
    while done < size:
        index, offset = divmod(start + done, _BLOCK)
        piece = blocks[index][offset : offset + size - done]
        yield piece, slice(done, done + len(piece))
        done += len(piece)


def on_this_host(size: int, ranks: Ranks) -> int:
    """Add up a number over the ranks that share this host. Every rank must call it."""
    table = torch.zeros(ranks.size, 2, dtype=torch.int64)
    host = zlib.crc32(socket.gethostname().encode())
    table[ranks.rank] = torch.tensor([host, size])
    share = Share(table, "sum", ranks.size)
    ranks.merge([share])
    return int(share.value[share.value[:, 0] == host, 1].sum())


def free_bytes() -> int | None:
    """Return how much more memory this process may take, if that can be known. A container's or job's limit counts."""
    found = list(_left_in_control_groups())
    with suppress(ImportError):
        found.append(int(import_module("psutil").virtual_memory().available))
    with suppress(OSError, KeyError, ValueError):
        found.append(1024 * _table(Path("/proc/meminfo"))["MemAvailable:"])
    return min(found, default=None)


def _left_in_control_groups(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> list[int]:
    left: list[int] = []
    with suppress(OSError, ValueError):
        places = dict(line.split(":", 2)[1:] for line in own.read_text().splitlines())
        for controller, limit, used, cached in _CONTROL_GROUPS:
            place = Path(places.get(controller, "/").lstrip("/"))
            for folder in (root / controller / each for each in (place, *place.parents)):
                with suppress(OSError, KeyError, ValueError):  # also where the limit is "max"
                    taken = int((folder / used).read_text()) - _table(folder / "memory.stat")[cached]
                    left.append(int((folder / limit).read_text()) - taken)
    return left


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def in_words(size: float) -> str:
    """Write a number of bytes.

    >>> in_words(1234), in_words(3.2e9)
    ('1.2 kB', '3.2 GB')
    """
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size / 1e3:.1f} kB"
