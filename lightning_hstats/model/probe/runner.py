"""One extra forward pass through a user's model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.logits import batch_first, logits_in, loss_in
from lightning_hstats.model.discovery.module_kinds import is_scripted
from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.routes import Route, Routes
from lightning_hstats.model.discovery.sharding import TensorParallelLayout, is_distributed
from lightning_hstats.model.discovery.stream import StreamReader, first_states, float_tensors, state_like
from lightning_hstats.model.discovery.tokens import LABEL_NAMES, Tokens
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.isolation import exact_and_eager, isolated, set_modes
from lightning_hstats.model.probe.template import Template
from lightning_hstats.model.probe.transaction import SaveOnce
from lightning_hstats.torch_private import has_paired_hooks, modules_in
from lightning_hstats.transformers_private import UNCAST_FORWARD
from lightning_hstats.wrapping import wrapped_method

Hooks = Sequence[tuple[str, Callable[..., Any]]]  # hooks, each with its module's path


@dataclass(frozen=True)
class States:
    """The residual stream after each block call of one probe pass, at the probe's tokens in row order."""

    values: Tensor  # [layers, tokens, width], in the model's own dtype
    order: tuple[int, ...]  # the block behind each layer


class PassResult(NamedTuple):
    states: States
    logits: Tensor | None
    layout: TensorParallelLayout


@dataclass(frozen=True)
class PassOptions:
    """Shortcuts that a probe pass may take on this model."""

    drop_labels: bool = True
    reshape: bool = True  # the model takes calls with other numbers of rows and tokens
    autocast: torch.dtype | None = None  # only for kernels that take no float32
    #: The other modules run in training mode, which is only safe after the last step. None stands for all modules.
    in_eval_mode: Sequence[nn.Module] | None = None
    without_cache: bool = False  # transformers drops its cache in training alone, if it checkpoints activations


class _EndOfPass(Exception):
    """Leaves a pass before its head. Torch runs ``always_call`` hooks only for an `Exception`."""


