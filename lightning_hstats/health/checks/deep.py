"""What the checks share that run only after the last step."""

from lightning_hstats.health.checks.family import Family, Review
from lightning_hstats.health.checks.repeats import Cut, can_be_cut
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.probe.runner import Runner


class DeepFamily(Family):
    """Each rank runs it by itself, so it is skipped where a pass waits for other ranks."""

    is_deep = is_only_deep = True

    def review(self, review: Review) -> None:
        runner = self.run.probe.runner
        if runner is None or not review.batches:
            review.skip("it needs extra passes, and there is no probe", *self.checks)
        elif self.run.probe.passes_are_collective:
            review.skip("the model is sharded, or its ranks exchange tensors", *self.checks)
        else:
            self.examine(review, runner, review.batches[-1])

    def examine(self, review: Review, runner: Runner, batch: TrainedBatch) -> None:
        raise NotImplementedError


def longest_row(runner: Runner, batch: TrainedBatch, tokens: int) -> Cut | None:
    """Return a cut to so many real tokens of the longest row, or None if only the whole call can be repeated."""
    if not can_be_cut(runner, batch.example):
        return None
    row = int(batch.token_mask.sum(1).argmax())
    return [row], min(batch.ids.shape[1], int(batch.token_mask[row].int().argmax()) + tokens)
