"""Sums of squares of each block's weights and updates. Summed over all ranks, they are those of the whole model."""

import math
from collections import defaultdict
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_hstats.functional.grouped_squares import GroupedSquares, Place
from lightning_hstats.model.discovery.parameters import are_ordinary, is_dense, local_values, unpacked_parameters
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.sharding import is_distributed, own_chunk
from lightning_hstats.torch_private import is_plain

_PER_BLOCK, _PER_PARAMETER = 4096, 256  # sampled values, at least
_PER_SHAPE = 8  # sampled parameters of one shape in a block; a mixture of experts has hundreds
_REQUIRES_GRAD = attrgetter("requires_grad")


class Weights:
    """The weights of the blocks and of the rest of the model.

    Nothing here waits for the device. Call it without gradients.
    """

    def __init__(self, model: Parts, ranks: int) -> None:
        root, blocks = model.root, [model.modules[path] for path in model.blocks]
        self._blocks = [list(unpacked_parameters(block).values()) for block in blocks]
        inside = {id(parameter) for block in self._blocks for parameter in block}
        self._outer = [parameter for parameter in unpacked_parameters(root).values() if id(parameter) not in inside]
        if model.sharding.hides_parameters:  # only small parameters stay whole, and their norm is not the block's
            self._blocks, self._outer = [[] for _ in blocks], []
        self._inner = [parameter for block in self._blocks for parameter in block]
        self._every = [*self._inner, *self._outer]
        # A parameter that several blocks share counts in each of them.
        self._groups = [group for group, each in enumerate((*self._blocks, self._outer)) for _ in each]
        self._are_ordinary = are_ordinary(self._every)
        self._share = partial(model.share, ranks=ranks)
        self._plans: dict[bool, GroupedSquares] = {}  # by whether they leave out the frozen parameters
        self._trainable: list[bool] = []
        self._sampled: list[nn.Parameter] = []
        self._addresses: list[int] = []
        self._parts: list[Tensor] = []  # views of the sampled values, in block order, each block padded to one length
        # The parts that are no views, each with its index, its source and its places in that.
        self._gathered: list[tuple[int, Tensor, tuple[Tensor, ...]]] = []
        self._scales: Tensor | None = None  # [blocks, length]: how many values each one stands for
        self._before: Tensor | None = None
        self._checked_while: list[bool] | None = None  # which parameters were trainable at the last `sizes`

    def remember(self) -> None:
        """Copy the sample before the step's first update."""
        if self._before is None:
            self._before = self._sample()

    def update_squares(self) -> Tensor | None:
        """Return ``[2, blocks]`` estimates: the squared update since `remember`, and the squared weights then."""
        before, self._before = self._before, None
        both = None if before is None else self._sample(before)
        if before is None or both is None or self._scales is None or both.numel() != 2 * before.numel():
            return None
        both[: before.numel()].sub_(before)
        squares = both.square_().view(2, *self._scales.shape)
        return nan_as_inf(squares.mul_(self._scales).sum(2))

    def squares(self) -> Tensor | None:
        """Return ``[blocks + 1]``: the squared norm of each block's weights and of the rest; NaN where none is held."""
        # Frozen weights count too, or thawing them would be a change.
        plan, values = self._planned(None)
        if not plan.places:
            return None
        squares = nan_as_inf(plan(values))
        for group in set(range(len(squares))) - {place.group for place in plan.places}:
            squares[group].fill_(math.nan)
        return squares

    def sizes(self) -> tuple[Tensor, list[Place]] | None:
        """Return values that are finite where the weights are, and the block behind each as its place's group.

        The rest of the model counts as one more block. Frozen parameters are read only the first time.
        """
        trainable, is_first = list(map(_REQUIRES_GRAD, self._every)), self._checked_while is None
        if trainable != self._checked_while:
            self._checked_while, self._plans = trainable, {}
        plan, values = self._planned(None if is_first else trainable)
        return (plan.sizes(values), plan.places) if plan.places else None

    def _planned(self, chosen: list[bool] | None) -> tuple[GroupedSquares, list[Tensor]]:
        """Return the values on this rank of the ``chosen`` parameters or of all, and the plan to measure them."""
        parameters = self._every if chosen is None else list(compress(self._every, chosen))
        values: list[Any] = parameters
        if not self._are_ordinary:
            values = [torch.empty(0) if is_lazy(each) else _values(each) for each in parameters]
        plan = self._plans.get(chosen is not None)
        if plan is None or not plan.fits(values):
            groups = self._groups if chosen is None else compress(self._groups, chosen)
            triples = zip(groups, parameters, values, strict=True)
            places = [Place(group, self._share(p)) if is_dense(each) else None for group, p, each in triples]
            plan = self._plans[chosen is not None] = GroupedSquares(values, places, len(self._blocks) + 1)
        return plan, values

    def _sample(self, *more: Tensor) -> Tensor | None:
        """Return the sampled values, followed by ``more``."""
        trainable = list(map(_REQUIRES_GRAD, self._inner))
        # An optimizer or a wrapper may give a parameter new memory, of which the views know nothing.
        if trainable != self._trainable or self._addresses != self._present_addresses():
            self._trainable = trainable
            self._choose()
        if self._scales is None:
            return None
        for index, source, places in self._gathered:
            self._parts[index] = source[places].to(self._scales.device)
        return torch.cat([*self._parts, *(each.to(self._scales.device) for each in more)]).to(self._scales.dtype)

    def _present_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._sampled if self._are_ordinary else map(local_values, self._sampled)))

    def _choose(self) -> None:
        """Take values at even distances from each parameter: the same ones, however it is sharded."""
        chosen = [self._choose_in(block) for block in self._blocks]
        self._sampled = [parameter for block in chosen for parameter, _, _ in block]
        self._addresses = self._present_addresses()
        self._parts, self._gathered, self._scales, scales = [], [], None, []
        if not self._sampled:
            return
        like, length = _values(self._sampled[0]), max(sum(len(places) for _, places, _ in block) for block in chosen)
        for block in chosen:
            for parameter, places, scale in block:
                values, strides = _values(parameter), set(np.diff(places).tolist()) or {1}
                if values.is_contiguous() and len(strides) == 1 and values.device == like.device:
                    self._parts.append(values.view(-1)[int(places[0]) : int(places[-1]) + 1 : strides.pop()])
                else:
                    indices = torch.as_tensor(np.array(np.unravel_index(places, values.shape)), device=values.device)
                    self._gathered.append((len(self._parts), values, indices.unbind()))
                    self._parts.append(values)
                scales.append(like.new_full(places.shape, scale, dtype=_wide(like.dtype)))
            if missing := length - sum(len(places) for _, places, _ in block):  # an empty part makes `cat` slow
                self._parts.append(like.new_zeros(missing))
                scales.append(self._parts[-1].to(_wide(like.dtype)))
        self._scales = torch.cat(scales).view(len(chosen), length)

    def _choose_in(self, block: list[nn.Parameter]) -> list[tuple[nn.Parameter, Any, float]]:
        """Return some parameters, the places of the sample in this rank's part of each, and what a value stands for."""
        by_shape = defaultdict(list)
        for parameter in block:
            if parameter.requires_grad and not is_lazy(parameter) and parameter.numel() and _is_readable(parameter):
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
            chosen += [(p, _local_places(p, places), scale * self._share(p)) for p in parameters]
        return [each for each in chosen if len(each[1])]


def nan_as_inf(values: Tensor) -> Tensor:
    """Replace NaN, which in a signal means "not measured", by the infinity that means "not finite"."""
    return values.nan_to_num(math.inf, math.inf, math.inf)


def _is_readable(parameter: Tensor) -> bool:
    """A rank that holds none of a sharded parameter must still choose the same sample as the others."""
    values = _values(parameter)
    return is_dense(values) or (is_plain(values) and not values.numel())


def _values(parameter: Tensor) -> Tensor:
    values = local_values(parameter).detach()
    return torch.view_as_real(values) if values.is_complex() else values


def _shape(parameter: Tensor) -> tuple[int, ...]:
    shape = (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)
    return shape or (1,)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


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
