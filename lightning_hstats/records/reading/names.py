"""Short names for the runs of a sweep."""

import re
from collections import Counter
from collections.abc import Sequence

LONGEST = 24  # characters; a name stays longer only where all of it tells runs apart
_CONTEXT = 4  # characters that are kept around a difference
_BETWEEN_WORDS = re.compile(r"[/_, ]+|(?<=[^\deE])-|-(?=\D)")  # not the minus of "1e-3"


def short_names(labels: Sequence[str]) -> list[str]:
    """Shorten long labels to the parts that tell them apart.

    >>> short_names(["sweep/gpt2_small_lr_0.01_seed=1/version_0", "sweep/gpt2_small_lr_0.03_seed=2/version_0"])
    ['lr 0.01 seed=1', 'lr 0.03 seed=2']
    """
    long = [label for label in labels if len(label) > LONGEST]
    shortened = {label: _shortened(label, [other for other in long if other != label]) for label in long}
    names = []
    for label in labels:
        name = shortened.get(label, label)
        twins = [other for other in long if other != label and shortened[other] == name]  # from another kind of run
        names.append(f"{_around_differences(label, twins)} {name}" if twins and name != label else name)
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


def _shortened(label: str, others: Sequence[str]) -> str:
    words = _BETWEEN_WORDS.split(label)
    # A run of another kind in the same folder must not make every word a difference.
    similar = [other for other in others if len(_BETWEEN_WORDS.split(other)) == len(words)]
    if not similar:
        return _around_differences(label, others)
    columns = list(zip(*(_BETWEEN_WORDS.split(other) for other in similar), strict=True))
    kept: dict[int, str] = {}  # by place
    for place, word in enumerate(words):
        rivals = [other for other in columns[place] if other != word]
        if rivals:
            if place > 0 and word[:1].isdigit():  # a number needs the word before it
                kept.setdefault(place - 1, _around_differences(words[place - 1], [], LONGEST // 2))
            kept[place] = _around_differences(word, rivals)
    return " ".join(kept.values()) or label


def _around_differences(text: str, others: Sequence[str], most: int = LONGEST) -> str:
    """Cut a long text down to what lies between the start and the end that it shares with the nearest of ``others``."""
    if len(text) <= most:
        return text
    start = max((_shared_start(text, other) for other in others), default=0)
    if start < most // 2:  # its beginning tells it apart
        return f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"
    first = min(_shared_start(text, other) for other in others)
    shared_end = min(_shared_start(text[::-1], other[::-1]) for other in others)
    begin = max(first - _CONTEXT, 0)
    stop = max(len(text) - shared_end, start + 1) + _CONTEXT
    before = "…" if begin > 0 else ""
    after = "…" if stop < len(text) else ""
    return before + text[begin:stop] + after


def _shared_start(first: str, second: str) -> int:
    """Count the characters with which both texts begin."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
