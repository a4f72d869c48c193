"""Counting launches and bytes for the code that CUDA tensors take, on CPU tensors.

Triton's kernels run in its interpreter, so TRITON_INTERPRET=1 must be set before Triton is imported. Bytes are those
that leave or reach the device's memory: what one launch reads twice counts once, and nothing is kept between launches.
"""

import math
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view, aten.lift_fresh}
_ROWS = {aten.index_select: 2, aten._embedding_bag: 1, aten._embedding_bag_forward_only: 1}  # where the indices are
_TWO_LAUNCHES = {aten.constant_pad_nd, aten._foreach_norm}
_TENSORS_PER_LAUNCH = 110  # of `cat`, `stack` and the `_foreach` operators


class Counter(TorchDispatchMode):
    """Adds up `launches` and `bytes`."""

    def __init__(self):
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket
        read = [each for each in tree_leaves((args, {**(kwargs or {}), "out": None})) if isinstance(each, torch.Tensor)]
        written = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if operator.is_view or name in _FREE or not (read or written):
            return result
        self.launches += max(1, math.ceil(len(read) / _TENSORS_PER_LAUNCH)) * (1 + (name in _TWO_LAUNCHES))
        if name in _ROWS:
            source, indices = read.pop(0), args[_ROWS[name]]
            self.bytes += len(indices.unique()) * source.nbytes // source.shape[args[1] if _ROWS[name] == 2 else 0]
        elif name in (aten.gather, aten.index, aten.scatter_add_, aten.scatter_):  # a value for each index
            self.bytes += 2 * read[1].numel() * read.pop(0).element_size() if len(read) > 1 else 0
            written = []
        self.bytes += _distinct_bytes(read) + _distinct_bytes(written)
        return result


def _distinct_bytes(tensors):
    by_storage = {}
    for tensor in tensors:
        held = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        storage = tensor.untyped_storage()
        total = by_storage.get(storage.data_ptr(), 0) + held * tensor.element_size()
        by_storage[storage.data_ptr()] = min(total, storage.nbytes())
    return sum(by_storage.values())


@contextmanager
def counting(path, *, kernel_bytes=True):
    """Yield a `Counter`, while CPU tensors take an accelerator's ``path``: "torch" or "triton"."""
    counter = Counter()
    with ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", HSTATS_KERNELS=path))
        stack.enter_context(patch("lightning_hstats.functional.devices.HOST", None))
        stack.enter_context(patch("lightning_hstats.torch_private.outside_dispatch_modes", nullcontext))
        if path == "triton":
            stack.enter_context(_counting_kernels(counter, kernel_bytes))
        yield stack.enter_context(counter)


def _counting_kernels(counter, with_bytes):
    from triton.runtime.interpreter import interpreter_builder as builder

    from lightning_hstats.kernels.triton_path import launch

    def counted(*arguments, **constants):
        touched = {}

        def noting(method):
            def access(pointers, *rest):
                mask = rest[method.__name__ == "create_masked_store"].data
                size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
                touched.setdefault((method.__name__, size), []).append(pointers.data[mask.astype(bool)])
                return method(pointers, *rest)

            return access

        spies = {name: noting(getattr(builder, name)) for name in ("create_masked_load", "create_masked_store")}
        with _disable_current_modes(), patch.multiple(builder, **spies) if with_bytes else nullcontext():
            launch(*arguments, **constants)
        counter.launches += 1
        counter.bytes += sum(size * len(np.unique(np.concatenate(each))) for (_, size), each in touched.items())

    return patch("lightning_hstats.kernels.triton_path.launch", counted)
