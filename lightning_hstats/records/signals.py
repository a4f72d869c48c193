"""How a monitor declares a signal: a number per step, or per step and block, that is stored, drawn and checked."""

import math
import re
from dataclasses import KW_ONLY, dataclass

import numpy as np

from lightning_hstats.errors import SetupError
from lightning_hstats.records.base import Array

_CHOICES = {
    "per": ("step", "block"),
    "merge": ("mean", "geometric_mean", "sum", "root_of_sum", "norm_ratio", "max", "min"),
    "bad": ("high", "low", "either", None),
    "scale": ("log", "linear", "asinh"),
}
SOURCE_LOSS = "source_loss"  # each source's signal is this, a slash, and its name
CHECKSUM_MODULUS = 65521  # a prime; the stored signal "checksum" adds up one remainder for each row
_ASINH_UNIT = 0.5  # below it that scale is linear

#: What alerts, verdicts, `diff` and figures call the package's own signals.
LABELS = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "learning_rate": "learning rate",
    "norm": "typical norm",
    "norm_max": "largest norm",
    "jump": "typical token jump",
    "jump_max": "largest token jump",
    "first_norm": "first token's norm",
    "update_ratio": "relative update size",
    "block_grad_norm": "gradient norm",
    "embedding_grad_norm": "gradient norm of the embedding",
    "head_grad_norm": "gradient norm of the head",
    "weight_norm": "weight norm",
    "outer_weight_norm": "weight norm outside the blocks",
    "max_logit": "largest attention logit",
    "min_entropy": "lowest attention entropy (nats)",
    "max_load": "relative load of the busiest expert",
    "idle_experts": "share of idle experts",
    "output_entropy": "output entropy (nats)",
    "probe_loss": "probe loss (nats)",
    "distinct_tokens": "share of distinct tokens",
    "typical_token_id": "typical token id",
    # These have no figure.
    "block_learning_rate": "learning rate",
    "optimizer_state": "optimizer state",
    "data_position": "dataloader position",
}


def source_of(signal: str) -> str | None:
    """Return the source whose loss the signal with this name is.

    >>> source_of("source_loss/web"), source_of("loss")
    ('web', None)
    """
    kind, _, source = signal.partition("/")
    return source if kind == SOURCE_LOSS and source else None


def label_of(signal: str, declared: str = "") -> str:
    """Return a signal's label, with its unit. A user's signal has the label that it ``declared``, or else its name."""
    if source := source_of(signal):
        return f"loss of source “{source}”"
    return LABELS.get(signal) or declared or signal


def in_words(signal: str, block: int | str | None = None, declared: str = "") -> str:
    """Name a signal in a sentence, without its unit.

    >>> in_words("min_entropy", 3), in_words("source_loss/web (en)")
    ('lowest attention entropy of block 3', 'loss of source “web (en)”')
    """
    words = re.sub(r" \([^()]*\)$", "", label_of(signal, declared))
    return words if block is None else f"{words} of block {block}"


@dataclass(frozen=True)
class Signal:
    """Declares a number that a monitor measures during training.

    Args:
        name: A Python identifier, unique in the run. Alerts, ``ignore=`` and stored records use it.
        per: "step" for one value per step, or "block" for one per step and block.
        merge: How to reduce the values of tokens, micro-batches and ranks: "mean", "geometric_mean", "sum",
            "root_of_sum" (for squares that add up to a squared norm), "max" or "min". With "norm_ratio",
            `measure_step` stacks two sums of squares, and the signal is the root of the ratio of their totals.
        bad: The direction that raises an alert: "high", "low" or "either". With ``None`` the signal is only stored
            and drawn.
        least_change: The smallest sudden change that raises an alert, however steady the signal is. It is a factor
            above 1, or a difference on the linear scale. With ``None``, no single step raises one.
        scale: "log" for a positive signal whose noise grows with its size, "linear" for one that may be zero or
            negative, or "asinh", which is linear near zero and logarithmic beyond.
        least_lasting: Like ``least_change``, for a change that lasts several values in a row.
        least_drift: Like ``least_change``, for a change that builds up over many steps.
        limit: A value beyond which the signal raises an alert, however slowly it got there. A signal that
            starts beyond it must also move further by ``least_change``.
        tag: The tag under which the worst block's latest value is logged. It defaults to
            ``hstats_signal/<name>``; with "" none is logged.
        label: What figures call the signal, with its unit. It defaults to the name.
        on_probe: Whether it is measured on the probe. If so, its baseline is reset when a resume changes the probe.

    >>> Signal("kurtosis", per="block", bad="high", least_change=1.5).scalar_tag
    'hstats_signal/kurtosis'
    """

    name: str
    _: KW_ONLY
    per: str = "step"
    merge: str = "mean"
    bad: str | None = "high"
    least_change: float | None = 1.5
    scale: str = "log"
    least_lasting: float | None = None
    least_drift: float | None = None
    limit: float | None = None
    tag: str | None = None
    label: str = ""
    on_probe: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not (source_of(self.name) or re.fullmatch(r"[^\W\d]\w{0,63}", self.name)):
            raise SetupError(f'A signal\'s name must be an identifier, such as "kurtosis", but is {self.name!r:.80}.')
        for field, allowed in _CHOICES.items():
            if (value := getattr(self, field)) not in allowed:
                choices = ", ".join(map(repr, allowed))
                raise SetupError(f"`{field}` of signal {self.name!r} takes one of {choices}, but is {value!r:.60}.")
        floor, what = (0, "a difference above 0") if self.scale == "linear" else (1, "a factor above 1")
        for field in ("least_change", "least_lasting", "least_drift"):
            value = getattr(self, field)
            if value is not None and not (isinstance(value, int | float) and floor < value < math.inf):
                raise SetupError(f"`{field}` of signal {self.name!r} must be {what}, or None, but is {value!r:.60}.")
        if self.limit is not None and not (isinstance(self.limit, int | float) and self.bad in ("high", "low")):
            raise SetupError(f'`limit` of signal {self.name!r} must be a number, and needs bad="high" or "low".')

    @property
    def scalar_tag(self) -> str:
        """The tag of the logged scalar, or "" if there is none."""
        return f"hstats_signal/{self.name}" if self.tag is None else self.tag

    def scaled(self, values: Array) -> Array:
        """Put values on the signal's scale, where its noise does not depend on its size."""
        if self.scale == "linear":
            return values
        result: Array = np.log(np.maximum(values, 1e-30)) if self.scale == "log" else np.arcsinh(values / _ASINH_UNIT)
        return result

    def unscaled(self, value: float) -> float:
        """Undo `scaled`."""
        if self.scale == "linear":
            return float(value)
        return float(np.exp(value) if self.scale == "log" else np.sinh(value) * _ASINH_UNIT)

    def distance(self, change: float | None) -> float:
        """Return how far apart a ``least_*`` change puts two values on the signal's scale; infinity for ``None``."""
        if change is None:
            return math.inf
        return change if self.scale == "linear" else math.log(change)
