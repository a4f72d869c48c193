"""The hyperparameters in which the runs of a sweep differ."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_NAMES_THE_RUN = re.compile(r"(^|\.)(run_name|hub_model_id|(output|logging|log|save|default_root)_dir)$")
_SEED = re.compile(r"seed$")
_UNSET = "(unset)"


class Departure(NamedTuple):
    """A hyperparameter whose value in one run is not the most common one."""

    key: str
    value: Any
    usual: str | None  # None if no value is more common than all others

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


def differences(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Keep of each run's hyperparameters those that another run has with another value, or lacks.

    Those with the most values come first. A run that stored none is not compared.

    >>> differences([{"lr": 0.1, "seed": 0, "output_dir": "a"}, {"lr": 0.2, "seed": 0, "output_dir": "b"}, {}])
    [{'lr': 0.1}, {'lr': 0.2}, {}]
    """
    known = [run for run in runs if run]
    variety = {}  # by key, how many values it has
    for key in dict.fromkeys(key for run in known for key in run if not _NAMES_THE_RUN.search(key)):
        values = [run[key] for run in known if key in run]
        if len(set(values)) > 1 or len(values) < len(known):
            variety[key] = len(set(values))
    keys = sorted(variety, key=lambda key: -variety[key])
    return [{key: run[key] for key in keys if key in run} for run in runs]


def departures(runs: Sequence[Mapping[str, Any]]) -> list[list[Departure]]:
    """List each run's departures from the most common values, the rarest first.

    A key without a most common value, such as a seed, is listed for every run, after the others.

    >>> runs = [{"seed": 0, "lr": 0.1}, {"seed": 1, "lr": 0.1}, {"seed": 2, "lr": 9}]
    >>> [short_list(each, 5) for each in departures(runs)]
    ['seed=0', 'seed=1', 'lr=9, seed=2']
    """
    differing = differences(runs)
    known = [own for run, own in zip(runs, differing, strict=True) if run]
    keys = dict.fromkeys(key for own in known for key in own)
    counts = {key: Counter(own.get(key, _UNSET) for own in known) for key in keys}
    return [_departures(own, counts) if run else [] for run, own in zip(runs, differing, strict=True)]


def _departures(own: Mapping[str, Any], counts: Mapping[str, Counter[Any]]) -> list[Departure]:
    unusual, varied = [], []
    for key, count in counts.items():
        value, ((usual, most), (_, second)) = own.get(key, _UNSET), count.most_common(2)
        if most > second and value != usual:
            unusual.append(Departure(key, value, str(usual)))
        elif most == second and key in own:
            varied.append(Departure(key, value, None))
    unusual.sort(key=lambda each: (each.key not in own, counts[each.key][each.value]))
    varied.sort(key=lambda each: bool(_SEED.search(each.key)))
    return [*unusual, *varied]


def short_list(found: Sequence[Departure], most: int) -> str:
    """List the first few."""
    words = [str(each) for each in found[:most]]
    if len(found) > most:
        words.append(f"and {len(found) - most:,} more")
    return ", ".join(words)
