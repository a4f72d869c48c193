"""What a user can say about a model, instead of having it found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.model.discovery.tokens import Tokens


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `HStats` for the meaning of each."""

    probe: Any = None
    tokenizer: Any = None
    model: str | None = None
    blocks: str | Sequence[str] | None = None
    final_norm: str | None = None
    head: str | None = None
    batch_fn: Callable[[Any], Tokens] | None = None
    forward_fn: Callable[[nn.Module, Tokens], Tensor] | None = None
    readout_fn: Callable[[nn.Module, Tensor], Tensor] | None = None
    pad_id: int | None = None
    document_end_id: int | None = None

    def __post_init__(self) -> None:
        for name in ("model", "blocks", "final_norm", "head"):
            value = getattr(self, name)
            paths = value if name == "blocks" and isinstance(value, list | tuple) and value else [value]
            if value is not None and not all(isinstance(path, str) for path in paths):
                raise SetupError(
                    f"`{name}` must be a dotted module path such as 'model.layers', but is a {type(value).__name__}."
                )
        if self.probe is True:
            object.__setattr__(self, "probe", None)
        for name in ("batch_fn", "forward_fn", "readout_fn"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise SetupError(f"`{name}` must be a function, but is {value!r:.60}.")
        for name in ("pad_id", "document_end_id"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, least=0)
