"""Whether the model runs as it should in training, and learns anything."""

import math

import torch
from torch import Tensor, nn

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import CheckedRun, Family, Review, some_names
from lightning_hstats.model.discovery.parameters import held_by
from lightning_hstats.model.discovery.special_ids import SpecialIds
from lightning_hstats.model.discovery.tree import ancestors, unwrapped, within

_PATIENCE = 100  # steps
_NEAR_UNIFORM = 0.98  # of a uniform guess's loss; the tokens' frequencies alone give about 0.7
_WORSE_THAN_COUNTING = 1.05
_MOST_PAIRS = 2**14  # of a token and its target


class NotLearning(Family):
    checks = ("not_learning",)

    def __init__(self, run: CheckedRun, special: SpecialIds) -> None:
        super().__init__(run, special)
        self._lowest = math.inf
        self._pairs = torch.zeros(0, 2, dtype=torch.int64, device="cpu")

    def review(self, review: Review) -> None:
        losses = [batch.mean_loss for batch in review.batches if batch.mean_loss is not None]
        size = self.run.model.vocab_size
        if not review.trains_language or not size or self.run.description.no_losses is not None:
            review.skip("the step's loss is not known to be a cross-entropy on text", *self.checks)
            return
        self._lowest = min([self._lowest, *filter(math.isfinite, losses)])
        if self._lowest < _NEAR_UNIFORM * math.log(size):
            review.passes(*self.checks)
            return
        for batch in review.batches:
            pairs = torch.stack([batch.ids, batch.next_targets], 2)[batch.next_targets >= 0]
            self._pairs = torch.cat([self._pairs, pairs])[-_MOST_PAIRS:]
        if review.steps_seen >= _PATIENCE and not review.batches:
            return  # later reviews seldom examine a batch, and the last one's reason stands
        if review.steps_seen < _PATIENCE or not losses or not math.isfinite(losses[-1]):
            review.skip(f"it needs {_PATIENCE} steps with a finite loss", *self.checks)
        elif review.rates.steps and not review.rates.has_been_at_full_rate:
            review.skip("at the last examined batch, the learning rate was 0 or still warming up", *self.checks)
        elif not self._lowest > _WORSE_THAN_COUNTING * (by_counting := _loss_by_counting(self._pairs, size)):
            review.skip("a bigram model does no better than uniform guessing on this data", *self.checks)
        else:
            review.find(
                "not_learning",
                "warning",
                f"After {review.steps_seen:,} steps, the model predicts no better than uniform guessing.",
                evidence=(
                    f"the loss is {losses[-1]:.3f}; uniform guessing among {size:,} tokens gives "
                    f"{math.log(size):.3f}, and a bigram model gives {by_counting:.3f}"
                ),
                advice="Check the learning rate: from scratch, Adam needs about 1e-4 to 1e-3. Then read some batches.",
            )


def _loss_by_counting(pairs: Tensor, size: int) -> float:
    """Return the loss of predicting each ``[pairs, 2]`` target from the other pairs, or that of a guess if lower."""

    def others(values: Tensor) -> Tensor:
        _, places, counts = values.unique(return_inverse=True, return_counts=True)
        return torch.take(counts, places).double() - 1

    tokens, targets = pairs.unbind(1)
    by_frequency = (others(targets) + len(targets.unique()) / size) / (len(pairs) - 1 + len(targets.unique()))
    same_pair, same_token = others(tokens * 2**31 + targets), others(tokens)
    losses = [-((same_pair + weight * by_frequency) / (same_token + weight)).log().mean() for weight in (2, 16, 1e3)]
    return min(math.log(size), *map(float, losses))


class EvalMode(Family):
    checks = ("eval_mode",)
    needs_sequences = False

    def review(self, review: Review) -> None:
        if not review.batches:
            return
        parts, example = self.run.model, review.batches[-1].example
        evaluating = set(map(id, example.in_eval_mode))
        # A teacher or a reference model beside the watched one is rightly in eval mode.
        watched = parts.callers[-1] if parts.callers else ""
        names = [
            path
            for path, module in parts.modules.items()
            if id(unwrapped(module)) in evaluating and within(path, watched) and depends_on_mode(unwrapped(module))
        ]
        held = held_by(self.run.optimizers).keys() & map(id, parts.root.parameters()) if names else set()
        names = [path for path in names if self._is_trained(path, evaluating, held)]
        if not names:
            review.passes(*self.checks)
            return
        review.find(
            "eval_mode",
            "warning",
            "The model is trained in eval mode, so dropout is off and batch norm statistics are not updated.",
            evidence=f"{some_names(names)} ran in eval mode in a training step",
            advice=(
                "Call `model.train()`. `from_pretrained` returns a model in eval mode, and Lightning does not change "
                "that."
            ),
            layer=weights.first_block(parts, names),
        )

    def _is_trained(self, path: str, evaluating: set[int], held: set[int]) -> bool:
        """Whether the nearest module with parameters, from ``path`` up, has one that is trained."""
        parts = self.run.model
        for owner in (parts.modules[each] for each in (path, *ancestors(path)) if each in parts.modules):
            parameters = list(owner.parameters())
            if parameters:
                # Outside the blocks that module may be the whole model, around a part that was frozen on purpose.
                is_own = weights.block_of(parts, path) is not None or id(unwrapped(owner)) in evaluating
                return is_own and any(p.requires_grad and (not held or id(p) in held) for p in parameters)
        return False


def depends_on_mode(module: nn.Module) -> bool:
    """Whether a module itself has dropout, or the running statistics of a batch norm."""
    if "BatchNorm" in type(module).__name__:
        return bool(getattr(module, "track_running_stats", True))
    is_dropout = "Dropout" in type(module).__name__
    rates = (value for name, value in vars(module).items() if "drop" in name or (is_dropout and name == "p"))
    return any(type(rate) is float and 0 < rate < 1 for rate in rates)
