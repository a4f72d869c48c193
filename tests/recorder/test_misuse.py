"""A plain loop with a call left out or out of place trains on, with one message that names the mistake."""

import pytest
import torch
from lightning.fabric.loggers import CSVLogger

from lightning_hstats import HStatsWarning, JumpNorms, Recorder, SetupError, inspect_model
from tests.support.models import GPT, token_batches, usual_loss


def train(folder, order, steps=5, **arguments):
    model = GPT()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = Recorder(model, [JumpNorms()], log_dir=folder, **arguments)
    for batch in token_batches(steps):
        calls = {
            "start": lambda batch=batch: recorder.start_batch(batch),
            "backward": lambda batch=batch: usual_loss(model, batch).backward(),
            "before": lambda: recorder.before_update(optimizer),
            "step": optimizer.step,
            "zero": optimizer.zero_grad,
            "wipe": lambda: optimizer.zero_grad(set_to_none=False),
            "end": recorder.end_batch,
            "close": recorder.close,
        }
        for name in order.split():
            calls[name]()
    recorder.close()


RIGHT = "start backward before step zero end"


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("start backward step zero end", "`before_update` was not called"),
        ("start backward step before zero end", r"`before_update` was called after `optimizer.step\(\)`"),
        ("start backward step zero before end", r"`before_update` was called after `optimizer.step\(\)`"),
        ("start backward zero before step end", "`before_update` found no gradients"),
        ("start wipe before backward step end", "`before_update` found no gradients"),
        ("start backward before step zero", "`end_batch` is never called"),
        ("backward before step zero end", "without `start_batch`"),
        (f"{RIGHT} close", "This `Recorder` is closed"),
    ],
)
def test_a_wrong_order_gets_one_warning(tmp_path, order, message, steps):
    with pytest.warns(HStatsWarning, match=message) as told:
        train(tmp_path, order, steps)
    assert len([each for each in told if each.category is HStatsWarning]) == 1


def test_a_state_that_is_not_ours_gets_a_warning(tmp_path):
    with pytest.warns(HStatsWarning, match="not from `recorder.state_dict"):
        train(tmp_path, RIGHT, state=GPT().state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 5.0}, "must be an integer"),
        ({"state": "x.pt"}, "load it with `torch.load`"),
        ({"loggers": CSVLogger("unused")}, r"`loggers=\[logger\]`"),
        ({"log_dir": None}, "`log_dir` must be"),
        ({"tokeniser": None}, "Did you mean `tokenizer`"),
        ({"step": "5"}, "`step` must be an integer"),
    ],
)
def test_any_other_is_refused(tmp_path, arguments, message):
    with pytest.raises(SetupError, match=message):
        Recorder(GPT(), **{"log_dir": tmp_path} | arguments)


def test_a_list_of_optimizers_and_a_loader_out_of_range_are_refused(tmp_path):
    with Recorder(model := GPT(), log_dir=tmp_path) as recorder:
        with pytest.raises(SetupError, match="call it once for each"):
            recorder.before_update([torch.optim.SGD(model.parameters())])
        with pytest.raises(SetupError, match="`loader` is 1"), recorder.evaluation():
            recorder.start_batch(token_batches(1)[0], loader=1)


def test_inspect_model_names_a_name_in_place_of_a_model_and_a_misspelt_keyword():
    with pytest.raises(SetupError, match="from_pretrained"):
        inspect_model("gpt2", "text")
    with pytest.raises(SetupError, match="Did you mean `monitors`"):
        inspect_model(GPT(), token_batches(1), monitor=[])
