"""Scoring the logits that the model makes. It serves compiled steps, and any loss."""

from collections.abc import Sequence

from torch import Tensor

from lightning_hstats.model.capture.losses.reader import LossReader, LossRequest, Returned, Scorer, TokenLosses
from lightning_hstats.model.discovery.description import LogitSource
from lightning_hstats.model.discovery.logits import batch_first


class ScoredLogits(LossReader):
    """Scores what the model returns, which has its scaling and soft-cap, or else the head's output.

    Args:
        source: Which of the two.
    """

    def __init__(self, request: LossRequest, source: LogitSource) -> None:
        super().__init__(request)
        self._source, self.scorer = source, Scorer(request)
        self.partial = False  #: the model made logits for only some positions

    def add_head_output(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        if self._source == "head":
            self.add_logits(chunks, time_first=time_first)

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
        if self.scorer.scored + length == time or (self._source == "head" and self.scorer.scored + length < time):
            for chunk in shaped:
                self.scorer.add(chunk)

    def by_token(self, chunks: Sequence[Tensor], *, time_first: bool) -> list[Tensor]:
        rows, time = self.request.targets.shape
        detached = [chunk.detach() for chunk in chunks]
        return batch_first(detached, rows, time, time_first=time_first, offset=self.request.offset)

    def result(self) -> TokenLosses | None:
        return self.scorer.result()
