"""Findings are stored, read back, and shown wherever alerts are."""

import json
import re
from dataclasses import replace

from tensorboard.plugin_util import markdown_to_safe_html

from benchmarks.tab import logs, made_up
from lightning_hstats import cli, read_run
from lightning_hstats.health.checks.reviewer import CHECKS
from lightning_hstats.outputs import Outputs
from lightning_hstats.outputs.text import finding_markdown
from lightning_hstats.records.findings import Checked, what_failed, what_passed
from tests.dashboard.test_pages import contents, runs_in
from tests.outputs.events import values
from tests.records.test_verdict import CHECKED, ended, found, healthy


def test_findings_reach_every_output(tmp_path, capsys, caplog):
    warning, error = found("warning", "repeated_data"), found("error", step=3)
    outputs = Outputs(str(tmp_path), made_up.ORIGIN)
    outputs.emit([made_up.START, warning, error, CHECKED, *healthy(49), ended(49)])
    outputs.close()

    run = read_run(tmp_path)
    assert run.findings == [warning.finding, error.finding]
    assert (run.checks.passed, run.checks.not_made) == (CHECKED.passed, CHECKED.not_made)
    assert run.to_pandas("findings")["check"].tolist() == ["repeated_data", "future_leak"]
    outputs.print_closing()
    closing = caplog.messages[0]
    assert closing.startswith("HStats: steps 0–49: error (future_leak): It is <b>wrong</b>. Warning (repeated_data)")
    assert closing.endswith("2 checks passed.")
    texts = values(tmp_path, "tensor")
    assert b"It is &#60;b&#62;wrong" in texts["hstats_findings/future_leak"][0][1].string_val[0]
    assert b"`replicas_differ` was skipped: there is one process" in texts["hstats_checks"][0][1].string_val[0]
    health = contents("overview", runs_in(tmp_path))["Health"]
    assert [(each["level"], each["advice"]) for each in health["findings"]] == [
        ("bad", "Mend it."),
        ("unsure", "Mend it."),
    ]

    assert cli.main(["report", str(tmp_path), "--json"]) == 0
    [summary] = json.loads(capsys.readouterr().out)["runs"]
    assert (summary["level"], summary["status"], summary["findings"][1]["step"]) == ("bad", "alerts", 3)
    assert summary["checks"] == {"passed": list(CHECKED.passed), "not_made": CHECKED.not_made}
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / "report.html")]) == 0
    printed = capsys.readouterr().out
    assert "    advice: Mend it." in printed
    assert printed.count("It is <b>wrong</b>.") == 2  # once for each finding


def test_every_check_has_words_for_passing_and_for_failing():
    assert all(" " in what_passed(check) and " " in what_failed(check) for check in CHECKS)
    assert max(len(what_failed(check)) for check in CHECKS) <= 32


def test_code_in_a_finding_stays_code_in_the_text_tab_and_nothing_else_is_markup():
    advice = "Set `a_b[<b>]` or \\`<i>` to ``<u>`, *not* `"
    html = markdown_to_safe_html(finding_markdown(replace(found("error").finding, advice=advice)))
    assert "<code>a_b[&lt;b&gt;]</code>" in html
    assert not {"<b>", "<i>", "<u>", "<em>"} & set(re.findall(r"<\w+>", html))


def test_findings_and_checks_across_a_resume(tmp_path):
    first = [logs.start(), found("error"), CHECKED, *healthy(), found("warning", "repeated_data", 120)]
    logs.write(tmp_path / "version_0", first)
    again = Checked(step=100, passed=("future_leak",), not_made={"double_bos": "no tokenizer", "not_learning": "short"})
    second = [logs.start(100, "first", 5.0), found("error", step=100), found("warning", "eval_mode", 100)]
    logs.write(tmp_path / "version_1", [*second, replace(again, not_made={"x": "yet"}), again], branch="second")
    run = read_run(tmp_path)
    assert [(finding.check, finding.step) for finding in run.findings] == [("future_leak", 0), ("eval_mode", 100)]
    assert [finding.check for finding in run.abandoned["first"].findings] == ["repeated_data"]
    assert (run.checks.passed, set(run.checks.not_made)) == (("double_bos",), {"replicas_differ", "not_learning"})
