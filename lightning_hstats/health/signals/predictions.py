"""How sure the model's predictions on the probe are, and how right."""

import torch
from torch import Tensor

from lightning_hstats.functional.chunks import concat_chunks
from lightning_hstats.health.signals.weights import nan_as_inf
from lightning_hstats.model.probe.probe import Probe
from lightning_hstats.model.probe.readout import ToLogits

_LOGITS_AT_ONCE = 2**23  # values


def measure_predictions(probe: Probe) -> dict[str, Tensor]:
    """Return "output_entropy" and, if the probe has targets, "probe_loss": means in nats over the tokens with one."""
    tokens, states = probe.tokens, probe.states().values[-1]
    targets = None if tokens.targets is None else tokens.targets[tokens.token_mask].to(states.device)
    rows = max(1, _LOGITS_AT_ONCE // probe.vocab_size)

    def of_rows(to_logits: ToLogits, start: int) -> tuple[Tensor]:
        log_probabilities = to_logits(states[start : start + rows]).float().log_softmax(-1)
        entropy = torch.special.entr(log_probabilities.exp()).sum(-1)
        loss = torch.zeros_like(entropy)
        if targets is not None:
            places = targets[start : start + rows, None].clamp(0, log_probabilities.shape[-1] - 1)
            loss = -log_probabilities.gather(-1, places.to(entropy.device))[:, 0]
        return (torch.stack([entropy, loss]),)

    def measure(to_logits: ToLogits) -> Tensor:
        chunks = (of_rows(to_logits, start) for start in range(0, len(states), rows))
        return concat_chunks(chunks, len(states), dim=1)[0]

    values = probe.read(measure)
    if targets is None or not (targets >= 0).any():
        return {"output_entropy": nan_as_inf(values[0].mean())}
    entropy, loss = values[:, (targets >= 0).to(values.device)].mean(1)
    # A token that the model has ruled out gives an infinite loss, which is no fault.
    return {"output_entropy": nan_as_inf(entropy), "probe_loss": loss.clamp(max=torch.finfo(loss.dtype).max)}
