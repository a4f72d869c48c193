"""Turning the taps' events into counted passes."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from lightning_hstats.errors import SetupError
from lightning_hstats.model.calls import Call, Forward
from lightning_hstats.model.isolation import evaluating
from lightning_hstats.model.nested import describe, tensors_in
from lightning_hstats.model.parts import Parts
from lightning_hstats.model.passes import OpenPass
from lightning_hstats.model.reader import Findings, Reader
from lightning_hstats.model.seen import Layout, Pass
from lightning_hstats.model.segments import find_pairs
from lightning_hstats.model.sharding import Sharding, is_distributed
from lightning_hstats.model.taps import Taps
from lightning_hstats.model.tokens import Tokens, could_be_ids, cut_like, find_ids, holds_embeddings
from lightning_hstats.model.tree import unwrapped, within

_CACHE = re.compile(r"past|^(kv_)?cache$|^input_pos$")


@dataclass(frozen=True)
class Example:
    """The first counted pass of a split, from which the probe learns."""

    call: Call | None
    layout: Layout
    batch: dict[str, Tensor]
    time_first: bool
    autocast: torch.dtype | None


class Capture:
    """Listens between `begin` and `end`. Trouble with one pass loses that pass, and goes to ``on_error``."""

    def __init__(
        self,
        parts: Parts,
        reader: Reader,
        sharding: Sharding,
        on_pass: Callable[[Pass], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.parts, self.reader, self.sharding, self.on_pass, self.on_error = parts, reader, sharding, on_pass, on_error
        self.findings: dict[str, Findings] = {}
        self.examples: dict[str, Example] = {}
        self.loss_source: dict[bool, str] = {}  # by whether training: "output", "head" or "readout"
        self.seconds = 0.0
        self._forwards = [Forward(parts.modules[path]) for path in parts.callers]
        self.wants: Collection[str] = ()
        self.boundaries: Tensor | None = None
        self._time_first = parts.time_first
        self._autocast: torch.dtype | None = None
        self._pass: OpenPass | None = None
        self._calls: dict[int, tuple[Call, bool]] = {}  # the open ones by site, and whether each counts
        self._embedded: Tensor | None = None
        self._skipping = False
        self._batch: Any = None
        words = parts.words or 0
        # Without a head, a model whose states are as wide as its vocabulary could be returning either.
        width = getattr(unwrapped(parts.modules[parts.embedding]), "embedding_dim", 0) if parts.embedding else 0
        widths = (words, -(-words // sharding.tensor_ranks), words // sharding.tensor_ranks)
        self.taps = Taps(parts, widths if parts.head or words != width else (), self._listen)

    def end_segments_at(self, ids: Sequence[int], device: torch.device) -> None:
        if ids:
            self.boundaries = torch.zeros(max(ids) + 2, dtype=torch.bool, device=device)
            self.boundaries[list(ids)] = True

    def begin(self, batch: Any, split: str, epoch: int | None, batch_idx: int | None) -> None:
        self._batch, self._place, self._training = batch, (split, epoch, batch_idx), split == "train"
        self._given: Tokens | None = None
        self._findings = self.findings.setdefault(split, Findings())
        self._pass, self._embedded, self._skipping = None, None, False
        self._calls.clear()
        self.taps.listening = True

    def flush(self) -> None:
        """Hand over the last pass. It is held back since its head, or a pass that shows it up, may still follow."""
        done, self._pass = self._pass, None
        if done is not None and (done.needs_grad or not self._training):
            split = self._place[0]
            if split not in self.examples:
                # Copies, since a loader may reuse its buffers before the probe is made.
                batch = {name: tensor.detach().clone() for name, tensor in tensors_in(self._batch).items()}
                # A call on embeddings cannot be repeated: they would be those of older weights.
                call = done.call.copied() if done.call and find_ids(tensors_in(done.call.arguments)) else None
                self.examples[split] = Example(call, done.layout, batch, done.time_first, self._autocast)
            self.on_pass(done.finished(*self._place))

    def end(self) -> None:
        if self.taps.listening:
            self.taps.listening = False
            self.flush()
            if self._findings.open and self._place[0] in self.examples:
                self._findings.close()
        self._batch = self._given = self._embedded = None
        self._calls.clear()

    def _listen(self, event: str, site: int, message: Any, borrowed: bool) -> None:
        if torch._C._current_graph_task_id() != -1:
            return  # activation checkpointing runs blocks again during backward
        began = perf_counter()
        payload, grad_enabled, needs_grad, adapter_off = message
        counts = not adapter_off and (grad_enabled or not self._training)
        try:
            # Selective checkpointing counts operators, and must find the same ones when it recomputes.
            unseen = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
            with unseen, torch.set_grad_enabled(False):
                if event == "enter":
                    call = self._forwards[site].call(*payload)
                    self._calls[site] = (call.copied() if borrowed else call, counts)
                    self._next_pass(site)
                elif event == "embed":
                    self._embedded = payload.clone() if borrowed else payload
                    self._next_pass(None)
                elif event == "block":
                    self._block(site, payload, counts, borrowed)
                elif event == "head":
                    self._logits(payload, "head")
                else:
                    self._exit(site, payload)
                if self._pass is not None and not self._skipping:
                    self._pass.needs_grad |= needs_grad
        except Exception as error:
            self._pass, self._skipping = None, True
            self.on_error(error)
        self.seconds += perf_counter() - began

    def _next_pass(self, site: int | None) -> None:
        """A pass with a call of its own ends with that call; another ends when the next begins."""
        if self._pass is not None and self._pass.site is None:
            self._pass.running = False
        if self._pass is None or not self._pass.running:
            self._skipping = False

    def _block(self, site: int, states: Tensor, counts: bool, borrowed: bool) -> None:
        if self._skipping:
            return
        if self._pass is None or not self._pass.running:
            self._open(states, counts)
            if self._skipping:
                return
        current = self._pass
        assert current is not None
        current.order.append(site)
        measures = self._training and "norms" in self.wants
        keeps = self._scores(current) and self.loss_source.get(self._training, "readout") == "readout"
        if measures or keeps:
            rows, time = current.layout.ids.shape
            states = states.detach() if states.ndim == 3 else states.detach().unflatten(0, (rows, time))
            states = self.sharding.whole(states.transpose(0, 1) if current.time_first else states, 1, time)
            if measures:
                current.measure(states)
            if keeps:
                current.last_states = states.clone() if borrowed else states

    def _entry(self) -> int | None:
        """The open call that is the model's: the innermost that includes the head, but not inside FSDP's gathering."""
        calls = {site: tensors_in(call.arguments) for site, (call, _) in sorted(self._calls.items())}
        sites = [site for site, tensors in calls.items() if find_ids(tensors)]
        sites = sites or [site for site, tensors in calls.items() if holds_embeddings(tensors)]
        head = self.parts.head
        gathering = [site for site in sites if self.sharding.gathers_in(self._forwards[site].module)]
        whole = [site for site in sites if head and within(head, self.parts.callers[site])]
        return min(gathering + (whole[-1:] or sites[:1]), default=None)

    def _open(self, states: Tensor, counts: bool) -> None:
        site = self._entry()
        call, counts = self._calls[site] if site is not None else (None, counts)
        arguments = tensors_in(call.arguments) if call else {}
        cached = call and any(_CACHE.search(name) and value is not None for name, value in call.arguments.items())
        self._skipping = not counts or bool(cached and not self._training)
        if self._skipping:
            return
        for other, _ in self._calls.values():  # a mask may be made on the way down, and labels kept further up
            if other is not call:
                arguments |= {name: t for name, t in tensors_in(other.arguments).items() if name not in arguments}
        if torch.is_autocast_enabled(states.device.type):
            self._autocast = torch.get_autocast_dtype(states.device.type)
        if self._given is None:
            self._given = self.reader.given(self._batch, states.device)
        batch = tensors_in(self._batch)
        ids, ids_time_first = self._ids(states, arguments, batch)
        share = cut_like(batch, ids)
        layout = self.reader.read(ids, arguments, share, self._findings, given=self._given, time_first=self._time_first)
        opened = OpenPass(layout, call, site, self._time_first, ids_time_first)
        if self._training and self.boundaries is not None:
            opened.pairs = find_pairs(layout, self.boundaries)
        if self._pass is not None and not self._training:
            _discount_generation(self._pass, opened, batch)
        self.flush()
        self._pass = opened

    def _ids(self, states: Tensor, arguments: dict[str, Tensor], batch: dict[str, Tensor]) -> tuple[Tensor, bool]:
        """The ``[batch, time]`` ids behind these states, and whether the model was given them time first."""
        options = [self._given.ids] if self._given else [arguments.get(find_ids(arguments) or ""), self._embedded]
        if not self._given and (name := find_ids(batch)) is not None:
            options.append(batch[name])
        outer = tuple(states.shape[:-1]) if isinstance(states, Tensor) else ()
        for ids in options:
            if ids is None or not could_be_ids(ids):
                continue
            rows, time = ids.shape
            chunk = len(outer) == 2 and outer[0] == rows and self.sharding.is_chunk(outer[1], time)
            if self.parts.time_first and outer == (rows, time) and not self._given:
                # Square ids do not show their order; a loader's batch was transposed if it is not contiguous.
                if rows != time or not ids.is_contiguous():
                    return ids.T, True
                return ids, False
            if outer in ((rows, time), (rows * time,)) or chunk:
                self._time_first &= rows == time
                return ids, False
            if outer == (time, rows):
                self._time_first = True
                return ids, False
        source = f"`batch_fn` gave {describe(self._given)}" if self._given else f"The batch is {describe(self._batch)}"
        raise SetupError(
            f"Cannot tell which tokens the blocks' output of {describe(states)} belongs to. {source}. Pass `batch_fn`, "
            "returning `Tokens(ids, mask, positions, targets)` with the [batch, time] ids that the model is given."
        )

    def _scores(self, current: OpenPass) -> bool:
        return "losses" in self.wants and current.layout.targets is not None

    def _logits(self, chunks: Sequence[Tensor], source: str) -> None:
        current = self._pass
        if current is None or self._skipping or not chunks or not self._scores(current):
            return
        if source == "head" and (current.has_losses or self.loss_source.get(self._training) == "output"):
            return
        rows, time = current.layout.ids.shape
        time_first = current.time_first if source == "head" else current.ids_time_first
        shaped = []
        for chunk in chunks:
            if chunk.ndim == 2 and len(chunk) == rows * time:
                chunk = chunk.unflatten(0, (time, rows) if time_first else (rows, time))
            if chunk.ndim == 3 and chunk.shape[1] == rows and (time_first or len(chunk) != rows):
                chunk = chunk.transpose(0, 1)
            shaped.append(chunk.detach())
        total = sum(chunk.shape[1] if chunk.ndim == 3 and len(chunk) == rows else 2 * time for chunk in shaped)
        current.partial_logits = total != time
        if total == time or (source == "head" and current.scored + total <= time):
            if total == time:
                current.forget_losses()  # what the model returns has its scaling and soft-cap
            for chunk in shaped:
                current.score(self.sharding.whole(chunk, 2, self.parts.words or 0))
            if current.has_losses:
                self.loss_source[self._training], current.last_states = source, None

    def _exit(self, site: int, logits: Sequence[Tensor]) -> None:
        self._calls.pop(site, None)
        current = self._pass
        if current is None or self._skipping or site != current.site or not current.running:
            return
        current.running = False
        head = self.parts.head
        if head is None or within(head, self.parts.callers[site]):
            self._logits(logits, "output")
            generating = current.partial_logits and not self._training and self.loss_source.get(True) != "readout"
            if head and self._scores(current) and not current.has_losses and not generating:
                self._read_out(current)
        current.last_states = None

    def _read_out(self, current: OpenPass) -> None:
        """A fused loss never makes the logits, so make them here, a few at a time."""
        self.loss_source[self._training] = "readout"
        if current.last_states is None:
            return
        layers = torch.nn.Sequential(*(self.parts.modules[p] for p in (self.parts.final_norm, self.parts.head) if p))
        current.forget_losses()
        self.taps.listening = False
        try:
            with evaluating(layers):
                step = max(1, 2**24 // (len(current.last_states) * (self.parts.words or 1)))
                for chunk in current.last_states.split(step, dim=1):
                    if not torch.is_autocast_enabled(chunk.device.type):
                        chunk = chunk.to(next(layers[-1].parameters()).dtype)
                    logits = layers(chunk)
                    current.score(logits.full_tensor() if is_distributed(logits) else logits)
        finally:
            self.taps.listening = True


def _discount_generation(earlier: OpenPass, later: OpenPass, batch: dict[str, Tensor]) -> None:
    """A pass that repeats the one before with one more token is generating, and so was that one."""
    old, new = earlier.layout.ids, later.layout.ids
    if len(old) != len(new) or new.shape[1] - old.shape[1] not in (0, 1) or new.shape[1] < 2:
        return
    extends = (new[:, :-1] == old[:, old.shape[1] - new.shape[1] + 1 :]).all()
    if old.shape == new.shape:
        repeats = (old == new).all()
        extends &= ~repeats
        if earlier.has_losses:
            later.discount(repeats)
    for tensor in batch.values():
        if tensor.shape == new.shape and tensor.device == new.device:
            extends &= (tensor != new).any()
    earlier.discount(extends)
    later.discount(extends)
