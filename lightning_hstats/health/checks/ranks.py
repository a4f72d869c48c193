"""Whether ranks that should hold the same weights do, and train on different rows."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_hstats import torch_private
from lightning_hstats.distributed import Ranks
from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review, some_names
from lightning_hstats.health.checks.rows import NO_HASH, OTHER_INPUTS, row_hashes
from lightning_hstats.model.discovery.optimizers import nested_optimizers
from lightning_hstats.model.discovery.parameters import is_dense, local_values
from lightning_hstats.model.discovery.sharding import is_distributed, local_part, replica_groups
from lightning_hstats.model.discovery.special_ids import SpecialIds

_SAMPLE = 8  # values of each parameter that are compared, beside its norm
_SAME = 1e-5  # of its typical value: tensor-parallel ranks compute their copies' gradients apart, in kernels that vary

Prints = dict[str, list[float]]  # by parameter: the root of its mean square, then a sample of its values


class Replicas(Family):
    checks = ("replicas_differ", "same_data_on_ranks")
    is_collective = True

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._gradient_norms: dict[str, Tensor] = {}  # of the latest examined step
        self._unshared: set[str] = set()  # parameters whose gradients have been seen to differ between ranks
        self._wrappers: list[DistributedDataParallel] | None = None
        self._is_local = False  # DDP has been told not to share some update, as in local SGD

    def before_update(self, optimizer: Optimizer, *, is_examined: bool) -> None:
        if is_examined and self.run.ranks.size > 1 and not self.run.model.sharding.passes_are_collective:
            named = weights.named_parameters(self.run.model).items()
            grads = {name: p.grad for name, p in named if p.grad is not None and is_dense(p.grad)}
            self._gradient_norms = dict(zip(grads, _norms(list(grads.values())), strict=True))

    def review(self, review: Review) -> None:
        ranks = self.run.ranks
        if ranks.size == 1:
            review.skip("there is only one process", *self.checks)
        elif review.is_thorough and any(check in review.open for check in self.checks):
            self._check_data(review, are_equal=self._check_weights(review))

    def _check_weights(self, review: Review) -> bool:
        """Return whether all ranks hold the same values, wherever they hold the same part."""
        ranks, sharding = self.run.ranks, self.run.model.sharding
        if sharding.swaps_storage:
            review.skip("this strategy does not show which ranks hold the same weights", "replicas_differ")
            return True
        meant: list[str] = []  # differ, and are meant to be replicas
        unequal: list[str] = []
        named = weights.named_parameters(self.run.model)
        for group, names in self._groups().items():
            among, prints = Ranks(ranks.device, group), None
            with review.guard("replicas_differ"):
                prints = _prints({n: p for n, p in named.items() if n in names})
            first = among.elect(prints) or {}
            differing = [name for name, own in (prints or {}).items() if _differ(own, first.get(name))]
            unequal += differing
            meant += differing if group is not None else self._replicas_among(review, differing)
        some_unequal, some_meant = ranks.any(bool(unequal), bool(meant))
        if meant:
            review.find(
                "replicas_differ",
                "error",
                "The model's replicas have different weights on different ranks, and a checkpoint keeps only one of "
                "them.",
                evidence=f"{some_names(meant)} on rank {ranks.rank} differ from the first rank's",
                advice=(
                    "Start all ranks from the same weights, with one seed or a broadcast. Run each forward pass "
                    "through the DDP wrapper, not through `.module`. Make the same updates on all ranks."
                ),
                layer=weights.first_block(self.run.model, meant),
                parameters=tuple(meant),
            )
        elif some_unequal and not some_meant:
            review.skip("the ranks hold different weights, but are not known to be replicas", "replicas_differ")
        elif "replicas_differ" not in review.reasons:
            review.passes("replicas_differ")
        return not some_unequal

    def _groups(self) -> dict[Any, set[str]]:
        """Return the names of the parameters by the process group that may hold copies; None stands for all ranks."""
        root, tensor_mesh = self.run.model.root, self.run.model.sharding.tensor_mesh
        of_plain = [None] if tensor_mesh is None else [None, tensor_mesh.get_group()]
        groups: dict[Any, set[str]] = {None: set()}
        for name, parameter in root.named_parameters():
            for group in replica_groups(parameter) if is_distributed(parameter) else of_plain:
                groups.setdefault(group, set()).add(weights.without_wrappers(name))
        return groups

    def _replicas_among(self, review: Review, names: list[str]) -> list[str]:
        """Return those that DDP keeps equal, or whose gradients the ranks share. Every rank must call it."""
        norms, self._gradient_norms, own = self._gradient_norms, {}, {}
        with review.guard("replicas_differ"):
            own = dict(
                zip(norms, torch.stack([n.cpu() for n in norms.values()]).tolist() if norms else [], strict=True)
            )
        first = self.run.ranks.elect(own) or {}
        self._unshared |= {name for name, norm in own.items() if norm != first.get(name)}
        shared = {name for name, norm in own.items() if norm > 0} - self._unshared
        with review.guard("replicas_differ"):
            if (names or self._unshared) and self._is_kept_equal_by_ddp():
                ignored = [name for wrapper in self._wrappers or () for name in wrapper.parameters_to_ignore]
                return [name for name in names if not name.endswith(tuple(ignored))]
        return [] if self._is_local else [name for name in names if name in shared]

    def _is_kept_equal_by_ddp(self) -> bool:
        """A step that passes the wrapper by may give us only the model, so the wrapper is looked for."""
        if self._wrappers is None:
            block = self.run.model.modules[self.run.model.blocks[0]]
            wrappers = (each for each in weights.living(DistributedDataParallel) if hasattr(each, "reducer"))
            self._wrappers = [each for each in wrappers if any(module is block for module in each.modules())]
        averages = any(hasattr(each, "averager") for outer in self.run.optimizers for each in nested_optimizers(outer))
        self._is_local |= averages or any(not each.require_forward_param_sync for each in self._wrappers)
        whole = [each for each in self._wrappers if each.process_group.size() == self.run.ranks.size]
        return not self._is_local and any(not torch_private.has_communication_hook(each) for each in whole)

    def _check_data(self, review: Review, *, are_equal: bool) -> None:
        ranks, parts = self.run.ranks, self.run.model
        sharding, rows = parts.sharding, None
        is_split = any(map(is_distributed, parts.root.parameters())) and not (sharding.units or sharding.tensor_mesh)
        if not are_equal or is_split or ranks.size == sharding.tensor_ranks:
            review.skip("the ranks are not known to be data parallel", "same_data_on_ranks")
            return
        with review.guard("same_data_on_ranks"):
            if review.batches:
                rows = sorted(set(row_hashes([batch.example.tokens for batch in review.batches]).tolist()) - {NO_HASH})
        first = ranks.elect(rows)
        has_more = any(batch.example.has_other_inputs for batch in review.batches)
        some_lack, some_differ, some_have_more = ranks.any(not rows, bool(rows) and rows != first, has_more)
        if some_differ:
            review.passes("same_data_on_ranks")
        elif some_have_more:
            review.skip(OTHER_INPUTS, "same_data_on_ranks")
        elif some_lack:
            review.skip("a rank had no sequence that is long enough to compare", "same_data_on_ranks")
        else:
            review.find(
                "same_data_on_ranks",
                "error",
                "All ranks train on the same samples, so every rank except one does redundant work.",
                evidence=f"all {ranks.size} ranks had the same {len(rows or ()):,} samples in this step",
                advice="Use a `DistributedSampler`, or shard the `IterableDataset` by rank.",
            )


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    parts = [local_values(tensor).detach() for tensor in tensors]
    wide = torch.float64 if any(part.dtype == torch.float64 for part in parts) else torch.float32
    return torch_private.norm_of_each(parts, wide) if parts else []


def _prints(parameters: dict[str, Any]) -> Prints:
    dense = {name: parameter for name, parameter in parameters.items() if is_dense(parameter)}
    if not dense:
        return {}
    rows = []
    for parameter, norm in zip(dense.values(), _norms(list(dense.values())), strict=True):
        typical = norm[None] / local_part(parameter).numel() ** 0.5
        rows.append(torch.cat([typical, weights.sample(parameter, _SAMPLE).to(typical)]))
    values = torch.cat([row.to(rows[0]) for row in rows]).cpu().split([len(row) for row in rows])
    return {name: row.tolist() for name, row in zip(dense, values, strict=True)}


def _differ(own: list[float], first: list[float] | None) -> bool:
    """A stage of a pipeline holds other parameters than the first rank. Values that are not finite prove nothing."""
    if first is None or len(own) != len(first):
        return True
    return any(abs(mine - theirs) > _SAME * first[0] for mine, theirs in zip(own, first, strict=True))
