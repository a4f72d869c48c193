"""What all records share, and those that belong to no monitor."""

import math
from dataclasses import dataclass, field, fields
from functools import singledispatch
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from lightning_hstats.errors import SetupError
from lightning_hstats.figures import Figure

Array = NDArray[Any]

KINDS: dict[str, type["Record"]] = {}  # each class that names a `KIND` enters itself


class Brief:
    """Gives a dataclass a repr that fits on a screen: an array shows its shape, and a long list its start."""

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Brief.__repr__  # type: ignore[method-assign]  # `dataclass` leaves a class's own in place

    def __repr__(self) -> str:
        shown = (f"{each.name}={_brief(getattr(self, each.name))}" for each in fields(self))  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, kw_only=True, eq=False)
class Record(Brief):
    """One result at one step. A subclass with a `KIND` is stored and read back."""

    KIND: ClassVar[str]
    step: int

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "KIND" in vars(cls):
            KINDS.setdefault(cls.KIND, cls)

    @property
    def series(self) -> str:
        """What tells apart records of one kind at one step, such as a loss curve's split."""
        return ""

    def scalars(self) -> dict[str, float]:
        """Return the record's headline values by tag."""
        return {}

    def block_values(self) -> dict[str, Array]:
        """Return the record's ``[blocks]`` arrays by name, for tables."""
        return {}

    def without_text(self) -> Self:
        """Return the record for figures that leave the log directory. One that holds no tokens returns itself."""
        return self

    def figures(self, **choices: object) -> list[Any]:
        """Draw the record as Plotly figures.

        Args:
            choices: The tab's controls, such as ``block=3``. An unknown one raises `SetupError`.
        """
        return figures_of(self, choices)

    def _repr_html_(self) -> str | None:
        parts = [
            figure.to_html(full_html=False, include_plotlyjs=index == 0) for index, figure in enumerate(self.figures())
        ]
        return "".join(parts) or None


@singledispatch
def figures_of(record: Record, choices: dict[str, Any]) -> list[Any]:
    """Draw one record. A kind of record has no figures unless a view registers itself for it."""
    return []


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a record comes from."""

    run_id: str  # kept in checkpoints, so the same across restarts
    branch: str  # new for each start
    name: str = ""  # the callback's `name`


@dataclass(frozen=True, kw_only=True, eq=False)
class Start(Record):
    """Opens a branch. ``step`` is its first step: the parent's records from there on were abandoned."""

    KIND = "start"
    parent: str | None  # the branch that wrote the checkpoint, on a resume
    time: float  # seconds since 1970
    stage: str  # "fit", "validate" or "test"
    blocks: tuple[str, ...]  # module paths
    parameters: int
    ranks: int
    monitors: tuple[str, ...]
    label: str | None = None  # the run's name in Weights & Biases or MLflow
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # numbers, flags, texts and None, by dotted key


@dataclass(frozen=True, kw_only=True, eq=False)
class End(Record):
    """Closes a branch. ``step`` is the last step that ended. A branch that was killed has none."""

    KIND = "end"
    status: str  # "finished", "stopped" (early, as by `stop_on`) or "failed"
    error: str | None = None  # the exception's type name, if it failed
    time: float  # seconds since 1970


@dataclass(frozen=True, kw_only=True, eq=False)
class Saved(Record):
    """A checkpoint. ``step`` is the last step in it."""

    KIND = "saved"
    path: str  # absolute, or a URL without its credentials


@dataclass(frozen=True, kw_only=True, eq=False)
class Scalars(Record):
    """Plain values that a monitor reports. They go to TensorBoard and to every logger.

    Args:
        step: The step that `Monitor.report` was given.
        values: By tag, a number or a tensor or array with one element.

    >>> Scalars(step=9, values={"mine/mean": np.float32(0.5)}).values
    {'mine/mean': 0.5}
    """

    KIND = "scalars"
    values: dict[str, float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", {tag: _one_number(tag, value) for tag, value in self.values.items()})

    def scalars(self) -> dict[str, float]:
        return dict(self.values)


@dataclass(frozen=True, kw_only=True, eq=False)
class Chart(Record):
    """A figure that a monitor reports. It is stored as data, so the tab and the report need none of your code.

    Args:
        step: The step that `Monitor.report` was given.
        tag: Its name in the Images tab. It must differ from the tags of your scalars.
        figure: A `lightning_hstats.figures.Figure`.

    >>> from lightning_hstats.figures import Line, Panel
    >>> figure = Figure([Panel([Line([0, 1], [3.1, 3.4])], x="block", y="kurtosis")], "Kurtosis by block")
    >>> Chart(step=9, tag="mine/by_block", figure=figure).figures()[0].data[0].y.tolist()
    [3.1, 3.4]
    """

    KIND = "chart"
    tag: str
    figure: Figure

    def __post_init__(self) -> None:
        if not isinstance(self.figure, Figure):
            raise SetupError(f"`figure` must be a lightning_hstats.figures.Figure, but is {self.figure!r:.60}.")

    @property
    def series(self) -> str:
        return self.tag


def for_json(value: Any) -> Any:
    """Replace NaN and infinity, which JSON does not have, with None."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _one_number(tag: str, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):  # which `float` would parse
            raise TypeError("it is text")
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SetupError(f"The scalar {tag!r} must be one number, but is {value!r:.60}.") from error


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<array {list(value.shape)}>"
    if isinstance(value, dict | tuple) and len(repr(value)) > 80:
        return f"<{len(value)} items: {', '.join(map(repr, list(value)[:4])):.50}…>"
    text = f"{value:.4g}" if isinstance(value, float) and abs(value) < 1e9 else repr(value)
    return text if len(text) <= 160 else text[:160] + "…"
