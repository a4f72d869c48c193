"""What all records share, and those that belong to no monitor."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, kw_only=True, eq=False)
class Record:
    """One result at one step. Outputs draw on records and compute no statistic of their own."""

    KIND: ClassVar[str]
    step: int

    def scalars(self) -> dict[str, float]:
        """The record's headline values by tag."""
        return {}

    def figures(self, **choices: object) -> list[Any]:
        """The record's Plotly figures. ``choices`` stand for the tab's controls, such as ``block=3``."""
        # By name, since the dashboard builds on the records.
        return list(import_module("lightning_hstats.dashboard.notebook").figures(self, **choices))

    def _repr_html_(self) -> str | None:
        parts = (f.to_html(full_html=False, include_plotlyjs=not i) for i, f in enumerate(self.figures()))
        return "".join(parts) or None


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


@dataclass(frozen=True, kw_only=True, eq=False)
class End(Record):
    """Closes a branch. ``step`` is the last step that ended. A branch that was killed has none."""

    KIND = "end"
    status: str  # "finished", "stopped" (by `stop_on`) or "failed"
    error: str | None = None  # the exception's type name, if it failed
    time: float  # seconds since 1970


@dataclass(frozen=True, kw_only=True, eq=False)
class Scalars(Record):
    """Plain values by tag: the monitoring cost, and what a user's own monitor reports."""

    KIND = "scalars"
    values: dict[str, float]

    def scalars(self) -> dict[str, float]:
        return dict(self.values)


def shown_layers(layers: int, most: int) -> list[int]:
    """At most ``most`` evenly spread layers with the first and the last, so that a deep model stays readable.

    >>> shown_layers(80, 5)
    [0, 20, 40, 59, 79]
    """
    if layers <= most:
        return list(range(layers))
    return [round(i * (layers - 1) / (most - 1)) for i in range(most)]
