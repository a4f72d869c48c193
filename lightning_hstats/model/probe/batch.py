"""The probe's tokens: a slice of a batch that was seen, or a whole call of which a few tokens are kept."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.functional.layout import follows_and_position
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.nested import with_tensors
from lightning_hstats.model.discovery.tokens import TokenLayout
from lightning_hstats.model.probe.template import Template

TOKENS, LENGTH = 256, 128  # of the default probe
_WHOLE_CALL = "as_it_was"  # the key under which checkpoints hold `replays_whole_call`


@dataclass(frozen=True)
class ProbeBatch:
    """Tokens, and the other arguments that go with them. States are kept where ``tokens.token_mask`` is true."""

    tokens: TokenLayout
    arguments: dict[str, Any] = field(default_factory=dict)  # like `Template.per_row`, unless it is a whole call
    source: str = ""
    replays_whole_call: bool = False  # `arguments` are those of a whole call, which is repeated unchanged

    @classmethod
    def of_ids(cls, ids: Tensor, token_mask: Tensor | None = None) -> "ProbeBatch":
        mask = torch.ones_like(ids, dtype=torch.bool) if token_mask is None else token_mask
        return cls(TokenLayout(ids, mask, *follows_and_position(ids, mask, None, None), None))

    @classmethod
    def restored(cls, state: dict[str, Any], device: torch.device) -> "ProbeBatch":
        state = with_tensors(state, lambda _, tensor: tensor.to(device).clone())
        layout = {"token_mask" if name == "real" else name: tensor for name, tensor in state["layout"].items()}
        return cls(TokenLayout(**layout), state["arguments"], state["source"], state.get(_WHOLE_CALL, False))

    def stored(self) -> dict[str, Any] | None:
        """Return it as a checkpoint holds it, or None if an argument would not load with ``weights_only=True``."""
        if not _is_plain(self.arguments):
            return None
        state: dict[str, Any] = {"layout": dict(vars(self.tokens)), "arguments": self.arguments, "source": self.source}
        state[_WHOLE_CALL] = self.replays_whole_call
        with torch.inference_mode(False):
            return dict(with_tensors(state, lambda _, tensor: tensor.detach().cpu().clone()))

    def sliced(self, rows: Any, length: int) -> "ProbeBatch":
        time = self.tokens.ids.shape[1]

        def cut(_: str, tensor: Tensor) -> Tensor:
            tensor = tensor[rows]
            square = tensor.ndim > 2 and tensor.shape[-1] == time  # an attention mask
            for dim in range(tensor.ndim - 2, tensor.ndim) if square else range(1, min(2, tensor.ndim)):
                if (spare := tensor.shape[dim] - time) in (0, 1):
                    tensor = tensor.narrow(dim, 0, min(length, time) + spare)
            return tensor.contiguous()

        return ProbeBatch(with_tensors(self.tokens, cut), with_tensors(self.arguments, cut), self.source)

    def keeping(self, count: int) -> "ProbeBatch":
        """Return a whole call of which only the first ``count`` tokens' states are kept."""
        mask = self.tokens.token_mask
        return replace(self, tokens=_only(self.tokens, mask & (mask.flatten().cumsum(0).view_as(mask) <= count)))

    def default_part(self, unit: int = 1) -> tuple[list[int], int]:
        """Return the few rows in which supervision starts first, and a length that reaches some supervised tokens."""
        targets, time = self.tokens.targets, self.tokens.ids.shape[1]
        supervised = (self.tokens.token_mask if targets is None or not (targets >= 0).any() else targets >= 0).cpu()
        starts = torch.where(supervised.any(1), supervised.long().argmax(1), time)
        length = -(-max(LENGTH, int(starts.min()) + 32) // unit) * unit
        rows = starts.clamp_min(LENGTH // 2).argsort(stable=True)[: max(1, TOKENS // min(length, time))]
        return rows.tolist(), length


def cut_from(first: FirstPass, source: str) -> ProbeBatch:
    """Return a few rows of a seen batch, at their full length."""
    batch = ProbeBatch(first.tokens, Template(first.call, first.tokens).per_row() if first.call else {}, source)
    return batch.sliced(batch.default_part()[0], first.tokens.ids.shape[1])


def whole_call(tokens: TokenLayout, call: Call | None, source: str) -> ProbeBatch:
    """Return a call that the model has accepted. Only as many tokens are kept as a slice of it would have."""
    rows, length = ProbeBatch(tokens).default_part()
    kept = torch.zeros_like(tokens.token_mask)
    kept[rows, :length] = tokens.token_mask[rows, :length]
    return ProbeBatch(_only(tokens, kept), dict(call.arguments) if call else {}, source, replays_whole_call=True)


def _only(tokens: TokenLayout, kept: Tensor) -> TokenLayout:
    targets = None if tokens.targets is None else tokens.targets.masked_fill(~kept, -1)
    return replace(tokens, token_mask=kept, follows=tokens.follows & kept, targets=targets)


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in (Tensor, type(None), bool, int, float, str)
