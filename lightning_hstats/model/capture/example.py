"""A pass that is kept whole, now and then, so that `Checks` can repeat it and see what the step trains."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_hstats import torch_private
from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.capture.losses.used import CORNER, HeadOutput, UsedLogProbs, find_used_log_probs
from lightning_hstats.model.capture.passes import ModelLoss
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.logits import batch_first
from lightning_hstats.model.discovery.tokens import LABEL_NAMES, TokenLayout, on_device

UNCLEAR = IGNORED - 1  # a position has a gradient that singles out no token
MOST_DROPPED = 4  # positions of a row that a head may be spared, since they have no target
_MOST_LABELS = 3  # tensors of a batch that are tried as its labels
_NEARLY = 0.9  # rounding, a z-loss and a soft cap change the entries a little


@dataclass(kw_only=True)
class Example:
    """All tensors are ``[batch, time]`` unless they say otherwise. Making one does not wait for the device."""

    tokens: TokenLayout
    call: Call | None  # a copy; None where the step runs the model's parts itself
    mask_name: str | None  # of the padding mask that came with the batch
    told_restarts: Tensor | None  # bool: where the model's own arguments say that a document starts
    is_decoder: bool  # of an encoder-decoder
    has_other_inputs: bool  # as in `Pass`
    follows_a_pass: bool  # of the same batch, so the step's loss is not this one's alone
    has_cache: bool  # the blocks were given a cache of keys and values
    in_eval_mode: list[nn.Module]
    other_targets: Tensor  # [batch, time, others]: each way in which the batch's labels could have been lined up
    losses: Tensor | None = None  # of `tokens.targets`
    other_losses: Tensor | None = None  # like `other_targets`
    model_loss: ModelLoss | None = None
    returned_losses: Tensor | None = None  # as a fused head gave them; zero where it had no label
    step_loss: Tensor | None = None  # as the host gave it, perhaps weighted by the batch's share of the step
    head_calls: int = 0
    head_outputs: list[HeadOutput] = field(default_factory=list)  # until the backward pass
    used_log_probs: UsedLogProbs | None = None
    #: For each set of logits that the backward pass went through, by the call of the head, or None for those that the
    #: model returned: the token that the gradient singles out. It is -100 where there is no gradient, or `UNCLEAR`.
    singled_out: dict[int | None, Tensor] = field(default_factory=dict)

    @property
    def has_labels(self) -> bool:
        """Whether the model itself is given the labels, so that they are what it is trained on."""
        return self.call is not None and any(name in LABEL_NAMES for name in self.call.tensors)

    def watch_gradient(self, chunks: Sequence[Tensor], *, of_head: bool, time_first: bool, offset: int | None) -> None:
        """Fill `singled_out` once the backward pass reaches these logits."""
        (rows, time), call = self.tokens.ids.shape, self.head_calls if of_head else None
        self.head_calls += of_head
        if len(chunks) != 1 or type(chunks[0]) is not Tensor or not chunks[0].requires_grad:
            return
        if of_head and self.used_log_probs is None:
            corner = chunks[0].detach()[..., :CORNER].flatten(0, -2).clone()
            self.head_outputs.append(HeadOutput(chunks[0].grad_fn, corner, chunks[0].shape[-1]))
        shaped = batch_first(chunks, rows, time, time_first=time_first, offset=offset)
        if not shaped or not max(time - MOST_DROPPED, time // 2 + 1) <= shaped[0].shape[1] <= time:
            return

        def hook(gradient: Tensor | None) -> None:
            if gradient is not None:
                with torch.no_grad(), torch_private.outside_dispatch_modes():
                    (by_token,) = batch_first([gradient], rows, time, time_first=time_first, offset=offset)
                    self.singled_out[call] = pad(_singled_out(by_token), (0, time - by_token.shape[1]), value=IGNORED)

        chunks[0].register_hook(hook)

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        heads, self.head_outputs = self.head_outputs, []
        if heads:
            self.used_log_probs = find_used_log_probs(roots, heads)


def _singled_out(gradient: Tensor) -> Tensor:
    """A cross-entropy's gradient is the prediction less the target, so its lowest entry is the target's.

    That entry is at least as large as any other. It is not under a term that has no target, such as a z-loss; and
    under a negative weight, as on a rejected answer, the target's entry is the highest.
    """
    lowest, token = gradient.min(2)
    highest = gradient.amax(2)
    has_target = (lowest < 0) & (-lowest >= highest * _NEARLY)
    return token.masked_fill(~has_target, UNCLEAR).masked_fill((lowest == 0) & (highest == 0), IGNORED)


def line_ups(ids: Tensor, labels: Sequence[Tensor]) -> Tensor:
    """Return ``[batch, time, others]``: the ids and each of ``labels``, taken from their start or a little later."""
    time, found = ids.shape[1], []
    for each in (ids, *labels[:_MOST_LABELS]):
        each = on_device(each, ids.device).long()
        for start in range(3):
            part = each[:, start : start + time]
            found.append(pad(part, (0, time - part.shape[1]), value=IGNORED))
    return torch.stack(found, 2)
