"""A probe that the user passes: checked before any pass, and cut as the training step cuts its batch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.discovery.batches import BatchNotes, BatchReader
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.nested import last_name, leaves, outline, tensors_in, with_tensors
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.tokens import POSITION_NAME, Tokens, find_ids
from lightning_hstats.model.discovery.vocabulary import Vocabulary
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.template import Template

SOURCE = "the given batch"
_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda t: t,
    lambda t: t[:, :-1],
    lambda t: t[:, 1:],
    lambda t: t.T,
    lambda t: t[:-1].T,
    lambda t: t[1:].T,
)


def check_ids(what: str, ids: Tensor, parts: Parts, accepted_length: int) -> None:
    """Raise `SetupError` if ``[batch, time]`` ids would index past the model's embeddings."""
    if not ids.numel():
        raise SetupError(f"{what} has no tokens: its ids have shape {list(ids.shape)}.")
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or (parts.id_limit is not None and high >= parts.id_limit):
        raise SetupError(
            f"{what} contains the id {low if low < 0 else high}, which is outside the model's vocabulary of "
            f"{parts.id_limit} tokens. Use the model's own tokenizer."
        )
    if (longest := parts.longest_row(accepted_length)) is not None and ids.shape[1] > longest:
        raise SetupError(f"{what} has sequences of {ids.shape[1]} tokens, but the model has {longest} positions.")


def from_user(
    probe: Any, first: FirstPass, template: Template | None, reader: BatchReader, parts: Parts, vocabulary: Vocabulary
) -> ProbeBatch:
    """Return the probe for a batch, or for one or more texts. Raises `SetupError` if the model could not take it."""
    texts = [probe] if isinstance(probe, str) else probe
    device = first.tokens.ids.device
    if isinstance(probe, Tokens):
        _check_like("ids", probe.ids, first.tokens.ids, first)
        mask = None if probe.mask is None else probe.mask.to(device, torch.bool)
        batch = replace(ProbeBatch.of_ids(probe.ids.to(device), mask), source="the given probe")
    elif isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts):
        batch = _from_texts(texts, vocabulary, device)
    else:
        batch = _from_batch(with_tensors(probe, lambda _, tensor: tensor.to(device)), first, template, reader)
    tokens, accepted = batch.tokens, first.tokens.ids.shape[1]
    check_ids("`probe`", tokens.ids, parts, accepted)
    for name, tensor in tensors_in(batch.arguments).items():
        is_labels = template is not None and name in template.labels
        limit = parts.longest_row(accepted) if POSITION_NAME.search(name) else parts.vocab_size if is_labels else None
        if limit is not None and int(tensor.max()) >= limit:
            raise SetupError(
                f"`probe` contains {int(tensor.max())} in `{name}`, but the model accepts at most {limit - 1}."
            )
    if not tokens.token_mask.any():
        raise SetupError(f"`probe` ({outline(probe)}) contains only padding.")
    if template is not None and template.unsafe and not batch.replays_whole_call and reader.options.forward_fn is None:
        raise SetupError(
            f"`probe` has no value for the model's argument `{template.unsafe[0]}`. Omit `probe`, give it a key for "
            "each argument of the model, or pass `forward_fn`."
        )
    return batch


