"""The passes of one batch: where each begins and ends, which tokens it is on, and whether it counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.errors import SetupError
from lightning_hstats.kernels.pairs import Boundaries
from lightning_hstats.model.capture.example import Example, line_ups
from lightning_hstats.model.capture.hooks import Event
from lightning_hstats.model.capture.losses.choice import FirstPassLosses, reader_for
from lightning_hstats.model.capture.losses.from_head import returned_losses
from lightning_hstats.model.capture.losses.reader import LossReader, LossRequest, Returned
from lightning_hstats.model.capture.open_pass import Measure, OpenPass
from lightning_hstats.model.capture.pass_tokens import PassInputs, PassTokens, TokenFinder
from lightning_hstats.model.capture.passes import ModelLoss, Pass
from lightning_hstats.model.discovery.batches import BatchNotes, BatchReader
from lightning_hstats.model.discovery.calls import Call, Forward
from lightning_hstats.model.discovery.description import FirstPass, LossPlan
from lightning_hstats.model.discovery.nested import tensors_in
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.routes import Routes
from lightning_hstats.model.discovery.sharding import local_part
from lightning_hstats.model.discovery.state_shape import StateShape
from lightning_hstats.model.discovery.stream import StreamSurvey
from lightning_hstats.model.discovery.tree import within


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What to take from the passes of a batch."""

    norms: bool  # and distances, of the blocks' states
    measure: Measure | None  # the monitors' own measures of those states
    boundaries: Tensor | None  # by token id, whether it ends a segment
    losses: bool
    may_run_head: bool  # where the model makes no logits
    example: bool  # keep the batch's last pass as an `Example`: what the step has set on the model belongs to it


@dataclass
class Split:
    """What has been learnt about one split's batches."""

    name: str
    finder: TokenFinder
    first: FirstPass | None = None

    @property
    def notes(self) -> BatchNotes:
        return self.finder.notes


