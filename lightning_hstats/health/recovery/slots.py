"""The places that hold the state of training: weights, buffers, optimizer state and the loss scaler."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery import deepspeed
from lightning_hstats.model.discovery.optimizers import without_trainer
from lightning_hstats.model.discovery.parameters import parameters_of

# These keys of a parameter group belong to the schedule, which goes on. Some optimizers keep state under others.
_SCHEDULED = {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_SCHEDULED |= {"momentum", "max_momentum", "base_momentum", "betas", "weight_decay"}


class Slot(NamedTuple):
    """One place. Its value is a tensor, a plain value, or dicts, lists and tuples of those."""

    read: Callable[[], Any]
    write: Callable[[Any], None]  # is given the tensors that are there, wherever those fit
    waits_for_update: bool = False  # no pass changes it, so it can be copied beside the next ones
    key: tuple[int, str] | None = None  # of a parameter or a buffer: the id of its module, and its name in that


def module_slots(modules: Iterable[nn.Module], but: Collection[int] = ()) -> list[Slot]:
    """List each parameter and buffer once, ``but`` for the tensors with these ids."""
    slots: dict[int, Slot] = {}
    for module in (inner for outer in modules for inner in outer.modules()):
        for name, parameter in module.named_parameters(recurse=False):
            read = partial(getattr, module, name, None)
            write = partial(_keep_parameter, read, f"{type(module).__name__}.{name}")
            slots.setdefault(id(parameter), Slot(read, write, True, (id(module), name)))
        for name, buffer in module.named_buffers(recurse=False):
            sizes = {key: value for key, value in vars(module).items() if type(value) in (int, torch.Size)}
            write = partial(_set_buffer, module, name, sizes)
            slots.setdefault(id(buffer), Slot(partial(getattr, module, name, None), write, False, (id(module), name)))
    return [slot for key, slot in slots.items() if key not in but and not nn.parameter.is_lazy(slot.read())]


def _keep_parameter(read: Callable[[], Any], name: str, value: Tensor) -> None:
    """Optimizers and wrappers refer to a parameter, so it can be filled but not replaced."""
    if value.layout != torch.strided:
        read().copy_(value)
    elif value is not read():
        raise ValueError(f"the parameter {name} has a different shape or dtype than in the snapshot")


def _set_buffer(module: nn.Module, name: str, sizes: dict[str, Any], value: Tensor) -> None:
    """A buffer that has changed its shape is often a cache, whose length the module keeps in an attribute."""
    if value is not getattr(module, name, None):
        setattr(module, name, value)
        vars(module).update(sizes)


def attribute_slot(owner: Any, name: str) -> Slot:
    """Make the slot of a tensor that ``owner`` may create later. Until then it counts as zero."""

    def write(value: Tensor | None) -> None:
        current = getattr(owner, name)
        if value is None and isinstance(current, Tensor):
            current.zero_()

    return Slot(partial(getattr, owner, name), write)


def optimizer_slots(optimizer: Optimizer, modules: Iterable[nn.Module]) -> list[Slot]:
    """List an optimizer's state, and those of its parameters that ``modules`` do not hold."""
    known, slots = {id(parameter) for module in modules for parameter in module.parameters()}, []
    for parameter in parameters_of(optimizer):
        if id(parameter) not in known:
            read = partial(_itself, parameter)
            slots.append(Slot(read, partial(_keep_parameter, read, "outside the model"), True))
    for each in _with_inner(optimizer):
        slots += [Slot(partial(_state, each, key), partial(_set_state, each, key), True) for key in each.state]
        slots.append(Slot(partial(_itself, None), partial(_drop_other_state, each, set(each.state))))
        for index, group in enumerate(each.param_groups):
            for key in [key for key in group if key not in _SCHEDULED]:
                slots.append(Slot(partial(_group_value, each, index, key), partial(_set_in_group, each, index, key)))
    return slots


def scaler_slot(scaler: Any) -> Slot:
    """Reading it waits for the device."""
    return Slot(scaler.state_dict, scaler.load_state_dict)


def awaits_state(optimizer: Optimizer) -> bool:
    """Whether an optimizer that will keep state has none yet."""
    return not any(each.state or isinstance(each, SGD) for each in _with_inner(optimizer))


def restorable(wrapped: Any) -> Optimizer:
    """Return the optimizer inside a trainer's wrappers, or raise `SetupError`."""
    optimizer = without_trainer(wrapped)
    if not isinstance(optimizer, Optimizer) or deepspeed.defines(optimizer):
        raise SetupError(
            f"`recovery` cannot restore a {type(optimizer).__name__}, which manages its own weights and state. Use a "
            "`torch.optim.Optimizer` with DDP or FSDP2, or omit `recovery`."
        )
    return optimizer


def _with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    """An optimizer may leave its work to others, as `ZeroRedundancyOptimizer` and a chain of optimizers do."""
    found = [optimizer]
    for each in found:
        for value in vars(each).values():
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Optimizer) and all(item is not other for other in found):
                    found.append(item)
    yield from {id(each.state): each for each in found if hasattr(each, "state")}.values()


def _itself(value: Any) -> Any:
    return value


# `load_state_dict` replaces an optimizer's containers, so they are looked up each time.


def _state(optimizer: Optimizer, key: Any) -> Any:
    return optimizer.state.get(key)


def _set_state(optimizer: Optimizer, key: Any, value: Any) -> None:
    optimizer.state[key] = value


def _drop_other_state(optimizer: Optimizer, keys: set[Any], _: None) -> None:
    for key in [key for key in optimizer.state if key not in keys]:
        del optimizer.state[key]


def _group_value(optimizer: Optimizer, index: int, key: str) -> Any:
    return optimizer.param_groups[index].get(key)


def _set_in_group(optimizer: Optimizer, index: int, key: str, value: Any) -> None:
    optimizer.param_groups[index][key] = value