def _from_texts(texts: Any, vocabulary: Vocabulary, device: torch.device) -> ProbeBatch:
    if vocabulary.tokenizer is None:
        raise SetupError("`probe` is text, which needs a tokenizer. Pass `tokenizer=`, or pass one batch of ids.")
    rows = [torch.tensor(vocabulary.encode(text, special_tokens=True), dtype=torch.int64) for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
    return replace(ProbeBatch.of_ids(ids.clamp_min(0), ids >= 0), source="the given text")


def _from_batch(probe: Any, first: FirstPass, template: Template | None, reader: BatchReader) -> ProbeBatch:
    tensors = tensors_in(probe)
    seen = template.per_row() if template else {}
    ids_name = template.ids if template and template.ids else "ids"
    arguments = {}
    for name, value in ({ids_name: first.tokens.ids} | seen).items():
        for source, view in sorted(_origins(value, first.batch), key=lambda origin: last_name(origin[0]) != name):
            alike = [key for key in tensors if last_name(key) == last_name(source)]
            key = source if source in tensors else find_ids(tensors) if name == ids_name else next(iter(alike), None)
            if key is not None:
                _check_like(key, tensors[key], first.batch[source], first)
                arguments[name] = view(tensors[key])
                break
    if template is not None and ids_name in seen and ids_name in arguments:
        for name in template.labels & seen.keys() - arguments.keys():  # as DPO makes them from a completion mask
            mask_name = _mask_behind(seen[name], seen[ids_name], first.batch)
            if mask_name in tensors and tensors[mask_name].shape == arguments[ids_name].shape:
                arguments[name] = arguments[ids_name].masked_fill(tensors[mask_name] == 0, IGNORED)
    given: Tokens | None = reader.given(probe, first.tokens.ids.device)
    if given is not None:
        ids = given.ids
    elif ids_name in arguments:
        spare = seen[ids_name].shape[1] - first.tokens.ids.shape[1] if ids_name in seen else 0
        ids = arguments[ids_name][:, : arguments[ids_name].shape[1] - spare]
    elif (name := find_ids(tensors) or "") in tensors and find_ids(tensors) is not None:
        ids = tensors[name]  # the step makes its own ids, by masking or joining
    else:
        raise _unlike(outline(probe), first)
    time = first.tokens.ids.shape[1]
    for name, value in arguments.items():
        per_token = name in seen and seen[name].ndim == 2 and seen[name].shape[1] - time in (0, 1)
        if per_token and value.shape != (len(ids), ids.shape[1] + seen[name].shape[1] - time):
            raise SetupError(
                f"In `probe`, `{name}` has shape {list(value.shape)}, but the ids have shape {list(ids.shape)}."
            )
    arguments = {name: value for name, value in arguments.items() if len(value) == len(ids)}
    notes = BatchNotes(open=False)
    time_first = first.shape.time_first
    tokens = reader.read(ids, ids.device, arguments, tensors, notes, given=given, time_first=time_first).tokens
    if template and template.unsafe and isinstance(probe, Mapping):
        own = template.call.arguments | {name: probe[name] for name in template.call.arguments if name in probe}
        supplied = leaves({name: value for name, value in probe.items() if name in own})
        if set(template.unsafe) | set(template.tensors) <= set(supplied) and template.ids not in template.unsafe:
            return ProbeBatch(tokens, own, SOURCE, replays_whole_call=True)
    return ProbeBatch(tokens, arguments, SOURCE)


def _check_like(name: str, tensor: Tensor, seen: Tensor, first: FirstPass) -> None:
    if tensor.ndim != seen.ndim or (tensor.is_floating_point() and not seen.is_floating_point()):
        raise _unlike(outline({name or "a tensor": tensor}), first)


def _unlike(found: str, first: FirstPass) -> SetupError:
    return SetupError(
        f"`probe` must be one batch of integer ids with two dimensions, [batch, time], shaped like a training batch "
        f"({outline(first.batch)}), but is {found}."
    )


def _mask_behind(labels: Tensor, ids: Tensor, batch: dict[str, Tensor]) -> str | None:
    """Return the name of a batch's mask such that ``labels`` are the ids inside it."""
    for name, mask in batch.items():
        if mask.shape == ids.shape and torch.equal(ids.masked_fill(mask.to(ids.device) == 0, IGNORED), labels.to(ids)):
            return name
    return None


def _origins(value: Tensor, batch: dict[str, Tensor]) -> list[tuple[str, Any]]:
    """Return the tensors of a batch, each with a view of it, that equal ``value``."""
    return [
        (name, view)
        for name, tensor in batch.items()
        for view in (_VIEWS if tensor.ndim == 2 else _VIEWS[:1])
        if view(tensor).shape == value.shape and bool((view(tensor).to(value) == value).all())
    ]
