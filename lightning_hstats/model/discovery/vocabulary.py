"""The little that is needed of a tokenizer, whichever library made it."""

import re
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch

from lightning_hstats.errors import SetupError

_ENDS_SEGMENT = re.compile(r"""[.!?…。！？]["'”’)\]]*\s*$|\n""")
_BROKEN = "\ufffd"  # what a part of a character decodes to
_MAY_END_SEGMENT = re.compile(f"[.!?…。！？\n{_BROKEN}]")
_DECODED_TOGETHER = 8
_MOST_PIECES = 2**14
_LONGEST_PIECE = 16  # tokens in a row that may each end inside a character


def tokenizer_of(given: Any, *owners: Any) -> Any:
    """The given tokenizer, or else the first that one of ``owners`` has."""
    found = (getattr(owner, "tokenizer", None) for owner in owners)
    return given if given is not None else next((each for each in found if hasattr(each, "decode")), None)


class Vocabulary:
    """Wraps anything with ``decode(ids) -> str``. Without a tokenizer, a token reads as its id: ``<13>``."""

    def __init__(self, tokenizer: Any, size: int | None) -> None:
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise SetupError(f"`tokenizer` must be an object with `decode(ids)`, but is {tokenizer!r:.60}.")
        self.tokenizer = tokenizer
        self.size = size
        self._takes_tensors = False
        self._decoded: dict[tuple[int, ...], str] = {}  # the pieces that `each` has asked for
        if tokenizer is not None:
            try:
                tokenizer.decode([0])
            except (AttributeError, TypeError):
                self._takes_tensors = True  # litgpt's does
            except Exception:  # id 0 need not be a token
                pass

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some tokens. It never raises: embeddings often have more rows than a tokenizer has tokens."""
        if self.tokenizer is not None:
            try:
                return str(self.tokenizer.decode(torch.tensor(ids) if self._takes_tensors else list(ids)))
            except Exception:
                if len(ids) > 1:
                    return "".join(self.decode([token]) for token in ids)
        return "".join(f"<{token}>" for token in ids)

    def each(self, ids: Sequence[int]) -> tuple[str, ...]:
        """Return the text that each token of a sequence adds to it.

        Byte-level tokenizers spread one character over several tokens. The last of them then gets the character, and
        the others get no text. A token that is part of no whole character reads as its id.
        """
        texts: list[str] = []
        context = 0  # where the previous piece starts: some tokenizers drop a leading space
        while len(texts) < len(ids):
            start = len(texts)
            for stop in range(start + 1, min(start + _LONGEST_PIECE, len(ids)) + 1):
                alone = self._piece(ids[start:stop])
                if _BROKEN not in alone:
                    before, joined = self._piece(ids[context:start]), self._piece(ids[context:stop])
                    added = joined[len(before) :] if context < start and joined.startswith(before) else ""
                    texts += [""] * (stop - start - 1) + [added or alone]
                    context = start
                    break
            else:
                texts.append(self.decode([ids[start]]).strip(_BROKEN) or f"<{ids[start]}>")
                context = start + 1
        return tuple(texts)

    def _piece(self, ids: Sequence[int]) -> str:
        key = tuple(ids)
        if key not in self._decoded:
            if len(self._decoded) >= _MOST_PIECES:
                self._decoded.clear()
            self._decoded[key] = self.decode(ids)
        return self._decoded[key]

    def around(self, ids: Sequence[int], position: int) -> tuple[str, str, str]:
        """Return the text before a token, the whole characters that it is part of, and the text after it."""
        texts = self.each(ids)
        end = next((place for place in range(position, len(texts)) if texts[place]), position) + 1
        return "".join(texts[:position]), "".join(texts[position:end]), "".join(texts[end:])

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """The ids of a text; ``special_tokens`` lets the tokenizer add its own."""
        if not callable(getattr(self.tokenizer, "encode", None)):
            raise SetupError(
                "Text needs a tokenizer with `encode(text)`. Pass `tokenizer=`, or pass token ids instead of text."
            )
        asks = "add_special_tokens" in signature(self.tokenizer.encode).parameters
        encoded = self.tokenizer.encode(text, **({"add_special_tokens": special_tokens} if asks else {}))
        return [int(token) for token in getattr(encoded, "ids", encoded)]

    def special(self, role: str) -> int | None:
        """The id of the tokenizer's "pad", "bos", "eos" or "mask" token, if it has one."""
        token = getattr(self.tokenizer, f"{role}_token_id", None)
        return token if isinstance(token, int) else None

    def segment_ends(self) -> list[int]:
        """The tokens that end a sentence or a line."""
        if self.tokenizer is None or self.size is None:
            return []
        ends = []
        for start in range(0, self.size, _DECODED_TOGETHER):
            tokens = list(range(start, min(self.size, start + _DECODED_TOGETHER)))
            if _MAY_END_SEGMENT.search(self.decode(tokens)):  # few do, and a call of `decode` is slow
                ends += [token for token in tokens if _ENDS_SEGMENT.search(self.decode([token]))]
        return ends
