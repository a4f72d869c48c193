"""State that a model's own code keeps outside its modules: in globals, closures and class attributes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, ModuleType
from typing import Any

from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.probe.transaction import transaction

_LIBRARIES = ("torch.", "transformers.", "peft.", "lightning.", "pytorch_lightning.")  # they keep none
_PLAIN = (int, float, list, dict)


@contextmanager
def restoring_outside_state(parts: Parts) -> Iterator[None]:
    """Put back what the modules' `forward` methods name directly.

    The probe is tried in eval mode, which does not show what a model does only in training, such as adding a router's
    loss to a global list.
    """
    kinds = {type(module) for module in parts.root.modules() if not type(module).__module__.startswith(_LIBRARIES)}
    values: list[Any] = []
    with ExitStack() as undo:
        for kind in kinds:
            function = kind.forward
            if not isinstance(function, FunctionType):
                continue
            for name in function.__code__.co_names:
                if name in function.__globals__:
                    values.append(function.__globals__[name])
                    undo.callback(function.__globals__.__setitem__, name, values[-1])
                if isinstance(vars(kind).get(name), _PLAIN):
                    values.append(vars(kind)[name])
                    undo.callback(setattr, kind, name, values[-1])
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    values.append(cell.cell_contents)
                    undo.callback(setattr, cell, "cell_contents", values[-1])
        state = [value for value in values if not callable(value) and not isinstance(value, ModuleType)]
        if state:
            undo.enter_context(transaction(state, parts.sharding))
        yield