@dataclass(kw_only=True)
class BatchCapture:
    """Takes the events of one batch, and puts each pass that counts into `finished`."""

    parts: Parts
    reader: BatchReader
    forwards: list[Forward]
    needs: Needs
    split: Split
    training: FirstPass | None
    batch: Any
    epoch: int | None
    batch_idx: int | None
    finished: list[Pass] = field(default_factory=list)
    example: Example | None = None
    routes: Routes = field(default_factory=Routes)  # from the head's output to the loss
    _calls: dict[int, Call] = field(default_factory=dict)  # the open ones, by site
    _counts: dict[int, bool] = field(default_factory=dict)  # whether each began as a pass that counts
    _embedded: tuple[Tensor | None, Tensor | None] = (None, None)  # the embedding's latest input and output
    _pass: OpenPass | None = None
    _skipping: bool = False  # the pass that is running does not count

    @property
    def running_pass(self) -> OpenPass | None:
        """The pass that a block would now belong to, if it counts."""
        return self._pass if self._pass is not None and self._pass.running and not self._skipping else None

    def take(self, event: Event) -> None:
        if event.kind not in ("norm", "embed"):
            self._end_route(event)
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
            # Reentrant checkpointing switches gradients off too, inside a function of its own.
            if not event.grad_enabled and (event.borrowed or not torch_private.is_in_autograd_function()):
                current.under_no_grad.add(event.site)
        elif event.kind == "norm" and event.taken:
            current.add_input(self.parts.norms[event.site], event.taken, borrowed=event.borrowed)
        elif event.kind == "head":
            current.usual_shape = None  # a block that follows has to end the head's route
            if event.taken is not None:
                current.add_input(None, [event.taken], borrowed=event.borrowed)
            if current.losses is not None:
                current.losses.add_head_output(event.given, time_first=current.shape.time_first)
            if current.example is not None:
                time_first, offset = current.shape.time_first, current.shape.offset
                current.example.watch_gradient(event.given, of_head=True, time_first=time_first, offset=offset)
            self._follow_head(current, event)
        elif event.kind == "exit" and event.site == current.site and current.running:
            self._exit(current, event)

    def leaves_inner_call(self, current: OpenPass, site: int) -> bool:
        """Before the head has run, take the end of a call that lies inside the model's. It has nothing to show."""
        is_inner = current.site is not None and site > current.site
        if is_inner:
            self._calls.pop(site, None)
        return is_inner

    def _follow_head(self, current: OpenPass, event: Event) -> None:
        """Only inside the model's call: what the step does to the logits afterwards is its own affair."""
        if current.losses is None or not current.losses.wants_routes or event.borrowed or len(event.given) != 1:
            return
        site, head = current.site, self.parts.head or ""
        if current.running and site is not None and within(head, self.parts.callers[site]):
            self.routes.follow(event.given[0])

    def _end_route(self, event: Event) -> None:
        route, current = self.routes.close(), self._pass
        if route is not None and current is not None and current.losses is not None:
            if event.kind == "exit" and not event.given and all(each is None for each in event.taken):
                route.end_at_output()
            current.losses.add_route(route, time_first=current.shape.time_first)

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        if self._pass is not None and self._pass.losses is not None:
            self._pass.losses.before_backward(roots)
        if self._pass is not None and self._pass.example is not None:
            self._pass.example.before_backward(roots)

    def skip_pass(self) -> None:
        self._pass, self._skipping = None, True

    def finish_pass(self) -> None:
        done, self._pass = self._pass, None
        self.routes.close()
        # A call that never returned has raised, and the user has caught that.
        if done is None or (done.running and done.site is not None):
            return
        if done.needs_grad or self.split.name != "train":
            seen = done.finished(self.split.name, self.epoch, self.batch_idx, self.reader.late)
            if self.split.first is None and seen.tokens.ids.numel():
                self.split.first = self._described(done, seen)
            elif self.split.first is not None and isinstance(done.losses, FirstPassLosses):
                self.split.first = replace(self.split.first, losses=done.losses.plan)
            self.finished.append(seen)
            self.example = done.example or self.example

    def _described(self, done: OpenPass, seen: Pass) -> FirstPass:
        stream, final_norm = done.found_stream()
        return FirstPass(
            # A call on embeddings cannot be repeated: they would be those of older weights.
            call=done.call if done.call and done.call.ids_name else None,
            tokens=done.tokens,
            # Copies, since a loader may reuse its buffers before the probe is made.
            batch={name: tensor.detach().clone() for name, tensor in tensors_in(self.batch).items()},
            order=seen.order,
            stream=stream,
            shape=done.shape,
            final_norm=self.parts.norms[0] if self.reader.options.final_norm is not None else final_norm,
            losses=done.losses.plan if isinstance(done.losses, FirstPassLosses) else LossPlan(),
            autocast=done.autocast,
            holds_part_of_sequence=self.split.finder.holds_part_of_sequence,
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
        inputs = PassInputs(event, self._calls, self._embedded, self.batch)
        site = self.split.finder.site_of(inputs)
        first, is_training = self.split.first, self.split.name == "train"
        call = None if site is None else self._calls[site]
        generating = not is_training and call is not None and call.has_cache
        self._skipping = generating or not (counts if site is None else self._counts[site])
        if self._skipping:
            return
        if not event.given:
            raise SetupError(
                f"`{self.parts.blocks[event.site]}` returns no hidden states. Pass `blocks=` with the path of the "
                "list of blocks."
            )
        device = event.given[0].device
        found = self.split.finder.read(inputs, site, first.shape if first else None)
        tokens, shape, table = found.read.tokens, found.shape, self.needs.boundaries
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        example = self._new_example(found, call, has_cache=event.has_cache) if self.needs.example else None
        opened = OpenPass(
            parts=self.parts,
            tokens=tokens,
            call=call.copied() if call and first is None else call,
            site=site,
            shape=shape,
            ids_time_first=found.ids_time_first,
            autocast=autocast,
            stream=(first.stream, first.final_norm) if first else StreamSurvey(self._blocks_take_residual()),
            takes_norms=self.needs.norms,
            measure=self.needs.measure,
            kernels=self.reader.kernels,
            boundaries=None if table is None else Boundaries(tokens.ids, tokens.token_mask, tokens.position, table),
            losses=self._loss_reader(found.read.targets_to_score, example, shape, autocast),
            example=example,
            has_other_inputs=found.has_other_inputs,
            sources=found.sources,
            row_ids=found.row_ids,
        )
        if self._pass is not None and not is_training:
            _discount_generation(self._pass, opened, inputs.batch_tensors)
        self.finish_pass()
        self._pass = opened

    def _new_example(self, found: PassTokens, call: Call | None, *, has_cache: bool) -> Example:
        read = found.read
        return Example(
            tokens=read.tokens,
            call=call.copied() if call and call.ids_name else None,
            mask_name=read.mask_name,
            told_restarts=read.told_restarts,
            is_decoder=found.is_decoder,
            has_other_inputs=found.has_other_inputs,
            follows_a_pass=bool(self.finished) or self._pass is not None,
            has_cache=has_cache,
            in_eval_mode=[module for module in self.parts.root.modules() if not module.training],
            other_targets=line_ups(read.tokens.ids, read.labels),
        )

    def _loss_reader(
        self, targets: Tensor | None, example: Example | None, shape: StateShape, autocast: torch.dtype | None
    ) -> LossReader | None:
        first = self.split.first
        if targets is None or not (self.needs.losses or example or first is None):
            return None
        request = LossRequest(
            parts=self.parts,
            kernels=self.reader.kernels,
            targets=targets,
            other_targets=None if example is None else example.other_targets,
            offset=shape.offset,
            autocast=autocast,
            may_run_head=self.needs.may_run_head,
        )
        # An evaluation may begin by generating, which shows nothing of its losses.
        if first is not None and (first.losses.source is not None or self.split.name == "train"):
            return reader_for(request, first.losses)
        training = None if self.training is None else self.training.losses
        return FirstPassLosses(request, training, is_training=self.split.name == "train")

    def _blocks_take_residual(self) -> bool:
        return "residual" in Forward(self.parts.modules[self.parts.blocks[-1]]).names

    def _exit(self, current: OpenPass, event: Event) -> None:
        current.running = False
        loss, log_probs = event.taken
        if self.parts.head is None or within(self.parts.head, self.parts.callers[event.site]):
            self._take_returned(current, Returned(event.given, loss, log_probs))
        current.drop_last_states()

    def _take_returned(self, current: OpenPass, returned: Returned) -> None:
        """The call that has returned includes the head."""
        plan = None if self.split.first is None else self.split.first.losses
        verifies_head = plan is None or plan.is_unproven or (self.needs.may_run_head and plan.relies_on_head)
        if returned.loss is not None and current.call is not None and (current.example or verifies_head):
            value = local_part(returned.loss.detach()).clone()  # a trainer may divide it in place
            current.model_loss = ModelLoss(value, current.call.arguments.get("num_items_in_batch"))
        if current.example is not None:
            current.example.model_loss = current.model_loss
            current.example.returned_losses = returned_losses(returned, current.tokens.ids)
            time_first, offset = current.ids_time_first, current.shape.offset
            current.example.watch_gradient(returned.logits, of_head=False, time_first=time_first, offset=offset)
        if current.losses is not None:
            current.losses.add_returned(returned, time_first=current.ids_time_first)
            states = current.take_last_states() if current.losses.needs_states else None
            if states is not None:
                is_given = self.reader.options.final_norm is not None
                current.losses.add_states(states, self.parts.norms[0] if is_given else current.found_stream()[1])


def _discount_generation(earlier: OpenPass, later: OpenPass, batch: dict[str, Tensor]) -> None:
    """A pass that repeats the one before with one more token is generating, and so was that one."""
    old, new = earlier.tokens.ids, later.tokens.ids
    if len(old) != len(new) or new.shape[1] - old.shape[1] not in (0, 1) or new.shape[1] < 2:
        return
    extends = (new[:, :-1] == old[:, old.shape[1] - new.shape[1] + 1 :]).all()
    if old.shape == new.shape:
        repeats = (old == new).all()
        extends &= ~repeats
        if earlier.losses is not None and earlier.losses.result() is not None:
            later.discount(repeats)
    for tensor in batch.values():
        if tensor.shape == new.shape and tensor.device == new.device:
            extends &= (tensor != new).any()
    earlier.discount(extends)
    later.discount(extends)
