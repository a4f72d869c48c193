"""The demo's text, which comes with Python, and a tokenizer made from it."""

import re
from collections import Counter
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.utils.data import Dataset

_PIECE = re.compile(r" ?[A-Za-z]+| ?\S|\s")


def load_corpus() -> tuple[str, str]:
    """Training and validation text, a paragraph to a line. Topics quote each other, so repeats are dropped."""
    paragraphs = (re.sub(r"([-=*~+|])\1{2,}", "", part) for topic in topics.values() for part in topic.split("\n\n"))
    lines = [line + "\n" for line in dict.fromkeys(" ".join(part.split()) for part in paragraphs) if line]
    held_out = [index // 25 % 10 == 3 for index in range(len(lines))]  # runs of paragraphs, so that context helps
    training, validation = (
        "".join(line for line, held in zip(lines, held_out, strict=True) if held == wanted) for wanted in (False, True)
    )
    return training, validation


class WordTokenizer:
    """The most frequent words are tokens, and other words are spelled.

    >>> tokenizer = WordTokenizer("to be or not to be", size=9)
    >>> [tokenizer.decode([token]) for token in tokenizer.encode(" be no")]
    [' be', ' ', 'n', 'o']
    """

    def __init__(self, text: str, size: int) -> None:
        characters = sorted(set(text))
        words = Counter(piece for piece in _PIECE.findall(text) if len(piece) > 1)
        self.tokens = characters + [word for word, _ in words.most_common(size - len(characters))]
        self._ids = {token: index for index, token in enumerate(self.tokens)}

    def encode(self, text: str) -> list[int]:
        pieces = _PIECE.findall(text)
        return [self._ids[token] for piece in pieces for token in ([piece] if piece in self._ids else piece)]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.tokens[token] for token in ids)


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Stretches of a text with their next tokens, from places that the golden ratio spreads evenly over it."""

    def __init__(self, ids: Sequence[int], length: int, count: int) -> None:
        self.ids, self.length, self.count = torch.tensor(ids), length, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = int((index + 1) * 0.6180339887498949 % 1 * (len(self.ids) - self.length))
        window = self.ids[start : start + self.length + 1]
        return window[:-1], window[1:]
