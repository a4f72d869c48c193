"""How many mistakes `Checks` names, with the right block, and how many findings it makes on sound runs."""

import logging
import tempfile
import warnings

import torch
from torch import distributed

from benchmarks.checks.cases import MISTAKES, SOUND
from lightning_hstats import read_run

CASES = MISTAKES | SOUND


def run(names, root):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for name in names:
        CASES[name].run(f"{root}/{name}")


def run_rank(rank, names, root):
    distributed.init_process_group("gloo", f"file://{root}/group", rank=rank, world_size=2)
    run(names, root)


def main():
    with tempfile.TemporaryDirectory() as root:
        run([name for name, case in CASES.items() if not case.on_ranks], root)
        torch.multiprocessing.spawn(run_rank, ([name for name, case in CASES.items() if case.on_ranks], root), 2)
        found = {name: read_run(f"{root}/{name}").findings for name in CASES}
    named = 0
    print("| run | due | found |")
    for name, case in CASES.items():
        due = [(case.check, case.layer)] if name in MISTAKES else []
        named += any((finding.check, finding.layer) in due for finding in found[name])
        print(f"| {name} | {due} | {[(each.check, each.layer, each.step) for each in found[name]]} |")
    others = sum(finding.check != case.check for name, case in MISTAKES.items() for finding in found[name])
    print(f"\n{named} of {len(MISTAKES)} mistakes named, with the right block; {others} other findings on those runs")
    print(f"{sum(len(found[name]) for name in SOUND)} findings on {len(SOUND)} sound runs")


if __name__ == "__main__":
    main()
