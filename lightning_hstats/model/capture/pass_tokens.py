"""The tokens behind a pass's states, from the open calls and the batch.

Which tensor plays which role follows from their names, types and shapes. That is worked out again only when one of
those changes, and not for another length of the rows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.errors import SetupError
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.discovery import row_fields, token_source
from lightning_hstats.model.discovery.batches import BatchNotes, BatchReader, ReadBatch, Roles
from lightning_hstats.model.discovery.calls import Call
from lightning_hstats.model.discovery.nested import outline, tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.row_fields import RowField
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.tokens import Cut, TokenLayout, Tokens, find_cut, find_ids


class PassInputs:
    """What is known when a pass's first block has run.

    Args:
        calls: The open ones, by site.
        embedded: The embedding's latest input and output.
    """

    def __init__(
        self, event: Event, calls: Mapping[int, Call], embedded: tuple[Tensor | None, Tensor | None], batch: Any
    ) -> None:
        self.event, self.calls, self.batch, self.batch_tensors = event, calls, batch, tensors_in(batch)
        self.embedded, self.embeddings = embedded
        self.form = self._form(event.given[0]) if event.given and event.given[0].ndim > 1 else None

    def _form(self, states: Tensor) -> list[Any] | None:
        """Return all that the tensors' roles depend on. Lengths are counted from that of the states."""
        form: list[Any] = [*self.batch_tensors]
        tensors = [states, *self.batch_tensors.values(), *([] if self.embedded is None else [self.embedded])]
        for site, call in self.calls.items():
            form += site, *call.arguments, *map(type, call.arguments.values()), *call.tensors
            tensors += call.tensors.values()
        time, places = states.shape[1], dict[int, int]()
        for tensor in tensors:
            if tensor.is_nested:  # it has no shape
                return None
            if id(tensor) not in places:
                places[id(tensor)], shape = len(places), tensor.shape
                length = shape[1] - time if len(shape) > 1 else None
                form += tensor.dtype, tensor.requires_grad, shape[:1], length, shape[2:]
            form.append(places[id(tensor)])
        return form


class PassTokens(NamedTuple):
    read: ReadBatch
    ids_time_first: bool  # as the model got them
    shape: StateShape  # of the states
    is_decoder: bool
    has_other_inputs: bool
    sources: RowField | None = None
    row_ids: RowField | None = None


class _Usual(NamedTuple):
    """How passes of one `PassInputs.form` are read."""

    form: list[Any]
    site: int | None
    ids_name: str
    shape: StateShape
    roles: Roles
    has_other_inputs: bool


