"""The benchmark's training runs: what each one does, and the fault that is planted in it."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.alerts.models import DEPTH, HEADS, VOCABULARY, WIDTH, build, token_ids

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
    "clean_resume",
    "falling_norms",
)
# Each fault with the causes that count as right. Without QK-norm, a high rate does its harm through attention logits.
SUDDEN = {
    "rate_jump": {"learning_rate"},
    "block_scaled": {"weights"},
    "early_block": {"weights"},
    "second_fault": {"weights"},
    "corrupted_weight": {"weights"},
    "embedding_row": {"weights"},
    "nan": {"weights"},
    "nan_forward": {"forward"},
    "nan_backward": {"backward"},
    "rate_surge": {"learning_rate"},
    "block_rate_jump": {"learning_rate"},  # beneath the rate of the embedding, as with Muon and AdamW
    "garbage_batch": {"data"},
    "garbage_burst": {"data"},
    "repeated_token": {"data"},
    "new_data": {"data"},
    "block_glitch": {"block"},
    "lost_variance": {"optimizer"},
    "bad_rank": {"rank"},
    "resume_optimizer": {"resume"},
    "resume_rate": {"resume"},
    "resume_data": {"resume"},
    "resume_weights": {"resume"},
}
SLOW = {
    "rate_ramp": {"learning_rate", "attention"},
    "logit_growth": {"attention"},
    "router_collapse": {"router"},
    # Nothing is planted in these: the rate is too high for the model.
    "divergence": {"learning_rate", "attention"},
    "hot_start": {"learning_rate", "attention"},
}
# No rule was tuned on these, and none may be: add a new kind instead.
HELD_OUT = {
    "zeroed_matrix": {"weights"},
    "noisy_block": {"weights"},
    "scaled_norm": {"weights"},
    "scaled_head": {"weights"},
    "shuffled_rows": {"weights", "block"},  # no norm of weights shows it
    "skipped_mlp": {"block"},
    "shuffled_tokens": {"data"},
    "shifted_ids": {"data"},
    "huge_decay": {"optimizer", "weights"},
    "reversed_gradient": {"optimizer"},
}
ONE_BLOCK = (
    *("resume_weights", "bad_rank", "zeroed_matrix", "noisy_block", "scaled_norm", "shuffled_rows", "skipped_mlp"),
    "block_scaled",
    "early_block",
    "second_fault",
    "block_glitch",
    "corrupted_weight",
    "nan",
    "nan_forward",
    "nan_backward",
    "logit_growth",
    "router_collapse",
)
RATE = 3e-3
SMALL_SET = 321  # rows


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
        if self.scenario in ("divergence", "hot_start"):
            return 0
        span = {"early_block": (15, 95), "second_fault": (180, 260)}.get(self.scenario, (110, 260))
        return self.draw("onset").randrange(*span)

    @property
    def causes(self) -> set[str]:
        """The causes that count as right; none for a healthy run."""
        causes = (SUDDEN | SLOW | HELD_OUT).get(self.scenario, set())
        return causes - {"attention"} if self.model == "gpt_qk_norm" else causes

    @property
    def block(self) -> int:
        return self.draw("block").randrange(DEPTH)

    @property
    def ranks(self) -> int:
        return 2 if self.scenario == "bad_rank" else 1

    @property
    def steps(self) -> int:
        if self.scenario in SUDDEN | HELD_OUT:
            return 25 * (self.onset // 25 + 2)
        if self.scenario in SLOW:
            return self.onset + {"divergence": 500, "hot_start": 100}.get(self.scenario, 250)
        return {"fine_tune": 300, "clean_resume": 400, "falling_norms": 300}.get(self.scenario, 1000)

    @property
    def epoch_steps(self) -> int:
        return math.ceil(SMALL_SET / 8) if self.scenario == "short_epochs" else self.steps

    def rate(self, step: int) -> float:
        """The learning rate: a linear warm-up, then a cosine over 1,000 steps, but for what the scenario changes."""
        peak = {"high_rate": 1.5e-2, "fine_tune": 5e-5, "small_batches": 1e-3, "divergence": 0.3}.get(
            self.scenario, RATE
        )
        warmup = {"short_warmup": 10, "long_warmup": 600, "divergence": 700}.get(self.scenario, 50)
        if (self.scenario, self.model) == ("divergence", "gpt_qk_norm"):  # it is still stable at 0.3
            peak *= 10
        if self.scenario == "hot_start":
            return 0.3
        if self.scenario == "resume_rate" and step >= self.onset:  # the schedule starts again
            step -= self.onset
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
        if self.scenario == "block_rate_jump" and step >= self.onset:
            return rate * 30
        if self.scenario == "rate_surge" and step >= self.onset:  # by half on each step
            return rate * min(300, 1.5 ** (step - self.onset + 1))
        if self.scenario == "rate_ramp" and step >= self.onset:  # a hundredfold over 200 steps
            return rate * 100 ** min(1, (step - self.onset) / 200)
        return rate


def batches(run: Run, rank: int) -> Iterator[torch.Tensor]:
    """Rows of ``[batch, time + 1]`` tokens."""
    draw = run.draw(f"batches {rank}")
    text = token_ids("prose", run.model)
    epoch: list[int] = []
    for step in range(run.steps):
        if step == run.onset and run.scenario == "resume_data":
            draw = run.draw(f"batches {rank}")
        rows, length = {"small_batches": (2, 32), "fine_tune": (2, 32)}.get(run.scenario, (8, 48))
        if run.scenario == "changing_lengths":
            length = draw.choice([8, 16, 32, 48, 64, 96])
        if run.scenario == "mixed_text":  # each batch from one source
            text = token_ids(draw.choices(["prose", "code", "tables"], [75, 20, 5])[0], run.model)
        if run.scenario in ("new_data", "resume_new_data"):
            text = token_ids("code" if step < run.onset else "prose", run.model)
        if run.scenario == "other_data_a_while":
            text = token_ids("tables" if 0 <= step - run.onset < 60 else "prose", run.model)
        starts = [draw.randrange(len(text) - length) for _ in range(rows)]
        if run.scenario == "short_epochs":  # a small set, learnt by heart; an epoch's last batch has one row
            epoch = epoch or draw.sample(range(0, SMALL_SET * 500, 500), SMALL_SET)
            starts, epoch = epoch[:rows], epoch[rows:]
        batch = torch.stack([text[start : start + length + 1] for start in starts])
        if 0 <= step - run.onset < {"garbage_batch": 1, "garbage_burst": 12}.get(run.scenario, 0):
            batch = torch.randint(VOCABULARY, batch.shape)
        if step == run.onset and run.scenario == "repeated_token":
            batch = torch.full_like(batch, int(text[draw.randrange(len(text))]))
        if step >= run.onset and run.scenario == "shuffled_tokens":
            batch = batch[:, torch.randperm(batch.shape[1])]
        if step >= run.onset and run.scenario == "shifted_ids":  # as with another tokenizer
            batch = (batch + 1) % VOCABULARY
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
        if run.scenario == "falling_norms":  # a far too large embedding, which weight decay shrinks by 3% a step
            self.embedding.weight.data *= 2000
            self._set_embedding_apart(weight_decay=12.0)
        if run.scenario == "block_rate_jump":
            self._set_embedding_apart(lr=0.1)

    def _set_embedding_apart(self, **settings: float) -> None:
        others, embedding = self.optimizer.param_groups[0], self.embedding.weight
        others["params"] = [each for each in others["params"] if each is not embedding]
        self.optimizer.add_param_group({"params": [embedding], **settings})

    @torch.no_grad()
    def prepare(self, step: int, batch: torch.Tensor) -> None:
        """Set the step's learning rate, and plant the fault at its onset."""
        run, draw = self.run, self.run.draw("fault")
        for group in self.optimizer.param_groups[: 1 if run.scenario == "block_rate_jump" else None]:
            group["lr"] = run.rate(step)
        self.step = step
        if run.scenario == "second_fault" and step == run.onset - 70:
            self._scale((run.block + draw.randrange(1, DEPTH)) % DEPTH, 2)
        if run.scenario == "router_collapse" and step >= run.onset:  # two experts gain favour
            self.blocks[run.block].mlp.preference[:2] += 0.2
        if run.scenario == "block_glitch" and step == run.onset + 1:
            self._hook.remove()
        if step != run.onset:
            return
        matrices = [weight for weight in self.blocks[run.block].parameters() if weight.dim() == 2]
        if run.scenario == "block_scaled":
            self._scale(run.block, draw.choice([2, 3, 5]))
        elif run.scenario in ("early_block", "second_fault"):
            self._scale(run.block, draw.choice([30, 1000]))
        elif run.scenario == "lost_variance":
            factor = draw.choice([0, 0.01])
            for state in self.optimizer.state.values():
                state["exp_avg_sq"] *= factor
        elif run.scenario == "resume_optimizer":
            self.optimizer.state.clear()
        elif run.scenario == "resume_weights":  # one block was left out of the checkpoint
            self.blocks[run.block].load_state_dict(build(run.model)[2][run.block].state_dict())
        elif run.scenario == "logit_growth":  # a block's queries grow by 3% a step
            modules = self.blocks[run.block].named_modules()
            projection = next(each for name, each in modules if name.endswith(("qkv", "q_proj", "query_key_value")))
            projection.register_forward_hook(self._grow_queries)
        elif run.scenario in ("corrupted_weight", "nan"):
            weight = draw.choice(matrices).view(-1)
            weight[draw.randrange(len(weight))] = math.nan if run.scenario == "nan" else draw.choice([1e2, 1e3, 1e4])
        elif run.scenario == "nan_forward":  # the log of a negative number
            self.blocks[run.block].mlp.register_forward_hook(lambda module, inputs, output: output + output.log())
        elif run.scenario == "nan_backward":  # a root of zero, whose derivative is infinite
            self.blocks[run.block].mlp.register_forward_hook(
                lambda module, inputs, output: output + (output * 0).sqrt()
            )
        elif run.scenario == "embedding_row":
            self.embedding.weight[draw.choice(batch[:, 1:-1].flatten().tolist())] *= draw.choice([100, 1000])
        elif run.scenario == "bad_rank" and self.rank == 1:  # a device that computes one product wrongly from now on
            factor = draw.choice([5, 10, 30])
            self.blocks[run.block].mlp.register_forward_hook(lambda module, inputs, output: output * factor)
        elif run.scenario == "block_glitch":
            factor = draw.choice([10, 20, 50])
            self._hook = self.blocks[run.block].mlp.register_forward_hook(self._in_training(factor))
        elif run.scenario in HELD_OUT:
            self._plant_held_out(draw, matrices)

    def _plant_held_out(self, draw: random.Random, matrices: list[torch.Tensor]) -> None:
        scenario, block, group = self.run.scenario, self.blocks[self.run.block], self.optimizer.param_groups[0]
        if scenario == "zeroed_matrix":
            draw.choice(matrices).zero_()
        elif scenario == "noisy_block":
            for weight in matrices:
                weight += 2 * weight.std() * torch.randn_like(weight)
        elif scenario == "scaled_norm":
            gains = [weight for name, weight in block.named_parameters() if weight.dim() == 1 and "weight" in name]
            draw.choice(gains).mul_(draw.choice([5, 10]))
        elif scenario == "scaled_head":
            head = self.model.head if hasattr(self.model, "head") else self.model.get_output_embeddings()
            head.weight *= draw.choice([3, 10])
        elif scenario == "shuffled_rows":
            for weight in matrices:
                weight.copy_(weight[torch.randperm(len(weight))])
        elif scenario == "skipped_mlp":
            block.mlp.register_forward_hook(lambda module, inputs, output: output * 0)
        elif scenario == "huge_decay":
            group["weight_decay"] = 20.0
        elif scenario == "reversed_gradient":
            group["maximize"] = True

    @staticmethod
    def _in_training(factor: float):
        """A hook that spoils training passes, and leaves the probe alone."""
        return lambda module, inputs, output: output * factor if module.training else output

    def _scale(self, block: int, factor: float) -> None:
        for weight in self.blocks[block].parameters():
            weight *= factor if weight.dim() == 2 else 1

    def _grow_queries(self, _module: torch.nn.Module, _inputs: tuple, output: torch.Tensor) -> torch.Tensor:
        queries = WIDTH // HEADS if self.run.model == "neox" else WIDTH  # there, those of the first head come first
        return torch.cat([output[..., :queries] * 1.03 ** (self.step - self.run.onset), output[..., queries:]], -1)

    def loss(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        output = model(batch[:, :-1])
        loss = F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), batch[:, 1:].flatten())
        return loss + 0.01 * sum(getattr(block.mlp, "imbalance", 0) for block in self.blocks)

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
