"""The few lines that say, after the first batch, what was found."""

from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.model.discovery.batches import BatchNotes
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.monitors.base import Context, name_of
from lightning_hstats.recorder.plan import Plan

_STREAMS = {
    "sum": "blocks return a branch and a residual, so their sum is measured",
    "next input": "blocks return a branch that is added outside them, so what the next module takes is measured",
}
_MOST_PATHS = 8


def summary(context: Context, capture: Capture, split: str, plan: Plan) -> str:
    names = [name_of(monitor) for monitor in plan.observers]
    head_period = min(plan.head_periods, default=1) if split == "train" else 1
    first, notes = capture.first_pass(split), capture.splits[split].notes
    assert first is not None
    where = context.directory if context.is_kept else "a temporary folder"
    if divided_by := context.description.divided_by:
        lines = [
            f"{_parts(context, first)}; logging {', '.join(names)} to {where}",
            f"under {divided_by}, only per-block signals, alerts and checks of the optimizer are supported. "
            "Jumps, the loss by position, the probe and the other checks are off",
        ]
        return "\n".join(f"{context.teller.title}: {line}" for line in lines)
    lines = [
        _parts(context, first),
        _batches(context, capture, notes),
        f"logging {', '.join(names)} to {where}",
        *_remarks(context, first, notes),
    ]
    if first.losses.source == "head" and context.description.no_losses is None and head_period > 1:
        lines.append(
            f"the loss is fused, so the loss curve runs the head itself, on one training step in {head_period}. "
            "`PositionLoss(run_head_every_n_steps=1)` counts every step"
        )
    if context.vocabulary.tokenizer is None:
        lacks_segments = "JumpNorms" in names and not context.boundary_ids
        lost = "tokens show as ids, and there are no segment jumps" if lacks_segments else "tokens show as ids"
        lines.append(f"no tokenizer, so {lost}: pass `tokenizer=`")
    return "\n".join(f"{context.teller.title}: {line}" for line in lines)


def _parts(context: Context, first: FirstPass) -> str:
    blocks, head = context.blocks, context.model.head
    found = [f"{len(blocks)} blocks ({blocks[0]} … {blocks[-1]})" if len(blocks) > 1 else f"1 block ({blocks[0]})"]
    if first.final_norm:
        found.append(f"final norm {first.final_norm}")
    if head:
        found.append(f"head {head}")
    return f"found {', '.join(found)}"


def _batches(context: Context, capture: Capture, notes: BatchNotes) -> str:
    unknown = notes.doubt() or (notes.from_own_ids and not context.description.causal)
    read = [f"padding: {notes.padding}", f"targets: {'not known' if unknown else notes.targets}"]
    if notes.sources:
        read.append(f"sources: from `{notes.sources}`")
    probe = context.probe.batch
    if probe is not None:
        size = f"probe: {int(probe.tokens.token_mask.sum())} tokens of {probe.source}"
        runs_more = probe.replays_whole_call and not probe.tokens.token_mask.all()
        read.append(f"{size}, whose whole call is repeated" if runs_more else size)
    elif capture.reader.options.probe is False:
        read.append("probe: off")
    read.append(f"kernels: {capture.reader.kernels.name}")
    return "; ".join(read)


def _remarks(context: Context, first: FirstPass, notes: BatchNotes) -> list[str]:
    parts, lines = context.model, []
    if parts.unwatched:
        lines.append(f"not watched: {', '.join(parts.unwatched)}")
    missing = [path for block, path in enumerate(parts.blocks) if block not in first.order]
    if missing:
        paths = ", ".join(missing[:_MOST_PATHS])
        lines.append(f"no state for each token in the first pass, as if skipped or pooled: {paths}")
    if first.stream.kind in _STREAMS:
        lines.append(_STREAMS[first.stream.kind])
    if first.shape.offset:
        lines.append(f"{first.shape.offset} virtual tokens come before the ids, and are not counted")
    if notes.unused_mask:
        lines.append(
            f"the batch's `{notes.unused_mask}` could not be matched with the ids, so padding may be counted. "
            "Pass the mask to the model with the ids, or pass `batch_fn`"
        )
    if notes.unused_sources:
        lines.append(
            f"the batch's `{notes.unused_sources}` does not hold one name or integer for each row, so there is no loss "
            "by source. Pass a `batch_fn` that returns `Tokens(..., sources=...)`"
        )
    return lines
