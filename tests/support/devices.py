"""Several devices on one CPU. Tensors stay plain, and an operator that mixes devices raises as it would on GPUs."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves

HOST, FIRST, SECOND = torch.device("cpu"), torch.device("cpu", 1), torch.device("cpu", 2)
_TAKE_HOST_INDICES = ("__getitem__", "__setitem__", "index_put_")
_MAY_MIX = ("copy_", "_foreach_norm", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as")


def home(tensor):
    return getattr(tensor.untyped_storage(), "home", HOST)


def _settle(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().home = device
    return result


def _named(values):
    devices = (home(each) if isinstance(each, Tensor) else each for each in values)
    return next((torch.device(each) for each in devices if isinstance(each, torch.device | str)), None)


class Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is Tensor.backward:  # our own code runs inside it
            with self:
                return redispatch_function(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__":
            if func.__self__ is Tensor.device:
                return home(args[0])
            return _settle(result, home(args[0]))
        if name in ("to", "cpu"):
            target = HOST if name == "cpu" else _named([*args[1:], *kwargs.values()]) or home(args[0])
            return _settle(result.clone() if result is args[0] and target != home(result) else result, target)
        if name == "_foreach_norm":
            return [_settle(norm, home(tensor)) for norm, tensor in zip(result, args[0], strict=True)]
        if name in _MAY_MIX or name in ("__set__", "set_"):
            return result
        if kwargs.get("device") is not None:
            return _settle(result, torch.device(kwargs["device"]))
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name == "numpy" and home(args[0]) != HOST:
            raise TypeError(f"can't convert a tensor on {home(args[0])} to numpy")
        devices = {home(each) for each in tensors if each.ndim or home(each) != HOST}
        if name in _TAKE_HOST_INDICES:
            devices = (devices - {HOST}) | {home(args[0])}
        if len(devices) > 1:
            raise RuntimeError(f"`{name}` expected all tensors to be on the same device, but found {devices}")
        return _settle(result, devices.pop()) if devices else result


def place(module, device):
    _settle([*module.parameters(), *module.buffers()], device)
