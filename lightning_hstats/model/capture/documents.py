"""Reduces passes to a few numbers for each document, and keeps the tokens of the hardest. Only `take` waits."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.functional.documents import NEIGHBOURS, Documents, documents, excerpt_places, hardness
from lightning_hstats.metrics.data import RawRow
from lightning_hstats.model.capture.backlog import Backlog, joined
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.discovery.row_fields import NO_KEY, RowField, source_name, value_of
from lightning_hstats.model.discovery.special_ids import CLOSING_TOKENS
from lightning_hstats.records.base import Array
from lightning_hstats.records.data import EXCERPT_TOKENS, OTHER, WORST_ROWS, Row

_VALUES_PER_TOKEN = 5  # ids, positions, targets, losses and sources
# An accelerator cannot be asked how many documents there are, so it gets room for the rows and so many more.
_LEAST_ROOM, _TOKENS_PER_DOCUMENT = 4096, 32


class _PassNote(NamedTuple):
    """What the host knows of a pass."""

    step: int
    epoch: int | None
    batch_idx: int | None
    time: int
    size: int
    sources: Sequence[str | int] | None  # as `RowField.values`
    id_name: str | None
    ids: Sequence[str | int] | None


class _Table(NamedTuple):
    """The documents of some passes, on the device."""

    notes: list[_PassNote]
    integers: Tensor  # [size, 6 and more], in the order of `DocumentTable`
    floats: Tensor  # [size, 2]
    documents: Tensor  # how many there are


class _Hardest(NamedTuple):
    """``[rows, ...]`` tensors."""

    scores: Tensor
    tables: Tensor  # the index of each one's table,
    places: Tensor  # and its place there
    ids: Tensor  # [rows, EXCERPT_TOKENS]
    targets: Tensor
    losses: Tensor


@dataclass
class DocumentTable:
    """The documents of some passes, as ``[documents]`` arrays on the host."""

    notes: list[_PassNote]
    passes: Array  # an index into `notes`
    first: Array  # the place of its first token in that pass
    length: Array
    trained: Array
    scored: Array
    source_keys: Array
    id_keys: Array
    closing: Array  # [documents, tokens]: its last ids, and its last target
    loss: Array  # summed
    usual_loss: Array
    is_full: bool  # the last holds all those for which there was no room

    @property
    def positions(self) -> int:
        return sum(note.size for note in self.notes)

    def source(self, place: int) -> str | None:
        name = source_name(int(self.source_keys[place]), self.notes[self.passes[place]].sources)
        return OTHER if name and self.is_full and place == len(self.first) - 1 else name

    def by_source(self) -> dict[tuple[str, int], Array]:
        """Return by source and step the sum of the losses, the tokens in that sum, and all trained tokens."""
        sums: dict[tuple[str, int], Array] = {}
        values = np.column_stack([self.loss, self.scored, self.trained])
        for place in np.flatnonzero((self.source_keys >= 0) & (self.trained > 0)).tolist():
            if name := self.source(place):
                key = name, self.notes[self.passes[place]].step
                sums[key] = sums.get(key, 0) + values[place]
        return sums

    def row(self, place: int, rank: int) -> Row:
        """Return a document without its tokens."""
        note = self.notes[self.passes[place]]
        sample, position = divmod(int(self.first[place]), note.time)
        return Row(
            step=note.step,
            epoch=note.epoch,
            batch_idx=note.batch_idx,
            sample=sample,
            position=position,
            rank=rank,
            source=self.source(place),
            id_name=note.id_name,
            id=value_of(int(self.id_keys[place]), note.ids),
            loss=float(self.loss[place] / self.scored[place]) if self.scored[place] else math.nan,
            tokens=int(self.trained[place]),
            usual_loss=float(self.usual_loss[place]),
        )


class DocumentReader:
    """Add passes that have targets, and `take` their documents.

    Args:
        keeps: Whose tokens to keep: the "hardest" documents', the "first" trained one's, or "none".
    """

    def __init__(self, keeps: str) -> None:
        self._keeps, self._backlog = keeps, Backlog(_VALUES_PER_TOKEN)
        self._tables: list[_Table] = []
        self._hardest: _Hardest | None = None
        self._earlier: Tensor | None = None
        self.has_passes = False  #: that have not been taken

    def add(self, seen: Pass) -> None:
        self.has_passes = True
        if self._backlog.add(seen.changed(norms=None, distances=None, segments=None, measured={})):
            self._reduce()

    def take(self) -> tuple[list[DocumentTable], _Hardest | None]:
        """Bring the documents to the host. The second result is for `raw_rows`."""
        self._reduce()
        tables, hardest = list(map(_on_host, self._tables)), self._hardest
        self._tables, self._hardest, self.has_passes = [], None, False
        return tables, hardest

    def _reduce(self) -> None:
        if not (passes := self._backlog.take()):
            return
        layouts = [seen.tokens for seen in passes]
        columns = ((each.ids, each.token_mask, each.position, each.targets) for each in layouts)
        ids, token_mask, position, targets = map(joined, zip(*columns, strict=True))
        losses = joined(seen.tokens.ids * math.nan if seen.losses is None else seen.losses for seen in passes)
        trained = scored = targets >= 0
        if any(seen.losses is None for seen in passes):  # as where the head is run on some steps only
            scored = trained & joined(torch.full_like(s.tokens.token_mask, s.losses is not None) for s in passes)
        sources, row_ids = _keys(passes, lambda seen: seen.sources), _keys(passes, lambda seen: seen.row_ids)
        starts = token_mask & (position == 0)
        if sources is not None:
            starts |= token_mask & (sources != sources.roll(1))

        count = starts.sum()
        room = sum(len(each.ids) for each in layouts) + max(_LEAST_ROOM, len(ids) // _TOKENS_PER_DOCUMENT)
        size = max(1, int(count)) if on_host(ids) else min(len(ids), room)
        found = documents(starts, token_mask, trained, scored, losses, size)
        first = found.first.clamp_max(len(ids) - 1)
        closing = (first + found.length)[:, None] - torch.arange(1, CLOSING_TOKENS + 1, device=ids.device)
        closing = closing.clamp(0, len(ids) - 1)
        keys = [torch.full_like(first, NO_KEY) if each is None else each[first] for each in (sources, row_ids)]
        usual = found.loss * math.nan
        if self._keeps != "none":
            usual, scores = self._scores(found)
            self._keep(scores, found, ids, targets, losses.float())
        integers = torch.column_stack([*found[:4], *keys, ids[closing], targets[closing[:, 0]]])
        self._tables.append(_Table(list(map(_note, passes)), integers, torch.stack([found.loss, usual], 1), count))

    def _scores(self, found: Documents) -> tuple[Tensor, Tensor]:
        if self._keeps == "first":
            is_first = (found.trained > 0) & ((found.trained > 0).cumsum(0) == 1)
            return found.loss * math.nan, is_first.double().log()
        earlier = found.loss.new_full((NEIGHBOURS,), math.nan) if self._earlier is None else self._earlier
        usual, scores, self._earlier = hardness(found, earlier)
        return usual, scores

    def _keep(self, scores: Tensor, found: Documents, *values: Tensor) -> None:
        scores, places = scores.topk(min(WORST_ROWS, len(scores)))
        tokens = found.first[places, None] + excerpt_places(found.length[places], EXCERPT_TOKENS)
        excerpts = (each[tokens.clamp_max(len(each) - 1)] for each in values)
        hardest = _Hardest(scores, torch.full_like(places, len(self._tables)), places, *excerpts)
        if self._hardest is not None:
            both = [torch.cat(pair) for pair in zip(self._hardest, hardest, strict=True)]
            kept = both[0].topk(min(WORST_ROWS, len(both[0]))).indices
            hardest = _Hardest(*(each[kept] for each in both))
        self._hardest = hardest


def raw_rows(
    tables: list[DocumentTable], hardest: _Hardest | None, is_wanted: Callable[[float], bool], rank: int, *, shift: bool
) -> Iterator[RawRow]:
    """Yield the kept documents whose score is wanted.

    Args:
        shift: Whether each position predicts the next token, and not its own.
    """
    scores = [] if hardest is None else [score for score in hardest.scores.tolist() if is_wanted(score)]
    if hardest is None or not scores:
        return
    on_the_host = (each[: len(scores)].cpu().numpy() for each in hardest[1:])
    for score, table, place, ids, targets, losses in zip(scores, *on_the_host, strict=True):
        row, length = tables[table].row(place, rank), int(tables[table].length[place])
        cuts = [EXCERPT_TOKENS // 2] if length > EXCERPT_TOKENS else []
        parts = zip(*(np.split(each[:length], cuts) for each in (ids, targets, losses)), strict=True)
        shown = [_as_read(*part, shift=shift) for part in parts]
        if cuts:
            shown.insert(1, (np.array([NO_KEY]), np.zeros(1, bool), np.full(1, np.nan, np.float32)))
        ids, trained, losses = map(np.concatenate, zip(*shown, strict=True))
        checksum = zlib.crc32(ids.tobytes() + ascii(row.id).encode())
        yield RawRow(replace(row, score=score, checksum=checksum, trained=trained, losses=losses), ids.tolist())


def _as_read(ids: Array, targets: Array, losses: Array, *, shift: bool) -> tuple[Array, Array, Array]:
    """Return the tokens as a reader expects them, whether each is predicted, and the loss of that."""
    trained = targets >= 0
    losses = np.where(trained, losses, np.nan)
    if not shift:
        return np.where(trained, targets, ids), trained, losses
    end = len(ids) + int(trained[-1])  # the last target may lie outside the ids
    tokens = np.concatenate([ids[:1], np.where(trained, targets, np.roll(ids, -1))])
    return tokens[:end], np.insert(trained, 0, False)[:end], np.insert(losses, 0, np.nan)[:end]


def _keys(passes: list[Pass], field_of: Callable[[Pass], RowField | None]) -> Tensor | None:
    fields = list(map(field_of, passes))
    if not any(fields):
        return None
    pairs = zip(passes, fields, strict=True)
    return joined(torch.full_like(seen.tokens.ids, NO_KEY) if each is None else each.keys for seen, each in pairs)


def _note(seen: Pass) -> _PassNote:
    ids, sources, row_ids = seen.tokens.ids, seen.sources, seen.row_ids
    return _PassNote(
        step=seen.step or 0,
        epoch=seen.epoch,
        batch_idx=seen.batch_idx,
        time=ids.shape[1],
        size=ids.numel(),
        sources=None if sources is None else sources.values,
        id_name=None if row_ids is None else row_ids.name,
        ids=None if row_ids is None else row_ids.values,
    )


def _on_host(table: _Table) -> DocumentTable:
    count = int(table.documents)
    integers, floats = table.integers[:count].cpu().numpy(), table.floats[:count].cpu().numpy()
    first, length, trained, scored, source_keys, id_keys = integers[:, :6].T
    offsets = np.cumsum([0, *(note.size for note in table.notes)])
    passes = np.digitize(first, offsets) - 1
    return DocumentTable(
        notes=table.notes,
        passes=passes,
        first=first - offsets[passes],
        length=length,
        trained=trained,
        scored=scored,
        source_keys=source_keys,
        id_keys=id_keys,
        closing=integers[:, 6:],
        loss=floats[:, 0],
        usual_loss=floats[:, 1],
        is_full=count > len(integers),
    )
