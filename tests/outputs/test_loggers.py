"""What other loggers are given."""

import csv
import threading
from dataclasses import replace

import pytest
from lightning.pytorch.loggers import CSVLogger

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats.errors import HStatsWarning
from lightning_hstats.outputs import Outputs
from lightning_hstats.records.reading import read_run

pytestmark = pytest.mark.usefixtures("drawn")


class Keeper:
    def __init__(self):
        self.metrics, self.images, self.threads = [], [], set()

    def log_metrics(self, metrics, step):
        self.metrics.append((step, metrics))
        self.threads.add(threading.current_thread())

    def log_image(self, key, images, step):
        self.images.append((key, images[0].size, step))
        self.threads.add(threading.current_thread())


class Broken:
    def log_metrics(self, metrics, step):
        metrics.clear()
        raise ConnectionError("the server is away")


def test_csv_gets_a_row_per_step(tmp_path):
    logger = CSVLogger(tmp_path, name="", version="")
    outputs = Outputs(str(tmp_path), replace(ORIGIN, name="a"), loggers=[logger])
    records = [made_up.jumps(49), made_up.jsd(49), made_up.jumps(99)]
    outputs.emit([START, *records])
    outputs.close()
    logger.save()

    first, second = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert (first["step"], second["step"]) == ("49", "99")
    assert float(first["a/hstats_jsd/layer_03"]) == records[1].mean[3]
    assert float(second["a/hstats_jump/token/max"]) == records[2].distance["token"].max[-1]


def test_a_failing_logger_is_told_once_and_the_others_go_on(tmp_path):
    keeper = Keeper()
    outputs = Outputs(str(tmp_path), ORIGIN, loggers=[Broken(), keeper])
    records = [made_up.jumps(49), made_up.jumps(99)]
    with pytest.warns(HStatsWarning, match="Broken did not take some scalars.*the server is away") as warnings:
        outputs.emit([START, *records])
    outputs.close()

    assert len(warnings) == 1
    assert keeper.metrics == [(record.step, record.scalars()) for record in records]
    assert keeper.images == [("hstats_jump/cdf", (4, 3), 99)]
    assert keeper.threads == {threading.current_thread()}
    assert len(read_run(tmp_path).jumps) == 2
