"""Writing beside the user's loggers: on a disk that fills, on object stores, and while TensorBoard follows."""

import csv
import resource
from contextlib import contextmanager

import fsspec
import lightning as L
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.tab import made_up
from benchmarks.tab.made_up import ORIGIN, START
from lightning_hstats import HStats, HStatsWarning, JumpNorms, read_run
from lightning_hstats.outputs import Outputs
from tests.outputs.events import eventually
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, scalars

pytestmark = pytest.mark.usefixtures("drawn")


@contextmanager
def no_file_past(size):
    """Writes past `size` bytes fail, after writing what fits, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class FullForAWhile(L.Callback):
    """The user logs before and after the steps 4 to 7, on which the disk is full."""

    def __init__(self, folder, recwarn):
        self.folder, self.recwarn = folder, recwarn

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 4:
            trainer.logger.experiment.flush()
            self.full = no_file_past(next(self.folder.glob("events*")).stat().st_size + 20)
            self.full.__enter__()
        if index == 8:
            try:
                eventually(lambda: [each for each in self.recwarn if each.category is HStatsWarning])
                trainer.logger.experiment.flush()
            finally:
                self.full.__exit__(None, None, None)
        if not 4 <= index < 8:
            trainer.logger.log_metrics({"users": index}, index)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_disk_that_is_full_for_a_while_ends_no_run(tmp_path, recwarn, elsewhere):
    folder, ours = tmp_path / "logger", tmp_path / ("ours" if elsewhere else "logger")
    callback = HStats([JumpNorms(every_n_steps=2)], log_dir=ours)
    fit(folder, Lit(), token_batches(12), callback, FullForAWhile(folder, recwarn), log_every_n_steps=100)

    found = scalars(folder)
    assert list(found["users"]) == [0, 1, 2, 3, 8, 9, 10, 11]
    assert 11 in found["hstats_jump/token/p50"]
    run = read_run(ours)
    assert ([record.step for record in run.jumps], run.skipped) == ([1, 3, 5, 7, 9, 11], [])


@pytest.mark.parametrize("new_column", [False, True])
def test_a_csv_logger_survives_our_failed_save(tmp_path, new_column):
    logger = CSVLogger(tmp_path, name="", version="", flush_logs_every_n_steps=50)
    outputs = Outputs("memory://csv", ORIGIN, loggers=[logger])
    logger.log_metrics({"users": 1}, 0)
    logger.save() if new_column else outputs.emit([made_up.jumps(49)])
    room = (tmp_path / "metrics.csv").stat().st_size + 20
    with pytest.warns(HStatsWarning, match="CSVLogger did not take"), no_file_past(room):
        outputs.emit([made_up.jumps(99)])
    logger.log_metrics({"users": 2, "another": 3}, 149)
    outputs.close()
    fsspec.filesystem("memory").rm("csv", recursive=True)

    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [row["users"] for row in rows if row["users"]] == ["1", "2"]
    assert [row["step"] for row in rows if row["hstats_norm/p50"]] == ["49", "99"][new_column:]
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.csv"]


@pytest.mark.parametrize("place", ["local", "local, and the logger is closed in between", "store"])
def test_tensorboards_python_loader_follows_the_users_scalars_and_ours(tmp_path, place):
    directory = f"memory://{tmp_path.name}" if place == "store" else str(tmp_path)
    logger = TensorBoardLogger(directory, name="", version="")
    outputs, live = Outputs(logger.log_dir, ORIGIN, loggers=[logger]), EventAccumulator(directory)

    def steps(tag):
        return [event.step for event in live.Scalars(tag)] if tag in live.Reload().Tags()["scalars"] else []

    for count, step in enumerate((49, 99, 149), 1):
        outputs.emit([START, made_up.jumps(step), made_up.incident(step)])
        logger.log_metrics({"users": 1.0}, step)
        eventually(lambda count=count: len(steps("users")) == len(steps("hstats_norm/p50")) == count)
        if "closed" in place and step == 49:
            logger.finalize("success")
    outputs.close()
    writer = logger.experiment._get_file_writer().event_writer._async_writer
    assert "hstats" not in type(writer._writer).__module__ + type(writer._worker._record_writer).__module__
    logger.finalize("success")
    assert len(read_run(directory).jumps) == 3


class Overwriting(MemoryFileSystem):
    """Appends as Google's store does."""

    protocol = "overwriting"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("overwriting://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


def test_a_store_whose_append_overwrites_keeps_every_record(tmp_path):
    fsspec.register_implementation("overwriting", Overwriting, clobber=True)
    url = f"overwriting://{tmp_path.name}"
    logger = TensorBoardLogger(url, name="", version="")
    fit(tmp_path, Lit(), token_batches(6), HStats([JumpNorms(every_n_steps=2)]), logger=logger)
    assert [record.step for record in read_run(url).jumps] == [1, 3, 5]
    Overwriting().get(f"{url}/", str(tmp_path / "copy"), recursive=True)
    assert list(scalars(tmp_path / "copy")["hstats_norm/p50"]) == [1, 3, 5]
