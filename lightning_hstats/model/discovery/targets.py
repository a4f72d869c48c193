"""Working out from the data what each output should predict."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.discovery.nested import last_name
from lightning_hstats.model.discovery.tokens import LABEL_NAMES, any_in_pass, could_be_ids, on_device

UNKNOWN = IGNORED - 1  # counts as little as an ignored target, but says nothing about padding
_NOT_LABELS = re.compile(r"mask|position|pos_ids|input_pos|type_ids|segment_ids|doc(ument)?_ids|seq_idx")
# Scores. Labels that fit score their share of agreement, which is above both.
_OWN_IDS, _NOTHING_TO_COMPARE, _LEAST_AGREEMENT = 0.25, 0.5, 0.5
_SHIFTS = ("unshifted", "shifted")

LabelChoice = tuple[str, str]  # a candidate's name, and one of `_SHIFTS`


class Labels(NamedTuple):
    """What the labels of one pass say."""

    targets: Tensor | None  # [batch, time]
    marks_ignored: Tensor  # a bool for each pass: the labels hold -100
    trusted: Tensor  # likewise: whatever they do not mark is trained on
    lined_up: Tensor | None = None  # [batch, time + 1], if a row's first token can have a label of its own
    are_hidden: bool = False  # the targets are tokens that a masked model is to fill in


@dataclass(frozen=True)
class BestTargets:
    """The targets from whichever labels, shifted or not, fit the ids best."""

    targets: Tensor  # [batch, time]; all UNKNOWN if no choice fits
    choices: list[LabelChoice]
    scores: Tensor  # [choices]; 0 where one does not fit
    marks_ignored: Tensor  # scalar bool: the labels say themselves what not to count
    named_labels: Tensor  # scalar bool: they are passed as `labels`, which ignore only what is marked
    lined_up: Tensor  # [batch, time + 1]: the labels, from that of a row's first token on

    def winner(self) -> LabelChoice | None:
        """Return the best choice, if any fits. Waits for the device."""
        return self.choices[int(self.scores.argmax())] if self.scores.max() > 0 else None

    def is_own_ids(self) -> bool:
        """Whether the best choice is just the ids themselves. Waits for the device."""
        return bool(self.scores.max() == _OWN_IDS)


def label_candidates(tensors: dict[str, Tensor], ids: Tensor, time_first: bool) -> dict[str, Tensor]:
    """The tensors that could hold labels for ``ids``, batch first."""
    rows, time = ids.shape
    found: dict[str, Tensor] = {}
    seen = set()
    for name, tensor in tensors.items():
        if could_be_ids(tensor) and id(tensor) not in seen and not _NOT_LABELS.search(last_name(name)):
            seen.add(id(tensor))
            views = {name: tensor, f"{name}.T": tensor.T} if time_first else {name: tensor}
            for key, view in views.items():
                if len(view) == rows and abs(view.shape[1] - time) <= 1:
                    found[key] = view
    return found


def unplaced_labels(tensors: dict[str, Tensor], candidates: dict[str, Tensor]) -> set[str]:
    """Tensors that mark ignored targets, if no labels of the ids' shape are there. Waits for the device."""
    if any(last_name(name) in LABEL_NAMES for name in candidates):
        return set()
    return {
        name
        for name, tensor in tensors.items()
        if could_be_ids(tensor) and not {name, f"{name}.T"} & candidates.keys() and (tensor == IGNORED).any()
    }


def _choices(time: int, candidates: dict[str, Tensor], ruled_out: set[LabelChoice]) -> list[LabelChoice]:
    """Those that the shapes allow, the longest labels first, since they win a tie."""
    choices = []
    for name, labels in sorted(candidates.items(), key=lambda item: -item[1].shape[1]):
        for shift in _SHIFTS:
            if (name, shift) not in ruled_out and _allows(labels, shift, time):
                choices.append((name, shift))
    return choices


def _allows(labels: Tensor, shift: str, time: int) -> bool:
    return labels.shape[1] >= time if shift == "unshifted" else labels.shape[1] <= time


def _lined_up(labels: Tensor, shift: str, time: int) -> Tensor:
    """``[batch, time + 1]``, so that place ``t`` should equal ``ids[t]``."""
    before = int(shift == "shifted")
    return torch.constant_pad_nd(labels, (before, time + 1 - before - labels.shape[1]), IGNORED)


def shared_targets(ids: Tensor, candidates: dict[str, Tensor], ruled_out: set[LabelChoice]) -> Tensor | None:
    """What `next_token_targets` would choose, if every choice is the ids' own memory and so needs no comparing."""
    time = ids.shape[1]
    choices = _choices(time, candidates, ruled_out)
    for name, shift in choices:
        labels, start = candidates[name], ids.data_ptr()
        if shift == "shifted":
            start += ids.stride(1) * ids.element_size()
        if (labels.data_ptr(), labels.stride(), labels.dtype) != (start, ids.stride(), ids.dtype):
            return None
    if not choices or time < 2:
        return None
    name, shift = min(choices, key=lambda choice: choice[1] != "shifted")
    return _lined_up(candidates[name].long(), shift, time)[:, 1:]


