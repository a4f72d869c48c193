"""What a model does after its last block, applied to any states."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.logit_scale import LogitScale, possible_scales
from lightning_hstats.model.discovery.module_kinds import is_scripted
from lightning_hstats.model.discovery.nested import tensors_in, with_tensors
from lightning_hstats.model.discovery.routes import Route, Routes
from lightning_hstats.model.discovery.sharding import TensorParallelLayout, local_part
from lightning_hstats.model.discovery.stream import first_states, float_tensors, state_like
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.isolation import call_on_its_device
from lightning_hstats.model.probe.runner import Hooks, Runner, States

T = TypeVar("T")
ToLogits = Callable[[Tensor], Tensor]  # [rows, width] to [rows, vocabulary]
Method = Literal["function", "modules", "one token", "same shape"]

READOUT_FN = "`readout_fn=lambda module, states: ...`, which returns the logits for the last block's hidden states"


@dataclass(frozen=True)
class Readout:
    """Turns states into the logits that the model would make of them, by one of four methods.

    "function" calls the user's `readout_fn`, and "modules" the final norm and the head. The other two put the states
    in place of the last block's, and let the model finish, which includes any scaling or soft-cap: in a pass on "one
    token", or in one of the "same shape".
    """

    runner: Runner
    batch: ProbeBatch  # the probe's, which the model has accepted
    order: tuple[int, ...]  # the blocks that ran on it
    layout: TensorParallelLayout
    vocab_size: int
    method: Method | None = None
    problem: str | None = None  # why there is no method
    scale: LogitScale = field(default_factory=LogitScale)  # under "modules"
    is_verified: bool = True  # against the model's logits, or its log-probability of each target
    gap: float | None = None  # how far the logits of `readout_fn` are from the model's, if they are not the same

    def read(self, work: Callable[[ToLogits], T]) -> T:
        """Run ``work`` with a function from states to logits."""
        if self.method is None:
            raise SetupError(f"{self.problem}.")
        if self.method == "function":
            return self._with_weights(lambda: work(self._through_function))
        if self.method == "modules":
            return self._with_weights(lambda: work(lambda states: self._through_modules(states, head=True)))
        with self.runner.save_once.enclosing():
            return work(self._through_model)

    def normalised(self, states: Tensor) -> Tensor:
        """Return ``[..., width]`` states after the final norm, if there is one."""
        if self.runner.first.final_norm is None:
            return states
        return self._with_weights(lambda: self._through_modules(states.flatten(0, -2), head=False)).view(states.shape)

    def _through_function(self, states: Tensor) -> Tensor:
        parts = self.runner.parts
        logits = parts.sharding.whole(parts.read_out(self.layout.distribute(states)), -1, self.vocab_size)
        return logits.flatten(0, 1)[: len(states)].to(states.device)

    def _through_modules(self, states: Tensor, *, head: bool) -> Tensor:
        parts, values = self.runner.parts, self.layout.distribute(states.clone())  # a norm may work in place
        if (final_norm := self.runner.first.final_norm) is not None:
            values = float_tensors(call_on_its_device(parts.modules[final_norm], values, parts.sharding))[0]
        if not head:
            return parts.sharding.whole(values, 1, self.layout.chunks).flatten(0, 1)[: len(states)].to(states.device)
        if parts.head is None:
            raise SetupError("no head module")
        logits = call_on_its_device(parts.modules[parts.head], values, parts.sharding)
        logits = parts.sharding.whole(logits, -1, self.vocab_size)
        return self.scale.apply(logits.flatten(0, 1)[: len(states)]).to(states.device)

    def _with_weights(self, work: Callable[[], T]) -> T:
        """A sharded model has the weights of its final norm and head only during a forward pass."""
        if not self.runner.parts.sharding.gathers_parameters:
            with self.runner.using_model():
                return work()
        results: list[T] = []

        def hook(*_: Any) -> None:
            if not results:
                results.append(work())

        self.runner.run(self._smallest(), [(self.runner.parts.blocks[self.order[-1]], hook)], logits=False)
        return results[0]

    def _smallest(self) -> ProbeBatch:
        if not self.runner.pass_options.reshape:
            return self.batch
        return ProbeBatch.of_ids(self.batch.tokens.ids[-1:, -1:].expand(1, self.layout.chunks).contiguous())

    def _through_model(self, states: Tensor) -> Tensor:
        runner, first = self.runner, self.runner.first
        if self.method == "same shape" and len(states) > (room := self.batch.tokens.ids.numel()):
            return torch.cat([self._through_model(part) for part in states.split(room)])
        batch = self._smallest() if self.method == "one token" else self.batch
        calls_left = self.order.count(self.order[-1])

        def in_place_of(own: Tensor) -> Tensor:
            if self.method == "one token":
                return first.shape.as_model_has(self.layout.distribute(states.to(own.device, copy=True)), own)
            result, (rows, time) = own.clone(), batch.tokens.ids.shape
            by_token = first.shape.by_token(result, rows, time, runner.parts.sharding)
            places = torch.arange(len(states), device=own.device)
            by_token[places // time, places % time] = states.to(own.device)
            return first.shape.as_model_has(by_token, own) if first.shape.offset is None else result

        def after_block(_module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            nonlocal calls_left
            calls_left -= 1
            if calls_left or first.stream.kind == "next input":
                return None
            outputs = state_like(float_tensors(output), first_states(args, kwargs))
            new = in_place_of(outputs[first.stream.index])
            exchanged = {id(each): torch.zeros_like(new) for each in outputs if first.stream.kind == "sum"}
            exchanged[id(outputs[first.stream.index])] = new
            return with_tensors(output, lambda _, tensor: exchanged.get(id(tensor), tensor))

        def before_norm(_module: nn.Module, args: Any) -> Any:
            return None if calls_left else (in_place_of(args[0]), *args[1:])

        taker = (first.final_norm or runner.parts.head) if first.stream.kind == "next input" else None
        hooks = [(runner.parts.blocks[self.order[-1]], after_block)]
        logits = runner.run(batch, hooks, logits=True, pre_hooks=[(taker, before_norm)] if taker else [])
        logits = logits if self.method == "one token" else runner.logits_by_token(logits, batch)
        if logits is None:
            raise ValueError("the model computes logits for only some tokens")
        return logits.flatten(0, -2)[: len(states)]


def find_readout(runner: Runner, batch: ProbeBatch, sample: ProbeBatch) -> Readout:
    """Return the cheapest readout that gives the model's own logits on ``sample``, a part of the probe's ``batch``."""
    parts, plan, seen, routes = runner.parts, runner.first.losses, _AroundHead(), list[Route]()
    if sample.replays_whole_call and (readout := _without_logits(runner, batch)) is not None:
        return readout
    hooks = seen.hooks(runner.hookable_norm, parts.head) if sample.replays_whole_call else []
    before_head = _BeforeHead(runner)
    states, logits, layout = runner.states(
        sample,
        [*hooks, *before_head.hooks],
        logits=True,
        around=before_head.routes,
        pre_hooks=before_head.pre_hooks,
        routes=routes,
    )
    readout = Readout(
        runner, batch, states.order, layout, (parts.vocab_size or 0) if logits is None else logits.shape[-1]
    )
    by_token = runner.logits_by_token(logits, sample)
    if parts.readout_fn is not None:
        is_placed = by_token is not None or not sample.replays_whole_call
        return _with_function(readout, states, _last_logits(logits, by_token, sample) if is_placed else None)
    if logits is None and parts.head is None:
        return replace(
            readout, problem=f"no language head was found. If the model has one, pass `head=`, or {READOUT_FN}"
        )
    is_unplaced = logits is not None and by_token is None and sample.replays_whole_call
    is_useless = logits is None or (is_unplaced and _is_among(logits, seen.head_outputs))
    if runner.on_any_rank(is_useless) or logits is None:
        # There are no logits to compare with. Unless a pass has shown that they are the head's, the loss must.
        is_shown = plan.is_verified or plan.logits is not None or (logits is not None and seen.head_takes_norm())
        is_verified = not runner.on_any_rank(not is_shown)
        return replace(readout, method="modules", scale=plan.scale, is_verified=is_verified)
    theirs = _last_logits(logits, by_token, sample)
    assert theirs is not None
    scales = dict.fromkeys([plan.scale, *possible_scales(parts)]) if plan.relies_on_head else [LogitScale()]
    readouts = [replace(readout, method="modules", scale=scale) for scale in scales]
    if runner.pass_options.reshape:
        readouts.append(replace(readout, method="one token"))
    readouts.append(replace(readout, method="same shape"))
    # What the model does besides its norm and head may have no effect yet, as a cap has none on small logits.
    does_more = before_head.is_changed or any(route.is_changed for route in routes)
    if runner.on_any_rank(does_more and not plan.relies_on_head and not plan.overwritten):
        readouts.sort(key=lambda each: each.method == "modules")
    failures = []
    for tried in readouts:
        try:
            gap = _gap(_last_read(tried, states), theirs)
            failure = None if gap is None else f"off by {gap:.1%}"
        except Exception as error:
            failure = repr(error)[:200]
        if not runner.on_any_rank(failure is not None):
            return tried
        failures.append(failure or "on another rank")
    problem = (
        f"the readout of `{parts.blocks[states.order[-1]]}` does not reproduce the model's logits ({failures[0]}). If "
        "the wrong modules were detected, pass `blocks=`, `final_norm=` or `head=`. If the model applies more than "
        f"its final norm and head, pass {READOUT_FN}"
    )
    return replace(readout, problem=problem)


def _last_logits(logits: Tensor | None, by_token: Tensor | None, sample: ProbeBatch) -> Tensor | None:
    """Without labels, some models give only their last position's logits."""
    if by_token is not None:
        return by_token[sample.tokens.token_mask][-8:]
    return None if logits is None else logits.flatten(0, -2)[-1:]


