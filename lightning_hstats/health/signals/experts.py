"""Recognises a mixture of experts, and the calls in which its router chooses among them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MIXTURE = re.compile(r"expert|moe|rout", re.IGNORECASE)
_ROUTER = re.compile(r"(^|\.)(\w*rout\w*|(w_|moe_)?gat(e|ing)\w*(?<!proj)|wg|switch)(\.|$)")
_TOP_K, _TOP_1 = (torch.topk, Tensor.topk), (torch.argmax, Tensor.argmax, torch.max, Tensor.max)
_IDLE = 0.1  # of an even share


def expert_counts(block: nn.Module) -> set[int]:
    """Return the numbers of experts that a block may have, by its names and shapes; none for a dense block."""
    modules = dict(block.named_modules())
    if not any(_MIXTURE.search(f"{name} {type(module).__name__}") for name, module in modules.items()):
        return set()
    counts = {len(m) for m in modules.values() if isinstance(m, nn.ModuleList | nn.ModuleDict)}
    for name, module in modules.items():
        counts |= {getattr(module, each, 0) for each in ("num_experts", "n_experts", "num_local_experts")}
        counts |= {getattr(module, "out_features", 0)} if _ROUTER.search(name) else set()
    sized = [(name, p) for name, p in block.named_parameters() if not nn.parameter.is_lazy(p)]
    counts |= {len(p) for name, p in sized if p.ndim == 3 or (p.ndim == 2 and _ROUTER.search(name))}
    return {count for count in counts if isinstance(count, int) and count > 1}


class ExpertChoices:
    """The experts that one call of a block has chosen for the tokens."""

    def __init__(self, counts: set[int], token_mask: Tensor) -> None:
        self._counts, self._token_mask = counts, token_mask
        self.loads: Tensor | None = None  # [experts]: how many tokens each was given
        self._by_top_k = False

    def see(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Count a call if it chooses, for each token, among as many scores as the block has experts."""
        top_k, scores = function in _TOP_K, args[0] if args else kwargs.get("input")
        if not (top_k or (function in _TOP_1 and not self._by_top_k)) or not isinstance(scores, Tensor):
            return
        place, default = (2, -1) if top_k else (1, None)  # of the argument `dim`
        dim = args[place] if len(args) > place else kwargs.get("dim", default)
        if not isinstance(dim, int) or scores.ndim < 2 or dim % scores.ndim != scores.ndim - 1:
            return
        experts, mask = scores.shape[-1], self._token_mask
        if experts not in self._counts or scores.numel() != experts * mask.numel() or not scores.is_floating_point():
            return
        if scores.shape[:-1] != mask.shape and scores.shape[:-1] == mask.T.shape:
            mask = mask.T
        chosen = (result if isinstance(result, Tensor) else result[1]).reshape(mask.numel(), -1, 1)
        loads = (
            (chosen == torch.arange(experts, device=chosen.device)) & mask.to(chosen.device).reshape(-1, 1, 1)
        ).sum((0, 1))
        # Some routers take one maximum per chosen expert. Of several top-k calls, the last one decides.
        self.loads = loads if top_k or self.loads is None or len(self.loads) != experts else self.loads + loads
        self._by_top_k = top_k


def balance(loads: Tensor) -> tuple[Tensor, Tensor]:
    """Return the busiest expert's load over the mean, and the share of experts with under a tenth of the mean.

    >>> balance(torch.tensor([6, 2, 0, 0]))
    (tensor(3.), tensor(0.5000))
    """
    shares = loads / loads.float().mean()
    return shares.max(), (shares < _IDLE).float().mean()
