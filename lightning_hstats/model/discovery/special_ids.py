"""The ids that mean more to a model than a piece of text."""

import re
from dataclasses import dataclass
from typing import Any

from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.discovery.vocabulary import Vocabulary

CLOSING_TOKENS = 3  # among which a text has its end: a template may put a line break or two after its end of turn
_NAMES_AN_ID = re.compile(r"_token_(id|index)$")


@dataclass(frozen=True, kw_only=True)
class SpecialIds:
    """Each is None where nothing names it."""

    bos: int | None
    eos: int | None
    pad: int | None
    mask: int | None
    all: frozenset[int]  # also those of roles, images and the like

    @property
    def ends(self) -> list[int]:
        """Those with which a text may close."""
        return sorted(self.all - {self.bos})


def find_special_ids(parts: Parts, vocabulary: Vocabulary, options: Options) -> SpecialIds:
    """Ask the user's options, then the tokenizer, then the model's configuration."""
    settings: dict[str, Any] = {}
    for path in parts.callers:
        settings |= getattr(getattr(unwrapped(parts.modules[path]), "config", None), "__dict__", {})
    named = {name: value for name, value in settings.items() if _NAMES_AN_ID.search(name) and type(value) is int}

    def of_role(role: str) -> int | None:
        token = vocabulary.special(role)
        return named.get(f"{role}_token_id") if token is None else token

    bos, eos, mask = of_role("bos"), of_role("eos"), of_role("mask")
    pad = of_role("pad") if options.pad_id is None else options.pad_id
    listed = getattr(vocabulary.tokenizer, "all_special_ids", None) or ()
    added = getattr(vocabulary.tokenizer, "added_tokens_decoder", None) or {}
    marked = [token for token, entry in added.items() if getattr(entry, "special", False)]
    known = (bos, eos, pad, mask, options.document_end_id, *named.values(), *listed, *marked)
    return SpecialIds(bos=bos, eos=eos, pad=pad, mask=mask, all=frozenset(i for i in known if isinstance(i, int)))
