"""The sound runs that were written without sight of the checks."""

import pytest

from benchmarks.held_out.sets import SETS
from lightning_hstats import read_run

RUNS = {f"{part}-{name}": run for part, runs in SETS.items() for name, run in runs.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RUNS)
def test_a_sound_run_has_no_finding(tmp_path, name):
    RUNS[name](str(tmp_path))
    assert read_run(tmp_path).findings == []
