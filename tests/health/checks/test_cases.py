"""Every run of the checks' benchmark: a mistake gets its finding and no other, and a sound run gets none."""

import pytest

from benchmarks.checks.cases import MISTAKES, SOUND
from lightning_hstats import read_run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")]


def findings_of(case, folder, on_ranks):
    if case.on_ranks:
        on_ranks(case.run, folder)
    else:
        case.run(folder)
    run = read_run(folder)
    assert not {check: why for check, why in run.checks.not_made.items() if "raised" in why}
    return run.findings


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(tmp_path, on_ranks, name):
    case = MISTAKES[name]
    findings = findings_of(case, tmp_path, on_ranks)
    assert [(each.check, each.layer, each.severity) for each in findings] == [(case.check, case.layer, case.severity)]
    assert findings[0].step <= case.by_step


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_run_has_no_finding(tmp_path, on_ranks, name):
    assert findings_of(SOUND[name], tmp_path, on_ranks) == []
