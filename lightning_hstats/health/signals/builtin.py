"""The signals that every run has: of each block's states, and of each step."""

from functools import partial

from lightning_hstats.records.signals import Signal

_typical = partial(Signal, per="block", merge="geometric_mean", bad="either", tag="")  # a few huge tokens hardly count
_largest = partial(Signal, per="block", merge="max", least_change=2.5, tag="")

TYPICAL = (
    _typical("norm", least_change=1.3, least_drift=1.35),
    _typical("jump", least_change=1.5),
)
LARGEST = (
    _largest("norm_max"),
    _largest("jump_max"),
    _largest("first_norm"),
)
STATES = TYPICAL + LARGEST
LOSS = Signal("loss", scale="asinh", least_change=1.5, least_drift=1.25, tag="")
# What kind of text a batch holds. Tokenizers number their tokens by kind and by frequency, so the ids tell much.
OF_TOKENS = (
    Signal("distinct_tokens", bad=None, scale="linear", tag=""),
    Signal("typical_token_id", merge="geometric_mean", bad=None, tag=""),
)
BUILT_IN = (
    *STATES,
    LOSS,
    Signal("grad_norm", merge="root_of_sum", least_change=20, least_lasting=4, tag=""),
    *OF_TOKENS,
    Signal("learning_rate", bad=None, tag=""),
)

# A block's typical norm over that of the block before it. What a batch does to all blocks cancels in it.
GAIN = Signal("gain", per="block", bad="either", least_change=1.2, least_lasting=1.05)

# What the rules need to know about a step. These are stored, but neither judged nor drawn.
FACTS = (
    Signal("tokens", merge="sum", bad=None),
    Signal("loss_scaled", merge="max", bad=None),
    Signal("depth", per="block", bad=None),  # how many blocks ran before this one in its pass
    Signal("epoch", merge="max", bad=None),
    Signal("mid_epoch", merge="min", bad=None),  # 1 unless the step holds an epoch's first batch
    Signal("checksum", merge="sum", bad=None),  # of the step's tokens, however its rows are spread over ranks
    Signal("trial", merge="max", bad=None),  # 1 where recovery ran the step on earlier weights, to see how they do
    # On the first step after a resume:
    Signal("resumed", merge="max", bad=None),
    Signal("new_probe", merge="max", bad=None),
    Signal("optimizer_lost", merge="max", bad=None),
    Signal("saved_rate", merge="max", bad=None),  # the rate that the optimizer held when the checkpoint was saved
)
# What a diagnosis needs to know about a step's update. These too are only stored.
OF_UPDATES = (
    Signal("block_learning_rate", per="block", merge="max", bad=None),  # of the group that holds most of its weights
    Signal("broken_weights", per="block", merge="max", bad=None),  # 1 if they were not finite before the update
    Signal("broken_outer_weights", merge="max", bad=None),
)
RESERVED = frozenset(signal.name for signal in (*BUILT_IN, GAIN, *FACTS, *OF_UPDATES))


def names(signals: tuple[Signal, ...]) -> tuple[str, ...]:
    """Return the names of some signals. Stored declarations may differ from today's in all else."""
    return tuple(signal.name for signal in signals)
