"""State that has changed its form since the snapshot is restored, or the rewind fails."""

import math

import pytest
import torch
from torch import nn

from lightning_hstats import read_run
from tests.health.recovery.support import BATCHES, nan, told
from tests.health.recovery.test_loops import recorder_of, train
from tests.support.models import GPT
from tests.support.runs import assert_same_weights, weights


def with_fault(directory, model, fault, optimizer=None):
    """Steps 10 to 19 are to be undone."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    with recorder_of(model, directory) as recorder:
        train(model, optimizer, BATCHES[:20], recorder, faults=[19], fault=lambda model: (fault(model), nan(model)))
    return recorder


def grow(model):
    model.places.weight.data, model.places.weight.grad = torch.full((300, 16), math.nan), None
    model.places.weight.requires_grad_(False)


def widen(model):
    model.spare.data = model.spare.data.double()


FAILURES = {
    "a parameter of another shape": (grow, "Embedding.weight has a different shape"),
    "a frozen parameter of another type": (widen, "GPT.spare has a different shape or dtype"),
    "a parameter that was removed": (lambda model: delattr(model, "spare"), "GPT.spare"),
    "a new parameter": (lambda model: setattr(model, "new", nn.Parameter(torch.ones(2))), "'new' was added"),
    "a new buffer with a NaN": (lambda model: model.register_buffer("new", torch.tensor(math.nan)), "'new' was added"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_what_cannot_be_restored_is_a_failure(tmp_path, case):
    model, (fault, reason) = GPT(), FAILURES[case]
    model.spare = nn.Parameter(torch.ones(2), requires_grad=False)
    recorder = with_fault(tmp_path, model, fault)
    event = read_run(tmp_path).gave_up
    assert (event.restored, recorder.should_stop, recorder.may_save) == (False, True, False)
    assert reason in event.stop_reason


@pytest.mark.parametrize("persistent", [True, False])
def test_a_cache_that_has_grown_goes_back_with_its_length(tmp_path, persistent):
    def fault(model):
        model.cache, model.cached, model.emptied = torch.full((9,), math.nan), 9, None
        model.sparse = model.sparse * math.nan
        model.register_buffer("new", torch.ones(3))

    model = GPT()
    for name, value in {"cache": torch.arange(4.0), "emptied": torch.ones(1, 2).expand(3, 2)}.items():
        model.register_buffer(name, value, persistent=persistent)
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.cached = 4
    assert told(with_fault(tmp_path, model, fault).rewinds) == [(20, 10, 1)]
    assert (model.cache.tolist(), model.cached, model.emptied.tolist()) == ([0, 1, 2, 3], 4, [[1, 1]] * 3)
    assert torch.equal(model.sparse.to_dense(), torch.eye(2))
    assert (read_run(tmp_path).gave_up, "cache" in model.state_dict()) == (None, persistent)


def test_a_frozen_parameter_that_changed_its_type_before_the_snapshot_is_restored(tmp_path):
    model = GPT()
    model.spare, optimizer = nn.Parameter(torch.ones(2), requires_grad=False), torch.optim.AdamW(model.parameters())
    with recorder_of(model, tmp_path) as recorder:
        train(model, optimizer, BATCHES[:19], recorder, faults=[3], fault=widen)
        model.spare.data += 1
        train(model, optimizer, BATCHES[:1], recorder, faults=[0])
    assert ([event.restored for event in recorder.rewinds], model.spare.tolist()) == ([True], [1, 1])


class Average:
    def __init__(self, optimizer, like):
        self.optimizer, self.value, self.count = optimizer, torch.zeros_like(like), 0


class KeepsObjects(torch.optim.Optimizer):
    """As GaLore keeps a projector for each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            average = self.state[parameter].setdefault("average", Average(self, parameter))
            average.value, average.count = average.value + parameter.grad, average.count + 1
            parameter -= 0.01 * average.value / average.count


def test_tensors_inside_an_object_in_the_optimizers_state_go_back(tmp_path):
    model, clean = GPT(), GPT()
    optimizer = KeepsObjects(model.parameters())
    with_fault(tmp_path, model, lambda _: None, optimizer)
    train(model, optimizer, BATCHES[20:23])
    train(clean, KeepsObjects(clean.parameters()), BATCHES[:10] + BATCHES[20:23])
    assert_same_weights(weights(model), weights(clean))
