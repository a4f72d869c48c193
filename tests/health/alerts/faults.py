"""A model in which a fault can be planted."""

import torch

from tests.support.models import GPT, Lit, token_batches

BATCHES = token_batches(130, rows=8)


class Faulty(Lit):
    """On the `steps`, and only on `rank`, block 1's output is multiplied by `factor` at `place`."""

    def __init__(self, steps=(110,), factor=30.0, place=..., rank=0, lr=1e-3):
        super().__init__(GPT(), lr=lr)
        self.steps, self.factor, self.place, self.rank, self.now = steps, factor, place, rank, False
        self.model.blocks[1].register_forward_hook(self.spoil)

    def spoil(self, _module, _args, output):
        factors = torch.ones_like(output)
        if self.now:
            factors[self.place] = self.factor
        return output * factors

    def training_step(self, batch, batch_idx):
        self.now = self.global_step in self.steps and self.global_rank == self.rank
        loss = super().training_step(batch, batch_idx)
        self.now = False
        return loss
