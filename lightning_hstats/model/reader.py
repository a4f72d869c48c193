"""Reading the layout of a forward pass from its arguments and its batch."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.errors import SetupError
from lightning_hstats.model import targets as labels
from lightning_hstats.model import tokens
from lightning_hstats.model.nested import describe, tensors_in
from lightning_hstats.model.options import Options
from lightning_hstats.model.seen import Layout
from lightning_hstats.model.tokens import IGNORED, Tokens


@dataclass
class Findings:
    """How the first batch of a split was read."""

    open: bool = True  # still in that batch, where waiting for the device is allowed
    padding: str = "none marked"
    unused_mask: str | None = None  # in the batch, where a pass had none that fits
    targets: str | None = None
    from_own_ids: bool = False
    telling: bool = False  # some pass had ids that tell shifted labels from unshifted
    label_like: set[str] = field(default_factory=set)
    fitted: set[labels.Reading] = field(default_factory=set)
    ruled_out: set[labels.Reading] = field(default_factory=set)

    def close(self) -> None:
        self.open = False
        # Where nothing fitted, later batches get the full choice again.
        self.ruled_out = self.ruled_out - self.fitted if self.fitted else set()

    def doubt(self) -> str | None:
        """Why the targets are not known."""
        if self.targets is None:
            return "no labels line up with the ids that the model was given"
        unexplained = self.label_like - {name.removesuffix(".T") for name, _ in self.fitted}
        if self.from_own_ids and unexplained:
            return f"`{min(unexplained)}` looks like labels, but lines up with neither the ids nor the next ids"
        if self.label_like and not self.telling:
            return "every row repeats one id, so the label shift cannot be told"
        return None


class Reader:
    """Turns ids, and the tensors that came with them, into a `Layout`."""

    def __init__(self, options: Options, pad_id: int | None) -> None:
        self.options = options
        self.pad_id = pad_id
        self.masked = False  # the model fills in hidden tokens, instead of predicting the next
        self._whole_rows = lru_cache(maxsize=2)(tokens.whole_rows)

    def given(self, batch: Any, device: torch.device) -> Tokens | None:
        """What the user's `batch_fn` makes of a batch."""
        if self.options.batch_fn is None:
            return None
        try:
            result = self.options.batch_fn(batch)
        except Exception as error:
            raise SetupError(f"`batch_fn` raised {error!r} on a batch of {describe(batch)}.") from error
        parts = tensors_in(result) if isinstance(result, Tokens) else {}
        ids = parts.get("ids")
        if ids is None or not tokens.could_be_ids(ids) or any(part.shape != ids.shape for part in parts.values()):
            raise SetupError(
                "`batch_fn` must return `Tokens` of integer ids, with all tensors shaped [batch, time], "
                f"but returned {describe(result)}."
            )
        return Tokens(**{name: part.to(device) for name, part in parts.items()})

    def read(
        self,
        ids: Tensor,
        arguments: dict[str, Tensor],
        batch: dict[str, Tensor],
        findings: Findings,
        *,
        given: Tokens | None = None,
        time_first: bool = False,
    ) -> Layout:
        """It waits for the device only while ``findings`` is open."""
        theirs = ids
        ids = ids.to(torch.long, memory_format=torch.contiguous_format, copy=True)  # a loader may reuse its buffer
        if given is None:
            mask = tokens.find_mask(arguments, ids, any_name=True) or tokens.find_mask(batch, ids, any_name=False)
            positions = tokens.find_positions(arguments, ids) or tokens.find_positions(batch, ids)
            if findings.open and mask is None:
                findings.unused_mask = next((n for n in batch if n.endswith("attention_mask")), findings.unused_mask)
        else:
            mask = None if given.mask is None else ("batch_fn", given.mask != 0)
            positions = None if given.positions is None else ("batch_fn", given.positions)

        targets: Tensor | None
        if given is not None and given.targets is not None:
            targets = given.targets.long()
            marks_ignored = (given.targets[:, :-1] < 0).any()
            if findings.open:
                findings.targets = "from `batch_fn`"
                self.masked |= labels.masked_labels(ids, {"": given.targets}) is not None
        else:
            others = {name: t for name, t in batch.items() if all(t is not known for known in arguments.values())}
            sources = arguments | {f"batch.{name}".rstrip("."): tensor for name, tensor in others.items()}
            candidates = labels.label_candidates(sources, ids, time_first)
            marked = mask or positions or self.pad_id is not None or self.options.document_end_id is not None
            whole = not (marked or findings.open or self.masked)
            if whole and (targets := labels.shared_targets(theirs, candidates, findings.ruled_out)) is not None:
                return Layout(ids, *self._whole_rows(ids.shape, ids.device), targets)
            targets, marks_ignored = self._targets(ids, candidates, findings)
            if findings.open:
                findings.label_like |= labels.unplaced_labels(sources, candidates)

        if mask is not None:
            real, padding = mask[1].to(ids.device), f"from `{mask[0]}`"
        else:
            real, padding = self._unmasked(ids, targets)
        if findings.open:
            findings.padding = padding
        end_id = self.options.document_end_id
        follows, position = tokens.documents(ids, real, positions[1].to(ids.device) if positions else None, end_id)
        if targets is not None:
            counted = real
            if not self.masked:
                # The next place is another document's, or padding that the labels do not know of.
                foreign = ~follows[:, 1:] & (real[:, 1:] | ~marks_ignored) & (targets[:, :-1] == ids[:, 1:])
                counted = real & ~pad(foreign, (0, 1))
                counted = self._without_last_target(counted, ids, targets, marks_ignored, mask is None)
            targets = torch.where(counted, targets, IGNORED)
        return Layout(ids, real, follows, position, targets)

    def _without_last_target(
        self, counted: Tensor, ids: Tensor, targets: Tensor, marks_ignored: Tensor, unmasked: bool
    ) -> Tensor:
        """The last place's target lies outside the ids, where it may be padding or the next document's too."""
        if self.options.document_end_id is not None:
            counted = counted & (ids != self.options.document_end_id)
        if unmasked and self.pad_id is not None:
            counted[:, -1] &= (targets[:, -1] != self.pad_id) | marks_ignored
        return counted

    def _unmasked(self, ids: Tensor, targets: Tensor | None) -> tuple[Tensor, str]:
        real, padding = torch.ones_like(ids, dtype=torch.bool), "none marked"
        if targets is not None and not self.masked:
            predicted = pad((targets[:, :-1] == ids[:, 1:]), (1, 0))
            real = tokens.up_to_last((targets >= 0) | predicted) | (targets == labels.UNKNOWN)
            padding = "only where a row's last targets are ignored"
        if self.pad_id is not None:
            real, padding = real & tokens.between_pads(ids, self.pad_id), f"runs of id {self.pad_id}"
        return real, padding

    def _targets(self, ids: Tensor, candidates: dict[str, Tensor], findings: Findings) -> tuple[Tensor | None, Tensor]:
        nothing = ids.new_zeros((), dtype=torch.bool)
        if findings.open and labels.masked_labels(ids, candidates) is not None:
            self.masked = True
        if self.masked:
            findings.targets = "the tokens behind the mask token"
            return labels.hidden_targets(ids, candidates), nothing
        choice = labels.next_token_targets(ids, candidates, set() if findings.open else findings.ruled_out)
        if choice is None:
            return None, nothing
        if findings.open:
            for reading, score in zip(choice.readings, choice.scores.tolist(), strict=True):
                (findings.fitted if score else findings.ruled_out).add(reading)
            findings.telling |= bool((ids != ids[:, :1]).any() or (choice.targets < 0).all())
            findings.label_like |= {name.removesuffix(".T") for name, t in candidates.items() if t.max() > 1}
            if winner := choice.winner():
                name, shift, own = winner
                findings.from_own_ids |= own
                findings.targets = "the next ids" if own else f"`{name}`, {shift}"
        return choice.targets, choice.marks_ignored
