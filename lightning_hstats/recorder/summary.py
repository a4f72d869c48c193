"""What is printed after the first batch: one line for a usual model, and the details on request."""

import logging
from collections.abc import Iterator, Sequence

from lightning_hstats.figures.style import counted
from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.discovery.batches import BatchNotes
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.monitors.base import Context, name_of
from lightning_hstats.outputs.console import inform, say
from lightning_hstats.recorder.plan import Plan

_STREAMS = {
    "sum": "blocks return a branch and a residual, so their sum is measured",
    "next input": "blocks return a branch that is added outside them, so the next module's input is measured",
}
_MOST_PATHS = 8


def print_summary(context: Context, capture: Capture, split: str, plan: Plan, *, own_loop: bool) -> None:
    """Print what was found. The details are at DEBUG level, except in a trial run, whose logs are not kept.

    Args:
        own_loop: Whether the user wrote the training loop, whose own scalars may count micro-batches.
    """
    first, notes, title = capture.first_pass(split), capture.splits[split].notes, context.teller.title
    assert first is not None
    divided_by = context.description.divided_by
    found = [_blocks(context.blocks), *([] if divided_by else _batches(context, notes))]
    if own_loop:
        found.append("steps count optimizer updates")
    inform(f"{title}: {'; '.join(found)}")
    for line in _details(context, capture, first, plan):
        if context.is_kept:
            say(f"{title}: {line}", logging.DEBUG)
        else:
            inform(f"{title}: {line}")
    if divided_by:
        say(
            f"{title}: under {divided_by}, only per-block signals, alerts and checks of the optimizer are supported. "
            "Jumps, the loss by position, the probe and the other checks are off"
        )
        return
    head_period = min(plan.head_periods, default=1) if split == "train" else 1
    for line in _remarks(context, first, head_period):
        inform(f"{title}: {line}")
    for line in _warnings(notes):
        say(f"{title}: {line}")


def _blocks(paths: Sequence[str]) -> str:
    parents = {path.rpartition(".")[0] for path in paths}
    where = f"in {parents.pop()}" if len(parents) == 1 and all(parents) else f"from {paths[0]}"
    return f"found {counted(len(paths), 'block')} {where}"


def _batches(context: Context, notes: BatchNotes) -> Iterator[str]:
    unknown = notes.doubt() or (notes.from_own_ids and not context.description.causal)
    yield f"targets: {'not known' if unknown else notes.targets}"
    yield f"padding: {notes.padding}"
    if notes.sources:
        yield f"sources: from `{notes.sources}`"
    if context.vocabulary.tokenizer is None:
        yield "no tokenizer"


def _details(context: Context, capture: Capture, first: FirstPass, plan: Plan) -> Iterator[str]:
    blocks, head = context.blocks, context.model.head
    parts = [f"blocks {blocks[0]} … {blocks[-1]}" if len(blocks) > 1 else f"block {blocks[0]}"]
    if first.final_norm:
        parts.append(f"final norm {first.final_norm}")
    if head:
        parts.append(f"head {head}")
    yield ", ".join(parts)
    names = [name_of(monitor) for monitor in plan.observers]
    yield f"logging {', '.join(names)} to {context.directory if context.is_kept else 'a temporary folder'}"
    if context.description.divided_by:
        return
    yield f"probe: {_probe(context)}; kernels: {capture.reader.kernels.name}"
    if first.stream.kind in _STREAMS:
        yield _STREAMS[first.stream.kind]
    if context.vocabulary.tokenizer is None:
        lacks_segments = "JumpNorms" in names and not context.boundary_ids
        lost = "tokens show as ids, and there are no segment jumps" if lacks_segments else "tokens show as ids"
        yield f"{lost}. Pass `tokenizer=` to change that"


def _probe(context: Context) -> str:
    probe = context.probe.batch
    if probe is None:
        return "none"
    size = f"{int(probe.tokens.token_mask.sum())} tokens of {probe.source}"
    runs_more = probe.replays_whole_call and not probe.tokens.token_mask.all()
    return f"{size}, whose whole call is repeated" if runs_more else size


def _remarks(context: Context, first: FirstPass, head_period: int) -> Iterator[str]:
    """Say what is left out of the measurements."""
    parts = context.model
    if parts.unwatched:
        yield f"not watched: {', '.join(parts.unwatched)}"
    missing = [path for block, path in enumerate(parts.blocks) if block not in first.order]
    if missing:
        paths = ", ".join(missing[:_MOST_PATHS])
        yield f"no state for each token in the first pass, as if skipped or pooled: {paths}"
    if first.shape.offset:
        yield f"{first.shape.offset} virtual tokens come before the ids, and are not counted"
    if first.losses.source == "head" and context.description.no_losses is None and head_period > 1:
        yield (
            f"the loss is fused, so the loss curve samples one training step in {head_period}. "
            "`PositionLoss(run_head_every_n_steps=1)` uses every step"
        )


def _warnings(notes: BatchNotes) -> Iterator[str]:
    if notes.unused_mask:
        yield (
            f"the batch's `{notes.unused_mask}` could not be matched with the ids, so padding may be counted. "
            "Pass the mask to the model with the ids, or pass `batch_fn`"
        )
    if notes.unused_sources:
        yield (
            f"the batch's `{notes.unused_sources}` does not hold one name or integer for each sample, so there is no "
            "loss by source. Pass a `batch_fn` that returns `Tokens(..., sources=...)`"
        )
