"""Every private API of torch that the package uses, so that a new torch version has one file to break."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

MEMBER_TABLES = ("_modules", "_parameters", "_buffers")  #: the dicts in which a module keeps its members
MASK_TO_BLOCKS = "_convert_mask_to_block_mask"
_HOOK_TABLES = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_LIBRARIES = ("torch", "lightning", "lightning_fabric", "accelerate", "lightning_hstats")
_MOST_FRAMES = 4
_NO_CONTEXT = nullcontext()
_PURE: dict[int, Any] = {}  # the operators that are known to have no side effect, by id
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def registered_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return a module's children by name. Unlike `named_children`, one that is registered twice is listed twice."""
    return {name: child for name, child in module._modules.items() if child is not None}


def modules_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """Return each module of some trees once, outermost first. `Module.modules` takes several times as long."""
    found = {id(root): root for root in roots}
    modules = list(found.values())
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                modules.append(child)
    return modules


def is_wrapper_name(name: str) -> bool:
    """Whether a compile, checkpoint or FSDP wrapper keeps its module under this name."""
    return name in _WRAPPED


def wrapped_child(module: nn.Module) -> nn.Module | None:
    """Return the module inside such a wrapper."""
    for name in _WRAPPED:
        if name in module._modules:
            return module._modules[name]
    return None


def is_flat_parameter(name: str) -> bool:
    """Whether FSDP1 keeps all of a unit's parameters in one under this name."""
    return name == "_flat_param"


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's own parameters."""
    return module._parameters


def hide_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Leave some forward hooks out of a module's copies, pickles and TorchScript, until `show_hooks`.

    The tables are patched in place, since the handles of the user's own hooks refer to them. Calls read a table with
    `items`, and only TorchScript with `values`.
    """
    for name in _HOOK_TABLES:
        table, hooks = getattr(module, name), getattr(module, name.removesuffix("_with_kwargs"))

        def others(table: Any = table, hooks: Any = hooks) -> dict[int, Any]:
            return {key: value for key, value in table.items() if not is_ours(hooks.get(key))}

        table.values = lambda others=others: others().values()
        table.__reduce_ex__ = lambda _, others=others: (OrderedDict, (), None, None, iter(others().items()))


def show_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Undo `hide_hooks`, unless another callback still has hooks on the module."""
    if not any(is_ours(hook) for _, hook in (*module._forward_hooks.items(), *module._forward_pre_hooks.items())):
        for name in _HOOK_TABLES:
            vars(getattr(module, name)).clear()


def has_paired_hooks(module: nn.Module) -> bool:
    """Whether a user's hook runs before the module, and one after it that an exception would skip."""
    skipped = len(module._forward_hooks.values()) - len(module._forward_hooks_always_called)
    return skipped > 0 and len(module._forward_pre_hooks.values()) > 0


def has_compiled_graphs() -> bool:
    """Whether `torch.compile` has run in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


def is_in_autograd_function() -> bool:
    """Whether the ``forward`` of a custom autograd function is running. Unlike `no_grad`, it stops forward mode too."""
    return not torch._C._is_fwd_grad_enabled()


def is_in_context_parallel() -> bool:
    """Whether torch's `context_parallel` is open, which puts a function of its own in the place of attention."""
    return "context_parallel" in torch.nn.functional.scaled_dot_product_attention.__module__


def in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    return bool(torch._C._current_graph_task_id() != -1)


is_tracing = torch._C._is_tracing  #: for TorchScript
set_grad_enabled = torch._C._set_grad_enabled  #: several times quicker than the public context managers


def has_dispatch_modes() -> bool:
    """Whether any dispatch mode is active on this thread."""
    return torch._C._len_torch_dispatch_stack() > 0


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operators from the active dispatch modes."""
    return _disable_current_modes() if has_dispatch_modes() else _NO_CONTEXT


def written_tensors(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the arguments that an operator's schema says it writes to."""
    for index, name in _written_arguments(operator):
        value = args[index] if index < len(args) else kwargs.get(name)
        yield from (t for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor))


@cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [(index, each.name) for index, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


class SideEffectMode(TorchDispatchMode):
    """Calls `before_operator` for each operator that may write to an argument, or draw random numbers."""

    supports_higher_order_operators = True

    def before_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would add a slow wrapper to each call. The mark below does the same for free

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if id(operator) in _PURE:  # an operator's own hash is slow
            return operator._op(*args, **kwargs) if kwargs else operator._op(*args)
        is_own = getattr(operator, "namespace", "") == "aten" and torch.Tag.nondeterministic_seeded not in operator.tags
        if is_own and not _written_arguments(operator):
            _PURE[id(operator)] = operator
        else:
            self.before_operator(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


eval_frame.set_code_exec_strategy(
    SideEffectMode.__torch_dispatch__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)


def devices_drawn_from(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.device]:
    """Return the devices whose default generator an operator may use. Only torch's own operators say if they do."""
    is_own = getattr(operator, "namespace", "") == "aten"
    if is_own and torch.Tag.nondeterministic_seeded not in operator.tags:
        return []
    devices = [each.device for each in args if isinstance(each, Tensor)]
    if not is_own:
        return devices
    given = _default_arguments(operator) | named_arguments(operator, args, kwargs)
    is_off = given.get("dropout_p") == 0 or given.get("train") is False or given.get("training") is False
    if is_off or given.get("generator") is not None:
        return []
    return [given["device"]] if given.get("device") is not None else devices or [torch.device("cpu")]


@cache
def _default_arguments(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def is_cast(operator: Any) -> bool:
    """Whether it is the operator behind `Tensor.to`."""
    return operator is torch.ops.aten._to_copy.default


def operator_name(operator: Any) -> str:
    """Return a name such as "aten::topk", the same for all of an operator's overloads."""
    return str(operator._schema.name) if hasattr(operator, "_schema") else ""


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a registered operator's call by their names in its schema."""
    schema = getattr(operator, "default", operator)._schema
    return {argument.name: value for argument, value in zip(schema.arguments, args, strict=False)} | kwargs


def eager_flex_attention() -> Any:
    """Return the module whose `math_attention` runs FlexAttention without a compiler, if it has been loaded."""
    return sys.modules.get("torch._higher_order_ops.flex_attention")


def flex_masks() -> Any:
    """Return the module whose `create_block_mask` hands what `create_mask` gives to `MASK_TO_BLOCKS`, if it does."""
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return module if hasattr(module, MASK_TO_BLOCKS) else None


def is_flex_attention(func: Any) -> bool:
    return func is getattr(eager_flex_attention(), "flex_attention", False)


def flex_blocks(block_mask: tuple[Any, ...]) -> tuple[list[tuple[Tensor, Tensor]], int, int]:
    """From the operator's form of a `BlockMask`, return its counts and indices of key blocks, and the blocks' sizes.

    There is one pair for the partly seen blocks, and perhaps one for the wholly seen.
    """
    tables = [(block_mask[place], block_mask[place + 1]) for place in (2, 4) if block_mask[place] is not None]
    return tables, block_mask[-3], block_mask[-2]


def flex_scores(*arguments: Any) -> Tensor:
    """Return FlexAttention's scores, after its `score_mod` and its mask, for the arguments of its operator."""
    scores: Tensor = eager_flex_attention()._math_attention_inner(*arguments)[1]
    return scores


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie at its own address, unlike those of a subclass that wraps another or still awaits them."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.is_nested
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not is_wrapped


def awaited(tensor: Tensor) -> Tensor:
    """Return the plain result of a collective that is still on its way, as a row-parallel layer gives it."""
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor  # type: ignore[attr-defined]


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """Return the tensors inside a DTensor or a quantized one, by their attributes' names; none for a plain tensor."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)}


def rebuilder(tensor: Any) -> Callable[[dict[str, Tensor]], Tensor]:
    """Return a function that makes a tensor like this one around other `inner_tensors`."""
    names, context = tensor.__tensor_flatten__()
    others = {name: value for name in names if not isinstance(value := getattr(tensor, name), Tensor)}
    build, shape, stride = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
    return lambda inner: build(others | inner, context, shape, stride)


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the plain tensors that hold a tensor's values: itself, or the insides of a DTensor or a quantized one."""
    if type(tensor) not in (Tensor, nn.Parameter) and hasattr(tensor, "__tensor_flatten__"):
        return [part for each in inner_tensors(tensor).values() for part in dense_parts(each)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    return [tensor] if torch._C._has_storage(tensor) and not tensor.is_meta and not nn.parameter.is_lazy(tensor) else []


def is_same_view(tensor: Tensor, other: Tensor) -> bool:
    """Whether two dense tensors read the same storage in the same way."""
    if tensor.dtype != other.dtype or tensor.shape != other.shape or tensor.stride() != other.stride():
        return False
    return tensor.storage_offset() == other.storage_offset() and tensor.untyped_storage() is other.untyped_storage()


def version(tensor: Tensor) -> int | None:
    """Return how often a tensor was changed in place. Tensors made in inference mode do not count that."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    """Set that count, which a backward pass compares with the count when the tensor was saved."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def saved_log_probs(node: Any) -> Tensor | None:
    """Return the result that a log-softmax's node keeps, with the vocabulary last.

    None if it was packed away, as by activation checkpointing or offloading: reading it would compute or fetch it.
    """
    if node._raw_saved_result.unpack_hook is not None:
        return None
    values: Tensor = node._saved_result.detach()
    dim = node._saved_dim - 2**64 if node._saved_dim >= 2**63 else node._saved_dim  # it is kept without a sign
    return values if dim in (-1, values.ndim - 1) else values.movedim(dim, -1)


def saved_loss_input(node: Any) -> Tensor | None:
    """Return the log-probabilities that an `nll_loss` node keeps, unless they were packed away."""
    if node._raw_saved_self.unpack_hook is not None:
        return None
    values: Tensor = node._saved_self.detach()
    return values


def norm_of_each(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return the 2-norm of each tensor, in a few launches."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def flattened(tensors: list[Tensor]) -> Tensor:
    """Return the values of dense tensors end to end, without a Python call for each. One tensor may give a view."""
    values: Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return values


def loss_scale(scaler: Any) -> Tensor:
    """Return a `GradScaler`'s scale. Its public getter would wait for the device."""
    scale: Tensor = scaler._scale
    return scale.reshape(())


def is_unscaled(optimizer: Optimizer, scaler: Any) -> bool:
    """Whether a `GradScaler` has already unscaled this optimizer's gradients in this step."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def has_communication_hook(wrapper: Any) -> bool:
    """Whether the user has changed how DDP shares gradients."""
    return bool(wrapper._comm_hooks)


def is_fsdp_root(unit: Any) -> bool:
    """Whether an FSDP2 module is the outermost one."""
    return bool(unit._get_fsdp_state()._is_root)


def leave_function_mode(mode: Any) -> None:
    """Take a function mode off this thread's stack, wherever it stands."""
    stack = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    for each in reversed(stack):
        if each is not mode:
            torch.overrides._push_mode(each)


def users_frames() -> list[FrameType]:
    """Inside a hook, return the nearest frames of the code that has called the module."""
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None and len(frames) < _MOST_FRAMES:
        if str(frame.f_globals.get("__name__", "torch")).partition(".")[0] not in _LIBRARIES:
            frames.append(frame)
        frame = frame.f_back
    return frames


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a frame's variables. Until Python 3.13 a function keeps a copy of them, which must hold no old outputs."""
    kept = frame.f_locals
    found = dict(kept)
    if type(kept) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for name, value in found.items():
            if issubclass(type(value), Tensor) or hasattr(type(value), "logits"):
                del kept[name]
    return found
