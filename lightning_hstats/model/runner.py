"""Extra forward passes through a user's model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.calls import Template
from lightning_hstats.model.isolation import isolated
from lightning_hstats.model.nested import describe
from lightning_hstats.model.options import Options
from lightning_hstats.model.parts import Parts
from lightning_hstats.model.probe_batch import ProbeBatch
from lightning_hstats.model.seen import States
from lightning_hstats.model.sharding import Sharding, Spread, is_distributed
from lightning_hstats.model.taps import block_states, logits_in
from lightning_hstats.model.tokens import Tokens
from lightning_hstats.model.tree import unwrapped

Hook = Callable[[nn.Module, Any, Any], Any]


@dataclass(frozen=True)
class Manner:
    """How much a model lets a probe pass differ from a training pass."""

    lean: bool = True  # no labels, and the head on one place only when its logits are not needed
    any_length: bool = True
    autocast: torch.dtype | None = None  # only for kernels that take no float32


@dataclass
class Runner:
    parts: Parts
    options: Options
    sharding: Sharding
    template: Template | None
    time_first: bool
    device: torch.device
    widths: tuple[int, ...]
    manner: Manner = Manner()
    spread: Spread = Spread()  # noqa: RUF009

    def alone(self) -> Any:
        """The context of every use of the model's modules."""
        return isolated(self.parts.root, self.device, self.manner.autocast)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """The context of whole forward passes."""
        failed = True
        try:
            with self.alone():
                yield
            failed = False
        finally:
            self.sharding.settle(failed=failed)

    def run(self, batch: ProbeBatch, hooks: Sequence[tuple[str, Hook]] = (), *, logits: bool) -> Tensor | None:
        """One pass, with forward hooks on the modules at some paths. Returns ``[batch, time, words]`` if asked."""
        heard: list[Tensor] = []
        head = self.parts.modules[self.parts.head] if self.parts.head else None
        with ExitStack() as stack, self.passing():
            for path, hook in hooks:
                stack.enter_context(self.parts.modules[path].register_forward_hook(hook))
            if head is not None and logits:
                stack.enter_context(head.register_forward_hook(lambda _m, _a, output: heard.append(output)))
            elif head is not None and self.manner.lean and self.options.forward_fn is None:
                stack.enter_context(head.register_forward_pre_hook(_one_place))
            output = self._call(batch)
            chunks = (logits_in(output, self.widths) or heard) if logits else []
            chunks = [self.sharding.whole(chunk, -1, self.parts.words or 0) for chunk in chunks]
            return torch.cat(chunks, dim=1) if len(chunks) > 1 else next(iter(chunks), None)

    def _call(self, batch: ProbeBatch) -> Any:
        layout = batch.layout
        if self.options.forward_fn is not None:
            tokens = Tokens(layout.ids, layout.real, layout.position.clamp_min(0), layout.targets)
            return self._gathered(lambda: self.options.forward_fn(unwrapped(self.parts.root), tokens))  # type: ignore[misc]
        if self.template is None:
            raise SetupError(
                "The training step calls no module with the ids, so there is no call to repeat. "
                "Pass `forward_fn=lambda module, tokens: ...`, returning the logits for `tokens.ids`."
            )
        call = self.template.filled(layout, batch.arguments, labels=not self.manner.lean)
        return call.run() if call.forward.module is self.parts.root else self._gathered(call.run)

    def _gathered(self, work: Callable[[], Any]) -> Any:
        """The first FSDP gathers the outer parameters in the root's forward, so let ``work`` stand in for that."""
        root = self.parts.root
        if not self.sharding.wrappers or root is not self.sharding.wrappers[0]:
            return work()
        inner = unwrapped(root)
        own = vars(inner).get("forward")

        def restore() -> None:
            vars(inner).pop("forward", None)
            vars(inner).update({"forward": own} if own else {})

        def forward(_: Tensor) -> Any:
            restore()
            return work()

        vars(inner)["forward"] = forward
        try:
            return root(torch.zeros(1, device=self.device))
        finally:
            restore()

    def states(self, batch: ProbeBatch, hooks: Sequence[tuple[str, Hook]] = (), *, logits: bool = False) -> Any:
        """The `States` of a batch, and its logits if asked."""
        rows, time = batch.layout.ids.shape
        outputs, order = [], []

        def keep(site: int) -> Hook:
            def hook(_module: nn.Module, _args: Any, output: Any) -> None:
                states = block_states(output)
                if states is None or not states.is_floating_point():
                    raise SetupError(f"`{self.parts.blocks[site]}` returns {describe(output)}. Pass `blocks=`.")
                self.spread = self._spread(states, time)
                states = states if states.ndim == 3 else states.unflatten(0, (rows, time))
                states = self.sharding.whole(states.transpose(0, 1) if self.time_first else states, 1, time)
                outputs.append(states[batch.layout.real])
                order.append(site)

            return hook

        keeping = [(path, keep(site)) for site, path in enumerate(self.parts.blocks)]
        returned = self.run(batch, [*hooks, *keeping], logits=logits)
        if not outputs:
            raise SetupError("The probe pass ran none of the blocks. Pass a `forward_fn` that calls the watched model.")
        return States(torch.stack(outputs), tuple(order)), returned

    def _spread(self, states: Tensor, time: int) -> Spread:
        ranks = self.sharding.tensor_ranks
        if is_distributed(states):
            return Spread(states.device_mesh, states.placements, ranks if states.placements[0].is_shard() else 1)
        split = states.ndim == 3 and self.sharding.is_chunk(states.shape[1], time)
        return Spread(self.sharding.tensor_mesh, None, ranks) if split else Spread()


def _one_place(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A head's output is the largest tensor of a pass, and most probe passes have no use for it."""
    if args and isinstance(args[0], Tensor) and args[0].ndim == 3 and not is_distributed(args[0]):
        return (args[0][:, :1], *args[1:])
    return None
