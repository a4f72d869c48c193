"""Reading the padding, documents and targets of a forward pass from its arguments and its batch."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.errors import SetupError
from lightning_hstats.functional.late import LateWork, with_late_fields
from lightning_hstats.functional.layout import IGNORED, NextTokens, Rows
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery import documents, tokens
from lightning_hstats.model.discovery import targets as labels
from lightning_hstats.model.discovery.nested import last_name, outline, tensors_in
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.tokens import LateLayout, TokenLayout, Tokens, on_device

_SURE = 0.75  # of the labels agree with the next ids; in a short row, the last one alone is a large share
_FEW_TOKENS = 2**12  # up to which the host may be what limits a step


@dataclass
class BatchNotes:
    """How the first batch of a split was read. Later batches try only the labels that fitted it."""

    open: bool = True  # still in that batch, where waiting for the device is allowed
    padding: str = "none marked"
    unused_mask: str | None = None  # in the batch, where a pass had none that fits
    sources: str | None = None  # the field that names them
    unused_sources: str | None = None  # a field that is named like them, and does not fit the rows
    targets: str | None = None
    from_own_ids: bool = False
    shows_shift: bool = False  # some pass had ids that tell shifted labels from unshifted
    label_like: set[str] = field(default_factory=set)
    fitted: set[labels.LabelChoice] = field(default_factory=set)
    ruled_out: set[labels.LabelChoice] = field(default_factory=set)
    sure: set[labels.LabelChoice] = field(default_factory=set)  # labels of their own that won clearly

    def close(self) -> None:
        self.open = False
        # Labels that equal the ids, as a collator makes them, may still mark what they ignore in later batches.
        named = {choice for choice in self.fitted if last_name(choice[0]) == "labels" and choice[1] == "unshifted"}
        if self.from_own_ids:
            is_clear = self.shows_shift and not self.sure and len(self.fitted) == 2  # only the ids and the labels
            self.sure = named if is_clear else set()
        # Where nothing fitted, later batches get the full choice again.
        self.ruled_out = self.ruled_out - self.fitted if self.fitted else set()

    def doubt(self) -> str | None:
        """Why the targets are not known."""
        if self.targets is None:
            return "no labels line up with the model's input ids"
        unexplained = self.label_like - {name.removesuffix(".T") for name, _ in self.fitted}
        if self.from_own_ids and unexplained:
            return f"`{min(unexplained)}` looks like labels, but lines up with neither the ids nor the next ids"
        if self.label_like and not self.shows_shift:
            return "every sequence repeats one id, so the label shift cannot be determined"
        return None


class Roles(NamedTuple):
    """What the tensors of a pass were found to be. It holds for other passes with such tensors."""

    labels: tuple[str, ...]  # the names of the candidates
    is_marked: bool  # some tensor tells the padding or the documents
    may_share: bool  # the labels may lie in the ids' own memory


class ReadBatch(NamedTuple):
    """What was read of one pass."""

    tokens: TokenLayout
    labels: list[Tensor]  # the tensors that could hold its labels, batch first
    mask_name: str | None = None  # of the padding mask
    told_restarts: Tensor | None = None  # where the model's own arguments say that a document starts
    labelled: Tensor | None = None  # equal to the targets where they count. Reading it lays out no late layout
    roles: Roles | None = None  # after the split's first batch, and without a `batch_fn`

    @property
    def targets_to_score(self) -> Tensor | None:
        return self.tokens.targets if self.labelled is None else self.labelled


class BatchReader:
    """Turns ids, and the tensors that came with them, into a `TokenLayout`."""

    def __init__(self, options: Options, kernels: Kernels, pad_id: int | None, eos_id: int | None = None) -> None:
        self.options, self.kernels = options, kernels
        self.pad_id = pad_id
        self._pad_ends_text = pad_id is not None and pad_id in (eos_id, options.document_end_id)
        self.masked = False  # the model fills in hidden tokens, instead of predicting the next
        self.shifts_input = False  # the output at each position predicts that position's own token
        self.text_fields: set[str] = set()  # named like a source or an id, but seen to hold sentences
        self._whole_rows = lru_cache(maxsize=2)(documents.whole_rows)
        self.late = LateWork()

    def given(self, batch: Any, device: torch.device) -> Tokens | None:
        """What the user's `batch_fn` makes of a batch."""
        if self.options.batch_fn is None:
            return None
        try:
            result = self.options.batch_fn(batch)
        except Exception as error:
            raise SetupError(f"`batch_fn` raised {error!r} on a batch of {outline(batch)}.") from error
        parts = tensors_in(replace(result, sources=None)) if isinstance(result, Tokens) else {}
        ids = parts.get("ids")
        if ids is None or not tokens.could_be_ids(ids) or any(part.shape != ids.shape for part in parts.values()):
            raise SetupError(
                "`batch_fn` must return `Tokens` of integer ids, with all tensors shaped [batch, time], "
                f"but returned {outline(result)}."
            )
        return Tokens(**{name: on_device(part, device) for name, part in parts.items()}, sources=result.sources)

    def read(
        self,
        ids: Tensor,
        device: torch.device,
        arguments: dict[str, Tensor],
        batch: dict[str, Tensor],
        notes: BatchNotes,
        *,
        given: Tokens | None = None,
        time_first: bool = False,
        decoder: bool = False,
        flex_mask: Any = None,
        roles: Roles | None = None,
    ) -> ReadBatch:
        """Read one pass; a ``decoder`` has an encoder before it. Waits for the device only while ``notes`` is open."""
        theirs = ids
        # A copy, since a loader may reuse its buffer.
        ids = on_device(ids, device).to(torch.long, memory_format=torch.contiguous_format, copy=True)
        mask, restarts, told = None, None, None
        if roles is None or roles.is_marked:
            mask, restarts, told = _marks(ids, arguments, batch, given, flex_mask)
        if notes.open and given is None and mask is None:
            notes.unused_mask = next((n for n in batch if n.endswith("attention_mask")), notes.unused_mask)
        mask_name, token_mask = mask or (None, None)
        has_given_targets = given is not None and given.targets is not None

        if given is not None and given.targets is not None:
            candidates = {"batch_fn": given.targets}
            if notes.open:
                notes.targets = "from `batch_fn`"
                self.masked |= labels.masked_labels(ids, {"": given.targets}) is not None
            marks_ignored = (given.targets[:, :-1] < 0).any()
            found = labels.Labels(given.targets.long(), marks_ignored, marks_ignored, are_hidden=self.masked)
        else:
            passed = set(map(id, arguments.values()))
            sources = arguments | {f"batch.{name}".rstrip("."): t for name, t in batch.items() if id(t) not in passed}
            if roles is None:
                candidates = labels.label_candidates(sources, ids, time_first)
            else:
                candidates = {name: sources[name] for name in roles.labels}
            if not (notes.open or self.masked or self.shifts_input):
                is_marked, shared = mask is not None or restarts is not None, None
                may_be_whole = not (is_marked or self._has_special_ids) and theirs.device == device
                if may_be_whole and (roles is None or roles.may_share):
                    shared = labels.shared_targets(theirs, candidates, notes.ruled_out)
                if roles is None and given is None:
                    roles = Roles(tuple(candidates), is_marked, shared is not None)
                if shared is not None:
                    whole = TokenLayout(ids, *self._whole_rows(ids.shape, ids.device), shared)
                    return ReadBatch(whole, list(candidates.values()), roles=roles)
                if (late := self._later(ids, token_mask, restarts, candidates, notes, decoder=decoder)) is not None:
                    return ReadBatch(late[0], list(candidates.values()), mask_name, told, late[1], roles)
            found = self._targets(ids, candidates, notes)
            if notes.open:
                notes.label_like |= labels.unplaced_labels(sources, candidates)

        layout = self._laid_out(ids, token_mask, restarts, found, decoder=decoder)
        if notes.open:
            notes.padding = f"from `{mask_name}`" if mask is not None else self._unmarked_padding(layout)
        if self.shifts_input and not has_given_targets:
            layout = tokens.with_own_targets(layout)
        return ReadBatch(layout, list(candidates.values()), mask_name, told, roles=roles)

    def _later(
        self,
        ids: Tensor,
        token_mask: Tensor | None,
        restarts: Tensor | None,
        candidates: dict[str, Tensor],
        notes: BatchNotes,
        *,
        decoder: bool,
    ) -> tuple[TokenLayout, Tensor] | None:
        """For a small pass whose labels are known, return a late layout and `ReadBatch.labelled`."""
        if ids.numel() > _FEW_TOKENS or len(notes.sure) != 1:
            return None
        (choice,) = notes.sure
        if (lined_up := labels.known_labels(ids, candidates, choice)) is None:
            return None

        def lay_out(ids: Tensor, mask: Tensor | None, restarts: Tensor | None, lined_up: Tensor) -> dict[str, Tensor]:
            found = labels.known_targets(ids, lined_up, choice)
            return vars(self._laid_out(ids, mask, restarts, found, decoder=decoder))

        kind = ids.shape, ids.device, token_mask is None, restarts is None, choice, decoder
        late = self.late.add(kind, lay_out, (ids, token_mask, restarts, lined_up), 4 * ids.numel())
        return with_late_fields(LateLayout, late, {"ids": ids}), lined_up[:, 1:]

    def _unmarked_padding(self, layout: TokenLayout) -> str:
        """Say how `_without_mask` has told the padding."""
        if self.pad_id is not None:
            return f"id {self.pad_id} at either end"
        return "none" if layout.token_mask.all() else "trailing tokens labelled -100"

    @property
    def _has_special_ids(self) -> bool:
        return self.pad_id is not None or self.options.document_end_id is not None

    def _laid_out(
        self, ids: Tensor, mask: Tensor | None, restarts: Tensor | None, found: labels.Labels, *, decoder: bool
    ) -> TokenLayout:
        """Here and below, the tensors may have a first dimension of passes."""
        token_mask = self._without_mask(ids, found, decoder=decoder) if mask is None else mask
        rows = Rows(ids, token_mask, restarts, self.options.document_end_id)
        if found.targets is None or found.are_hidden:
            follows, position, _ = self.kernels.lay_out(rows, None)
            hidden = None if found.targets is None else torch.where(token_mask, found.targets, IGNORED)
            return TokenLayout(ids, token_mask, follows, position, hidden)
        follows, position, targets = self.kernels.lay_out(rows, NextTokens(found.targets, found.marks_ignored))
        assert targets is not None
        if mask is None and self.pad_id is not None:  # the last target lies outside the ids, and may be padding
            last, ends_text = targets[..., -1:], self._separates(ids) & (ids[..., -1:] != self.pad_id)
            last.masked_fill_((last == self.pad_id) & ~found.trusted & ~ends_text, IGNORED)
        return TokenLayout(ids, token_mask, follows, position, targets)

    def _separates(self, ids: Tensor) -> Tensor:
        """Whether the pad id also ends texts: it is known to and pads no row here, or it stands inside a row."""
        assert self.pad_id is not None
        is_pad = ids == self.pad_id
        inside = tokens.any_in_pass(is_pad & tokens.between_pads(ids, self.pad_id))
        return inside | ~tokens.any_in_pass(is_pad[..., 1:] & is_pad[..., :-1]) if self._pad_ends_text else inside

    def _without_mask(self, ids: Tensor, found: labels.Labels, *, decoder: bool) -> Tensor:
        """Return where the real tokens are. A supervised token is never padding."""
        if found.targets is None or found.are_hidden:
            token_mask = torch.ones_like(ids, dtype=torch.bool)
            supervised = None if found.targets is None else found.targets >= 0
        else:
            supervised = tokens.predicted(ids, found.targets)
            token_mask = tokens.up_to_last((found.targets >= 0) | supervised) | (found.targets == labels.UNKNOWN)
        if self.pad_id is None:
            return token_mask
        kept = tokens.between_pads(ids, self.pad_id)
        if supervised is not None and found.targets is not None:
            # Labels that mark nothing may go to a loss that ignores the pad id. Then only a separator is kept.
            beside_text = pad(kept[..., :-1], (1, 0)) & supervised
            beside_text[..., :1] = kept[..., 1:2] & (found.targets[..., :1] >= 0) if ids.shape[-1] > 1 else False
            if found.lined_up is not None:
                supervised[..., 0] = found.lined_up[..., 0] >= 0
            kept = kept | torch.where(found.trusted, supervised, beside_text & self._separates(ids))
        if decoder:  # its start token is often the pad id
            kept = tokens.up_to_last(kept)
            kept[..., 0] = True
        return token_mask & kept

    def _targets(self, ids: Tensor, candidates: dict[str, Tensor], notes: BatchNotes) -> labels.Labels:
        if notes.open and labels.masked_labels(ids, candidates) is not None:
            self.masked = True
        if self.masked:
            nothing = ids.new_zeros((), dtype=torch.bool)
            notes.targets = "the masked tokens"
            return labels.Labels(labels.hidden_targets(ids, candidates), nothing, ~nothing, are_hidden=True)
        if not notes.open and len(notes.sure) == 1:
            (choice,) = notes.sure
            if (lined_up := labels.known_labels(ids, candidates, choice)) is not None:
                return labels.known_targets(ids, lined_up, choice)
        best = labels.next_token_targets(ids, candidates, set() if notes.open else notes.ruled_out)
        if best is None:
            nothing = ids.new_zeros((), dtype=torch.bool)
            return labels.Labels(None, nothing, nothing)
        if notes.open:
            for choice, score in zip(best.choices, best.scores.tolist(), strict=True):
                (notes.fitted if score else notes.ruled_out).add(choice)
            notes.shows_shift |= bool((ids != ids[:, :1]).any() or (best.targets < 0).all())
            notes.label_like |= {name.removesuffix(".T") for name, t in candidates.items() if t.max() > 1}
            winner = best.winner()
            if winner is not None:
                name, shift = winner
                own = best.is_own_ids()
                notes.from_own_ids |= own
                if float(best.scores.max()) > _SURE:
                    notes.sure.add((name, shift))
                notes.targets = "the next ids" if own else f"`{name}`, {shift}"
        return labels.Labels(best.targets, best.marks_ignored, best.marks_ignored | best.named_labels, best.lined_up)


def _marks(
    ids: Tensor, arguments: dict[str, Tensor], batch: dict[str, Tensor], given: Tokens | None, flex_mask: Any
) -> tuple[tokens.Mask | None, Tensor | None, Tensor | None]:
    """Return the padding mask, where documents start, and where the model's own arguments say that they do."""
    told = documents.restarts_in(arguments, ids, flex_mask)
    if given is not None:
        mask = None if given.mask is None else tokens.Mask("batch_fn", given.mask != 0)
        return mask, None if given.positions is None else documents.restarts_of_positions(given.positions), told
    mask = tokens.find_mask(arguments, ids, any_name=True) or tokens.find_mask(batch, ids, any_name=False)
    return mask, told if told is not None else documents.restarts_in(batch, ids, None), told
