"""The passes of one batch: where each begins and ends, which tokens it is on, and whether it counts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.capture.open_pass import Measure, OpenPass
from lightning_hstats.model.capture.passes import Pass
from lightning_hstats.model.capture.scoring import Scores
from lightning_hstats.model.discovery import token_source
from lightning_hstats.model.discovery.batches import BatchNotes, BatchReader
from lightning_hstats.model.discovery.calls import Call, Forward
from lightning_hstats.model.discovery.description import FirstPass
from lightning_hstats.model.discovery.nested import describe, tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.stream import StreamSurvey
from lightning_hstats.model.discovery.tokens import TokenLayout, cut_like, find_ids
from lightning_hstats.model.discovery.tree import within


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What to take from the passes of a batch."""

    measure: Measure | None  # None if nothing is wanted of the blocks' states
    boundaries: Tensor | None  # by token id, whether it ends a segment
    losses: bool
    may_run_head: bool  # where the model makes no logits


@dataclass
class Split:
    """What has been learnt about one split's batches."""

    name: str
    notes: BatchNotes = field(default_factory=BatchNotes)
    first: FirstPass | None = None


@dataclass
class BatchCapture:
    """Takes the events of one batch, and puts each pass that counts into `finished`."""

    parts: Parts
    reader: BatchReader
    kernels: Kernels
    forwards: list[Forward]
    needs: Needs
    split: Split
    training: FirstPass | None
    batch: Any
    epoch: int | None
    batch_idx: int | None
    finished: list[Pass] = field(default_factory=list)
    _calls: dict[int, Call] = field(default_factory=dict)  # the open ones, by site
    _counts: dict[int, bool] = field(default_factory=dict)  # whether each began as a pass that counts
    _embedded: tuple[Tensor | None, Tensor | None] = (None, None)  # the embedding's latest input and output
    _pass: OpenPass | None = None
    _skipping: bool = False  # the pass that is running does not count

    def take(self, event: Event) -> None:
        counts = not event.adapter_off and (event.grad_enabled or self.split.name != "train")
        if event.kind == "enter":
            self._enter(event, counts)
        elif event.kind == "embed":
            ids = event.taken.clone() if event.borrowed and event.taken is not None else event.taken
            self._embedded = ids, event.given if self.split.first is None else None
            self._between_passes()
        elif event.kind == "block" and not self._skipping and (self._pass is None or not self._pass.running):
            self._open(event, counts)
        elif event.kind == "exit":
            self._calls.pop(event.site, None)
        if (current := self._pass) is None or self._skipping:
            return
        current.needs_grad |= event.needs_grad
        if event.kind == "block":
            current.add_block(event.site, event.taken, event.given, borrowed=event.borrowed)
        elif event.kind == "norm" and event.taken:
            current.add_input(self.parts.norms[event.site], event.taken, borrowed=event.borrowed)
        elif event.kind == "head":
            if event.taken is not None:
                current.add_input(None, [event.taken], borrowed=event.borrowed)
            if current.scores is not None:
                current.scores.add_head_output(event.given, time_first=current.shape.time_first)
        elif event.kind == "exit" and event.site == current.site and current.running:
            self._exit(current, event)

    def skip_pass(self) -> None:
        self._pass, self._skipping = None, True

    def finish_pass(self) -> None:
        done, self._pass = self._pass, None
        # A call that never returned has raised, and the user has caught that.
        if done is None or (done.running and done.site is not None):
            return
        if done.needs_grad or self.split.name != "train":
            seen = done.finished(self.split.name, self.epoch, self.batch_idx)
            if self.split.first is None and seen.tokens.ids.numel():
                self.split.first = self._described(done, seen)
            self.finished.append(seen)

    def _described(self, done: OpenPass, seen: Pass) -> FirstPass:
        stream, final_norm = done.found_stream()
        return FirstPass(
            # A call on embeddings cannot be repeated: they would be those of older weights.
            call=done.call if done.call and find_ids(tensors_in(done.call.arguments)) else None,
            tokens=done.tokens,
            # Copies, since a loader may reuse its buffers before the probe is made.
            batch={name: tensor.detach().clone() for name, tensor in tensors_in(self.batch).items()},
            order=seen.order,
            stream=stream,
            shape=done.shape,
            final_norm=self.parts.norms[0] if self.reader.options.final_norm is not None else final_norm,
            logit_source=done.scores.source if done.scores else None,
            logits_overwritten=done.scores is not None and done.scores.overwritten,
            autocast=done.autocast,
        )

    def _enter(self, event: Event, counts: bool) -> None:
        if event.site in self._calls:  # that call has raised, and so have those inside it
            self._calls = {site: call for site, call in self._calls.items() if site < event.site}
            if self._pass is not None and self._pass.running:
                self._pass = None
        call = self.forwards[event.site].call(*event.taken)
        self._calls[event.site], self._counts[event.site] = call.copied() if event.borrowed else call, counts
        self._between_passes()

    def _between_passes(self) -> None:
        """A pass with a call of its own ends with that call; another ends when the next begins."""
        if self._pass is not None and self._pass.site is None:
            self._pass.running = False
        if self._pass is None or not self._pass.running:
            self._skipping = False

    def _open(self, event: Event, counts: bool) -> None:
        site, first, is_training = (
            token_source.models_call(self._calls, self.parts),
            self.split.first,
            self.split.name == "train",
        )
        call = None if site is None else self._calls[site]
        generating = call is not None and call.has_cache and not is_training
        self._skipping = generating or not (counts if site is None else self._counts[site])
        if self._skipping:
            return
        if not event.given:
            raise SetupError(
                f"`{self.parts.blocks[event.site]}` returns no states. Pass `blocks=` with the list of blocks."
            )
        device = event.given[0].device
        tokens, ids_time_first, shape = self._read_tokens(event, site)
        scores = None
        if self.needs.losses and tokens.targets is not None:
            scores = Scores(self.parts, self.kernels, tokens.targets, shape.offset, first, self.training)
        table = self.needs.boundaries
        opened = OpenPass(
            self.parts,
            tokens,
            call.copied() if call and first is None else call,
            site,
            shape,
            ids_time_first,
            torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
            (first.stream, first.final_norm) if first else StreamSurvey(self._blocks_take_residual()),
            self.needs.measure,
            self.kernels,
            None if table is None else Boundaries(tokens.ids, tokens.token_mask, tokens.position, table),
            scores,
        )
        if self._pass is not None and not is_training:
            _discount_generation(self._pass, opened, tensors_in(self.batch))
        self.finish_pass()
        self._pass = opened

    def _blocks_take_residual(self) -> bool:
        return "residual" in Forward(self.parts.modules[self.parts.blocks[-1]]).names

    def _read_tokens(self, event: Event, site: int | None) -> tuple[TokenLayout, bool, StateShape]:
        """Return the tokens behind a pass's first states, whether the model got them time first, and the layout."""
        states, (embedded, embeddings), first = event.given[0], self._embedded, self.split.first
        arguments, batch = token_source.all_arguments(self._calls, site), tensors_in(self.batch)
        decoder = token_source.decoder_side(self._calls, arguments, embedded)
        options = [arguments.get(find_ids(arguments) or ""), embedded, batch.get(find_ids(batch) or "")]
        if decoder is not None:
            encoder = [tensor for name, tensor in arguments.items() if name not in decoder]
            named = token_source.decoder_tensors(batch).items()
            arguments, batch = decoder, {name: t for name, t in named if all(t is not other for other in encoder)}
            options = [decoder.get("input_ids"), decoder.get("decoder_input_ids"), embedded]
        if (given := self.reader.given(self.batch, states.device)) is not None:
            options = [given.ids]
        shape = (
            first.shape if first else token_source.with_virtual_tokens(options[0], embedded, embeddings, event.taken)
        )
        shape = shape or StateShape(time_first=self.parts.time_first)
        if (found := token_source.match_ids(options, states, shape, self.parts, batch_first=bool(given))) is None:
            source = f"`batch_fn` gave {describe(given)}" if given else f"The batch is {describe(self.batch)}"
            raise SetupError(
                f"Cannot tell which tokens the blocks' output of {describe(states)} belongs to. {source}. Pass "
                "`batch_fn`, returning `Tokens(ids, mask, positions, targets)` with a [batch, time] id for each state."
            )
        ids, ids_time_first, shape = found
        notes, share = self.split.notes, cut_like(batch, ids)
        tokens = self.reader.read(
            ids,
            states.device,
            arguments,
            share,
            notes,
            given=given,
            time_first=shape.time_first,
            decoder=decoder is not None,
        )
        return tokens, ids_time_first, shape

    def _exit(self, current: OpenPass, event: Event) -> None:
        current.running = False
        head, scores = self.parts.head, current.scores
        if scores is not None and (head is None or within(head, self.parts.callers[event.site])):
            scores.add_returned(event.given, time_first=current.ids_time_first)
            reads_out = self.split.name == "train" or (self.training and self.training.logit_source == "readout")
            if head and not scores.complete and (reads_out or not scores.partial):  # else it is generating
                scores.source = "readout"
                if self.needs.may_run_head and (states := current.take_last_states()) is not None:
                    given = self.reader.options.final_norm is not None
                    scores.add_readout(states, self.parts.norms[0] if given else current.found_stream()[1])
        current.drop_last_states()


def _discount_generation(earlier: OpenPass, later: OpenPass, batch: dict[str, Tensor]) -> None:
    """A pass that repeats the one before with one more token is generating, and so was that one."""
    old, new = earlier.tokens.ids, later.tokens.ids
    if len(old) != len(new) or new.shape[1] - old.shape[1] not in (0, 1) or new.shape[1] < 2:
        return
    extends = (new[:, :-1] == old[:, old.shape[1] - new.shape[1] + 1 :]).all()
    if old.shape == new.shape:
        repeats = (old == new).all()
        extends &= ~repeats
        if earlier.scores is not None and earlier.scores.complete:
            later.discount(repeats)
    for tensor in batch.values():
        if tensor.shape == new.shape and tensor.device == new.device:
            extends &= (tensor != new).any()
    earlier.discount(extends)
    later.discount(extends)
