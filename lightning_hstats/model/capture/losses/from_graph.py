"""Reading the log-probabilities that an eager cross-entropy keeps in its graph for the backward pass."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats import torch_private
from lightning_hstats.functional.jumps import widened
from lightning_hstats.model.capture.losses.from_logits import ScoredLogits
from lightning_hstats.model.capture.losses.reader import LossRequest, TokenLosses
from lightning_hstats.model.discovery.description import GraphPath, LogitSource
from lightning_hstats.model.discovery.tokens import on_device

MOST_NODES = 64  # searched from the loss down; extra terms and scaling put a few before the log-softmax
# Operators that move values and change none. A temperature, or any other, makes the graph's loss another than ours.
MOVES = ("View", "UnsafeView", "Reshape", "Slice", "Transpose", "Permute", "Clone", "ToCopy", "Alias", "Squeeze")


class _Logits(NamedTuple):
    chunk: Tensor  # detached, as the model lays them out
    node: Any  # that made them
    version: int | None
    time_first: bool


class GraphLosses(ScoredLogits):
    """Holds a pass's logits unread until the backward pass. If the graph then has no losses for them, it scores them.

    Args:
        path: As the first pass showed it.
    """

    def __init__(self, request: LossRequest, source: LogitSource, path: GraphPath) -> None:
        super().__init__(request, source)
        self._path = path
        self._logits: _Logits | None = None
        self._read: TokenLosses | None = None

    def add_logits(self, chunks: Sequence[Tensor], *, time_first: bool) -> None:
        if self._logits is not None or self._read is not None:
            return
        if len(chunks) == 1 and chunks[0].grad_fn is not None:
            (chunk,) = chunks
            self._logits = _Logits(chunk.detach(), chunk.grad_fn, torch_private.version(chunk), time_first)
        else:
            super().add_logits(chunks, time_first=time_first)

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        logits = self._take_logits()
        if logits is None:
            return
        found = find_log_probs(roots, logits.node)
        shaped = self.by_token([logits.chunk], time_first=logits.time_first)
        if found is not None and found.operators == self._path.operators and shaped:
            self._read = read(found.values, shaped[0], self.request.targets, time_first=self._path.time_first)
        if self._read is None:
            super().add_logits([logits.chunk], time_first=logits.time_first)

    def result(self) -> TokenLosses | None:
        logits = self._take_logits()
        if logits is not None:  # no backward pass has come, as after a loss that is not finite
            super().add_logits([logits.chunk], time_first=logits.time_first)
        return self._read or super().result()

    def _take_logits(self) -> _Logits | None:
        """Return the held logits, unless the step has written to them since."""
        logits, self._logits = self._logits, None
        return logits if logits is not None and torch_private.version(logits.chunk) == logits.version else None


class LogProbs(NamedTuple):
    values: Tensor  # [tokens, vocabulary], or with two dimensions for the tokens
    operators: tuple[str, ...]  # between the logits and their log-softmax


def find_log_probs(roots: Sequence[Tensor], logits_node: Any) -> LogProbs | None:
    """Return the log-softmax of the logits that ``logits_node`` made, if the graph holds it."""
    waiting, seen = deque(root.grad_fn for root in roots), set[Any]()
    while waiting and len(seen) < MOST_NODES:
        node = waiting.popleft()
        if node is None or node in seen or node is logits_node:
            continue
        seen.add(node)
        operators = _moves_between(node, logits_node) if node.name().startswith("LogSoftmaxBackward") else None
        values = None if operators is None else torch_private.saved_log_probs(node)
        if operators is not None and values is not None and type(values) is Tensor:
            return LogProbs(values, operators)
        waiting.extend(child for child, _ in node.next_functions)
    return None


def _moves_between(log_softmax: Any, logits_node: Any) -> tuple[str, ...] | None:
    node, operators = log_softmax.next_functions[0][0], []
    while node is not logits_node:
        if node is None or not node.name().startswith(MOVES):
            return None
        if node.name().startswith(("Slice", "Transpose", "Permute")):  # whether a reshape copies depends on the shape
            operators.append(node.name())
        node = node.next_functions[0][0]
    return tuple(operators)


def read(log_probs: Tensor, logits: Tensor, targets: Tensor, *, time_first: bool) -> TokenLosses | None:
    """Pick our own targets from the graph's log-probabilities, which may leave out each row's last position."""
    rows, time = targets.shape
    vocab_size = logits.shape[2]
    length, rest = divmod(log_probs.numel(), max(1, rows * vocab_size))
    if rest or length not in (time, time - 1) or logits.shape[1] != time or log_probs.shape[-1] != vocab_size:
        return None
    index = on_device(targets, logits.device).clamp(0, vocab_size - 1).unsqueeze(2)
    if log_probs.ndim == 2:
        log_probs = log_probs.reshape(*((length, rows) if time_first else (rows, length)), vocab_size)
    if time_first:
        log_probs = log_probs.transpose(0, 1)
    if log_probs.shape != (rows, length, vocab_size):
        return None
    picked = log_probs.gather(2, index) if length == time else pad(log_probs.gather(2, index[:, :-1]), (0, 0, 0, 1))
    losses = widened(picked.squeeze_(2).neg_())
    return TokenLosses(losses, losses + logits.gather(2, index).squeeze_(2))
