"""The hyperparameters in which the runs of a sweep differ."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_NAMES_THE_RUN = re.compile(r"(^|\.)(run_name|hub_model_id|(output|logging|log|save|default_root)_dir)$")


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


def short_list(hyperparameters: Mapping[str, Any], most: int) -> str:
    """List the first few.

    >>> short_list({"lr": 3e-4, "optim": "sgd", "seed": 1}, 2)
    'lr=0.0003, optim=sgd, and 1 more'
    """
    words = [f"{key}={value}" for key, value in hyperparameters.items()]
    if len(words) > most:
        words = [*words[:most], f"and {len(words) - most:,} more"]
    return ", ".join(words)