class TokenFinder:
    """Reads the passes of one split."""

    def __init__(self, parts: Parts, reader: BatchReader) -> None:
        self._parts, self._reader = parts, reader
        self.notes = BatchNotes()
        self.holds_part_of_sequence = False
        self._usual: _Usual | None = None

    def site_of(self, inputs: PassInputs) -> int | None:
        """Return which of the open calls is the model's."""
        if self._usual is not None and self._usual.form == inputs.form:
            return self._usual.site
        return token_source.models_call(inputs.calls, self._parts)

    def read(self, inputs: PassInputs, site: int | None, shape: StateShape | None) -> PassTokens:
        """``shape`` is that of the split's first pass, unless this is it."""
        arguments, usual = token_source.all_arguments(inputs.calls, site), self._usual
        if usual is None or usual.form != inputs.form or find_cut(inputs.batch_tensors, arguments[usual.ids_name]):
            return self._work_out(inputs, site, shape, arguments)
        ids, device = arguments[usual.ids_name], inputs.event.given[0].device
        read = self._reader.read(ids, device, arguments, inputs.batch_tensors, self.notes, roles=usual.roles)
        fields = self._row_fields(inputs.batch, read.tokens, None, None)
        return PassTokens(read, False, usual.shape, False, usual.has_other_inputs, *fields)

    def _work_out(
        self, inputs: PassInputs, site: int | None, shape: StateShape | None, arguments: dict[str, Tensor]
    ) -> PassTokens:
        states, embedded, batch = inputs.event.given[0], inputs.embedded, inputs.batch_tensors
        decoder, ids_name = token_source.decoder_side(inputs.calls, arguments, embedded), find_ids(arguments) or ""
        options = [arguments.get(ids_name), embedded, batch.get(find_ids(batch) or "")]
        if decoder is not None:
            encoder = [tensor for name, tensor in arguments.items() if name not in decoder]
            named = token_source.decoder_tensors(batch).items()
            arguments, batch = decoder, {name: t for name, t in named if all(t is not other for other in encoder)}
            options = [decoder.get("input_ids"), decoder.get("decoder_input_ids"), embedded]
        if (given := self._reader.given(inputs.batch, states.device)) is not None:
            options = [given.ids]
        shape = shape or token_source.with_virtual_tokens(options[0], embedded, inputs.embeddings, inputs.event.taken)
        shape = shape or StateShape(time_first=self._parts.time_first)
        self.holds_part_of_sequence |= torch_private.is_in_context_parallel()
        found = token_source.match_ids(options, states, shape, self._parts, batch_first=bool(given))
        if found is None:
            return self._without_ids(inputs, options, given)
        may_be_time_first = shape.time_first or self._parts.time_first  # a square batch would not show its order
        ids, ids_time_first, shape = found
        cut, flex_mask = find_cut(batch, ids), token_source.flex_mask(inputs.calls)
        read = self._reader.read(
            ids,
            states.device,
            arguments,
            batch if cut is None else cut.of(batch),
            self.notes,
            given=given,
            time_first=shape.time_first,
            decoder=decoder is not None,
            flex_mask=flex_mask,
        )
        has_other_inputs = decoder is not None or token_source.has_media(batch, arguments, ids)
        takes_ids = ids is arguments.get(ids_name) and not (shape.time_first or may_be_time_first)
        if takes_ids and read.roles and inputs.form and decoder is None and cut is None and flex_mask is None:
            self._usual = _Usual(inputs.form, site, ids_name, shape, read.roles, has_other_inputs)
        fields = self._row_fields(inputs.batch, read.tokens, given, cut)
        return PassTokens(read, ids_time_first, shape, decoder is not None, has_other_inputs, *fields)

    def _without_ids(self, inputs: PassInputs, options: list[Tensor | None], given: Tokens | None) -> PassTokens:
        """Only a rank that holds a part of the sequence or of the model can do without."""
        states = inputs.event.given[0]
        self.holds_part_of_sequence |= token_source.is_part_of_sequence(options, states)
        if not self.holds_part_of_sequence and self._parts.stages == 1:
            source = f"`batch_fn` returned {outline(given)}" if given else f"The batch is {outline(inputs.batch)}"
            raise SetupError(
                f"Cannot match the blocks' output of {outline(states)} to tokens. {source}. Pass a `batch_fn` that "
                "returns `Tokens(ids, mask, positions, targets)`, with a [batch, time] id for each hidden state."
            )
        unknown = ReadBatch(token_source.unknown_tokens(states), [])
        return PassTokens(unknown, ids_time_first=False, shape=StateShape(), is_decoder=False, has_other_inputs=False)

    def _row_fields(
        self, batch: Any, tokens: TokenLayout, given: Tokens | None, cut: Cut | None
    ) -> tuple[RowField | None, RowField | None]:
        """Return the rows' sources and ids."""
        fields, notes, share = row_fields.fields_in(batch), self.notes, slice(None) if cut is None else cut.rows
        if not fields and given is None and not notes.open:
            return None, None
        self._reader.text_fields.update(name for name, value in fields.items() if value is row_fields.TEXT)
        fields |= dict.fromkeys(self._reader.text_fields & fields.keys(), row_fields.TEXT)
        if given is not None and given.sources is not None:
            sources: RowField | None = row_fields.given_sources(given.sources, tokens)
        else:
            sources = row_fields.find_field(fields, row_fields.SOURCE_NAMES, tokens, share)
        if notes.open and sources is not None:
            notes.sources = sources.name
        elif notes.open:  # a tensor of more dimensions is an encoder's input
            named = (name for name in row_fields.SOURCE_NAMES if name in fields)
            notes.unused_sources = next((name for name in named if getattr(fields[name], "ndim", 1) == 1), None)
        return sources, row_fields.find_field(fields, row_fields.ID_NAMES, tokens, share)
