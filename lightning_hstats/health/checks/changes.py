"""Which tokens of a batch to change, and which outputs must then stay as they are."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.tokens import find_positions

_EARLY = 3  # targets before the first cut: among few tokens, one more has a large effect
_MARGIN = 16  # tokens that are kept beyond a boundary
_MOST_WATCHED = 32  # positions of one change


@dataclass(frozen=True, kw_only=True)
class TokenChange:
    """One question about one row. Its tensors are ``[time]`` and on the host."""

    row: int
    ids: Tensor  # after the change
    watched: Tensor  # bool: the positions whose prediction of the next token must not move
    first_changed: int  # a position
    length: int  # of the row's start that the question needs
    at_embedding: bool = False  # only the embedding gets the new ids, since a model may find its padding by them

    def fits(self, length: int) -> bool:
        """Whether the row's first ``length`` tokens still hold a watched output, and a changed token."""
        return self.first_changed < length and bool(self.watched[:length].any())


class Changes:
    """Makes the changes for one batch. They swap in ordinary ids: targets of this batch that are no special tokens.

    Args:
        length: About how many tokens of a row a question may use.
    """

    def __init__(self, batch: TrainedBatch, special: SpecialIds, length: int) -> None:
        self._batch, self._special, self._length = batch, special, length
        ids, targets = batch.ids, batch.next_targets
        self._supervised = (targets >= 0) & batch.token_mask
        is_target = pad((targets[:, :-1] == ids[:, 1:]) & self._supervised[:, :-1], (1, 0)) & batch.follows
        # A run of one id stands for an image or the like, even if nothing names it.
        in_run = pad((ids[:, 1:-1] == ids[:, :-2]) & (ids[:, 1:-1] == ids[:, 2:]), (1, 1))[:, : ids.shape[1]]
        unusual = torch.cat([torch.tensor(sorted(special.all), dtype=torch.long), ids[in_run & batch.token_mask]])
        self._is_target = is_target & ~torch.isin(ids, unusual)
        self._pool = ids[self._is_target].unique()
        if len(self._pool) < 2 and batch.shift is None:  # a model that is not trained on later tokens
            self._pool = ids[batch.token_mask & ~torch.isin(ids, unusual)].unique()
        self._is_ordinary = torch.isin(ids, self._pool) & batch.token_mask
        self._places = torch.arange(ids.shape[1])

    @property
    def has_ids(self) -> bool:
        return len(self._pool) > 1

    def of_later_tokens(self) -> list[TokenChange]:
        """Two cuts, early and late, and an odd number of places apart, so that no fixed grid of windows hides both."""
        starts = torch.where(self._is_target, self._places, len(self._places)).amin(1, keepdim=True)
        counts = (self._is_target & (self._places < starts.min() + self._length)).sum(1)
        row = int(counts.argmax())
        targets = self._is_target[row].nonzero()[: int(counts[row]), 0].tolist()
        early = targets[min(_EARLY, len(targets) - 1)]
        late = [place for place in targets[: len(targets) * 3 // 4 + 1] if place > early and (place - early) % 2]
        changes = []
        for cut in (early, *late[-1:]):
            changed, watched = self._is_target & (self._places >= cut), self._supervised & (self._places < cut)
            change = self._change(row, changed, _last(watched[row]), targets[-1] + 1)
            if cut != early:  # many equal tokens upset a contest for places more surely than different ones do
                change = replace(change, ids=torch.where(changed[row], change.ids[cut], change.ids))
            changes.append(change)
        return changes

    def of_earlier_document(self) -> list[TokenChange]:
        """Change what comes before the earliest start of a document that the model is told of."""
        starts = self._told_starts()
        for start, row in starts.T.nonzero().tolist():
            changed, watched = self._is_ordinary & (self._places < start), self._supervised & (self._places >= start)
            if changed[row].any() and watched[row].any():
                return [self._reaching(row, changed, watched[row])]
        return []

    def of_padding(self) -> list[TokenChange]:
        """Change the shortest padding that has real tokens after it."""
        padding = self._padding()
        after_padding = (padding.cumsum(1) > 0) & self._batch.token_mask
        if not after_padding.any():
            return []
        _, row = after_padding.T.nonzero()[0].tolist()
        return [replace(self._reaching(row, padding, after_padding[row]), at_embedding=True)]

    def of_whole_row(self, row: int) -> Tensor:
        """Return a row's ids, with all ordinary ones changed."""
        if not self.has_ids:
            return self._batch.ids[row]
        return self._change(row, self._is_ordinary, self._is_ordinary[row], 1).ids

    def _reaching(self, row: int, changed: Tensor, watched: Tensor) -> TokenChange:
        first = int(watched.nonzero()[0])
        return self._change(row, changed, watched & (self._places < first + _MARGIN), first + _MARGIN)

    def _change(self, row: int, changed: Tensor, watched: Tensor, length: int) -> TokenChange:
        ids, pool = self._batch.ids[row].contiguous(), self._pool
        # Padding is all one id, so each place takes another; any other id takes the next in the pool.
        turns = torch.where(self._is_ordinary[row], torch.searchsorted(pool, ids) + 1, self._places)
        ids = torch.where(changed[row], pool[turns % len(pool)], ids)
        first, length = int(changed[row].int().argmax()), min(length, len(ids))
        return TokenChange(row=row, ids=ids, watched=watched, first_changed=first, length=length)

    def _told_starts(self) -> Tensor:
        batch, example = self._batch, self._batch.example
        if example.told_restarts is None or example.call is None:
            return torch.zeros_like(batch.token_mask)
        # Both documents have two tokens or more, which padding without a mask has not.
        starts = example.told_restarts.cpu() & batch.token_mask
        starts &= pad(batch.follows[:, :-1], (1, 0)) & pad(batch.follows[:, 1:], (0, 1))
        positions = find_positions(example.call.tensors, batch.ids)
        if positions is not None:  # answers that share a prompt go back to its end, and may see it
            values = positions[1].cpu()
            starts &= (values <= values.amin(1, keepdim=True)) | pad(values[:, 1:] > values[:, :-1], (1, 0))
        return starts

    def _padding(self) -> Tensor:
        batch, special = self._batch, self._special
        if batch.padding is not None:
            return batch.padding
        if batch.example.mask_name is None and special.pad not in (None, special.bos, special.eos):
            padding = ~batch.token_mask & (batch.ids == special.pad)
            if (padding[:, 1:] & padding[:, :-1]).any():  # a single one may be a start token
                return padding
        return torch.zeros_like(batch.token_mask)


def _last(marks: Tensor) -> Tensor:
    return marks & (marks.cumsum(0) > marks.sum() - _MOST_WATCHED)
