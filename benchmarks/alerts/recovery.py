"""Trains the alert benchmark's faulted runs left alone and with `Rewind`, and if asked, skipping unusual steps."""

import argparse
import json
import logging
import math
import random
import statistics
import tempfile
from collections import deque
from dataclasses import replace

import torch

from benchmarks.alerts.models import token_ids
from benchmarks.alerts.record import TRACES
from benchmarks.alerts.runs import Run, Training, batches
from lightning_hstats import Recorder, Rewind, SpikeAlerts, Stability
from lightning_hstats.outputs import images

STEPS = 500
SEEDS = {"tune": 0, "report": 40}
SPREAD_SEEDS = (0, 1, 40, 41)
NEAR = 0.04  # of the healthy loss
HIGH_RATE = "a rate that stays too high"  # it varies most between runs, so it gets twice the seeds
GROUPS = {
    "NaN": ("nan",),
    "lasting damage": (
        *("block_scaled", "early_block", "second_fault", "corrupted_weight", "embedding_row"),
        *("lost_variance", "garbage_burst"),
    ),
    "one bad batch": ("garbage_batch", "repeated_token"),
    HIGH_RATE: ("rate_jump", "rate_ramp", "divergence"),
    "a cause that no snapshot holds": ("logit_growth", "resume_optimizer"),
    "a change of data": ("new_data", "resume_new_data", "other_data_a_while"),
}


class Trial(Run):
    """A run of `STEPS` steps. All scenarios of a model and a seed share their first weights and their batches."""

    steps = STEPS

    def draw(self, what: str) -> random.Random:
        shared = what.startswith(("weights", "batches"))
        return random.Random(f"{self.model} {self.seed} {what}") if shared else super().draw(what)


class SkipRule:
    """The rule of OLMo-core's skip-step optimizers, at its defaults.

    A step is skipped if its loss or gradient norm is more than 6 standard deviations above the mean of the last 128,
    once 64 are known. Values that are not finite are skipped and not remembered.
    """

    def __init__(self):
        self.history = deque(maxlen=128)

    def allows(self, loss, norm):
        latest, known = torch.stack([loss.detach(), norm]), len(self.history) >= 64
        if not latest.isfinite().all():
            return False
        deviation, mean = torch.std_mean(torch.stack([*self.history]), 0) if known else (math.inf, 0)
        self.history.append(latest)
        return bool((latest - mean <= 6 * deviation).all())


def train(run, method):
    """Return the loss at the end on fixed rows of the text, the steps that ran, and the rewinds."""
    training, rule, recorder, rewinds = Training(run), SkipRule(), None, []
    with tempfile.TemporaryDirectory() as scratch:
        for step, batch in enumerate(batches(run, 0)):
            if method == "Rewind" and (step == 0 or (step == run.onset and "resume" in run.scenario)):
                state = recorder and recorder.state_dict()
                if recorder:
                    recorder.close()
                recovery, monitors = Rewind(on_rewind=rewinds.append), [Stability(), SpikeAlerts()]
                recorder = Recorder(training.model, monitors, log_dir=scratch, state=state, recovery=recovery)
            training.prepare(step, batch)
            if recorder:
                recorder.start_batch(batch, epoch=0, batch_idx=step)
            loss = training.loss(training.model, batch)
            loss.backward()
            if recorder:
                recorder.before_update(training.optimizer)
            gradients = [p.grad for p in training.model.parameters() if p.grad is not None]
            if method != "skip the step" or rule.allows(loss, torch.nn.utils.get_total_norm(gradients, foreach=True)):
                training.update()
            training.optimizer.zero_grad()
            if recorder:
                recorder.end_batch(loss)
                if recorder.should_stop:
                    break
        if recorder:
            recorder.close()
    told = [(e.onset, e.step, e.to_step, e.lr_factor, e.alert.signal) for e in rewinds if not e.stop_reason]
    return {"loss": final_loss(training), "steps": step + 1, "rewinds": told}


@torch.no_grad()
def final_loss(training):
    text = token_ids("prose", training.run.model)
    rows = text.unfold(0, 49, len(text) // 512)
    loss = float(training.loss(training.model.eval(), rows))
    return loss if math.isfinite(loss) else math.inf


def result(run, method):
    """Train once, and keep the outcome in a file."""
    path = TRACES / "recovery" / f"{run.name}-{method.replace(' ', '_')}.json"
    if not path.exists():
        outcome = train(run, method)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(outcome))
    return json.loads(path.read_text())


def healthy_loss(run):
    return result(replace(run, scenario="healthy"), "left alone")["loss"]


def spread(model):
    """The range of the healthy loss over seeds."""
    losses = [healthy_loss(Trial("healthy", model, seed)) for seed in SPREAD_SEEDS]
    return max(losses) - min(losses)


def row(group, method, runs):
    outcomes = [result(run, method) for run in runs]
    excess = [outcome["loss"] / healthy_loss(run) - 1 for run, outcome in zip(runs, outcomes, strict=True)]
    worse = [result(run, method)["loss"] > result(run, "left alone")["loss"] + spread(run.model) for run in runs]
    cells = [
        sum(outcome["steps"] == STEPS and outcome["loss"] < math.inf for outcome in outcomes),
        sum(each <= NEAR for each in excess),
        f"{statistics.median(excess):+.1%}".replace("+inf%", "NaN"),
        "–" if method == "left alone" else sum(worse),
    ]
    return f"| {group} ({len(runs)}) | {method} | {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SEEDS, nargs="?", default="report")
    parser.add_argument("--models", nargs="+", default=["gpt", "llama"])
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--skipping", action="store_true", help="also train with OLMo-core's rule for skipping a step")
    arguments = parser.parse_args()
    methods = ["left alone", "skip the step", "Rewind"] if arguments.skipping else ["left alone", "Rewind"]
    torch.set_num_threads(1)
    images.draw = lambda subject: None
    logging.getLogger("lightning.pytorch.hstats").setLevel(logging.ERROR)
    rows = []
    for group, scenarios in GROUPS.items():
        first, count = SEEDS[arguments.split], 2 * arguments.seeds if group == HIGH_RATE else arguments.seeds
        runs = [Trial(s, m, seed) for s in scenarios for m in arguments.models for seed in range(first, first + count)]
        for run in runs:
            losses, rewound = [result(run, method)["loss"] for method in methods], result(run, "Rewind")
            print(run.name, f"at {run.onset}:", *(f"{loss:.3f}" for loss in (healthy_loss(run), *losses)), end=" ")
            print(f"{rewound['steps']} steps", *rewound["rewinds"], flush=True)
        rows += [row(group, method, runs) for method in methods]
    header = (
        f"| fault (runs) | method | finished | within {NEAR:.0%} | median loss over healthy | worse than left alone |"
    )
    print("", header, "|---" * 6 + "|", *rows, sep="\n")
    print("\nSpread between seeds:", *(f"{model} {spread(model):.3f}" for model in arguments.models))


if __name__ == "__main__":
    main()
