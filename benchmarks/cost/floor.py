"""The least that the default statistics can cost in eager torch."""

import lightning as L
import torch


def measure_states(output):
    states = (output[0] if isinstance(output, tuple) else output).detach()
    torch.linalg.vector_norm(states, dim=-1)
    torch.linalg.vector_norm(states.diff(dim=1), dim=-1)


class Arithmetic(L.Callback):
    """Norms, token distances, log-probabilities and the gradient norm, thrown away.

    It reads no batch, and has no segments, histograms, probe, judging or output.
    """

    def on_train_start(self, trainer, module):
        for block in module.model.blocks:
            block.register_forward_hook(self.measure)
        module.model.head.register_forward_hook(self.score)
        self.parameters = list(module.parameters())

    def measure(self, _block, _args, output):
        measure_states(output)

    def score(self, _head, _args, logits):
        logits.detach().log_softmax(-1)

    def on_before_optimizer_step(self, *_):
        torch.stack([(flat := parameter.grad.view(-1)).dot(flat) for parameter in self.parameters]).sum()
