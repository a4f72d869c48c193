"""What a step's cross-entropy takes for log-probabilities, read from its graph without waiting for the device."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_hstats import torch_private
from lightning_hstats.model.capture.losses.from_graph import MOST_NODES, MOVES

CORNER = 8  # first entries of each token's logits, by which it is recognized
_SAMPLE = 16  # tokens


class HeadOutput(NamedTuple):
    node: Any  # in the graph
    corner: Tensor  # [tokens, CORNER]
    width: int


class UsedLogProbs(NamedTuple):
    values: Tensor  # [some tokens, classes]
    operators: tuple[str, ...]  # that changed values, from the loss down to the head, as "LogSoftmax"
    head: HeadOutput  # without its node


def find_used_log_probs(roots: Sequence[Tensor], heads: Sequence[HeadOutput]) -> UsedLogProbs | None:
    """Return the input of the nearest `nll_loss`, which `cross_entropy` calls too, that comes from one of ``heads``."""
    for node, _ in _nodes_below([root.grad_fn for root in roots]):
        values = torch_private.saved_loss_input(node) if node.name().startswith("NllLoss") else None
        if values is None or type(values) is not Tensor or not values.numel():
            continue
        for below, names in _nodes_below([node.next_functions[0][0]]):
            for head in (each for each in heads if each.node is below):
                operators = tuple(name.partition("Backward")[0] for name in names if not name.startswith(MOVES))
                # Classes are the second dimension. Any after it belong to the tokens of one row.
                by_token = values if values.ndim == 2 else values[0].flatten(1).T
                sample = by_token[:: -(-len(by_token) // _SAMPLE)].clone()
                return UsedLogProbs(sample, operators, head._replace(node=None))
    return None


def _nodes_below(nodes: list[Any]) -> list[tuple[Any, tuple[str, ...]]]:
    """Return the nearest nodes, each with the names of those on the way to it."""
    waiting = deque((node, tuple[str, ...]()) for node in nodes)
    found: dict[Any, tuple[str, ...]] = {}
    while waiting and len(found) < MOST_NODES:
        node, names = waiting.popleft()
        if node is not None and node not in found:
            found[node] = names
            waiting.extend((child, (*names, node.name())) for child, _ in node.next_functions)
    return list(found.items())
