"""Scoring the logits that the model makes. It serves compiled steps, and any loss."""

from collections.abc import Sequence

from torch import Tensor

from lightning_hstats.model.capture.losses.reader import LossReader, LossRequest, Returned, Scorer, TokenLosses
from lightning_hstats.model.discovery.description import LogitSource
from lightning_hstats.model.discovery.logit_scale import LogitScale
from lightning_hstats.model.discovery.logits import batch_first
from lightning_hstats.model.discovery.routes import Route

_SCALED_CHUNKS = 8  # scaling copies the logits


class ScoredLogits(LossReader):
    """Scores what the model returns, which has its scaling and soft-cap; or what its loss takes; or the head's output.

    Args:
        source: Which of the three.
        scale: What is still to be done to those logits.
    """

    def __init__(self, request: LossRequest, source: LogitSource, scale: LogitScale | None = None) -> None:
        super().__init__(request)
        self._source, self._scale, self.scorer = source, scale or LogitScale(), Scorer(request)
        self.wants_routes = source == "loss"
        self.partial = False  #: the model made logits for only some positions

    def add_head_output(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        if self._source == "head":
            self.add_logits(chunks, time_first=time_first)

    def add_route(self, route: Route, *, time_first: bool) -> None:
        if (logits := route.logits()) is not None:
            self.add_logits([logits], time_first=time_first)

    def add_returned(self, returned: Returned, *, time_first: bool) -> None:
        if self._source == "output":
            self.add_logits(returned.logits, time_first=time_first)

    def add_logits(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        """Take the logits of the next positions, as the model lays them out."""
        if self.scorer.complete or not chunks:
            return
        shaped = self.by_token(chunks, time_first=time_first)
        length, time = sum(chunk.shape[1] for chunk in shaped), self.request.targets.shape[1]
        self.partial = length != time
        # The head may be called for one chunk after another, but the model returns only once.
        if self.scorer.scored + length == time or (self._source != "output" and self.scorer.scored + length < time):
            for chunk in shaped:
                pieces = chunk.chunk(_SCALED_CHUNKS, dim=1) if self._scale.operations else [chunk]
                for piece in pieces:
                    self.scorer.add(self._scale.apply(piece))

    def by_token(self, chunks: Sequence[Tensor], *, time_first: bool) -> list[Tensor]:
        rows, time = self.request.targets.shape
        detached = [chunk.detach() if chunk.requires_grad else chunk for chunk in chunks]
        return batch_first(detached, rows, time, time_first=time_first, offset=self.request.offset)

    def result(self) -> TokenLosses | None:
        return self.scorer.result()
