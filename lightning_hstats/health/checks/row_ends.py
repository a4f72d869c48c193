"""How the trained text of rows ends: with the end token, at the length limit, or before it has begun."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.discovery.special_ids import CLOSING_TOKENS, SpecialIds
from lightning_hstats.model.discovery.targets import UNKNOWN
from lightning_hstats.model.discovery.tokens import TokenLayout, on_device


@dataclass(frozen=True)
class RowEnds:
    """Numbers of rows."""

    rows: int = 0
    without_target: int = 0
    ended: int = 0  # the trained text closes with a special token
    cut_off: int = 0  # it fills the longest row, and has no end token
    packed: int = 0  # more trained text follows the end token
    own_examples: int = 0  # with padding or a prompt, unlike a window of a long text

    def __add__(self, other: "RowEnds") -> "RowEnds":
        return RowEnds(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def are_answers(self) -> bool:
        """Whether each row is one text, which is meant to end in it."""
        return self.own_examples > 0 and self.packed == 0


def count_row_ends(batches: Sequence[TokenLayout], special: SpecialIds) -> RowEnds:
    """Count by the labels. It waits for the device once."""
    time = max(batch.ids.shape[1] for batch in batches)

    def stacked(tensors: list[Tensor | None], value: int) -> Tensor:
        return torch.cat([pad(each, (0, time - each.shape[1]), value=value) for each in tensors if each is not None])

    targets, real = stacked([b.targets for b in batches], IGNORED), stacked([b.token_mask for b in batches], False)
    is_trained, places = targets >= 0, torch.arange(time, device=targets.device)
    last = torch.where(is_trained, places, -1).amax(1, keepdim=True)
    is_closing = is_trained & (places > last - CLOSING_TOKENS)
    ends = on_device(torch.tensor([IGNORED - 2, *special.ends], device="cpu"), targets.device)
    is_counted = real.any(1) & (targets != UNKNOWN).all(1)  # an empty row only fills a batch
    has_target, is_ended = is_trained.any(1), (torch.isin(targets, ends) & is_closing).any(1)
    is_full = real.all(1)
    has_prompt = (real & (is_trained.cumsum(1) == 0)).sum(1) > 1
    is_eos = targets == (IGNORED - 2 if special.eos is None else special.eos)
    is_packed = (is_eos & ~is_closing & is_trained.roll(-1, 1)).any(1)
    cut_off = has_target & ~is_ended & ~is_eos.any(1) & is_full & (last[:, 0] >= time - 2)
    kinds = [is_counted, ~has_target, is_ended, cut_off, is_packed, has_prompt | ~is_full]
    return RowEnds(*(torch.stack(kinds) & is_counted).sum(1).tolist())
