import logging
import os
import sys
from unittest.mock import Mock

import pytest
import torch

import lightning_hstats.outputs.console  # noqa: F401  # before a fixture replaces the logger that it imports
from lightning_hstats import errors
from tests.support.ranks import RankPool


def pytest_configure(config):
    if not torch.cuda.is_available():  # Triton reads this when it is first imported
        os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # the models are tiny, and tests run side by side
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed"):
        logging.getLogger(name).setLevel(logging.WARNING)
    config.addinivalue_line("markers", "figures: the test needs the images to be drawn")
    config.addinivalue_line("filterwarnings", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
    config.addinivalue_line("filterwarnings", r"ignore:.*LeafSpec:FutureWarning")
    config.addinivalue_line("filterwarnings", "ignore:Checkpoint directory|Be aware that when using")
    config.addinivalue_line("filterwarnings", "ignore:::lightning.pytorch.cli")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "on_ranks" in getattr(item, "fixturenames", ()):  # ranks take long to start
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _skip_drawing(request, monkeypatch):
    """Drawing takes longer than most tests, so only those that look at figures do it."""
    if request.path.parent.name != "outputs" and not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("lightning_hstats.outputs.images.draw", lambda subject: None)


@pytest.fixture(autouse=True)
def _no_unexpected_warning(monkeypatch):
    """A warning that the settings make an error is logged instead of raised, so look for it there."""
    monkeypatch.setattr("lightning_hstats.errors.log", log := Mock(wraps=errors.log))
    yield
    assert not log.warning.call_args_list


@pytest.fixture(autouse=True)
def _restore_global_state():
    """Benchmarks mute the loggers, and Accelerate remembers a loader that was left unfinished."""
    names = ("lightning.pytorch", "lightning.pytorch.hstats", "pytorch_lightning")
    levels = {name: logging.getLogger(name).level for name in names}
    yield
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    if "accelerate.state" in sys.modules:
        sys.modules["accelerate.state"].GradientState._reset_state()


@pytest.fixture(scope="session")
def _pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def on_ranks(_pools):
    """`on_ranks(function, *args, size=2)` runs a module-level function on CPU ranks, and gives each rank's result."""

    def run(function, *args, size=2, **kwargs):
        return _pools.setdefault(size, RankPool(size)).run(function, *args, **kwargs)

    return run
