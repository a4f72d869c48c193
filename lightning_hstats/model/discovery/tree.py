"""A user's module tree, seen through the wrappers of compilers and strategies."""

from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_hstats.errors import SetupError
from lightning_hstats.lightning_private import FABRIC_CHILD
from lightning_hstats.torch_private import is_wrapper_name, registered_children, wrapped_child


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside all compile, checkpoint and FSDP wrappers."""
    while (inner := wrapped_child(module)) is not None:
        module = inner
    return module


def past_data_parallel(module: nn.Module) -> nn.Module:
    """The module inside Fabric's and DDP's wrappers, whose own forward would add autocast and collectives."""
    inner = unwrapped(module)
    if isinstance(inner, DistributedDataParallel):
        return past_data_parallel(inner.module)
    forward_module = registered_children(inner).get(FABRIC_CHILD)
    return module if forward_module is None else past_data_parallel(forward_module)


def children(module: nn.Module) -> dict[str, nn.Module]:
    """A module's children by name; one that is registered twice is listed twice."""
    return registered_children(unwrapped(module))


def walk(module: nn.Module, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, parents first, as its outermost wrapper and under a path without wrapper names."""
    seen = set() if seen is None else seen
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in children(module).items():
            yield from walk(child, f"{path}.{name}" if path else name, seen)


def within(path: str, ancestor: str) -> bool:
    """Whether ``path`` is ``ancestor`` or below it."""
    return not ancestor or path == ancestor or path.startswith(f"{ancestor}.")


def ancestors(path: str) -> list[str]:
    """The paths above ``path``, nearest first.

    >>> ancestors("model.layers.0")
    ['model.layers', 'model', '']
    """
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in reversed(range(len(names)))]


def resolve(root: nn.Module, path: str, argument: str) -> nn.Module:
    """The module at a dotted path."""
    module, reached = root, "the module"
    for name in filter(None, path.split(".")):
        if is_wrapper_name(name):
            continue
        if name not in children(module):
            found = ", ".join(list(children(module))[:12]) or "no modules"
            raise SetupError(f"`{argument}={path!r}`: {reached} has no `{name}`. It contains: {found}.")
        module, reached = children(module)[name], f"`{name}`"
    return module
