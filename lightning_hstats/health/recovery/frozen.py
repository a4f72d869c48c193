"""Frozen weights, such as the base model under LoRA, which all snapshots share one copy of."""

import torch
from torch import Tensor, nn

from lightning_hstats.distributed import Ranks
from lightning_hstats.functional.checksum import checksum
from lightning_hstats.health.recovery.forms import plain_parts
from lightning_hstats.health.recovery.slots import Slot, module_slots


class FrozenWeights:
    """The parameters of a model that take no gradient when this is made.

    Such a parameter may still change, as an average of the weights does, or be thawed. So each is checked.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self.slots: list[Slot] = [slot for slot in module_slots([model]) if _is_frozen(slot.read())]
        self._checksums = self._present_checksums()

    def unchanged(self) -> set[int]:
        """Return the ids of those that are as they were, on all ranks. Every rank must call it."""
        if not self.slots:
            return set()
        pairs = zip(self._present_checksums(), self._checksums, strict=True)
        changed = self._ranks.any(*(now != before for now, before in pairs))
        return {id(slot.read()) for slot, has_changed in zip(self.slots, changed, strict=True) if not has_changed}

    def _present_checksums(self) -> list[int]:
        if not self.slots:
            return []
        tensors = [slot.read() for slot in self.slots]
        sums = [checksum(plain_parts(each) if _is_frozen(each) else [], self._ranks.device) for each in tensors]
        return torch.stack(sums).tolist()


def _is_frozen(value: Tensor | None) -> bool:
    return isinstance(value, nn.Parameter) and not value.requires_grad and value.layout == torch.strided