def _last_read(readout: Readout, states: States) -> Tensor:
    """In reverse, since states in their own places would also survive later blocks that mix tokens."""
    return readout.read(lambda to_logits: to_logits(states.values[-1, -8:].flip(0)).flip(0))


def _with_function(readout: Readout, states: States, theirs: Tensor | None) -> Readout:
    """The user's function is used even if it cannot give the model's logits, as when those need earlier states too."""
    runner, readout = readout.runner, replace(readout, method="function")
    ours, plan = _last_read(readout, states), runner.first.losses
    if theirs is not None and ours.shape[-1] != theirs.shape[-1]:
        raise SetupError(
            f"`readout_fn` returns {ours.shape[-1]:,} logits per token, but the model returns {theirs.shape[-1]:,}."
        )
    gap = None if theirs is None else _gap(ours, theirs)
    return replace(
        readout,
        vocab_size=ours.shape[-1],
        is_verified=not runner.on_any_rank(theirs is None and plan.relies_on_head and not plan.is_verified),
        gap=(gap or 0.0) if runner.on_any_rank(gap is not None) else None,
    )


def _without_logits(runner: Runner, batch: ProbeBatch) -> Readout | None:
    """A model whose loss is fused or chunked never holds the logits of a whole call, so neither may we."""
    parts, plan, seen = runner.parts, runner.first.losses, _AroundHead()
    is_chunked = plan.head_calls > 1
    if runner.on_any_rank(plan.returns_logits or not (is_chunked or plan.relies_on_head)):
        return None
    if parts.readout_fn is not None:
        states, _, layout = runner.states(batch)
        return _with_function(Readout(runner, batch, states.order, layout, parts.vocab_size or 0), states, None)
    after_norm = seen.hooks(runner.hookable_norm, None)
    states, _, layout = runner.states(batch, after_norm, pre_hooks=[(parts.head or "", seen.before_head)])
    if runner.on_any_rank(is_chunked and not seen.head_takes_norm()):
        return None
    readout = Readout(runner, batch, states.order, layout, parts.vocab_size or 0, "modules", scale=plan.scale)
    if runner.on_any_rank(plan.changes_logits and plan.logits != "head"):
        return replace(readout, method=None, problem=f"the model changes its head's output. Pass {READOUT_FN}")
    return replace(readout, is_verified=not runner.on_any_rank(plan.relies_on_head and not plan.is_verified))


