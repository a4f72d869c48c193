"""What users may rely on. A name can be added here, and never removed."""

import re

import lightning_hstats
from lightning_hstats import Alert, HStats, Run, figures, huggingface, metrics, read_run
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, scalars

NAMES = {
    lightning_hstats: "Alert Chart Checks DataLoss DecodingTrace Finding HStats HStatsWarning JumpNorms LayerJSD "
    "Monitor PositionLoss Recorder Rewind RewindEvent Run Runs Scalars SetupError Signal SpikeAlerts Stability Tokens "
    "Trajectories inspect_model read_run read_runs watch",
    huggingface: "HStatsCallback",
    figures: "Axis Figure Guide Heatmap Line Panel",
    metrics: "DeepThinking LogHistogram LossByPosition TokenJumps",
}


def test_the_exported_names_are_the_promised_ones():
    for module, names in NAMES.items():
        assert [getattr(module, name).__name__ for name in sorted(module.__all__)] == names.split()


def test_docs_and_examples_import_nothing_private(pytestconfig):
    root = pytestconfig.rootpath
    texts = [path.read_text() for path in (root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.*"))]
    imported = {module for text in texts for module in re.findall(r"from (lightning_hstats\S*) import", text)}
    assert imported <= {module.__name__ for module in NAMES}


def test_the_documented_monitor_logs_and_its_named_run_is_found(pytestconfig, tmp_path):
    blocks = re.findall(
        r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/custom-monitors.md").read_text(), re.DOTALL
    )
    exec(next(block for block in blocks if "class RowLength" in block), found := {})
    fit(tmp_path, Lit(), token_batches(2), HStats([found["RowLength"]()], name="own"))
    assert scalars(tmp_path)["own/mine/length"] == {1: 12}
    assert isinstance(run := read_run(tmp_path), Run)
    assert run.name == "own"


def test_a_printed_alert_reads_as_in_the_log():
    alert = Alert(step=7, kind="spike", signal="norm", layer=2, value=9.0, baseline=3.0, sample=1)
    assert str(alert).splitlines()[:2] == ["spike at step 7: typical norm of block 2 rose from 3 to 9", "sample 1"]
