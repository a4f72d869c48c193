"""Choosing how a split's losses are got. Its first pass tries every way, and may wait for the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.model.capture.losses import from_graph, from_head
from lightning_hstats.model.capture.losses.from_logits import ScoredLogits
from lightning_hstats.model.capture.losses.reader import (
    SAME,
    SAME_IN_16_BITS,
    LossReader,
    LossRequest,
    Returned,
    TokenLosses,
    distance,
)
from lightning_hstats.model.discovery.description import GraphPath, LogitSource, LossPlan, LossSource
from lightning_hstats.model.discovery.logit_scale import LogitScale, possible_scales
from lightning_hstats.model.discovery.logits import are_probabilities
from lightning_hstats.model.discovery.routes import Route
from lightning_hstats.model.discovery.sharding import local_part


def reader_for(request: LossRequest, plan: LossPlan) -> LossReader | None:
    """Return what gets the losses of a later pass. Only logits give those of other targets, so a graph cannot."""
    if plan.source is None:
        return None
    if plan.source == "log_probs":
        return from_head.ReturnedLogProbs(request, plan.scale)
    if plan.source == "head":
        return from_head.HeadRun(request, plan.scale)
    assert plan.logits is not None
    if plan.graph is not None and request.other_targets is None:
        return from_graph.GraphLosses(request, plan.logits, plan.graph)
    return ScoredLogits(request, plan.logits, plan.scale)


class FirstPassLosses(LossReader):
    """Scores the model's own logits, and then sees whether a cheaper way gives the same. `plan` holds the choice.

    Args:
        training: The plan for training passes, if this is an evaluation and there is one.
    """

    wants_routes = True

    def __init__(self, request: LossRequest, training: LossPlan | None, *, is_training: bool) -> None:
        super().__init__(request)
        # Only with gradients can an overwrite always be told.
        self.plan = LossPlan(overwritten=training is not None and training.overwritten)
        self._is_fused_in_training = is_training or (training is not None and training.relies_on_head)
        self._training = training
        self._head_scale = training.scale if training is not None and training.logits == "head" else LogitScale()
        self._of_head = ScoredLogits(request, "head", self._head_scale)
        self._of_output, self._of_loss = ScoredLogits(request, "output"), ScoredLogits(request, "loss")
        self._ended_routes, self._is_changed = 0, False
        self._loss_logits: list[Tensor] = []  # of the latest route
        self._head_output: Tensor | None = None
        self._head_node: Any = None  # in the autograd graph, before the model or its loss has worked on the output
        self._returned: Returned | None = None
        self._logits: tuple[Tensor, Any] | None = None  # those that were scored, by token, and their node
        self._logits_time_first = False  # as the model made them
        self._result: TokenLosses | None = None

    @property
    def needs_states(self) -> bool:
        if self._returned is None:
            return True
        is_generating = (self._of_head.partial or self._of_output.partial) and not self._is_fused_in_training
        parts = self.request.parts
        can_read = parts.readout_fn is not None or (parts.head is not None and not self.plan.changes_logits)
        return self._result is None and can_read and not is_generating

    def add_head_output(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        self.plan = replace(self.plan, head_calls=self.plan.head_calls + 1)
        if self._result is not None or not chunks:
            return
        self._head_output, self._head_node = chunks[0].detach(), chunks[0].grad_fn
        self._of_head.add_logits(chunks, time_first=time_first)
        self._choose_logits(self._of_head, "head", chunks, time_first)

    def add_route(self, route: Route, *, time_first: bool) -> None:
        self._ended_routes += route.has_end
        self._is_changed |= route.has_end and route.is_changed
        if route.is_changed and not self._of_loss.scorer.complete and (logits := route.logits()) is not None:
            self._of_loss.add_logits([logits], time_first=time_first)
            self._loss_logits, self._logits_time_first = [logits], time_first

    def add_returned(self, returned: Returned, *, time_first: bool) -> None:
        self.plan = replace(self.plan, returns_logits=bool(returned.logits))
        if not returned.logits and self.plan.head_calls:
            self._follow_routes()
        self._loss_logits = []
        if not self.plan.overwritten:
            self._of_output.add_logits(returned.logits, time_first=time_first)
            if self._of_output.result() is not None and self._is_overwritten(returned.logits[0], time_first):
                self.plan = replace(self.plan, overwritten=True)
            else:
                self._choose_logits(self._of_output, "output", returned.logits, time_first)
        self._returned, self._head_output = returned._replace(logits=()), None
        if self.needs_states:
            self.plan = replace(self.plan, source="head")

    def _follow_routes(self) -> None:
        """The model keeps its logits to itself, so they may be more than the head's output."""
        training = self._training
        is_seen = self._is_changed or self._ended_routes == self.plan.head_calls
        if not is_seen and (training is None or training.logits == "head" or not training.changes_logits):
            is_unproven = self._result is not None and (training is None or training.is_unproven)
            self.plan = replace(self.plan, scale=self._head_scale, is_unproven=is_unproven)
        elif self._is_changed or not is_seen:
            self._result, self._logits = None, None
            self.plan = replace(self.plan, source=None, logits=None, changes_logits=True)
            chunks = self._loss_logits if self.plan.head_calls == 1 else []
            self._choose_logits(self._of_loss, "loss", chunks, self._logits_time_first)

    def _choose_logits(
        self, scored: ScoredLogits, source: LogitSource, chunks: Sequence[Tensor], time_first: bool
    ) -> None:
        if scored.result() is None:
            return
        self._result, self._logits = scored.result(), None
        self.plan = replace(self.plan, source="logits", logits=source)
        if len(chunks) == 1 and chunks[0].grad_fn is not None and not scored.partial:
            self._logits = scored.by_token(chunks, time_first=time_first)[0], chunks[0].grad_fn
            self._logits_time_first = time_first

    def _is_overwritten(self, returned: Tensor, time_first: bool) -> bool:
        """Whether the model's loss has worked in place on the logits that it returns."""
        by_token = self._of_output.by_token([returned], time_first=time_first)[0]
        if are_probabilities(local_part(by_token)):
            return True
        before, after = self._of_head.result(), self._of_output.result()
        if before is None or after is None or self._head_output is None:
            return False
        if local_part(returned).data_ptr() != local_part(self._head_output).data_ptr():
            return False
        if _are_close(before.losses, after.losses):
            return not _are_close(before.log_z, after.log_z)
        # A scale or a bias that the model applies in place is an operator in the graph. A fused loss's write is none.
        node = returned.grad_fn
        return node is not None and (node is self._head_node or hasattr(node, "saved_tensors"))

    def add_states(self, states: Tensor, final_norm: str | None) -> None:
        assert self._returned is not None
        request, counted = self.request, self.request.targets >= 0
        if not request.may_run_head:
            return
        scales = possible_scales(request.parts)
        try:
            results = [each for each in from_head.run_head(request, states, final_norm, scales) if each is not None]
        except RuntimeError as error:
            if "memory" in str(error):
                raise
            self.plan = replace(self.plan, source=None)  # what was taken for the head does not fit the states
            return
        theirs = from_head.returned_losses(self._returned, request.targets)
        gaps = [self._gap(each.losses, theirs) for each in results]
        best = min(range(len(results)), key=gaps.__getitem__)
        self._result, self.plan = results[best], replace(self.plan, scale=scales[best])
        is_narrow = request.autocast is not None or states.dtype.itemsize < 4
        if theirs is not None and distance(self._result.losses, theirs, counted) < (
            SAME_IN_16_BITS if is_narrow else SAME
        ):
            source: LossSource = "log_probs" if from_head.has_plain_head(request) else "head"
            self.plan = replace(self.plan, source=source, is_verified=True)

    def _gap(self, losses: Tensor, theirs: Tensor | None) -> float:
        """Return how far ``losses`` lie from what the model says itself; 0 if it says nothing."""
        assert self._returned is not None
        counted = (self.request.targets >= 0).to(losses.device)
        if theirs is not None:
            return float((losses - theirs.to(losses))[counted].abs().sum())
        if self._returned.loss is not None:
            return abs(float(losses[counted].mean()) - float(self._returned.loss.detach()))
        return 0.0

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        held, self._logits = self._logits, None
        if held is None or self._result is None or self.plan.overwritten:
            return
        (logits, node), targets = held, self.request.targets
        found = from_graph.find_log_probs(roots, node)
        if found is None or type(logits) is not Tensor:
            return
        fitting = []
        for time_first in (False, True):
            read = from_graph.read(found.values, logits, targets, time_first=time_first)
            if read is not None and _agree(self._result.losses, read.losses, targets >= 0, found.values.dtype):
                fitting.append(time_first)
        if len(fitting) > 1:  # one row reads the same either way, but a later batch may have more
            if any(name.startswith(("Transpose", "Permute")) for name in found.operators):
                return
            fitting = [self._logits_time_first]
        if fitting:
            self.plan = replace(self.plan, source="graph", graph=GraphPath(found.operators, fitting[0]))

    def result(self) -> TokenLosses | None:
        return self._result


def _agree(ours: Tensor, theirs: Tensor, counted: Tensor, dtype: torch.dtype) -> bool:
    """Compare losses, of which ``theirs`` were rounded to ``dtype``. A new model's vary hardly more than by that."""
    if distance(ours, theirs, counted) < SAME:
        return True
    ours, theirs, rounding = ours.cpu()[counted.cpu()], theirs.cpu()[counted.cpu()], 2 * torch.finfo(dtype).eps
    return dtype.itemsize < 4 and len(ours) > 1 and torch.allclose(ours, theirs.to(ours), rounding, rounding)


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=1e-4, equal_nan=True)
