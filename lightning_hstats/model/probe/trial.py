"""The first probe passes: find a call that the model takes, and check that it leaves no trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.description import LossPlan
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.routes import Route
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.exchanges import Exchanges
from lightning_hstats.model.probe.fingerprint import changed, fingerprint
from lightning_hstats.model.probe.readout import Readout, find_readout
from lightning_hstats.model.probe.runner import PassOptions, Runner, States
from lightning_hstats.model.probe.sight import Sight, find_sight
from lightning_hstats.model.probe.transaction import transaction

_HOST_BYTES = 512 << 20  # of the model's tensors, from which even a write that is found only afterwards is undone
_MOST_NAMES = 5


class LeavesTrace(Exception):
    """A pass changes state that the transaction cannot restore."""


class DividesSequences(Exception):
    """The model's attention spans several ranks, each of which holds a part of a sequence."""


@dataclass(frozen=True)
class WorkingProbe:
    """A probe that has been seen to work."""

    runner: Runner
    batch: ProbeBatch
    readout: Readout
    sight: Sight
    communicates: bool  # a pass waits for other ranks


def try_probe(runner: Runner, batches: Sequence[ProbeBatch]) -> WorkingProbe:
    """Return the first of ``batches`` that the model takes, with the most shortcuts that it allows.

    Every call that is tried is consistent in itself, so a model that refuses one does so by a Python exception.
    Raises `LeavesTrace`, `DividesSequences`, or `SetupError` if the model takes none.
    """
    failures = []
    for autocast in dict.fromkeys([None, runner.first.autocast]):
        for batch in batches:
            for drop_labels in (False,) if batch.replays_whole_call else (True, False):
                tried = replace(runner, pass_options=PassOptions(drop_labels, not batch.replays_whole_call, autocast))
                try:
                    return _tried(tried, batch)
                except (SetupError, LeavesTrace, DividesSequences):
                    raise
                except Exception as error:
                    failures.append(error)
    raise SetupError(
        f"A probe pass raised {failures[-1]!r:.300}. Pass a smaller `probe`, shaped like a training batch. "
        "Alternatively, pass `forward_fn=lambda module, tokens: ...` to compute the logits for `tokens.ids`, or "
        "`probe=False` to disable the probe."
    ) from failures[-1]


def _tried(runner: Runner, batch: ProbeBatch) -> WorkingProbe:
    exchanges = Exchanges(runner.parts)
    with _leaving_no_trace(runner.parts):
        states = runner.states(batch, around=exchanges.watching()).states
    if runner.on_any_rank(exchanges.divides_sequences):
        raise DividesSequences
    if _moved(states, runner.states(batch).states):
        raise LeavesTrace(
            "state outside its modules, such as a closure or a global (two identical passes gave different results)"
        )
    sample = _first_tokens(batch, runner, rows=1)
    with _leaving_no_trace(runner.parts):  # this pass also runs the head, and what follows it
        if runner.on_any_rank(runner.first.losses.is_unproven):
            runner = replace(runner, first=replace(runner.first, losses=_with_route(runner, sample)))
        readout = find_readout(runner, batch, sample)
    sight = Sight() if batch.replays_whole_call else find_sight(runner, _first_tokens(batch, runner, rows=2))
    return WorkingProbe(runner, batch, readout, sight, runner.on_any_rank(exchanges.communicates))


def _with_route(runner: Runner, sample: ProbeBatch) -> LossPlan:
    """A compiled pass hides what lies between the head and the loss, and an eager one shows it."""
    plan, routes = runner.first.losses, list[Route]()
    replace(runner, pass_options=replace(runner.pass_options, drop_labels=False)).run(
        sample, logits=True, routes=routes
    )
    if not plan.is_unproven or not routes or not routes[0].has_end:
        return plan
    scale, plan = routes[0].scale, replace(plan, changes_logits=routes[0].is_changed, is_unproven=False)
    is_sharded = runner.parts.sharding.gathers_parameters
    if scale is not None and not (is_sharded and any(operation.tensors for operation in scale.operations)):
        return replace(plan, scale=scale)
    return replace(plan, source=None if runner.parts.readout_fn is None else "head", logits=None)


@contextmanager
def _leaving_no_trace(parts: Parts) -> Iterator[None]:
    parts.sharding.reshard()
    with transaction([parts.root], parts.sharding, host_bytes=_HOST_BYTES):
        before = fingerprint(parts.root, parts.sharding)
        try:
            yield
        finally:
            if names := changed(before, fingerprint(parts.root, parts.sharding)):
                listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES])
                raise LeavesTrace(f"{listed} and more" if len(names) > _MOST_NAMES else listed)


def _moved(first: States, second: States) -> bool:
    """Whether the last states differ by more than kernels that add in another order make them."""
    before, after = first.values[-1].float(), second.values[-1].float()
    rounding = max(1e-3, 16 * torch.finfo(first.values.dtype).eps)
    return bool(((after - before).norm(dim=-1) > rounding * before.norm(dim=-1)).float().mean() > 0.5)


def _first_tokens(batch: ProbeBatch, runner: Runner, rows: int) -> ProbeBatch:
    """The start of the probe's fullest row, ``rows`` times."""
    if batch.replays_whole_call:
        return batch
    token_mask, unit = batch.tokens.token_mask, runner.parts.sharding.tensor_ranks
    row = int(token_mask.sum(1).argmax())
    length = int(token_mask[row].nonzero()[:8][-1]) + 1
    return batch.sliced([row] * rows, -(-length // unit) * unit)
