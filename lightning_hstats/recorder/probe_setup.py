"""Choosing the probe's batch, and giving all ranks the same one."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_hstats.distributed import Ranks
from lightning_hstats.errors import SetupError, warn
from lightning_hstats.model.discovery.batches import BatchReader
from lightning_hstats.model.discovery.calls import Unseen
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.nested import leaves
from lightning_hstats.model.probe import given
from lightning_hstats.model.probe.batch import ProbeBatch, cut_from, whole_call
from lightning_hstats.model.probe.model_state import reachable
from lightning_hstats.model.probe.packed import start_of_packed
from lightning_hstats.model.probe.probe import NoProbe
from lightning_hstats.model.probe.runner import PassOptions, Runner
from lightning_hstats.model.probe.template import Template
from lightning_hstats.model.probe.trial import DividesSequences, LeavesTrace, WorkingProbe, try_probe
from lightning_hstats.monitors.base import Context
from lightning_hstats.recorder.monitor_group import MonitorGroup

_FORWARD_FN = "Pass `forward_fn=lambda module, tokens: ...`, which returns the logits for `tokens.ids`."


def from_evaluation(first: FirstPass) -> dict[str, Any] | None:
    """Return a probe, in its stored form, from a validation batch that has targets and can be cut."""
    targets = first.tokens.targets
    if targets is None or not (targets >= 0).any() or (first.call and Template(first.call, first.tokens).unknown):
        return None
    return cut_from(first, "validation data").stored()


def from_held_out(batch: Any, first: FirstPass, reader: BatchReader, context: Context) -> dict[str, Any] | None:
    """Likewise from a batch that has not been run, if it holds all that a training batch gives the model."""
    if first.call is None or reader.options.probe is not None:
        return None
    try:
        template = Template(first.call, first.tokens)
        probe = given.from_user(batch, first, template, reader, context.model, context.vocabulary)
    except Exception:  # it is not like a training batch, which will serve in its place
        return None
    targets = probe.tokens.targets
    if template.unknown or template.per_row().keys() - probe.arguments.keys() or targets is None:
        return None
    probe = replace(probe, source="validation data")
    return probe.sliced(probe.default_part()[0], targets.shape[1]).stored() if (targets >= 0).any() else None


def agree_on_probe(
    monitors: MonitorGroup, reader: BatchReader, first: FirstPass, stored: dict[str, Any] | None
) -> tuple[WorkingProbe | None, str | None]:
    """Try the same probe on all ranks. Returns it, or else why there is none, unless that has been told.

    Raises `SetupError` on all ranks if the user's own `probe` or function does not work, and `DividesSequences`.
    """
    context, options = monitors.context, reader.options
    batches, problem, trace, working = [], None, None, None
    try:
        template = Template(first.call, first.tokens) if first.call else None
        batches = _own_batches(context, reader, first, template, stored)
    except Exception as error:
        problem = str(error) if isinstance(error, SetupError) else f"Creating the probe raised {error!r}."
    useful = bool(batches and batches[0].tokens.token_mask.any())
    shared = context.ranks.elect(batches[0].stored() if batches else None, score=useful)
    if (problem := context.ranks.elect(problem)) is None:
        batches[:1] = batches[:1] if shared is None else [ProbeBatch.restored(shared, first.tokens.ids.device)]
        batches = _alike_on_all_ranks(batches, context.ranks)
        with monitors.lockstep.section():
            try:
                if not batches[0].tokens.token_mask.any():
                    raise SetupError("The first batch is all padding. Pass a `probe`.")
                runner = Runner(context.model, options, first, template, PassOptions(), monitors.lockstep.join)
                working = try_probe(runner, batches)
            except DividesSequences:
                raise
            except LeavesTrace as changed:
                trace = str(changed)
            except Exception as error:
                problem = str(error) if isinstance(error, SetupError) else f"Trying the probe raised {error!r}."
                problem = None if isinstance(error.__cause__, NoProbe) else problem  # another rank knows why
        trace, problem = context.ranks.elect(trace), context.ranks.elect(problem)
    if working is not None and not trace and not problem:
        monitors.lockstep.is_needed = context.model.sharding.passes_are_collective or working.communicates
    if trace and context.ranks.rank == 0:
        warn(
            f"An extra pass through the model changed {trace}. This cannot be undone, so step jumps and snapshots are "
            "disabled. To skip this first pass too, pass `probe=False`."
        )
    if (
        problem
        and not trace
        and any(each is not None for each in (options.probe, options.forward_fn, options.readout_fn))
    ):
        raise SetupError(problem)
    if working is not None and working.readout.gap is not None and context.ranks.rank == 0:
        warn(
            "`readout_fn` does not reproduce the model's logits for the last block (off by "
            f"{working.readout.gap:.1%}). `LayerJSD` still uses it to compare the blocks, but nothing else does."
        )
    return (None, None) if trace else (None, problem) if problem else (working, None)


def _alike_on_all_ranks(batches: list[ProbeBatch], ranks: Ranks) -> list[ProbeBatch]:
    """Give all ranks as many batches, which keep as many tokens: their number decides how often the head is called.

    Only a whole call may be a rank's own, and its mask says no more than which states are kept.
    """
    (only_whole_calls,) = ranks.any(len(batches) == 1 and batches[0].replays_whole_call)
    (has_no_fallback,) = ranks.any(not batches[-1].replays_whole_call)
    if has_no_fallback:
        return batches[:1]
    whole = batches[-1] if only_whole_calls and not batches[0].replays_whole_call else batches[0]
    batches = [whole] if only_whole_calls else [batches[0], batches[-1]]
    negated = ranks.maxima(*(-int(batch.tokens.token_mask.sum()) for batch in batches))
    pairs = zip(batches, negated, strict=True)
    return [batch.keeping(-count) if batch.replays_whole_call else batch for batch, count in pairs]


def _own_batches(
    context: Context, reader: BatchReader, first: FirstPass, template: Template | None, stored: dict[str, Any] | None
) -> list[ProbeBatch]:
    """Return the batches that this rank could use, the best first."""
    has_forward_fn, source = reader.options.forward_fn is not None, "the first batch"
    if not has_forward_fn:
        if first.call is None:
            raise SetupError(
                f"The step passes the token ids to no module, so the probe has no call to repeat. {_FORWARD_FN}"
            )
        unseen = [name for name, value in leaves(first.call.arguments).items() if isinstance(value, Unseen)]
        if unseen or (first.call.has_cache and not first.call.is_plain_data):
            what = (
                f"`{unseen[0]}` cannot be read inside the compiled graph"
                if unseen
                else "contains a cache, which the call modifies"
            )
            raise SetupError(f"The model's call cannot be repeated: an argument {what}. {_FORWARD_FN}")
    if reader.options.probe is not None:
        return [given.from_user(reader.options.probe, first, template, reader, context.model, context.vocabulary)]
    batches = [whole_call(first.tokens, None if has_forward_fn else first.call, source)]
    earlier = None if stored is None else ProbeBatch.restored(stored, first.tokens.ids.device)
    if earlier is not None and earlier.replays_whole_call:
        return [earlier, *batches] if earlier.arguments.keys() == batches[0].arguments.keys() != set() else batches
    if has_forward_fn or (template and not template.unknown and not _carries_batch_state(first)):
        cut = earlier or cut_from(first, source)
        batches.insert(0, cut.sliced(*cut.default_part(context.model.sharding.tensor_ranks)))
    elif template and template.unknown and not _carries_batch_state(first):
        start = start_of_packed(template, source, context.model.sharding.tensor_ranks)
        if start is not None:
            batches.insert(0, start)
    return batches


def _carries_batch_state(first: FirstPass) -> bool:
    """Whether the step has left tensors on the model that belong to its batch, and so are arguments too."""
    assert first.call is not None
    module, rows = first.call.forward.module, len(first.tokens.ids)
    registered = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return any(
        isinstance(value, Tensor)
        and id(value) not in registered
        and not name.endswith("grad")
        and (value.ndim > 1 and len(value) == rows if value.is_floating_point() else value.ndim > 0)
        for name, value in reachable([module])
    )
