"""Whether the weights that a fine-tune leaves frozen have ever been trained."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import Family, Review, some_names
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.parameters import is_dense
from lightning_hstats.model.discovery.sharding import is_distributed
from lightning_hstats.model.discovery.tree import unwrapped

_NEAR_CHANCE = 0.9  # of a uniform guess's loss
_LEAST_TARGETS = 16
_SAMPLED_ROWS, _MOST_TOKENS = 1024, 4096
_BLANK = 0.1  # of a typical row's distance from zero, or from the mean. GPT-2's rarest tokens have about 0.4


class FrozenWeights(Family):
    checks = ("frozen_random_weights", "untrained_tokens")

    def review(self, review: Review) -> None:
        parts = self.run.model
        ends = [parts.modules[path] for path in (parts.embedding, parts.head) if path is not None]
        is_trained = [any(each.requires_grad for each in module.parameters() if each.ndim > 1) for module in ends]
        if not ends or any(is_trained):
            review.skip("the embedding or the head is trained", *self.checks)
            if ends and all(is_trained):
                review.passes("untrained_tokens")
        elif review.batches:
            if review.is_early and "frozen_random_weights" not in review.passed_before:
                self._check_base(review)
            if review.is_thorough:
                self._check_tokens(review)

    def _check_base(self, review: Review) -> None:
        parts, check = self.run.model, "frozen_random_weights"
        batches = [b for b in review.batches if b.mean_loss is not None and b.labelled.sum() >= _LEAST_TARGETS]
        losses = [batch.mean_loss for batch in batches if batch.mean_loss is not None]
        if not losses or not parts.vocab_size or self.run.description.no_losses is not None:
            review.skip("no examined batch had a loss on enough tokens", check)
            return
        if min(losses) < _NEAR_CHANCE * math.log(parts.vocab_size):
            review.passes(check)
            return
        # Training leaves no norm's weights all equal. So a trained model on foreign data is not taken for a random one.
        norms = {
            name: each
            for name, each in weights.named_parameters(parts).items()
            if each.ndim == 1 and name.endswith(("weight", "scale")) and not each.requires_grad and is_dense(each)
            if each.numel() > 1 and weights.block_of(parts, name) is not None
        }
        untouched = [name for name, each in norms.items() if len(weights.sample(each, 64).unique()) == 1]
        if not untouched:
            review.skip(
                "the loss is near that of uniform guessing, but nothing shows that the frozen weights are random", check
            )
            return
        review.find(
            check,
            "error",
            "The frozen weights were never trained, so the fine-tune starts from a random model.",
            evidence=(
                f"the loss is {min(losses):.3f}, uniform guessing gives {math.log(parts.vocab_size):.3f}, and "
                f"{some_names(untouched)} still have their initial values"
            ),
            advice=(
                "Check that the pretrained weights were loaded. `load_state_dict(..., strict=False)` silently skips "
                "keys with another prefix, and lists them in its result."
            ),
            layer=weights.first_block(parts, untouched),
        )

    def _check_tokens(self, review: Review) -> None:
        parts, check = self.run.model, "untrained_tokens"
        table = getattr(unwrapped(parts.modules[parts.embedding]), "weight", None) if parts.embedding else None
        if table is None or not is_dense(table) or is_distributed(table) or parts.sharding.swaps_storage:
            review.skip("the embedding's rows cannot be read", check)
            return
        # An id that is never a target may stand for an image or for padding, and need no embedding.
        targets = torch.cat([batch.targets[batch.targets >= 0] for batch in review.batches]).unique()
        tokens = targets[(targets < len(table)) & (targets != (-1 if self.special.pad is None else self.special.pad))]
        tokens = tokens[-_MOST_TOKENS:]  # added tokens come last
        if not len(tokens):
            review.skip("no examined batch had a target", check)
            return
        rows, sample = table[tokens.to(table.device)].float(), table[:: -(-len(table) // _SAMPLED_ROWS)].float()
        is_blank = _is_near(rows, sample, torch.zeros_like(sample[0])) | _is_near(rows, sample, sample.mean(0))
        blank = tokens[is_blank.cpu()].tolist()
        suspects = blank or self._added_and_unknown(review.batches, tokens.tolist())
        if not suspects:
            review.passes(check)
            return
        why = (
            "are zero or the mean of the others"
            if blank
            else "were added, and their loss is worse than uniform guessing"
        )
        review.find(
            check,
            "error" if blank else "warning",
            "The data contains tokens whose embeddings are frozen and untrained, so the model cannot learn them.",
            evidence=f"the embeddings of ids {some_names(list(map(str, suspects)))} {why}",
            advice=(
                "Train their embeddings. In PEFT, pass `trainable_token_indices`, or "
                '`modules_to_save=["embed_tokens", "lm_head"]`.'
            )
            + ("" if blank else " If the base model has been trained on them, ignore this check."),
        )

    def _added_and_unknown(self, batches: Sequence[TrainedBatch], tokens: list[int]) -> list[int]:
        """Rows that start at random look like any others, so go by the tokenizer and by a model that knows the rest."""
        added = set(getattr(self.run.vocabulary.tokenizer, "added_tokens_decoder", None) or ())
        added -= {self.special.bos, self.special.eos}
        batch, chance = batches[-1], math.log(self.run.model.vocab_size or 1)
        losses, targets = batch.example.losses, batch.example.tokens.targets
        if losses is None or targets is None or batch.mean_loss is None or batch.mean_loss > _NEAR_CHANCE * chance:
            return []
        losses, targets = losses.cpu(), targets.cpu()
        of_token = {token: losses[targets == token] for token in added.intersection(tokens)}
        return sorted(token for token, each in of_token.items() if len(each) > 1 and each.min() > chance)


def _is_near(rows: Tensor, sample: Tensor, centre: Tensor) -> Tensor:
    """The mean of a sample is not quite that of all rows."""
    limit = max(_BLANK, 2 / len(sample) ** 0.5) * (sample - centre).norm(dim=1).median()
    is_near: Tensor = (rows - centre).norm(dim=1) < limit
    return is_near
