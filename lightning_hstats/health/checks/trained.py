"""What a step really trains each position to predict, whatever its labels say."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.capture.example import UNCLEAR, Example
from lightning_hstats.model.capture.losses.reader import SAME_IN_16_BITS, distance

_SAME_LOSS = 1e-6  # relative: float32's rounding. Untrained, other targets give a loss that is only about 1e-3 away
_LEAST_AGREEMENT = 0.98  # a few targets may be noise, or lie across a document's end
_LEAST_DISTINCT = 4  # positions at which the shift makes a difference
_NEAR_LOSS = 1.5  # weights and extra terms move a cross-entropy by less than this factor
_MOST_UNCLEAR = 0.1  # of the targets; more of them are being pushed down, as rejected answers are


@dataclass(frozen=True, kw_only=True)
class TrainedBatch:
    """An example on the host. All tensors are ``[batch, time]``."""

    example: Example
    ids: Tensor
    token_mask: Tensor
    follows: Tensor
    labelled: Tensor  # bool: where the batch's labels, as we read them, have a target
    targets: Tensor  # negative where there is none
    proof: str | None  # "gradient" or "loss", whichever has shown `targets`; None if they are only read from the labels
    shift: int | None  # targets are the ids of so many places later; None if they are no such thing
    heads: dict[int, int]  # the shift of each call of the head, where its gradient has shown one
    shifts: frozenset[int]  # of all outputs
    mean_loss: float | None  # on the labels as we read them
    trains_language: bool | None  # None if this batch does not tell

    @property
    def next_targets(self) -> Tensor:
        """The targets, each moved to the position before the token that it is."""
        moved = (1 if self.shift is None else self.shift) - 1
        return pad(self.targets, (moved, -moved), value=IGNORED)

    @property
    def padding(self) -> Tensor | None:
        """Where the batch's mask has padding. None if it has no mask, or one that may mean something else."""
        name, padding = self.example.mask_name, ~self.token_mask
        if name is None:
            return None
        is_named = name.endswith(("attention_mask", "padding_mask", "batch_fn"))
        return padding if is_named or len(self.ids[padding].unique()) <= 1 else None


class TrainedReader:
    """Reads examples. It waits for the device."""

    def __init__(self, pad_id: int | None) -> None:
        self._pad_id = pad_id
        self._loss_has_other_terms = False  # it could then equal that of some other targets by chance
        self._matched: int | None = None  # the other targets that gave the last example's loss
        self.wants_another = False  #: example, to rule out that they did so by chance

    def read(self, example: Example, *, is_only: bool = False) -> TrainedBatch:
        """If it ``is_only`` example that the whole run will have, one match of its loss has to do."""
        tokens = example.tokens
        ids, token_mask = tokens.ids.cpu(), tokens.token_mask.cpu()
        # Labels that come shifted may give a row's last token a target that the ids, being padded, do not hold.
        is_last = token_mask & ~pad(token_mask[:, 1:], (0, 1))
        singled_out = {call: each.cpu() for call, each in example.singled_out.items()}
        singled_out = {call: each for call, each in singled_out.items() if (each >= 0).any()}
        shifts = {call: shift_of(ids, each.masked_fill(is_last, IGNORED)) for call, each in singled_out.items()}
        ours = torch.full_like(ids, IGNORED) if tokens.targets is None else tokens.targets.cpu()
        proof: str | None = "gradient"
        targets: Tensor | None
        self.wants_another = False
        if singled_out:  # of several sets of logits, the next token's comes first
            targets = singled_out[min(shifts, key=lambda call: shifts[call] != 1)]
        else:
            targets, proof = self._by_loss(example, ours, is_only=is_only), "loss"
        mean = None
        if example.losses is not None and (ours >= 0).any():
            mean = float(example.losses.cpu()[ours >= 0].mean())
        if targets is None:
            targets, proof = ours, None
            if not (ours >= 0).any() and not example.has_labels:  # bare ids, on a model that was seen to look ahead
                targets = pad(ids[:, 1:].masked_fill(~tokens.follows.cpu()[:, 1:], IGNORED), (0, 1), value=IGNORED)
        shift = shift_of(ids, targets.masked_fill(is_last, IGNORED))
        return TrainedBatch(
            example=example,
            ids=ids,
            token_mask=token_mask,
            follows=tokens.follows.cpu(),
            labelled=ours >= 0,
            targets=targets,
            proof=proof,
            shift=shift,
            heads={call: each for call, each in shifts.items() if call is not None and each},
            shifts=frozenset(each for each in (shift, *shifts.values()) if each is not None),
            mean_loss=mean,
            trains_language=_trains_language(example, ours, targets if proof == "gradient" else None, shift, mean),
        )

    def _by_loss(self, example: Example, ours: Tensor, *, is_only: bool) -> Tensor | None:
        """Return the targets whose mean loss is the step's or the model's, to within rounding."""
        if example.losses is None or example.other_losses is None:
            return None
        if example.returned_losses is not None:
            return _by_token_losses(
                example.returned_losses.cpu(), example.other_targets.cpu(), example.other_losses.cpu()
            )
        if _gives_loss(example, example.losses.cpu(), ours):
            return ours
        if self._loss_has_other_terms:
            return None
        token_mask = example.tokens.token_mask.cpu()
        others = zip(example.other_targets.cpu().unbind(2), example.other_losses.cpu().unbind(2), strict=True)
        for line_up, (targets, losses) in enumerate(others):
            variants = [targets, targets.masked_fill(~token_mask, IGNORED)]
            if self._pad_id is not None:
                variants.append(targets.masked_fill(targets == self._pad_id, IGNORED))
            for variant in variants:
                if _gives_loss(example, losses, variant):
                    # A loss with a z-loss matches one of these once in some thousand batches, but not twice running.
                    self.wants_another = self._matched is None and not is_only
                    self._loss_has_other_terms = self._matched not in (None, line_up)
                    self._matched = line_up
                    return None if self.wants_another or self._loss_has_other_terms else variant
        self._loss_has_other_terms = True
        return None


