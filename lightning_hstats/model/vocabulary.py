"""The little that is needed of a tokenizer, whichever library made it."""

import re
from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch

from lightning_hstats.errors import SetupError

_ENDS_SEGMENT = re.compile(r"""[.!?…。！？]["'”’)\]]*\s*$|\n""")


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
                    return "".join(self.each(ids))
        return "".join(f"<{token}>" for token in ids)

    def each(self, ids: Sequence[int]) -> tuple[str, ...]:
        """The text of each token."""
        return tuple(self.decode([token]) for token in ids)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        """The ids of a text; ``special_tokens`` lets the tokenizer add its own."""
        if not callable(getattr(self.tokenizer, "encode", None)):
            raise SetupError("Text needs a tokenizer with `encode(text)`: pass `tokenizer=`, or ids instead of text.")
        asks = "add_special_tokens" in signature(self.tokenizer.encode).parameters
        encoded = self.tokenizer.encode(text, **({"add_special_tokens": special_tokens} if asks else {}))
        return [int(token) for token in getattr(encoded, "ids", encoded)]

    def special(self, role: str) -> int | None:
        """The id of the tokenizer's "pad" or "mask" token, if it has one."""
        token = getattr(self.tokenizer, f"{role}_token_id", None)
        return token if isinstance(token, int) else None

    def segment_ends(self) -> list[int]:
        """The tokens that end a sentence or a line."""
        if self.tokenizer is None or self.size is None:
            return []
        return [token for token in range(self.size) if _ENDS_SEGMENT.search(self.decode([token]))]
