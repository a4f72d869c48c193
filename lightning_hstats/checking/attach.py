"""Attaching the monitors to a script. Nothing is loaded until it trains, so its launchers and workers stay light."""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from typing import Any

from lightning_hstats.trial_folder import TrialFolder


def attach() -> None:
    if (folder := TrialFolder.of_this_process()) is None:
        return
    script = _Script(folder)
    wrappers: dict[str, tuple[str | None, str, Callable[..., Any]]] = {
        "torch.optim.optimizer": ("Optimizer", "__init__", script.make_optimizer),
        "lightning.pytorch.trainer.trainer": ("Trainer", "fit", script.fit),
        "pytorch_lightning.trainer.trainer": ("Trainer", "fit", script.fit),
        "transformers.trainer": ("Trainer", "train", script.train),
        "wandb": (None, "init", _without_a_run),
    }
    sys.meta_path.insert(0, _WrapOnImport(wrappers))
    atexit.register(script.note_error)


class _Script:
    def __init__(self, folder: TrialFolder) -> None:
        self._folder = folder
        self._finder: Any = None
        self._has_trainer = False

    def make_optimizer(self, init: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        if self._has_trainer:
            return
        if self._finder is None:
            with self._importing():
                from lightning_hstats.checking.plain_loop import ModelFinder
            self._finder = ModelFinder(self._folder)
        self._finder.optimizers.add(optimizer)

    def fit(self, fit: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._importing():
            from lightning_hstats.callback import HStats
        self._leave_to_trainer()
        if not any(isinstance(callback, HStats) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, HStats(log_dir=self._folder.logs))
        return fit(trainer, *args, **kwargs)

    def train(self, train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._importing():
            from lightning_hstats.huggingface import HStatsCallback
        self._leave_to_trainer()
        if not any(isinstance(callback, HStatsCallback) for callback in trainer.callback_handler.callbacks):
            trainer.callback_handler.callbacks.insert(1, HStatsCallback(log_dir=self._folder.logs))
        return train(trainer, *args, **kwargs)

    def note_error(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self._folder.write("raised", error=f"{type(error).__name__}: {error!s:.300}")

    def _leave_to_trainer(self) -> None:
        self._has_trainer = True
        if self._finder is not None:
            self._finder.close()

    @contextmanager
    def _importing(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            self._folder.give_up(
                f"lightning-hstats cannot be imported by {sys.executable}: {error}. Install it in that environment."
            )


def _without_a_run(init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An argument would override `WANDB_MODE`."""
    return init(*args, **kwargs | {"mode": "disabled"})


class _WrapOnImport:
    """Wraps a function, or a class's method, as soon as its module has been imported."""

    def __init__(self, wrappers: dict[str, tuple[str | None, str, Callable[..., Any]]]) -> None:
        self._wrappers = wrappers

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._wrappers:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:  # a folder of W&B's logs would be a package without one
            _wrap(spec.loader, "exec_module", self._load)
        return spec

    def _load(self, load: Callable[[Any], None], module: Any) -> None:
        load(module)
        if module.__name__ in self._wrappers:
            kind, function, around = self._wrappers[module.__name__]
            _wrap(getattr(module, kind) if kind else module, function, around)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """For good, and with a plain function, since `LightningCLI` reads its arguments from the methods of a Trainer."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
