"""Sums of squares of each block's weights and updates. Summed over all ranks, they are those of the whole model."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_hstats.functional.grouped_squares import GroupedSquares, Place
from lightning_hstats.health.signals.weight_sample import WeightSample
from lightning_hstats.model.discovery.parameters import are_ordinary, is_dense, local_values, unpacked_parameters
from lightning_hstats.model.discovery.parts import Parts

_REQUIRES_GRAD, _BYTES = attrgetter("requires_grad"), attrgetter("nbytes")


class _Member(NamedTuple):
    parameter: nn.Parameter
    group: int  # its block, or after the last block the rest of the model


class _Views:
    """This rank's values of some parameters, and the plan to measure them.

    Args:
        keeps: Whether to keep the views. That saves time, but holds on to memory that a parameter has given up.
    """

    def __init__(self, members: list[_Member], share: Callable[[Tensor], float], groups: int, *, keeps: bool) -> None:
        self.parameters = [member.parameter for member in members]
        self._are_ordinary = are_ordinary(self.parameters)
        self._addresses, self._sizes = self._present_addresses(), self._present_sizes()
        self._kept = list(map(_values, self.parameters)) if keeps else None
        values = self.values
        pairs = zip(members, values, strict=True)
        places = [Place(group, share(parameter)) if is_dense(each) else None for (parameter, group), each in pairs]
        self.plan = GroupedSquares(values, places, groups)

    @property
    def values(self) -> Sequence[Tensor]:
        if self._kept is not None:
            return self._kept
        return self.parameters if self._are_ordinary else list(map(_values, self.parameters))

    def are_current(self, *, by_size_too: bool) -> bool:
        """An optimizer or a wrapper may give a parameter new memory, and pruning may leave it a part of its own."""
        return self._addresses == self._present_addresses() and (
            not by_size_too or self._sizes == self._present_sizes()
        )

    def _present_addresses(self) -> list[int]:
        if self._are_ordinary:
            return list(map(Tensor.data_ptr, self.parameters))
        return [local_values(each).data_ptr() if is_dense(each) else 0 for each in self.parameters]

    def _present_sizes(self) -> list[int]:
        if self._are_ordinary:
            return list(map(_BYTES, self.parameters))
        return [local_values(each).nbytes if is_dense(each) else 0 for each in self.parameters]


class Weights:
    """The weights of the blocks and of the rest of the model. Call `end_step` after each step.

    Nothing here waits for the device. Call it without gradients.
    """

    def __init__(self, model: Parts, ranks: int) -> None:
        root, blocks = model.root, [model.modules[path] for path in model.blocks]
        self._blocks = [list(unpacked_parameters(block).values()) for block in blocks]
        inside = {id(parameter) for block in self._blocks for parameter in block}
        outer = [parameter for parameter in unpacked_parameters(root).values() if id(parameter) not in inside]
        if model.sharding.hides_parameters:  # only small parameters stay whole, and their norm is not the block's
            self._blocks, outer = [[] for _ in blocks], []
        # A parameter that several blocks share counts in each of them.
        self._members = [_Member(each, group) for group, held in enumerate((*self._blocks, outer)) for each in held]
        self._parameters = [member.parameter for member in self._members]
        self._share = partial(model.share, ranks=ranks)
        self._trainable: list[bool] = []
        self._views: dict[bool, _Views] = {}  # by whether they are of the trainable parameters
        self._sample: WeightSample | None = None  # of the trainable views
        self._before: Tensor | None = None
        self._is_prepared = False  # for the update of this step
        self._has_read_frozen = False

    def norms_before_update(self) -> tuple[Tensor, list[Place]] | None:
        """Return the norms of pieces of the weights, and the block behind each as its place's group.

        The rest of the model counts as one more block. Frozen parameters are read only the first time.
        """
        trained = self._prepare()
        if not self._has_read_frozen:
            self._has_read_frozen, trained = True, self._new_views(self._members, keeps=False)
        return (trained.plan.norms(trained.values), trained.plan.places) if trained.plan.places else None

    def remember(self) -> None:
        """Copy the sample before the step's first update."""
        if self._before is None:
            self._before = self._sample_of(self._prepare()).read()

    def update_squares(self) -> Tensor | None:
        """Return ``[2, blocks]`` estimates: the squared update since `remember`, and the squared weights then."""
        before, self._before = self._before, None
        if before is None:
            return None
        sample = self._sample_of(self._current(trainable=True))
        both = sample.read(before)
        if both is None or sample.scales is None or both.numel() != 2 * before.numel():
            return None
        both[: before.numel()].sub_(before)
        squares = both.square_().view(2, *sample.scales.shape)
        return nan_as_inf(squares.mul_(sample.scales).sum(2))

    def squares(self) -> Tensor | None:
        """Return ``[blocks + 1]``: the squared norm of each block's weights and of the rest; NaN where none is held."""
        self._prepare()
        # Frozen weights count too, or thawing them would be a change.
        both = (self._current(trainable=trainable, by_size_too=True) for trainable in (True, False))
        kinds = [views for views in both if views.plan.places]
        if not kinds:
            return None
        first, *others = (views.plan(views.values) for views in kinds)
        squares = nan_as_inf(first + others[0].to(first.device) if others else first)
        for group in set(range(len(squares))) - {place.group for views in kinds for place in views.plan.places}:
            squares[group].fill_(math.nan)
        return squares

    def end_step(self) -> None:
        self._is_prepared = False

    def close(self) -> None:
        """Let go of the weights' memory."""
        self._views, self._sample, self._before, self._trainable, self._is_prepared = {}, None, None, [], False

    def _prepare(self) -> _Views:
        """Return the views of the trainable parameters. Only a step's first call checks that they are up to date."""
        if self._is_prepared:
            return self._views[True]
        trainable = list(map(_REQUIRES_GRAD, self._parameters))
        if trainable != self._trainable:
            self._trainable, self._views = trainable, {}
        views, self._is_prepared = self._current(trainable=True), True
        return views

    def _current(self, *, trainable: bool, by_size_too: bool = False) -> _Views:
        if trainable not in self._views or not self._views[trainable].are_current(by_size_too=by_size_too):
            members = [each for each, flag in zip(self._members, self._trainable, strict=True) if flag == trainable]
            self._views[trainable] = self._new_views(members, keeps=trainable)
            if trainable:
                self._sample = None
        return self._views[trainable]

    def _new_views(self, members: list[_Member], *, keeps: bool) -> _Views:
        return _Views(members, self._share, len(self._blocks) + 1, keeps=keeps)

    def _sample_of(self, trained: _Views) -> WeightSample:
        if self._sample is None:
            values = dict(zip(map(id, trained.parameters), trained.values, strict=True))
            self._sample = WeightSample(self._blocks, values, self._share)
        return self._sample


def nan_as_inf(values: Tensor) -> Tensor:
    """Replace NaN, which in a signal means "not measured", by the infinity that means "not finite"."""
    return values.nan_to_num(math.inf, math.inf, math.inf)


def _values(parameter: Tensor) -> Tensor:
    """Return a view of this rank's part, as real numbers. It is flat if it can be."""
    if is_lazy(parameter):
        return torch.empty(0)
    values = local_values(parameter).detach()
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(-1) if is_dense(values) and values.is_contiguous() else values
