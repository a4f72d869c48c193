"""Short names for the runs of a sweep."""

import re
from collections import Counter
from collections.abc import Sequence

LONGEST = 24  # characters


def short_names(labels: Sequence[str]) -> list[str]:
    """Shorten long labels to the parts that tell them apart.

    >>> short_names(["sweep/gpt2_small_lr_0.01_seed=1/version_0", "sweep/gpt2_small_lr_0.03_seed=2/version_0"])
    ['lr 0.01 seed=1', 'lr 0.03 seed=2']
    """
    words = [re.split(r"[/_, ]+|(?<=[^\deE])-|-(?=\D)", label) for label in labels]
    long = [each for each, label in zip(words, labels, strict=True) if len(label) > LONGEST]
    common = set.intersection(*map(set, long)) if len(long) > 1 else set()
    names = []
    for label, own in zip(labels, words, strict=True):
        telling = [word not in common for word in own]
        # A number needs the word before it.
        wanted = [
            telling[i] or (telling[i + 1 : i + 2] == [True] and own[i + 1][:1].isdigit()) for i in range(len(own))
        ]
        kept = " ".join(word for word, keep in zip(own, wanted, strict=True) if keep) if common else label
        name = label if len(label) <= LONGEST else kept or label
        names.append(name if len(name) <= LONGEST else f"{name[:11]}…{name[-12:]}")
    return numbered(names)


def numbered(names: Sequence[str]) -> list[str]:
    """Number the repeats of a name.

    >>> numbered(["a", "b", "a"])
    ['a', 'b', 'a #2']
    """
    taken: Counter[str] = Counter()
    found = []
    for name in names:
        taken[name] += 1
        found.append(name if taken[name] == 1 else f"{name} #{taken[name]}")
    return found
