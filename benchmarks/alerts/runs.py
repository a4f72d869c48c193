"""The benchmark's training runs: what each one does, and the fault that is planted in it."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.alerts.models import DEPTH, VOCABULARY, build, token_ids

HEALTHY = (
    "short_warmup",
    "long_warmup",
    "high_rate",
    "schedule_changes",
    "changing_lengths",
    "small_batches",
    "mixed_text",
    "loud_tokens",
    "short_epochs",
)
SUDDEN = (
    "rate_jump",
    "block_scaled",
    "corrupted_weight",
    "embedding_row",
    "garbage_batch",
    "repeated_token",
    "nan",
    "bad_rank",
)
SLOW = ("rate_ramp", "divergence")
ONE_BLOCK = ("block_scaled", "corrupted_weight", "nan")
RATE = 3e-3


@dataclass(frozen=True)
class Run:
    """Everything about a run follows from these three."""

    scenario: str
    model: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.scenario}-{self.model}-{self.seed}"

    def draw(self, what: str) -> random.Random:
        return random.Random(f"{self.name} {what}")

    @property
    def onset(self) -> int:
        """The first step whose forward pass or update is touched by the fault."""
        return self.draw("onset").randrange(110, 260)

    @property
    def block(self) -> int:
        return self.draw("block").randrange(DEPTH)

    @property
    def ranks(self) -> int:
        return 2 if self.scenario == "bad_rank" else 1

    @property
    def steps(self) -> int:
        if self.scenario in SUDDEN:
            return self.onset + 60
        return {"rate_ramp": self.onset + 250, "divergence": 700, "fine_tune": 300}.get(self.scenario, 1000)

    def rate(self, step: int) -> float:
        """The learning rate: a linear warm-up, then a cosine over 1,000 steps, but for what the scenario changes."""
        peak = {"high_rate": 1.5e-2, "fine_tune": 5e-5, "small_batches": 1e-3, "divergence": 0.3}.get(
            self.scenario, RATE
        )
        warmup = {"short_warmup": 10, "long_warmup": 600, "divergence": 700}.get(self.scenario, 50)
        if step < warmup:
            return peak * (step + 1) / warmup
        if self.scenario == "high_rate":
            return peak
        if self.scenario == "schedule_changes":  # a cut, a cosine, a restart at the peak, and a linear decay to zero
            cosine = 0.3 * (0.55 + 0.45 * math.cos(math.pi * (step - 300) / 300))
            return peak * (1 if step < 300 else cosine if step < 600 else min(1, (1000 - step) / 200))
        rate = peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (1000 - warmup)))
        if self.scenario == "rate_jump" and step >= self.onset:
            return rate * self.draw("size").choice([10, 30, 100])
        if self.scenario == "rate_ramp" and step >= self.onset:  # a hundredfold over 200 steps
            return rate * 100 ** min(1, (step - self.onset) / 200)
        return rate


def batches(run: Run, rank: int) -> Iterator[torch.Tensor]:
    """Rows of ``[batch, time + 1]`` tokens."""
    draw = run.draw(f"batches {rank}")
    text = token_ids("prose", run.model)
    epoch: list[int] = []
    for step in range(run.steps):
        rows, length = {"small_batches": (2, 32), "fine_tune": (2, 32)}.get(run.scenario, (8, 48))
        if run.scenario == "changing_lengths":
            length = draw.choice([8, 16, 32, 48, 64, 96])
        if run.scenario == "mixed_text":  # each batch from one source
            text = token_ids(draw.choices(["prose", "code", "tables"], [75, 20, 5])[0], run.model)
        starts = [draw.randrange(len(text) - length) for _ in range(rows)]
        if run.scenario == "short_epochs":  # a small set, learnt by heart; an epoch's last batch has one row
            epoch = epoch or draw.sample(range(0, 321 * 500, 500), 321)
            starts, epoch = epoch[:rows], epoch[rows:]
        batch = torch.stack([text[start : start + length + 1] for start in starts])
        if step == run.onset and run.scenario == "garbage_batch":
            batch = torch.randint(VOCABULARY, batch.shape)
        if step == run.onset and run.scenario == "repeated_token":
            batch = torch.full_like(batch, int(text[draw.randrange(len(text))]))
        yield batch


class Training:
    """A run's model and optimizer, and the faults that act on them."""

    def __init__(self, run: Run, rank: int = 0) -> None:
        torch.manual_seed(run.draw("weights").getrandbits(32))
        self.run, self.rank = run, rank
        self.model, self.embedding, self.blocks = build(run.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        if (
            run.scenario == "loud_tokens"
        ):  # a common token and a rare one (in about one batch of 20), 100 times as large
            counts = token_ids("prose", run.model).bincount()
            rare = (counts - counts.sum() / (20 * 8 * 48)).abs().argmin()
            self.embedding.weight.data[[ord("."), int(rare)]] *= 100 * 10

    @torch.no_grad()
    def prepare(self, step: int, batch: torch.Tensor) -> None:
        """Set the step's learning rate, and plant the fault at its onset."""
        run, draw = self.run, self.run.draw("fault")
        self.optimizer.param_groups[0]["lr"] = run.rate(step)
        if step != run.onset:
            return
        matrices = [weight for weight in self.blocks[run.block].parameters() if weight.dim() == 2]
        if run.scenario == "block_scaled":
            factor = draw.choice([2, 3, 5])
            for weight in matrices:
                weight *= factor
        elif run.scenario in ("corrupted_weight", "nan"):
            weight = draw.choice(matrices).view(-1)
            weight[draw.randrange(len(weight))] = math.nan if run.scenario == "nan" else draw.choice([1e2, 1e3, 1e4])
        elif run.scenario == "embedding_row":
            self.embedding.weight[draw.choice(batch[:, 1:-1].flatten().tolist())] *= draw.choice([100, 1000])
        elif run.scenario == "bad_rank" and self.rank == 1:  # a device that computes one product wrongly from now on
            factor = draw.choice([5, 10, 30])
            self.blocks[run.block].mlp.register_forward_hook(lambda module, inputs, output: output * factor)

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        output = model(batch[:, :-1])
        return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[:, 1:].flatten())

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
