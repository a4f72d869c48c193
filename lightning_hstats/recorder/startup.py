"""What happens once, after the first training batch: make the probe, and say what was found."""

from typing import Any

from lightning_hstats.errors import SetupError
from lightning_hstats.model import probe_batch
from lightning_hstats.model.calls import Template
from lightning_hstats.model.capture import Capture
from lightning_hstats.model.nested import describe
from lightning_hstats.model.runner import Runner
from lightning_hstats.monitors.base import Context


def agree_readable(context: Context, capture: Capture, error: Exception | None, batch: Any) -> None:
    """Raise on all ranks if any could not read its first batch."""
    problem = None
    if error is not None:
        problem = str(error) if isinstance(error, SetupError) else f"Reading the first batch raised {error!r}."
    elif "train" not in capture.examples:
        problem = (
            f"The first training step, on {describe(batch)}, did not run `{context.blocks[0]}` or any other watched "
            "block with gradients. Pass `model=` or `blocks=` with the path of what is trained."
        )
    if problem := context.ranks.elect(problem):
        raise SetupError(problem) from error


def prepare_probe(context: Context, capture: Capture, stored: dict[str, Any] | None) -> None:
    """Give all ranks the same probe, and rehearse it. ``stored`` is the one from validation data or a checkpoint."""
    options, example = capture.reader.options, capture.examples["train"]
    device = example.layout.ids.device
    problem, template = None, None
    try:
        template = Template(example.call, example.layout) if example.call else None
        if options.probe is not None:
            stored = probe_batch.from_given(options.probe, example, template, capture.reader).stored()
        elif stored is None:
            stored = probe_batch.from_example(example, "the first training batch").stored()
    except Exception as error:
        problem, stored = str(error) if isinstance(error, SetupError) else f"Making the probe raised {error!r}.", None
    useful = stored is not None and bool(stored["layout"]["real"].any())
    stored = context.ranks.elect(stored, score=useful)
    if stored is not None:
        runner = Runner(
            capture.parts, options, capture.sharding, template, example.time_first, device, capture.taps.widths
        )
        try:
            batch = probe_batch.ProbeBatch.restored(stored, device)
            if not batch.layout.real.any():
                raise SetupError("The first batch is all padding. Pass a `probe`.")
            context.probe.prepare(runner, batch, whole=options.probe is not None, autocast=example.autocast)
        except Exception as error:
            problem = str(error) if isinstance(error, SetupError) else f"Rehearsing the probe raised {error!r}."
    context.probe.problem = context.ranks.elect(problem)
    if context.probe.problem and (options.probe is not None or options.forward_fn is not None):
        raise SetupError(context.probe.problem)


def why_no_losses(context: Context, capture: Capture) -> str | None:
    source, probe = capture.loss_source.get(True), context.probe
    if doubt := capture.findings["train"].doubt():
        return (
            f"the targets are not known, so there is no loss curve: {doubt}. "
            "Pass `batch_fn`, returning `Tokens(ids, mask, targets=...)`."
        )
    if source is None:
        return "the model gave no logits and no language head was found. If it has one, pass `head=`."
    plain = probe.usable and probe.readout.way == "plain" and probe.readout.guessed_norm == capture.parts.final_norm
    if source == "readout" and not plain:
        return (
            "the model makes no full logits in training, and its final norm and head were not shown to give them. "
            "Pass `final_norm=` and `head=`, or let the model return its logits."
        )
    return None


def summary(context: Context, capture: Capture, monitors: list[str], segments_lost: bool) -> str:
    parts, findings, probe = capture.parts, capture.findings["train"], context.probe
    ends = " … ".join(dict.fromkeys([parts.blocks[0], parts.blocks[-1]]))
    found = [f"{len(parts.blocks)} block{'s' * (len(parts.blocks) > 1)} ({ends})"]
    found += [f"{role} {path}" for role, path in (("final norm", parts.final_norm), ("head", parts.head)) if path]
    read = [f"padding: {findings.padding}", f"targets: {'not known' if findings.doubt() else findings.targets}"]
    if probe.usable and probe.batch is not None:
        read.append(f"probe: {int(probe.tokens.real.sum())} tokens of {probe.batch.source}")
    lines = [f"found {', '.join(found)}", "; ".join(read), f"logging {', '.join(monitors)} to {context.directory}"]
    if findings.unused_mask:
        lines.append(
            f"the batch's `{findings.unused_mask}` could not be matched with the ids, so padding may be counted. "
            "Pass the mask to the model with the ids, or pass `batch_fn`"
        )
    if probe.usable and probe.readout.way is None and parts.head:
        lines.append(
            "the last block's output does not give the model's logits. If the residual is added outside the blocks, "
            "norms, jumps and alerts are those of the branches, not of the residual stream"
        )
    if context.vocabulary.tokenizer is None:
        lost = "tokens show as ids" + (", and there are no segment jumps" if segments_lost else "")
        lines.append(f"no tokenizer, so {lost}: pass `tokenizer=`")
    title = f"HStats[{context.origin.name}]" if context.origin.name else "HStats"
    return "\n".join(f"{title}: {line}" for line in lines)