def shift_of(ids: Tensor, targets: Tensor) -> int | None:
    """Return 1 if the targets are the next ids, 0 if they are the same ones, and 2 if those after the next.

    >>> ids = torch.arange(9)[None]
    >>> shift_of(ids, ids + 2), shift_of(ids, ids * 0)
    (2, None)
    """
    time = ids.shape[1]
    for shift in (1, 0, 2):
        later, own = ids[:, shift:], targets[:, : max(0, time - shift)]
        agrees = (own == later)[own >= 0]
        # A denoiser's targets are its ids wherever it has added no noise, so that shift allows no exception.
        if not len(agrees) or agrees.float().mean() < (_LEAST_AGREEMENT if shift else 1):
            continue
        distinct = (targets[:, :-1] >= 0) & (targets[:, :-1] != ids[:, 1:])
        if shift == 1 or distinct.sum() >= _LEAST_DISTINCT:
            return shift
    return None


def _by_token_losses(returned: Tensor, other_targets: Tensor, other_losses: Tensor) -> Tensor | None:
    """Return the targets whose loss is, token by token, what a fused head returned."""
    is_trained = returned != 0
    for targets, losses in zip(other_targets.unbind(2), other_losses.unbind(2), strict=True):
        if (targets[is_trained] >= 0).all() and distance(losses, returned, is_trained) < SAME_IN_16_BITS:
            return targets.masked_fill(~is_trained, IGNORED)
    return None


def _gives_loss(example: Example, losses: Tensor, targets: Tensor) -> bool:
    counted = losses[targets >= 0].double()
    theirs = example.model_loss.means(len(counted)) if example.model_loss else []
    if example.step_loss is not None:
        theirs.append(float(example.step_loss))
    return any(abs(float(counted.mean()) - loss) <= _SAME_LOSS * max(1.0, abs(loss)) for loss in theirs)


def _trains_language(
    example: Example, ours: Tensor, by_gradient: Tensor | None, shift: int | None, mean: float | None
) -> bool | None:
    loss = None if example.step_loss is None else float(example.step_loss)
    if loss is not None and loss < 0:  # a policy gradient whose advantages are all positive
        return False
    # Of a preference pair in two passes, the chosen answer's gradient is that of a cross-entropy.
    if by_gradient is not None and shift == 1 and not example.follows_a_pass:
        return bool(((by_gradient == UNCLEAR) & (ours >= 0)).sum() <= _MOST_UNCLEAR * (by_gradient >= 0).sum())
    if mean is None or loss is None:
        return None
    return mean / _NEAR_LOSS <= loss <= mean * _NEAR_LOSS
