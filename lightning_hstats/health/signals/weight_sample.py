"""A fixed sample of each block's trainable weights: the same values, however the model is sharded."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_hstats.model.discovery.parameters import is_dense
from lightning_hstats.model.discovery.sharding import is_distributed, own_chunk
from lightning_hstats.torch_private import is_plain

_PER_BLOCK, _PER_PARAMETER = 4096, 256  # sampled values, at least
_PER_SHAPE = 8  # sampled parameters of one shape in a block; a mixture of experts has hundreds


class WeightSample:
    """Takes values at even distances from each parameter, for as long as the parameters keep their memory.

    Args:
        values: This rank's values of each parameter to sample, by the parameter's id.
        share: Gives the part of a parameter's sum that this rank stands for.
    """

    def __init__(
        self, blocks: Sequence[list[nn.Parameter]], values: Mapping[int, Tensor], share: Callable[[Tensor], float]
    ) -> None:
        self._values, self._share = values, share
        self._parts: list[Tensor] = []  # views of the sampled values, in block order, each block padded to one length
        # The parts that are no views, each with its index, its source and its places in that.
        self._gathered: list[tuple[int, Tensor, tuple[Tensor, ...]]] = []
        self.scales: Tensor | None = None  #: [blocks, length]: how many values each one stands for
        chosen, scales = [self._choose_in(block) for block in blocks], []
        like = next((source for block in chosen for source, _, _ in block), None)
        if like is None:
            return
        length = max(sum(len(places) for _, places, _ in block) for block in chosen)
        dtype = torch.promote_types(like.dtype, torch.float32)
        for block in chosen:
            for source, places, scale in block:
                self._add_part(source, places, like.device)
                scales.append(like.new_full(places.shape, scale, dtype=dtype))
            if missing := length - sum(len(places) for _, places, _ in block):  # an empty part makes `cat` slow
                self._parts.append(like.new_zeros(missing))
                scales.append(self._parts[-1].to(dtype))
        self.scales = torch.cat(scales).view(len(chosen), length)

    def read(self, *more: Tensor) -> Tensor | None:
        """Return a copy of the sampled values, followed by ``more``; None if there are none."""
        if self.scales is None:
            return None
        device, dtype = self.scales.device, self.scales.dtype
        for index, source, places in self._gathered:
            self._parts[index] = source[places].to(device)
        return torch.cat([*self._parts, *(each.to(device) for each in more)]).to(dtype)

    def _add_part(self, source: Tensor, places: Any, device: torch.device) -> None:
        strides = set(np.diff(places).tolist()) or {1}
        if not source.is_contiguous() or len(strides) > 1 or source.device != device:
            indices = torch.as_tensor(np.array(np.unravel_index(places, source.shape)), device=source.device)
            self._gathered.append((len(self._parts), source, indices.unbind()))
            self._parts.append(source)
        elif source.shape == places.shape:
            self._parts.append(source)
        else:
            self._parts.append(source.view(-1)[int(places[0]) : int(places[-1]) + 1 : strides.pop()])

    def _choose_in(self, block: list[nn.Parameter]) -> list[tuple[Tensor, Any, float]]:
        """Return some parameters' values, the places of the sample in each, and what a sampled value stands for."""
        by_shape = defaultdict(list)
        for parameter in block:
            values = self._values.get(id(parameter))
            if values is not None and not is_lazy(parameter) and parameter.numel() and _is_readable(values):
                by_shape[_shape(parameter)].append(parameter)
        kept = {shape: alike[:: -(-len(alike) // _PER_SHAPE)] for shape, alike in by_shape.items()}
        count = max(_PER_PARAMETER, _PER_BLOCK // max(1, sum(map(len, kept.values()))))
        chosen = []
        for shape, parameters in kept.items():
            size = math.prod(shape)
            # A distance that shares a factor with the rows' length would stay in a few columns.
            stride = next(n for n in range(max(1, size // count), 2 * size + 2) if math.gcd(n, shape[-1]) == 1)
            places = np.arange(0, size, stride)
            scale = size / len(places) * len(by_shape[shape]) / len(parameters)
            chosen += [(self._values[id(p)], _local_places(p, places), scale * self._share(p)) for p in parameters]
        return [each for each in chosen if len(each[1])]


def _is_readable(values: Tensor) -> bool:
    """A rank that holds none of a sharded parameter must still choose the same sample as the others."""
    return is_dense(values) or (is_plain(values) and not values.numel())


def _shape(parameter: Tensor) -> tuple[int, ...]:
    shape = (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)
    return shape or (1,)


def _local_places(parameter: Any, places: Any) -> Any:
    """Turn places in the whole flattened parameter into places in this rank's part, and drop those outside it."""
    if not is_distributed(parameter):
        return places
    sizes = list(_shape(parameter))
    indices, mesh = np.array(np.unravel_index(places, sizes)), parameter.device_mesh
    # Where FSDP shards what tensor parallelism has split already, its placement has a `split_factor`.
    for axis, placement in sorted(enumerate(parameter.placements), key=lambda each: hasattr(each[1], "split_factor")):
        if (dim := getattr(placement, "dim", None)) is not None:
            chunk = own_chunk(sizes[dim], mesh, axis)
            sizes[dim] = len(chunk)
            indices[dim] -= chunk.start
            indices = indices[:, (indices[dim] >= 0) & (indices[dim] < sizes[dim])]
    return np.ravel_multi_index(tuple(indices), sizes) if indices.size else places[:0]
