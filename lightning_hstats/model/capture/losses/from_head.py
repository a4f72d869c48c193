"""The losses of a pass whose fused loss makes no logits: from its log-probabilities, or by running the head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from lightning_hstats.functional.devices import on_host
from lightning_hstats.model.capture.losses.reader import LossReader, LossRequest, Returned, Scorer, TokenLosses
from lightning_hstats.model.discovery.logit_scale import LogitScale
from lightning_hstats.model.discovery.sharding import gathered
from lightning_hstats.model.discovery.stream import float_tensors
from lightning_hstats.model.probe.casts import CastOnce
from lightning_hstats.model.probe.isolation import call_on_its_device, isolated

# An accelerator reads the head's whole weight for each chunk, which only many tokens outweigh.
_LOGIT_BYTES, _LOGIT_BYTES_ON_HOST = 2**27, 2**26
_SHARDED_CHUNKS = 16  # each call of a sharded head is a collective, so their number must not follow a rank's batch


class _FromStates(LossReader):
    def __init__(self, request: LossRequest, scale: LogitScale) -> None:
        super().__init__(request)
        self._scale = scale
        self._result: TokenLosses | None = None

    def result(self) -> TokenLosses | None:
        return self._result


class HeadRun(_FromStates):
    """Makes the logits from the last states, a few at a time, in the precision of training."""

    @property
    def needs_states(self) -> bool:
        return self.request.may_run_head

    def add_states(self, states: Tensor, final_norm: str | None) -> None:
        (self._result,) = run_head(self.request, states, final_norm, [self._scale])


class ReturnedLogProbs(_FromStates):
    """Takes the model's own log-probability of each target. Log Z is the target's logit less that."""

    _losses: Tensor | None = None

    @property
    def needs_states(self) -> bool:
        return True

    def add_returned(self, returned: Returned, *, time_first: bool) -> None:
        self._losses = returned_losses(returned, self.request.targets)

    def add_states(self, states: Tensor, final_norm: str | None) -> None:
        if self._losses is None or not has_plain_head(self.request):
            return
        parts = self.request.parts
        head = parts.modules[parts.head or ""]
        assert isinstance(head, nn.Linear)
        if final_norm is not None:
            with _running(self.request, [parts.modules[final_norm]], states):
                states = float_tensors(call_on_its_device(parts.modules[final_norm], states, parts.sharding))[0]
        targets = self.request.targets.to(head.weight.device).clamp(0, head.out_features - 1)
        logits = (embedding(targets, head.weight) * states.to(targets.device)).sum(2, dtype=self._losses.dtype)
        if head.bias is not None:
            logits = logits + head.bias[targets]
        self._result = TokenLosses(self._losses, self._scale.apply(logits).to(self._losses.device) + self._losses)


def returned_losses(returned: Returned, targets: Tensor) -> Tensor | None:
    """Return the ``[batch, time]`` losses in what the model gave, which may leave out each row's last position."""
    rows, time = targets.shape
    log_probs = returned.log_probs
    if log_probs is None or log_probs.shape not in ((rows, time), (rows, time - 1)):
        return None
    losses = -log_probs.detach().to(torch.promote_types(log_probs.dtype, torch.float32))
    return pad(losses, (0, time - losses.shape[1]))


def has_plain_head(request: LossRequest) -> bool:
    """Whether the head is a linear layer whose whole weight is at hand, so that one row of it gives one logit."""
    parts = request.parts
    head = parts.modules[parts.head or ""]
    if type(head) is not nn.Linear or parts.sharding.hides_parameters or parts.readout_fn is not None:
        return False
    is_plain = type(head.weight) in (nn.Parameter, Tensor) and not head.weight.is_meta
    return is_plain and head.weight.shape == (head.out_features, head.in_features)


def run_head(
    request: LossRequest, states: Tensor, final_norm: str | None, scales: Sequence[LogitScale]
) -> list[TokenLosses | None]:
    """Return the losses under each of ``scales``, from ``[batch, time, width]`` states."""
    parts = request.parts
    modules = [parts.modules[path] for path in (final_norm, parts.head) if path]
    if parts.readout_fn is not None:
        modules, dtype = [parts.root], request.autocast or states.dtype
    else:
        dtype = request.autocast or next(modules[-1].parameters()).dtype
    scorers = [Scorer(request) for _ in scales]
    with _running(request, modules, states), CastOnce(modules):
        for chunk in _chunks(request, states, dtype):
            is_spare = not chunk.shape[1]  # it only keeps this rank in step with the others
            values = states[:, :1] if is_spare else chunk
            if request.autocast is None:
                values = values.to(dtype)
            if parts.readout_fn is not None:
                values = parts.read_out(values)
            else:
                for module in modules:
                    values = float_tensors(call_on_its_device(module, values, parts.sharding))[0]
            logits = gathered(values)
            if not is_spare:
                for scorer, scale in zip(scorers, scales, strict=True):
                    scorer.add(scale.apply(logits))
    return [scorer.result() for scorer in scorers]


def _chunks(request: LossRequest, states: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    if request.parts.sharding.gathers_parameters:
        return states.tensor_split(_SHARDED_CHUNKS, dim=1)
    most_logits = (_LOGIT_BYTES_ON_HOST if on_host(states) else _LOGIT_BYTES) // dtype.itemsize
    return torch.split(states, max(1, most_logits // (len(states) * (request.parts.vocab_size or 1))), dim=1)


@contextmanager
def _running(request: LossRequest, modules: list[nn.Module], states: Tensor) -> Iterator[None]:
    autocast = torch.autocast(states.device.type, request.autocast, request.autocast is not None, cache_enabled=False)
    with isolated(modules, request.parts.sharding, states.device, states), autocast:
        yield
