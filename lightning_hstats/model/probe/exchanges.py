"""Seeing what a model's own code exchanges with other ranks in a pass.

Such a model needs every rank in every pass. If it also exchanges the states of tokens before it routes any to experts,
then its attention spans the ranks, and each holds only a part of a sequence.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.torch_private import TorchDispatchMode, operator_name

_MOVING = ("gather", "alltoall", "all_to_all", "send", "recv")  # unlike a sum, these bring other ranks' tokens
_ROUTING = ("aten::topk", "aten::argmax", "aten::sort", "aten::bincount")  # a router uses one


class Exchanges(TorchDispatchMode):
    """Watches the operators of a pass."""

    supports_higher_order_operators = True

    def __init__(self, parts: Parts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parts = parts
        self._is_before_routing = False  # in a block
        self.communicates = False
        self.divides_sequences = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Enter this around the model's call."""
        with ExitStack() as stack:
            for block in (self._parts.modules[path] for path in self._parts.blocks):
                stack.enter_context(block.register_forward_pre_hook(self._enter_block))
                stack.enter_context(block.register_forward_hook(self._leave_block, prepend=True))
            with self:
                yield

    def _enter_block(self, *_: Any) -> None:
        self._is_before_routing = True

    def _leave_block(self, *_: Any) -> None:
        self._is_before_routing = False

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = operator_name(operator)
        if name in _ROUTING:
            self._is_before_routing = False
        elif "c10d" in name:
            self.communicates = True
            self.divides_sequences |= self._is_before_routing and self._moves_states(name, args)
        return operator(*args, **kwargs or {})

    def _moves_states(self, name: str, args: Sequence[Any]) -> bool:
        mesh = self._parts.sharding.tensor_mesh
        group = mesh.get_group().group_name if mesh is not None else None
        if not any(word in name for word in _MOVING) or any(isinstance(each, str) and each == group for each in args):
            return False
        # FSDP and ZeRO gather their weights as flat buffers, and not through the functional collectives.
        least_dimensions = 1 if "functional" in name else 2
        return any(each.is_floating_point() and each.ndim >= least_dimensions for each in tensors_in(args).values())