@dataclass(frozen=True)
class Runner:
    """Runs probe passes, each as a transaction.

    ``on_any_rank`` says whether a flag is set on any rank that takes part in the passes, and raises if one has left. A
    choice that leads to more or other passes must go through it.
    """

    parts: Parts
    options: Options
    first: FirstPass
    template: Template | None
    pass_options: PassOptions
    on_any_rank: Callable[[bool], bool]
    save_once: SaveOnce = field(default_factory=SaveOnce, compare=False)

    @property
    def device(self) -> torch.device:
        """Where the probe's tokens, states and logits are, also in a model that is spread over several devices."""
        return self.first.tokens.ids.device

    @contextmanager
    def using_model(self, *inputs: Any) -> Iterator[None]:
        """Give the conditions of a probe pass, and afterwards restore the model and ``inputs``."""
        sharding, failed = self.parts.sharding, True
        self.on_any_rank(False)
        sharding.reshard()
        autocast, root = self.pass_options.autocast, self.parts.root
        isolation = isolated([root], sharding, self.device, *inputs, save_once=self.save_once)
        with exact_and_eager(self.device, autocast), isolation:
            if self.pass_options.in_eval_mode is not None:
                set_modes(root, self.pass_options.in_eval_mode)
            for attributes in map(vars, modules_in([root])):
                if UNCAST_FORWARD in attributes:  # Accelerate has put autocast around the forward itself
                    attributes["forward"] = attributes[UNCAST_FORWARD]
            try:
                yield
                failed = False
            finally:
                sharding.reshard(failed=failed)

    def run(
        self,
        batch: ProbeBatch,
        hooks: Hooks = (),
        *,
        logits: bool,
        around: AbstractContextManager[Any] | None = None,
        pre_hooks: Hooks = (),
        routes: list[Route] | None = None,
    ) -> Tensor | None:
        """Run one pass with hooks, and with ``around`` entered for the call. Returns the logits if asked.

        A forward hook with a parameter named ``kwargs`` is given the keyword arguments too.

        Args:
            routes: With ``logits``, it gets the route of each of the head's outputs.
        """
        parts, head_outputs, blocks_ran, ended = self.parts, [], list[bool](), list[bool]()

        def before_head(*_: Any) -> None:
            if blocks_ran:
                ended.append(True)
                raise _EndOfPass  # the head's output is the largest tensor of a pass

        follows_head = routes is not None or not self.first.losses.returns_logits
        follower, routes = Routes(), [] if routes is None else routes

        def after_head(_module: nn.Module, _args: Any, output: Any) -> None:
            follower.close()
            head_outputs.append(output.clone() if self.first.losses.overwritten else output.detach())
            if follows_head:
                routes.append(follower.follow(output))

        may_end_early = self._may_end_at_head()
        head = parts.modules[parts.head] if parts.head and not is_scripted(parts.modules[parts.head]) else None
        with self.using_model(tensors_in(batch.tokens), batch.arguments), ExitStack() as stack:
            for path, hook in hooks:
                with_kwargs = "kwargs" in signature(hook).parameters
                stack.enter_context(parts.modules[path].register_forward_hook(hook, with_kwargs=with_kwargs))
            for path, pre_hook in pre_hooks:
                stack.enter_context(parts.modules[path].register_forward_pre_hook(pre_hook))
            if head is not None and logits:
                stack.enter_context(head.register_forward_hook(after_head))
            elif head is not None and may_end_early:
                last = parts.modules[parts.blocks[self.first.order[-1]]]
                stack.enter_context(last.register_forward_hook(lambda *_: blocks_ran.append(True)))
                stack.enter_context(head.register_forward_pre_hook(before_head))
                plan = self.first.losses
                if plan.relies_on_head and not plan.head_calls and self.hookable_norm:  # a fused loss comes next
                    stack.enter_context(parts.modules[self.hookable_norm].register_forward_hook(before_head))
            output = None
            try:
                with around or nullcontext(), self._as_in_training(batch), follower:
                    output = self._call(batch)
            except Exception:  # the model may have turned `_EndOfPass` into an error of its own
                if not ended:
                    raise
            if not logits:
                return None
            is_overwritten = self.first.losses.overwritten and (
                batch.replays_whole_call or not self.pass_options.drop_labels
            )
            if routes and loss_in(output) is None:
                routes[-1].end_at_output()
            returned = logits_in(output, parts.logit_widths)
            chunks = head_outputs if is_overwritten else returned or _changed_logits(routes) or head_outputs
            chunks = [parts.sharding.whole(chunk, -1, parts.vocab_size or 0) for chunk in chunks]
            return _joined([chunk.to(self.device) for chunk in chunks], len(batch.tokens.ids))

    @property
    def hookable_norm(self) -> str | None:
        """The final norm, unless it is scripted."""
        norm = self.first.final_norm
        return None if norm is None or is_scripted(self.parts.modules[norm]) else norm

    def _may_end_at_head(self) -> bool:
        """Not if the model calls its head between loops, or if a sharding or a hook has work left after the head."""
        parts = self.parts
        if parts.sharding.passes_are_collective or len(set(self.first.order)) != len(self.first.order):
            return False
        return not any(
            has_paired_hooks(parts.modules[path]) for path in (*parts.callers, parts.head) if path is not None
        )

    @contextmanager
    def _as_in_training(self, batch: ProbeBatch) -> Iterator[None]:
        """Pass the arguments whose default follows the mode, to each module above the blocks that takes them."""
        keywords = {"use_cache": False} if self.pass_options.without_cache else {}
        has_labels = any(batch.arguments.get(name) is not None for name in LABEL_NAMES)
        if batch.replays_whole_call and has_labels and self.first.losses.relies_on_head:
            keywords["skip_logits"] = True  # in eval mode, Liger's fused loss would make all logits
        with ExitStack() as stack:
            for module in (unwrapped(self.parts.modules[path]) for path in self.parts.callers if keywords):
                names = list(signature(module.forward).parameters)
                stack.enter_context(wrapped_method(module, "forward", partial(_call_with, keywords, names)))
            yield

    def logits_by_token(self, logits: Tensor | None, batch: ProbeBatch) -> Tensor | None:
        """Return a pass's logits as ``[batch, time, vocabulary]``, or None if it made them for only some tokens."""
        time_first = self.template is not None and self.template.time_first and self.options.forward_fn is None
        chunks, shape = [] if logits is None else [logits], batch.tokens.ids.shape
        chunks = batch_first(chunks, *shape, time_first=time_first, offset=self.first.shape.offset)
        return chunks[0] if chunks and chunks[0].shape[:2] == shape else None

    def _call(self, batch: ProbeBatch) -> Any:
        layout, forward_fn = batch.tokens, self.options.forward_fn
        if forward_fn is not None:
            mask = self.first.tokens.token_mask if batch.replays_whole_call else layout.token_mask
            tokens = Tokens(layout.ids, mask, layout.position.clamp_min(0), layout.targets)
            return self._gathered(lambda: forward_fn(unwrapped(self.parts.root), tokens))
        assert self.template is not None
        if batch.replays_whole_call:
            call = replace(self.template.call, arguments=batch.arguments)
        else:
            call = self.template.filled(layout, batch.arguments, labels=not self.pass_options.drop_labels).copied()
        return call.run() if call.forward.module is self.parts.root else self._gathered(call.run)

    def _gathered(self, work: Callable[[], Any]) -> Any:
        """The first FSDP gathers the outer parameters in the root's forward, so let ``work`` stand in for that."""
        root, wrappers = self.parts.root, self.parts.sharding.wrappers
        if not wrappers or root is not wrappers[0]:
            return work()
        inner = unwrapped(root)
        own = vars(inner).get("forward")

        def forward(_: Tensor) -> Any:
            vars(inner).pop("forward")
            vars(inner).update({"forward": own} if own else {})
            return work()

        vars(inner)["forward"] = forward  # the transaction takes it back after an exception
        return root(torch.zeros(1, device=self.device))

    def states(
        self,
        batch: ProbeBatch,
        hooks: Hooks = (),
        *,
        logits: bool = False,
        around: AbstractContextManager[Any] | None = None,
        pre_hooks: Hooks = (),
        routes: list[Route] | None = None,
    ) -> PassResult:
        """Run one pass, and keep the residual stream at the batch's tokens."""
        parts, (rows, time) = self.parts, batch.tokens.ids.shape
        reader, values, order, layouts = StreamReader(self.first.stream), [], [], []
        places = batch.tokens.token_mask.nonzero(as_tuple=True)  # indexing by the mask would wait in every block

        def keep(found: list[tuple[int, Tensor]]) -> None:
            for block, states in found:
                if (shape := self.first.shape.fitted(states.shape, rows, time, parts.sharding)) is None:
                    continue  # pooled states belong to no one token
                layouts.append(self._layout(states, time))
                values.append(shape.by_token(states, rows, time, parts.sharding).to(self.device)[places])
                order.append(block)

        def after(block: int) -> Callable[..., None]:
            def hook(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
                taken = first_states(args, kwargs)
                keep(reader.at_block(block, taken, state_like(float_tensors(output), taken)))

            return hook

        def before_norm(_module: nn.Module, args: Any) -> None:
            keep([found for taken in float_tensors(args)[:1] for found in reader.at_input(taken)])

        takers = [*parts.norms, *filter(None, [parts.head])] if self.first.stream.kind == "next input" else []
        keeping = [(path, after(block)) for block, path in enumerate(parts.blocks)]
        pre_hooks = [*pre_hooks, *((path, before_norm) for path in takers)]
        returned = self.run(batch, [*hooks, *keeping], logits=logits, around=around, pre_hooks=pre_hooks, routes=routes)
        if not values:
            raise SetupError(
                "The probe pass ran none of the blocks. Pass a `forward_fn` that calls the monitored model."
            )
        return PassResult(States(torch.stack(values), tuple(order)), returned, layouts[-1])

    def _layout(self, states: Tensor, time: int) -> TensorParallelLayout:
        sharding = self.parts.sharding
        if is_distributed(states):
            chunks = sharding.tensor_ranks if states.placements[0].is_shard() else 1
            return TensorParallelLayout(states.device_mesh, states.placements, chunks)
        split = states.ndim == 3 and sharding.is_chunk(states.shape[1], time)
        return (
            TensorParallelLayout(sharding.tensor_mesh, None, sharding.tensor_ranks) if split else TensorParallelLayout()
        )


def _call_with(
    keywords: dict[str, Any], names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``forward``, whose parameters are ``names``, with those ``keywords`` that it takes."""
    taken = {name: value for name, value in keywords.items() if name in names[len(args) :]}
    return forward(*args, **kwargs | taken)


def _changed_logits(routes: list[Route]) -> list[Tensor]:
    """Return what a model that returns no logits has made of its head's outputs, if it has changed them."""
    found = (route.logits() for route in routes if route.is_changed)
    return [logits for logits in found if logits is not None]


def _joined(chunks: list[Tensor], rows: int) -> Tensor | None:
    """Put together logits that were made for some positions at a time, or else for some rows or flattened tokens."""
    if len(chunks) < 2:
        return next(iter(chunks), None)
    is_along_time = all(chunk.ndim == 3 and len(chunk) == rows for chunk in chunks)
    return torch.cat(chunks, dim=1 if is_along_time else 0)
