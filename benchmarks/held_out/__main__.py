"""Train a held-out set of sound runs and print their findings.

A language model wrote these runs from published designs, without sight of the checks. None has a mistake on purpose.

    python -m benchmarks.held_out first|second [NAME_REGEX] [--bare]
"""

import argparse
import re
import sys
import tempfile
import time
import traceback

import torch

from benchmarks.held_out import common
from benchmarks.held_out.sets import SETS
from lightning_hstats import read_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("names", nargs="?", default="", help="a regular expression")
    parser.add_argument("--bare", action="store_true", help="train without the monitor")
    args = parser.parse_args()
    common.BARE = args.bare
    torch.set_num_threads(1)
    runs = {name: run for name, run in SETS[args.set].items() if re.search(args.names, name)}
    errors = warnings = exceptions = 0
    for name, run in runs.items():
        print(f"== {name}", flush=True)
        start = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            try:
                run(folder)
                findings = [] if args.bare else read_run(folder).findings
            except Exception:
                traceback.print_exc(file=sys.stdout)
                exceptions += 1
                continue
        for finding in findings:
            print(f"   {finding!r}")
        severities = {finding.severity for finding in findings}
        errors += "error" in severities
        warnings += "warning" in severities and "error" not in severities
        print(f"   {len(findings)} findings, {time.process_time() - start:.1f} s of CPU", flush=True)
    print(f"{len(runs)} runs: {errors} with an error, {warnings} with only warnings, {exceptions} with an exception")


if __name__ == "__main__":
    main()
