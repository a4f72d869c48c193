"""Short names for the runs of a sweep."""

import operator
import re
from collections import Counter
from collections.abc import Sequence

LONGEST = 28  # characters; a name stays longer only where all of it tells runs apart
_CONTEXT = 4  # characters that are kept around a difference
_BETWEEN_WORDS = re.compile(r"[/_, ]+|(?<=[^\deE])-|-(?=\D)")  # not the minus of "1e-3"
_DEFAULT_FOLDER = re.compile(r"(?:^|/)(?:lightning_logs|_?hstats)(?=/| \(|$)")
_VERSION = re.compile(r"/version_\d+(?= \(|$)")  # a callback's name may follow


def short_names(labels: Sequence[str]) -> list[str]:
    """Shorten long labels to the parts that tell them apart.

    >>> short_names(["sweep/gpt2_small_lr_0.01_seed=1/version_0", "sweep/gpt2_small_lr_0.03_seed=2/version_0"])
    ['lr 0.01 seed=1', 'lr 0.03 seed=2']
    >>> short_names(["warmup_too_high/version_0", "base/lightning_logs/version_0", "base/lightning_logs/version_1"])
    ['warmup_too_high', 'base/version_0', 'base/version_1']
    """
    labels = _without(_VERSION, _without(_DEFAULT_FOLDER, labels))
    shortened = {label: _shortened(label, [other for other in labels if other != label]) for label in labels}
    words = {label: set(_BETWEEN_WORDS.split(name)) for label, name in shortened.items()}
    names = []
    for label in labels:
        name = shortened[label]
        twins = [other for other in labels if other != label and words[label] <= words[other]]  # of another kind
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


def _without(part: re.Pattern[str], labels: Sequence[str]) -> list[str]:
    """Drop a part that a logger has added, wherever the rest is enough to tell a run from the others."""
    rests = [part.sub("", label).lstrip("/") for label in labels]
    counts = Counter(rests)
    return [rest if rest and counts[rest] == 1 else label for label, rest in zip(labels, rests, strict=True)]


def _shortened(label: str, others: Sequence[str]) -> str:
    if len(label) <= LONGEST:
        return label
    words = _BETWEEN_WORDS.split(label)
    # A run of another kind in the same folder must not make every word a difference.
    similar = [other for other in others if _is_alike(words, _BETWEEN_WORDS.split(other))]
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


def _is_alike(words: Sequence[str], others: Sequence[str]) -> bool:
    """Whether two labels follow one pattern, as those of a sweep do."""
    return len(words) == len(others) and 3 * sum(map(operator.eq, words, others)) >= len(words)


def _around_differences(text: str, others: Sequence[str], most: int = LONGEST) -> str:
    """Cut a long text down to what lies between the start and the end that it shares with the nearest of ``others``."""
    if len(text) <= most:
        return text
    start = max((_shared_start(text, other) for other in others), default=0)
    if start < most // 2:  # its beginning tells it apart
        ends = [gap.start() for gap in _BETWEEN_WORDS.finditer(text) if most // 2 <= gap.start() < most]
        return f"{text[: max(ends, default=most - 1)]}…"
    first = min(_shared_start(text, other) for other in others)
    shared_end = min(_shared_start(text[::-1], other[::-1]) for other in others)
    begin = max(first - _CONTEXT, 0)
    stop = max(len(text) - shared_end, start + 1) + _CONTEXT
    gaps = list(_BETWEEN_WORDS.finditer(text))  # cut between words, where a gap is near
    begin = max((gap.end() for gap in gaps if 0 <= begin - gap.end() < most // 4), default=begin)
    stop = min((gap.start() for gap in gaps if 0 <= gap.start() - stop < most // 4), default=stop)
    before = "…" if begin > 0 else ""
    after = "…" if stop < len(text) else ""
    return before + text[begin:stop] + after


def _shared_start(first: str, second: str) -> int:
    """Count the characters with which both texts begin."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
