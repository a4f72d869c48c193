"""The mean loss at each context length."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.functional.loss import token_losses
from lightning_hstats.functional.power_law import NoFit, document_errors, fit_power_law, in_context_score
from lightning_hstats.metrics.mergeable import Mergeable
from lightning_hstats.records.loss import BANDS_PER_DOUBLING, LossCurve

_GROUPS = 64  # of documents; their differences give a standard error to about 9% of itself
_PRIME, _MULTIPLIER = 2**31 - 1, 1_103_515_245  # products with numbers below the prime fit into 64 bits


class LossByPosition(Mergeable):
    """Computes ``L(T)``, the mean cross-entropy of the predictions that have ``T`` tokens of context.

    Args:
        kwargs: Passed to `torchmetrics.Metric`.

    Example:
        >>> metric = LossByPosition()
        >>> metric.update(torch.zeros(1, 3, 2), torch.tensor([[1, -100, 0]]))
        >>> metric.compute()["counts"]
        tensor([1, 0, 1])
    """

    table: Tensor  # [positions, 4]: count, loss, log Z, non-finite count
    groups: Tensor  # [bands of positions, groups of documents, 2]: count, loss

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.declare("table", (0, 4), "sum")
        self.declare("groups", (0, _GROUPS, 2), "sum")

    def update(self, logits: Tensor, targets: Tensor, positions: Tensor | None = None) -> None:
        """Add a batch.

        Args:
            logits: ``[batch, time, vocabulary]``.
            targets: ``[batch, time]``, the token that each output should predict. Negative targets are ignored.
            positions: ``[batch, time]``, each token's index in its document. By default, its index in the sequence.
                Passing it adds a host sync.
        """
        length = targets.shape[1]
        if positions is None:
            positions = torch.arange(length, device=targets.device).expand_as(targets)
        elif positions.numel():
            length = max(length, int((positions * (targets >= 0)).max()) + 1)
        self.add(*token_losses(logits.detach(), targets.long()), targets, positions.long(), length=length)

    def add(
        self,
        losses: Tensor,
        log_z: Tensor,
        targets: Tensor,
        position: Tensor,
        *,
        length: int,
        group: Tensor | None = None,
    ) -> None:
        """Add losses that are already computed, of rows of up to ``length`` places. All tensors have one shape.

        ``group`` is from `document_groups`. Pass it where ``position`` does not count from a document's start.
        """
        self.grow(length, "table")
        self.grow(int(BANDS_PER_DOUBLING * math.log2(length + 1)) + 2, "groups")  # one spare, for rounding
        counted = targets >= 0
        good = counted & ((losses + log_z).abs() < torch.inf)
        rows = torch.stack([good, losses * good, log_z * good, counted ^ good]).nan_to_num_(0.0)
        index = position.flatten().clamp(0, len(self.table) - 1)
        rows = rows.flatten(1).double()
        self.table.T.scatter_add_(1, index.expand(4, -1), rows)
        group = document_groups(targets, position) if group is None else group
        band = (index.double() + 1.5).log2_().mul_(BANDS_PER_DOUBLING).long().clamp_(max=len(self.groups) - 1)
        self.groups.view(-1, 2).T.scatter_add_(1, (band * _GROUPS + group.flatten()).expand(2, -1), rows[:2])

    def compute(self) -> dict[str, Tensor]:
        """Compute the loss curve of all batches so far.

        Returns:
            A dict with ``loss`` and ``counts`` by position, starting at ``T = 1``, and with ``mean`` and ``log_z``. It
                also holds the parameters of the power law, if one fits.
        """
        counts, losses, log_z, _ = self.table.unbind(1)
        values = {"counts": counts.long(), "loss": losses / counts}
        values |= {"mean": losses.sum() / counts.sum(), "log_z": log_z.sum() / counts.sum()}
        fit = self.curve(0, "").fit
        return values | {name: counts.new_tensor(value) for name, value in (vars(fit) if fit else {}).items()}

    def curve(self, step: int, split: str, *, causal: bool = True) -> LossCurve:
        """This process's state as a record."""
        table = self.table.cpu().numpy()
        used = table[:, 0].nonzero()[0]
        positions, counts = used + 1, table[used, 0].astype("int64")
        loss, total = table[used, 1] / counts, counts.sum() or float("nan")
        groups = self.groups.cpu().numpy()
        if groups[..., 0].sum() != counts.sum():  # a part of the window is from a checkpoint before 0.4.0
            groups = groups * 0
        fit, no_fit, score = None, None, None
        try:
            if not causal:
                raise NoFit("the model is not causal, so a position is not a context length")
            score = in_context_score(positions, loss, counts)
            fit = fit_power_law(positions, loss, counts, groups)
        except NoFit as reason:
            no_fit = str(reason)
        return LossCurve(
            step=step,
            split=split,
            positions=positions,
            loss=loss,
            counts=counts,
            mean=float(table[:, 1].sum() / total),
            log_z=float(table[:, 2].sum() / total),
            non_finite=int(table[:, 3].sum()),
            fit=fit,
            no_fit=no_fit,
            in_context=score[0] if score else None,
            in_context_positions=score[1] if score else None,
            errors=document_errors(positions, groups),
        )


def document_groups(targets: Tensor, position: Tensor) -> Tensor:
    """Put each token into the group of its document, which depends on its targets alone, and not on batch or rank."""
    targets, position = targets.flatten().long(), position.flatten().long()
    document = (position <= position.roll(1)).cumsum(0)
    terms = ((targets + 1) * _MULTIPLIER + position) % _PRIME
    terms = terms * terms % _PRIME * (targets >= 0)
    hashes = terms.new_zeros(len(terms) + 1).scatter_add_(0, document, terms)
    return hashes.gather(0, document) % _GROUPS
