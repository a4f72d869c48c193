"""The per-token losses of one pass, from whichever logits are the model's own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_hstats.functional.devices import on_host
from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery.description import FirstPass, LogitSource
from lightning_hstats.model.discovery.logits import are_probabilities, batch_first
from lightning_hstats.model.discovery.parts import Parts
from lightning_hstats.model.discovery.sharding import is_distributed, local_part
from lightning_hstats.model.discovery.stream import float_tensors
from lightning_hstats.model.probe.casts import CastOnce
from lightning_hstats.model.probe.isolation import isolated

# An accelerator reads the head's whole weight for each chunk, which only many tokens outweigh.
_LOGIT_BYTES, _LOGIT_BYTES_ON_HOST = 2**27, 2**26


class Scores:
    """Scores ``[batch, time]`` targets, in chunks along time.

    What the model returns has its scaling and soft-cap, so it is preferred to the head's output, unless the model's
    loss has overwritten it. A split's first pass scores both and decides; later ones score only one.

    Args:
        first: The split's first pass, or None if this is it.
        training: The first training pass, if there has been one. Only with gradients can an overwrite always be told.
    """

    def __init__(
        self,
        parts: Parts,
        kernels: Kernels,
        targets: Tensor,
        offset: int | None,
        first: FirstPass | None,
        training: FirstPass | None,
    ) -> None:
        self._parts, self._targets, self._offset, self._first = parts, targets, offset, first
        self._kernels = kernels
        self._chunks: list[tuple[Tensor, Tensor]] = []
        self._head_output: tuple[int, object] | None = None  # its address, and its node in the autograd graph
        self.source: LogitSource | None = None
        self.overwritten = any(each is not None and each.logits_overwritten for each in (first, training))
        self.partial = False  # the model made logits for only some positions

    @property
    def may_need_states(self) -> bool:
        return self._first is None or self._first.logit_source in ("readout", None)

    @property
    def _scored(self) -> int:
        return sum(losses.shape[1] for losses, _ in self._chunks)

    @property
    def complete(self) -> bool:
        return self._scored == self._targets.shape[1]

    def add_head_output(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        if self.complete or not chunks or (self._first is not None and self._first.logit_source == "output"):
            return
        self._head_output = local_part(chunks[0]).data_ptr(), chunks[0].grad_fn
        shaped = self._shaped(chunks, time_first)
        if shaped and self._scored + sum(chunk.shape[1] for chunk in shaped) <= self._targets.shape[1]:
            self._add(shaped, "head")

    def add_returned(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        if not chunks or self.overwritten:
            return
        shaped = self._shaped(chunks, time_first)
        if not self.partial:
            from_head, self._chunks = self.result(), []
            self._add(shaped, "output")
            if self._first is None and self._is_overwritten(chunks[0], shaped[0], from_head):
                self.overwritten, self._chunks = True, [from_head] if from_head else []
                self.source = "head" if from_head else None

    def _is_overwritten(self, returned: Tensor, shaped: Tensor, from_head: tuple[Tensor, Tensor] | None) -> bool:
        if are_probabilities(local_part(shaped)):
            return True
        ours = self.result()
        if not (from_head and ours and self._head_output) or local_part(returned).data_ptr() != self._head_output[0]:
            return False
        same_loss, same_log_z = (torch.allclose(a, b, 1e-5, 1e-4, True) for a, b in zip(from_head, ours, strict=True))
        # A scale or a bias that the model applies in place is an operator in the graph. A fused loss's write is none.
        node = returned.grad_fn
        untracked = node is not None and (node is self._head_output[1] or hasattr(node, "saved_tensors"))
        return not same_log_z if same_loss else untracked

    def add_readout(self, states: Tensor, final_norm: str | None) -> None:
        """Make the logits from ``[batch, time, width]`` states, a few at a time, since a fused loss makes none."""
        parts, self._chunks = self._parts, []
        modules = [parts.modules[path] for path in (final_norm, parts.head) if path]
        autocast = torch.is_autocast_enabled(device := states.device.type)
        dtype = torch.get_autocast_dtype(device) if autocast else next(modules[-1].parameters()).dtype
        most = (_LOGIT_BYTES_ON_HOST if on_host(states) else _LOGIT_BYTES) // dtype.itemsize
        with isolated(modules, parts.sharding, states.device, states), CastOnce(modules):
            for values in states.split(max(1, most // (len(states) * (parts.vocab_size or 1))), dim=1):
                if not autocast:
                    values = values.to(next(modules[-1].parameters()).dtype)
                for module in modules:
                    values = float_tensors(module(values))[0]
                self._add([values.full_tensor() if is_distributed(values) else values], "readout")

    def _shaped(self, chunks: Sequence[Tensor], time_first: bool) -> list[Tensor]:
        rows, time = self._targets.shape
        shaped = batch_first(
            [chunk.detach() for chunk in chunks], rows, time, time_first=time_first, offset=self._offset
        )
        self.partial = sum(chunk.shape[1] for chunk in shaped) != time
        return shaped

    def _add(self, chunks: list[Tensor], source: LogitSource) -> None:
        for chunk in chunks:
            logits, start = self._parts.sharding.whole(chunk, 2, self._parts.vocab_size or 0), self._scored
            self._chunks.append(self._kernels.token_losses(logits, self._targets[:, start : start + logits.shape[1]]))
        self.source = source if self.complete else None

    def result(self) -> tuple[Tensor, Tensor] | None:
        """Return the losses and log Z, both ``[batch, time]``, if every position has been scored."""
        if not self.complete or not self._chunks:
            return None
        losses, log_z = (
            torch.cat(part, dim=1) if len(part) > 1 else part[0] for part in zip(*self._chunks, strict=True)
        )
        return losses, log_z
