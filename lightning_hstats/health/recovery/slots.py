"""The places that hold the state of training: weights, buffers, optimizer state and the loss scaler."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.parameters import parameters_of

# These keys of a parameter group belong to the schedule, which goes on. Some optimizers keep state under others.
_SCHEDULED = {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}
_SCHEDULED |= {"momentum", "max_momentum", "base_momentum", "betas", "weight_decay"}


class Slot(NamedTuple):
    """One place. Its value is a tensor, a plain value, or dicts, lists and tuples of those."""

    read: Callable[[], Any]
    write: Callable[[Any], None] | None  # None where tensors can only be filled, and not replaced
    waits_for_update: bool = False  # no pass changes it, so it can be copied beside the next ones


def module_slots(modules: Iterable[nn.Module], but: Collection[int] = ()) -> list[Slot]:
    """List each parameter and buffer once, ``but`` for the tensors with these ids."""
    slots: dict[int, Slot] = {}
    for module in (inner for outer in modules for inner in outer.modules()):
        parameters = dict(module.named_parameters(recurse=False))
        for name, tensor in (*parameters.items(), *module.named_buffers(recurse=False)):
            # A buffer that has changed its shape is a cache, and the module remembers its size elsewhere.
            slots.setdefault(id(tensor), Slot(partial(getattr, module, name, None), None, name in parameters))
    return [slot for key, slot in slots.items() if key not in but and not nn.parameter.is_lazy(slot.read())]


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
            slots.append(Slot(partial(_itself, parameter), None, True))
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


def plain_optimizer(optimizer: Any) -> Optimizer:
    """Return the optimizer inside the wrappers of Lightning, Fabric and Accelerate, or raise `SetupError`."""
    while _package(optimizer) in ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate"):
        if not hasattr(optimizer, "optimizer"):
            break
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer) or _package(optimizer) == "deepspeed":
        raise SetupError(
            f"`recovery` cannot restore a {type(optimizer).__name__}, which keeps weights and state of its own. "
            "Use a `torch.optim.Optimizer` with DDP or FSDP2, or leave `recovery` out."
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


def _package(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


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
