"""Taking the randomness out of an extra pass, and noting the operations by which sound designs couple tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_hstats import torch_private
from lightning_hstats.wrapping import argument

_NARROW = (torch.bfloat16, torch.float16)
_ANGLES, _MOST_ANGLES = 2048, 256  # of a call; calls
_DROPOUT = {"dropout", "dropout1d", "dropout2d"}
_TYPICAL_DRAWS = {"rand": 0.5, "rand_like": 0.5, "uniform_": 0.5, "bernoulli": 1.0, "bernoulli_": 1.0}
_TYPICAL_DRAWS |= {"randn": 0.0, "randn_like": 0.0, "normal_": 0.0, "exponential_": 1.0}
_STEPS = {"sign", "floor", "ceil", "heaviside", "gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"}
_RANKING = {"topk": 2, "kthvalue": 2, "quantile": 2, "sort": 1, "argsort": 1, "argmax": 1}  # with the place of `dim`


class Operations(TorchFunctionMode):
    """Enter it around a pass on ``rows`` times ``time`` tokens.

    Equal seeds do not give equal noise: an expert draws as many numbers as it gets tokens, which moves all later draws.
    """

    def __init__(self, rows: int, time: int) -> None:
        super().__init__()
        self._tokens, self._time = rows * time, time
        self.has_routed = False  #: it has ranked some values, as a router does
        self.drops_out = False  #: it would have used torch's dropout
        self.draws: set[str] = set()  #: the other random functions that it has called
        self._routed_after: int | None = None
        self.normalizes_batch = False
        self.angles: list[tuple[int, Tensor]] = []  #: the last few of each cosine, with the block that comes first
        self.stops_gradients = False  #: by `detach`, or by a step function that has a backward pass of its own
        self.finished_block = -1  #: the caller may keep it up to date
        #: The `finished_block` when tokens first competed for places, as under expert choice or an expert's capacity.
        self.competes_after: int | None = None
        self.quantizes = False  #: it rounds to 8 bits or to integers, perhaps with one scale for all tokens

    def __enter__(self) -> Any:
        self.finished_block, self._routed_after = -1, None
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _DROPOUT and args:
            rate, is_on = argument(args, kwargs, 1, "p"), argument(args, kwargs, 2, "training", kwargs.get("train"))
            self.drops_out |= bool(rate and is_on)
            return args[0]
        if name == "scaled_dot_product_attention" and argument(args, kwargs, 4, "dropout_p"):
            self.drops_out = True
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
            )
        elif name == "multi_head_attention_forward" and kwargs.get("training"):
            kwargs = kwargs | {"training": False}
        result = func(*args, **kwargs)
        if name in _TYPICAL_DRAWS:
            self.draws.add(name)
            return result.fill_(_TYPICAL_DRAWS[name])
        if args and isinstance(args[0], Tensor) and args[0].numel():
            self._note(name, args, kwargs, result)
        return result

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = args[0]
        if given.is_floating_point() and given.dtype.itemsize > 1:
            is_8_bits = isinstance(result, Tensor) and result.dtype.itemsize == 1 and result.dtype != torch.bool
            self.quantizes |= is_8_bits or name.startswith(("round", "fake_quantize"))
        self.normalizes_batch |= name == "batch_norm" and bool(argument(args, kwargs, 5, "training"))
        if name == "cos" and given.ndim > 1 and len(self.angles) < _MOST_ANGLES:
            self.angles.append((self.finished_block + 1, given.detach().flatten()[-_ANGLES:].float().clone()))
        if given.requires_grad:
            is_stepwise = name in _STEPS and torch_private.is_in_autograd_function()
            self.stops_gradients |= is_stepwise or name == "detach"
        competes = False
        if name in _RANKING and given.is_floating_point():
            # A token's choice among experts or keys leaves one result for each token.
            choices = _size_along(given, args, kwargs, _RANKING[name])
            competes = choices > 1 and (given.numel() // choices) % self._tokens != 0
            self.has_routed, self._routed_after = True, self.finished_block
        elif (
            name == "cumsum" and self._routed_after == self.finished_block and given.ndim > 1
        ):  # a queue for each expert
            competes = _size_along(given, args, kwargs, 1) in (self._time, self._tokens)
        if competes and self.competes_after is None:
            self.competes_after = self.finished_block


class InFloat32(Operations):
    """Also widens every 16-bit tensor and type as it is used, so that no weight has to be converted."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("bfloat16", "half"):
            return args[0].float()
        if name in ("__get__", "__set__", "size", "dim", "numel", "stride", "data_ptr", "is_contiguous"):
            return func(*args, **kwargs or {})
        is_in_place = (
            name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        )
        widened = (*args[:1], *map(_widened, args[1:])) if is_in_place else tuple(map(_widened, args))
        named = {key: value if key == "out" else _widened(value) for key, value in (kwargs or {}).items()}
        return super().__torch_function__(func, types, widened, named)


def _widened(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def _size_along(tensor: Tensor, args: Any, kwargs: dict[str, Any], place: int) -> int:
    dim = argument(args, kwargs, place, "dim", -1)
    return tensor.shape[dim] if type(dim) is int and tensor.ndim else tensor.numel()
