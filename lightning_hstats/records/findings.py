"""Mistakes that `Checks` has found, and which of its checks have run."""

from dataclasses import dataclass, field

from lightning_hstats.figures.style import visible
from lightning_hstats.records.base import Record

#: These checks continue after a finding, which ends when they pass. The harm of other mistakes stays.
CAN_END = frozenset({"no_gradient", "not_in_optimizer", "not_learning", "updates_lost"})

# By check: what holds if it passes, and the problem in a few words.
_WORDS = {
    "future_leak": ("attention is causal", "Model sees future tokens"),
    "document_leak": ("packed documents do not see each other", "Documents see each other"),
    "padding_leak": ("padding does not affect real tokens", "Padding affects real tokens"),
    "labels_not_shifted": ("labels are shifted", "Labels are not shifted"),
    "labels_shifted_twice": ("labels are shifted only once", "Labels are shifted twice"),
    "padding_in_loss": ("padding is excluded from the loss", "Padding is in the loss"),
    "eos_not_trained": ("the EOS token is trained", "EOS token is not trained"),
    "double_bos": ("sequences have at most one BOS token", "Two BOS tokens"),
    "nothing_supervised": ("sequences have targets", "Sequences without targets"),
    "not_in_optimizer": ("the optimizer has all trainable parameters", "Parameters not in the optimizer"),
    "no_gradient": ("trainable parameters get gradients", "Parameters get no gradient"),
    "updates_lost": ("updates survive rounding", "Updates are lost to rounding"),
    "gradients_not_cleared": ("gradients are cleared between steps", "Gradients are not cleared"),
    "zero_learning_rate": ("the learning rate is above zero", "Learning rate is zero"),
    "not_learning": ("the model is learning", "Model is not learning"),
    "eval_mode": ("the model is in training mode", "Training in eval mode"),
    "replicas_differ": ("replicas have the same weights", "Replicas have different weights"),
    "same_data_on_ranks": ("ranks get different data", "All ranks get the same data"),
    "repeated_data": ("data does not repeat within an epoch", "Data repeats within an epoch"),
    "validation_in_training": ("validation data is held out", "Validation data is trained on"),
    "recompute_differs": ("activation checkpointing recomputes the same values", "Recomputed activations differ"),
    "rows_mix": ("samples in a batch are independent", "Samples affect each other"),
    "random_in_eval": ("eval mode is deterministic", "Eval mode is random"),
    "wrong_loss": ("the cross-entropy is computed correctly", "Cross-entropy is wrong"),
    "clipped_while_scaled": ("gradients are unscaled before clipping", "Scaled gradients are clipped"),
    "weights_untied": ("tied weights are equal", "Tied weights differ"),
    "buffers_differ": ("rotary buffers are initialized", "Rotary buffers are wrong"),
    "checkpoint_incomplete": ("checkpoints hold all trained parameters", "Checkpoint is incomplete"),
    "untrained_tokens": ("target tokens have trained embeddings", "Token embeddings are untrained"),
    "frozen_random_weights": ("frozen weights are pretrained", "Frozen weights are random"),
    "wrong_backward": ("custom backward passes are correct", "Backward pass is wrong"),
    "precision_loss": ("precision holds at late positions", "Precision loss at late positions"),
    "cache_mismatch": ("decoding with the KV cache matches a full pass", "KV cache changes the output"),
}


def what_passed(check: str) -> str:
    """Say what holds in a run that has passed a check. A check of a newer release keeps its name.

    >>> what_passed("future_leak")
    'attention is causal'
    """
    return _WORDS[check][0] if check in _WORDS else check


def what_failed(check: str) -> str:
    """Name the problem that a check finds, in a few words."""
    return _WORDS[check][1] if check in _WORDS else check


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A mistake in how a run is set up. It holds no training text.

    Attributes:
        check: The check that found it, such as "future_leak".
        severity: "error", or "warning" if it may be intentional.
        step: The step at which it was found.
        layer: The first block at fault, or None.
        parameters: The names of the affected parameters.
        ranks: The affected ranks. Empty in a single process.
        summary: What is wrong, in one plain sentence.
        evidence: What was measured.
        advice: How to fix it.

    Example:
        >>> print(Finding(check="zero_learning_rate", severity="error", step=9, summary="It stays at 0."))
        error at step 9 (zero_learning_rate): It stays at 0.
    """

    check: str
    severity: str
    step: int
    layer: int | None = None
    parameters: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    summary: str = ""
    evidence: str = ""
    advice: str = ""

    @property
    def title(self) -> str:
        """What was found and when, in a few words."""
        return f"{self.severity} at step {self.step} ({self.check})"

    def __str__(self) -> str:
        lines = [f"{self.title}: {self.summary}"]
        if self.evidence:
            lines.append(f"evidence: {self.evidence}")
        if self.advice:
            lines.append(f"advice: {self.advice}")
        return "\n".join(visible(line) for line in lines)


@dataclass(frozen=True, kw_only=True, eq=False)
class Found(Record):
    """Stores a `Finding`."""

    KIND = "finding"
    finding: Finding

    @property
    def series(self) -> str:
        return self.finding.check


@dataclass(frozen=True, kw_only=True, eq=False)
class Checked(Record):
    """The state of all checks without a finding. It is stored whenever that changes, so the latest one holds."""

    KIND = "checks"
    passed: tuple[str, ...] = ()
    not_made: dict[str, str] = field(default_factory=dict)  # the skipped checks, with the reasons
