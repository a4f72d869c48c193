"""Rewinds in the tab and the report."""

import json

from lightning_hstats.dashboard import pages
from lightning_hstats.dashboard.report import html, write_report
from lightning_hstats.dashboard.runs import Logs
from tests.health.recovery.support import BATCHES, Plant, adam, recovering
from tests.support.runs import fit


def test_rewinds_are_drawn_and_summarised(tmp_path, capsys):
    fit(tmp_path, adam(), BATCHES[:60], Plant(19, 22, 49), recovering(max_rewinds=2))
    (logs := Logs({str(tmp_path): ""})).refresh()
    (card,) = pages.page("overview", logs.runs, {})["cards"]
    content = card["content"]
    marks, stop = [trace for trace in content["figure"]["data"] if trace["name"] in ("rewind", "gave up")]
    assert (list(marks["x"]), list(stop["x"])) == ([20, 25], [50])
    assert marks["marker"]["color"] != stop["marker"]["color"]
    assert marks["customdata"] + stop["customdata"] == [alert["key"] for alert in content["alerts"]]
    bands = [(shape["x0"], shape["x1"]) for shape in content["figure"]["layout"]["shapes"] if shape["type"] == "rect"]
    assert {(9.5, 19.5), (9.5, 24.5), (39.5, 49.5)} <= set(bands)
    assert ("rewind at step 20", "to step 10") in content["facts"]
    assert content["verdict"]["text"].startswith("Recovery gave up at step 50: it restored step 40 and stopped")
    assert "Rewound 2 times, last at step 25 to step 10, with the learning rate × 0.5." in content["verdict"]["text"]
    (alert,) = pages.page("incident", logs.runs, {"alert": content["alerts"][0]["key"]})["cards"]
    assert ("rewind", "at step 20, back to step 10") in alert["content"]["facts"]
    assert "Not checked" not in content["verdict"]["text"]
    assert "rewind at step 20" in html(logs, "here")
    capsys.readouterr()
    assert write_report(str(tmp_path), None, as_json=True) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert ([each["to_step"] for each in run["rewinds"]], run["gave_up"]["step"]) == ([10, 10], 50)
