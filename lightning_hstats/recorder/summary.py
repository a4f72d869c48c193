"""The few lines that say, after the first batch, what was found."""

from lightning_hstats.model.capture.capture import Capture
from lightning_hstats.monitors.base import Context

_STREAMS = {
    "sum": "blocks return a branch and a residual, so their sum is measured",
    "next input": "blocks return a branch that is added outside them, so what the next module takes is measured",
}


def summary(context: Context, capture: Capture, split: str, monitors: list[str], has_segments: bool) -> str:
    parts, notes, first, probe = context.model, capture.splits[split].notes, capture.first_pass(split), context.probe
    assert first is not None
    ends = " … ".join(dict.fromkeys([parts.blocks[0], parts.blocks[-1]]))
    found = [f"{len(parts.blocks)} block{'s' * (len(parts.blocks) > 1)} ({ends})"]
    found += [f"{role} {path}" for role, path in (("final norm", first.final_norm), ("head", parts.head)) if path]
    unknown = notes.doubt() or (notes.from_own_ids and not context.description.causal)
    read = [f"padding: {notes.padding}", f"targets: {'not known' if unknown else notes.targets}"]
    if probe.batch is not None:
        whole = ", whose whole call is repeated" * probe.batch.as_it_was
        read.append(f"probe: {int(probe.tokens.token_mask.sum())} tokens of {probe.batch.source}{whole}")
    elif capture.reader.options.probe is False:
        read.append("probe: off")
    read.append(f"kernels: {capture.kernels.name}")
    where = context.directory if context.is_kept else "a temporary folder"
    lines = [f"found {', '.join(found)}", "; ".join(read), f"logging {', '.join(monitors)} to {where}"]
    if parts.unwatched:
        lines.append(f"not watched: {', '.join(parts.unwatched)}")
    if missing := [path for block, path in enumerate(parts.blocks) if block not in first.order]:
        lines.append(f"no state for each token in the first pass, as if skipped or pooled: {', '.join(missing[:8])}")
    if first.stream.kind in _STREAMS:
        lines.append(_STREAMS[first.stream.kind])
    if first.shape.offset:
        lines.append(f"{first.shape.offset} virtual tokens come before the ids, and are not counted")
    if notes.unused_mask:
        lines.append(
            f"the batch's `{notes.unused_mask}` could not be matched with the ids, so padding may be counted. "
            "Pass the mask to the model with the ids, or pass `batch_fn`"
        )
    if context.vocabulary.tokenizer is None:
        lost = ", and there are no segment jumps" * ("JumpNorms" in monitors and not has_segments)
        lines.append(f"no tokenizer, so tokens show as ids{lost}: pass `tokenizer=`")
    title = f"HStats[{context.origin.name}]" if context.origin.name else "HStats"
    return "\n".join(f"{title}: {line}" for line in lines)