def known_labels(ids: Tensor, candidates: dict[str, Tensor], choice: LabelChoice) -> Tensor | None:
    """Return a lined-up copy of the labels that the first batch has shown to be the targets, if this one has them."""
    (name, shift), time = choice, ids.shape[1]
    if name not in candidates or not _allows(candidates[name], shift, time):
        return None
    return _lined_up(on_device(candidates[name], ids.device).long(), shift, time)


def known_targets(ids: Tensor, lined_up: Tensor, choice: LabelChoice) -> Labels:
    """Confirm that `known_labels` fit, in far fewer launches than choosing takes. They may be of several passes."""
    (name, shift), inside = choice, lined_up[..., 1:-1]
    is_next, is_ignored = inside == ids[..., 1:], inside < 0
    # At least half of the labels must be the next id.
    votes = torch.cat([is_next, is_next, is_ignored], -1).sum((-2, -1), keepdim=True)
    fits = votes >= inside.shape[-2:].numel()
    marks_ignored = any_in_pass(is_ignored[..., :-1])
    trusted = fits if last_name(name) == "labels" else marks_ignored
    targets = torch.where(fits, lined_up[..., 1:], UNKNOWN)
    return Labels(targets, marks_ignored, trusted, lined_up if shift == "unshifted" else None)


def next_token_targets(ids: Tensor, candidates: dict[str, Tensor], ruled_out: set[LabelChoice]) -> BestTargets | None:
    """Try each candidate, shifted and not, against the next ids. The choice is made on the device, for each pass."""
    time = ids.shape[1]
    if not (choices := _choices(time, candidates, ruled_out)):
        return None
    options = torch.stack(
        [_lined_up(on_device(candidates[name], ids.device).long(), shift, time) for name, shift in choices]
    )
    equal = options[:, :, :time] == ids
    # Where a token repeats, shifted and unshifted labels look the same.
    distinct = (options[:, :, 1:time] >= 0) & (ids[:, 1:] != ids[:, :-1])
    share = (distinct & equal[:, :, 1:]).sum((1, 2)) / distinct.sum((1, 2))
    scores = torch.where(share <= _LEAST_AGREEMENT, 0.0, share).nan_to_num_(_NOTHING_TO_COMPARE)
    scores = torch.where(equal.flatten(1).all(1), _OWN_IDS, scores)
    score, best = scores.max(0, keepdim=True)
    chosen = options.index_select(0, best)[0]
    named = score.new_zeros((), dtype=torch.bool)
    for index in (index for index, (name, _) in enumerate(choices) if last_name(name) == "labels"):
        named = named | (scores[index] >= score[0])
    targets = torch.where(score > 0, chosen[:, 1:], UNKNOWN)
    return BestTargets(targets, choices, scores, (chosen[:, 1 : time - 1] < 0).any(), named, chosen)


def are_labels_of(ids: Tensor, labels: Tensor) -> bool:
    """Whether a candidate is seen to line up with ``ids``, shifted or not. Waits for the device."""
    best = next_token_targets(ids, {"": labels}, set())
    fits = best is not None and (best.is_own_ids() or bool(best.scores.max() > _LEAST_AGREEMENT))
    return fits or masked_labels(ids, {"": labels}) is not None


def masked_labels(ids: Tensor, candidates: dict[str, Tensor]) -> str | None:
    """The candidate that restores tokens hidden behind one mask id, if there is one. Waits for the device."""
    for name, labels in candidates.items():
        if labels.shape == ids.shape:
            labels = labels.to(ids)
            hidden = (labels >= 0) & (labels != ids)
            if hidden.sum() > 1:
                mask_id = Counter(ids[hidden].tolist()).most_common(1)[0][0]
                shifted = (labels[:, :-1] == ids[:, 1:])[hidden[:, :-1]].float().mean() > _LEAST_AGREEMENT
                # BERT hides 80% of its targets behind the mask, and 10% behind random tokens.
                if (ids[hidden] == mask_id).float().mean() > 0.6 and not (labels == mask_id).any() and not shifted:
                    return name
    return None


def hidden_targets(ids: Tensor, candidates: dict[str, Tensor]) -> Tensor | None:
    """For a masked model: labels that mark what they ignore, as they are; else the hidden tokens of a clean text."""
    same_shape = [on_device(labels, ids.device).long() for labels in candidates.values() if labels.shape == ids.shape]
    if not same_shape:
        return None
    options = torch.stack(same_shape)
    marks, differs = (options < 0).flatten(1).any(1), options != ids
    # All that a true original differs by stands behind one id.
    one_id = (~differs | (ids == torch.where(differs, ids, -1).amax((1, 2), keepdim=True))).flatten(1).all(1)
    best = (2 * marks + (one_id & differs.flatten(1).any(1))).max(0, keepdim=True)
    chosen = options.index_select(0, best.indices)[0]
    return torch.where((best.values > 1) | ((best.values > 0) & (chosen != ids)), chosen, IGNORED)
