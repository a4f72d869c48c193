"""Sorts the names that ``lightning-hstats inspect`` is given into runs: single models, and series of checkpoints."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_hstats.errors import SetupError

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")  # as the Hugging Face Trainer names its folders
_STEP_IN_REVISION = re.compile(r"(?:step|checkpoint)[-_]?(\d+)(?![\dkKmM])")  # "step1000", "stage1-step1000-tokens5B"
_MODEL_FILES = ("config.json", "adapter_config.json")


@dataclass(frozen=True)
class ModelSource:
    """Where one model is: a folder, or a name on the hub with an optional revision."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name}@{self.revision}"


@dataclass
class PlannedRun:
    """The models of one run. A model that is inspected alone has step 0."""

    label: str
    by_step: dict[int, ModelSource] = field(default_factory=dict)
    folder: ModelSource | None = None  # that holds the checkpoints, and perhaps their tokenizer
    left_out: ModelSource | None = None  # a model beside the checkpoints, whose step is not known

    def add(self, step: int, source: ModelSource) -> None:
        if self.by_step.setdefault(step, source) != source:
            raise SetupError(f"{self.by_step[step]} and {source} are both from step {step:,}. Pass `--separate`.")


def plan_runs(names: Sequence[str], *, separate: bool = False) -> list[PlannedRun]:
    """Join the checkpoints of one folder, and the revisions of one name, unless they are to stay ``separate``.

    >>> [(run.label, sorted(run.by_step)) for run in plan_runs(["org/lm@step512", "org/lm@step8", "org/lm@main"])]
    [('lm', [8, 512]), ('lm@main', [0])]
    """
    runs: dict[object, PlannedRun] = {}
    for place, name in enumerate(names):
        path = Path(name).expanduser().absolute()
        source = _source_of(name, path)
        checkpoint = _CHECKPOINT.fullmatch(path.name) if path.is_dir() else None
        revision_step = _STEP_IN_REVISION.search(source.revision or "")
        if separate or not (checkpoint or revision_step or _checkpoints_in(path)):
            label = Path(source.name).resolve().name
            runs[place] = PlannedRun(str(ModelSource(label, source.revision)).replace("/", "-"), {0: source})
        elif revision_step:
            runs.setdefault(source.name, PlannedRun(Path(source.name).name)).add(int(revision_step[1]), source)
        else:
            folder = (path.parent if checkpoint else path).resolve()
            run = runs.setdefault(folder, PlannedRun(folder.name, folder=ModelSource(str(folder))))
            if checkpoint:
                run.add(int(checkpoint[1]), ModelSource(str(folder / path.name)))
            else:
                _add_folder(run, folder)
    return list(runs.values())


def _source_of(name: str, path: Path) -> ModelSource:
    if path.exists():
        return ModelSource(str(Path(name).expanduser()))
    repository, _, revision = name.partition("@")
    if revision and Path(repository).expanduser().is_dir():
        raise SetupError(
            f"{repository} is a local folder, so it has no revision {revision!r}. Only models on the Hub have "
            "revisions."
        )
    return ModelSource(repository, revision or None)


def _checkpoints_in(folder: Path) -> dict[int, Path]:
    named = {path: _CHECKPOINT.fullmatch(path.name) for path in folder.glob("checkpoint-*") if path.is_dir()}
    return {int(match[1]): path for path, match in named.items() if match}


def _add_folder(run: PlannedRun, folder: Path) -> None:
    """Add a Trainer's checkpoints, and the model that it saved beside them if its state says that it is later."""
    checkpoints = _checkpoints_in(folder)
    for step, path in checkpoints.items():
        run.add(step, ModelSource(str(path)))
    if any((folder / name).is_file() for name in _MODEL_FILES):
        final = _final_step(folder)
        if final is None:
            run.left_out = ModelSource(str(folder))
        elif final not in checkpoints:
            run.add(final, ModelSource(str(folder)))


def _final_step(folder: Path) -> int | None:
    try:
        state = json.loads((folder / "trainer_state.json").read_bytes())
        # With `load_best_model_at_end`, the model may be an earlier one.
        return None if state.get("best_model_checkpoint") else int(state["global_step"])
    except (OSError, ValueError, KeyError):
        return None
