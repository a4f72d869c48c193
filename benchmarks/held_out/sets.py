"""The runs of each set by name. A run is a function `run_NAME`, and is given its log folder."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from transformers import set_seed

from benchmarks.held_out.first import architectures as first_architectures
from benchmarks.held_out.first import libraries as first_libraries
from benchmarks.held_out.first import training as first_training
from benchmarks.held_out.second import architectures as second_architectures
from benchmarks.held_out.second import libraries as second_libraries
from benchmarks.held_out.second import training as second_training


def seeded(run: Callable[[str], None], folder: str) -> None:
    set_seed(0)
    run(folder)


def collect(*modules: ModuleType) -> dict[str, Callable[[str], None]]:
    return {
        name.removeprefix("run_"): partial(seeded, run)
        for module in modules
        for name, run in vars(module).items()
        if name.startswith("run_")
    }


SETS: dict[str, dict[str, Callable[[str], None]]] = {
    "first": collect(first_architectures, first_training, first_libraries),
    "second": collect(second_architectures, second_training, second_libraries),
}
