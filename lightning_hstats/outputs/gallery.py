"""Which figures the Images tab is due, and the bounded history that they are drawn from."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_hstats.records.base import Record
from lightning_hstats.records.views.cards import Card, Controls, RunRecords
from lightning_hstats.records.views.catalogue import VIEWS

SNAPSHOTS = 96  # kept of each kind and series


class Subject(NamedTuple):
    """An image that is yet to be drawn: its cards, one above the other."""

    tag: str
    step: int
    cards: Sequence[Card]


def extended(history: Sequence[Record], record: Record) -> list[Record]:
    """Add a record to those of its kind and series. Of the older ones, only what figures over training need is kept."""
    slimmed = VIEWS[type(record)].slimmed
    older = list(history[-1:])
    if slimmed is not None:
        older = [*history[:-1], *map(slimmed, older)]
    kept = [*(old for old in older if old.step < record.step), record]
    if len(kept) > SNAPSHOTS:
        # Drop the one that leaves the smallest gap. The square root serves both linear and logarithmic step axes.
        places = np.sqrt([old.step for old in kept])
        del kept[1 + int(np.argmin(places[2:] - places[:-2]))]
    return kept


def subjects(history: Sequence[Record], trained: bool = True) -> list[Subject]:
    """List the images of one kind and series."""
    by_tag = defaultdict(list)
    records = RunRecords(history, trained=trained, has_steps=trained or history[-1].step > 0)
    for card in VIEWS[type(history[-1])].cards([records], Controls({}, for_images=True)):
        by_tag[card.tag].append(card)
    return [Subject(tag, history[-1].step, cards) for tag, cards in by_tag.items() if tag]