class _BeforeHead:
    """Whether the model works on its states between the head and the final norm, or else the last block."""

    def __init__(self, runner: Runner) -> None:
        self.routes, self.is_changed = Routes(), False
        parts, start = runner.parts, runner.first.final_norm or runner.parts.blocks[runner.first.order[-1]]
        is_hookable = parts.head is not None and not any(
            is_scripted(parts.modules[path]) for path in (start, parts.head)
        )
        self.hooks: Hooks = [(start, self._follow)] if is_hookable else []
        self.pre_hooks: Hooks = [(parts.head or "", self._end)] if is_hookable else []

    def _follow(self, _module: nn.Module, _args: Any, output: Any) -> None:
        for states in float_tensors(output)[:1]:
            self.routes.follow(states)

    def _end(self, _module: nn.Module, args: Any) -> None:
        if (route := self.routes.close()) is not None:
            self.is_changed |= any(map(route.has_changed, float_tensors(args)))


class _AroundHead:
    """What the final norm and the head gave and took in one pass."""

    def __init__(self) -> None:
        self.head_outputs: list[Any] = []
        self._normalised: list[Tensor] = []
        self._head_inputs: list[Tensor] = []

    def hooks(self, final_norm: str | None, head: str | None) -> Hooks:
        hooks: Hooks = [(final_norm or "", self._after_norm), (head or "", self._after_head)]
        return [(path, hook) for path, hook in hooks if path]

    def _after_norm(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._normalised += float_tensors(output)[:1]

    def before_head(self, _module: nn.Module, args: Any) -> None:
        self._head_inputs += float_tensors(args)[:1]

    def _after_head(self, module: nn.Module, args: Any, output: Any) -> None:
        self.before_head(module, args)
        self.head_outputs.append(output)

    def head_takes_norm(self) -> bool:
        """Whether the head was given some of the norm's rows as they were."""
        if not self._normalised or not self._head_inputs:
            return False
        rows, taken = (local_part(each[-1]).flatten(0, -2).cpu() for each in (self._normalised, self._head_inputs))
        return rows.shape[1] == taken.shape[1] and bool((rows == taken[:1]).all(1).any())


def _is_among(logits: Tensor, outputs: list[Any]) -> bool:
    parts = (local_part(each) for each in tensors_in(outputs).values())
    return any(each.shape == logits.shape and torch.equal(each.to(logits), logits) for each in parts)


def _gap(ours: Tensor, theirs: Tensor) -> float | None:
    """Return the largest difference of the last rows as a share of the largest logit; None if rounding explains it."""
    tolerance = 200 * torch.finfo(theirs.dtype).eps ** (1 if theirs.dtype.itemsize > 2 else 1.75) + 1e-5
    ours, theirs = (each.cpu().double().nan_to_num(0.0, 0.0, 0.0) for each in (ours[-len(theirs) :], theirs))
    gap = float((ours - theirs).abs().max() / theirs.abs().max().clamp_min(1e-30))
    return gap if gap > tolerance else None
