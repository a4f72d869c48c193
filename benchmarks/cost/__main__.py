"""What monitoring costs. Run it with nothing else on the machine."""

import argparse
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import torch

from benchmarks.cost import fine_tune, host_bound, packed_probe, scaling, shares
from benchmarks.cost.floor import Arithmetic
from benchmarks.cost.peers import PEERS, Hook
from benchmarks.cost.training import TURN, WINDOW, compare, compare_validation
from benchmarks.cost.workloads import GPT2, LARGE, SMALL
from lightning_hstats import HStats, JumpNorms, PositionLoss


def alone(monitor):
    return lambda: HStats([monitor()])


def apart(work):
    """In a fresh process: this one must start no thread pool and no CUDA, since it forks."""
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def scaled(steps, scale):
    """At least one logging period, or the steps that judge and log would be left out."""
    return max(TURN * WINDOW, steps // scale)


def main_arms(steps):
    return {"bare, again": (None, steps), "HStats()": (HStats, steps), "arithmetic alone": (Arithmetic, steps)}


def small(scale):
    steps = scaled(1000, scale)
    like_the_hook = {
        "hand-written hook": (Hook, steps),
        "HStats with the hook's statistics": (lambda: HStats([JumpNorms(boundary_ids=[])], probe=False), steps),
    }
    compare("0.9M parameters", SMALL, main_arms(steps) | like_the_hook)


def host(scale):
    apart(partial(host_bound.main, scaled(1000, scale)))


def packed(scale):
    apart(packed_probe.main)


def peers(scale):
    apart(partial(host_bound.main, scaled(200, scale), arms=host_bound.PEER_ARMS))
    compare("0.9M parameters", SMALL, {name: (peer, scaled(200, scale)) for name, peer in PEERS.items()})


def parts(scale):
    apart(partial(shares.of_parts, "0.9M parameters", SMALL, scaled(1000, scale)))
    apart(partial(shares.of_parts, "10.9M parameters", LARGE, scaled(200, scale)))


def options(scale):
    for work in (shares.of_stability, shares.of_transaction, shares.of_rewind):
        apart(partial(work, scale))


def padded(scale):
    compare("0.9M parameters, padded", replace(SMALL, padded=True), {"HStats()": (HStats, scaled(1000, scale))})


def large(scale):
    compare("10.9M parameters", LARGE, main_arms(scaled(200, scale)))


def lora(scale):
    apart(fine_tune.main)


def validation(scale):
    compare_validation("0.9M parameters", SMALL, alone(PositionLoss), 20 // scale)
    wide = replace(GPT2, rows=1, length=256)
    compare_validation("GPT-2 small's shape", wide, alone(PositionLoss), 1)


def growth(scale):
    works = [scaling.snapshot, partial(scaling.peak_memory, False), partial(scaling.peak_memory, True)]
    for work in (*works, partial(scaling.more_steps, 3000 // scale), scaling.more_work, scaling.log_size):
        apart(work)


def counts(scale):
    subprocess.run(
        [sys.executable, "-m", "benchmarks.cost.counts"], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
    )


def gpu(scale):
    apart(lambda: print(torch.cuda.get_device_name()))
    arms = {"bare, again": (None, scaled(500, scale)), "HStats()": (HStats, scaled(1000, scale))}
    compare("GPT-2 small in bf16, eager", GPT2, arms, cuda=True)
    compare("GPT-2 small in bf16, compiled", replace(GPT2, compiled=True), arms, cuda=True)


if __name__ == "__main__":
    listed = counts, host, packed, small, peers, padded, large, lora, parts, options, validation, growth, gpu
    sections = {section.__name__: section for section in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)}; by default all but gpu"
    )
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps")
    arguments = parser.parse_args()
    for name in arguments.sections or list(sections)[:-1]:
        sections[name](10 if arguments.quick else 1)
