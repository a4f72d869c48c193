"""Recovery in plain and Fabric loops."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from lightning_hstats import HStatsWarning, Recorder, Rewind, SetupError, SpikeAlerts, read_run
from lightning_hstats.functional.checksum import checksum
from lightning_hstats.health.recovery import host_memory
from tests.health.recovery.support import BATCHES, nan, told
from tests.support.models import GPT, usual_loss
from tests.support.runs import assert_same_weights, weights


def recorder_of(model, directory, **options):
    recovery = Rewind(every_n_steps=10, **options)
    return Recorder(model, [SpikeAlerts(every_n_steps=5)], log_dir=directory, recovery=recovery)


def train(model, optimizer, batches, recorder=None, *, faults=(), fault=nan, scaler=None, after=lambda: None):
    """Gradients are cleared in place, and only at the start of a step."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, batch in enumerate(batches):
        if step in faults:
            fault(getattr(model, "module", model))
        recorder and recorder.start_batch(batch)
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(loss := usual_loss(model, batch)).backward()
        recorder and recorder.before_update(optimizer, scaler)
        scaler.step(optimizer)
        scaler.update()
        after()
        recorder and recorder.end_batch(loss)
        if recorder and recorder.should_stop:
            break


def fresh(**options):
    model = GPT()
    return model, torch.optim.AdamW(model.parameters(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("at", "back"), [(4, (5, 0)), (29, (30, 20)), (32, (33, 20))])
@pytest.mark.parametrize("trained_before", [0, 3])
def test_a_rewound_loop_equals_one_that_skipped_those_batches(tmp_path, at, back, trained_before):
    """An optimizer is first met after the first snapshot, and may hold state by then."""
    runs = [(*fresh(fused=True), torch.amp.GradScaler("cpu", 256.0, growth_interval=4)) for _ in range(2)]
    for model, optimizer, scaler in runs:
        train(model, optimizer, BATCHES[100 : 100 + trained_before], scaler=scaler)
    (model, optimizer, scaler), (clean, clean_optimizer, clean_scaler) = runs
    addresses = [weight.data_ptr() for weight in model.parameters()]
    with recorder_of(model, tmp_path) as recorder:
        train(model, optimizer, BATCHES[:33], recorder, faults=[at], scaler=scaler)
    train(clean, clean_optimizer, BATCHES[: back[1]] + BATCHES[back[0] : 33], scaler=clean_scaler)
    assert_same_weights(weights(model), weights(clean))
    torch.testing.assert_close(optimizer.state_dict()["state"], clean_optimizer.state_dict()["state"], rtol=0, atol=0)
    assert scaler.state_dict() == clean_scaler.state_dict()
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    assert told(recorder.rewinds) == told(read_run(tmp_path).rewinds) == [(*back, 1)]


def test_state_that_the_fault_has_removed_is_made_again(tmp_path):
    (model, optimizer), clean = fresh(), fresh()
    with recorder_of(model, tmp_path) as recorder:
        train(model, optimizer, BATCHES[:29], recorder)
        train(model, optimizer, BATCHES[29:30], recorder, faults=[0], after=optimizer.state.clear)
        train(model, optimizer, BATCHES[30:33], recorder)
    train(*clean, BATCHES[:20] + BATCHES[30:33])
    assert_same_weights(weights(model), weights(clean[0]))


def test_a_named_average_and_a_weight_outside_the_model_go_back(tmp_path):
    model, outside, seen = GPT(), torch.nn.Parameter(torch.ones(3)), []
    optimizer, average = torch.optim.AdamW([*model.parameters(), outside]), AveragedModel(model)

    def after():
        average.update_parameters(model)
        outside.data += 1
        seen.append(deepcopy([*average.state_dict().values(), outside.data]))

    with recorder_of(model, tmp_path, also_restore=[average]) as recorder:
        train(model, optimizer, BATCHES[:20], recorder, faults=[19], after=after)
    assert_same_weights([*average.state_dict().values(), outside.data], seen[9])


def test_a_loop_learns_that_recovery_gave_up_and_which_checkpoints_are_spoiled(tmp_path):
    model, optimizer = fresh()
    with recorder_of(model, tmp_path, max_rewinds=0) as recorder:
        train(model, optimizer, BATCHES[:18], recorder)
        recorder.state_dict(checkpoint="sound")
        train(model, optimizer, BATCHES[:1], recorder)
        nan(model)
        recorder.state_dict(checkpoint="spoiled")
        train(model, optimizer, BATCHES[:9], recorder)
    assert (recorder.step, recorder.should_stop) == (20, True)
    assert recorder.rewinds[0].spoiled_checkpoints == ("spoiled",)


def test_a_fabric_loop(tmp_path):
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = fabric.setup(*fresh())
    with recorder_of(model, tmp_path, lr_factor=1) as recorder:
        for step, batch in enumerate(BATCHES[:30]):
            if step in (19, 24):
                nan(model.module)
            recorder.start_batch(batch)
            fabric.backward(loss := usual_loss(model, batch))
            recorder.before_update(optimizer)
            optimizer.step()
            optimizer.zero_grad()
            recorder.end_batch(loss)
    clean, optimizer = fabric.setup(*fresh())
    for batch in BATCHES[:10] + BATCHES[25:30]:
        fabric.backward(usual_loss(clean, batch))
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(weights(model), weights(clean))


def _drifted_apart(directory):
    """Replicas that differ from the start, as after a silent fault, must not be dealt out."""
    outcomes = []
    for rewound in (True, False):
        model, optimizer = fresh()
        wrapped, batches = DistributedDataParallel(model), BATCHES[dist.get_rank() :: 2]
        model.head.weight.data = model.head.weight.data.roll(dist.get_rank(), 0)
        if rewound:
            with recorder_of(wrapped, directory) as recorder:
                train(wrapped, optimizer, batches[:22], recorder, faults=[19])
        else:
            train(wrapped, optimizer, batches[:10] + batches[20:22])
        outcomes.append(weights(model))
    assert_same_weights(*outcomes)
    return told(recorder.rewinds)


def test_ranks_whose_weights_differ_each_get_their_own_back(tmp_path, on_ranks):
    assert on_ranks(_drifted_apart, tmp_path) == [[(20, 10, 1)]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("size", [33, 64])
def test_a_checksum_tells_apart_the_same_values_in_other_places(dtype, size):
    shifted = [torch.eye(size).roll(shift, 0).to(dtype) for shift in (0, 0, 1, 2)]
    sums = [int(checksum([each], torch.device("cpu"))) for each in shifted]
    assert (sums[0] == sums[1], len(set(sums))) == (True, 3)


def test_a_loop_that_never_shows_its_optimizer_is_refused(tmp_path):
    def loop():
        with recorder_of(model := GPT(), tmp_path) as recorder:
            for batch in BATCHES[:10]:
                recorder.start_batch(batch)
                recorder.end_batch(usual_loss(model, batch))

    with pytest.warns(HStatsWarning), pytest.raises(SetupError, match=r"recorder\.before_update"):
        loop()


def test_an_optimizer_with_weights_of_its_own_is_refused(tmp_path):
    model, optimizer = fresh()
    with recorder_of(model, tmp_path) as recorder:
        recorder.start_batch(BATCHES[0])
        usual_loss(model, BATCHES[0]).backward()
        with pytest.raises(SetupError, match="cannot restore a SimpleNamespace"):
            recorder.before_update(SimpleNamespace(param_groups=optimizer.param_groups, state={}))
        recorder.before_update(optimizer)
        recorder.end_batch()


def test_recovery_goes_off_with_a_detector_that_fails(tmp_path, monkeypatch):
    model, optimizer = fresh()
    with recorder_of(model, tmp_path) as recorder:
        train(model, optimizer, BATCHES[:5], recorder)
        monkeypatch.setattr("lightning_hstats.health.alerts.detector.Detector.judge", lambda *_: 1 / 0)
        with pytest.warns(HStatsWarning) as caught:
            train(model, optimizer, BATCHES[:20], recorder)
    assert ["Recovery is disabled" in str(each.message) for each in caught] == [False, True]
    assert recorder.step == 25


def test_the_limit_of_a_job_or_a_container_counts(tmp_path):
    files = {"own": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "1000\n"}
    for folder in ("job", "job/step"):
        files |= {f"{folder}/memory.current": "700\n", f"{folder}/memory.stat": "anon 500\ninactive_file 200\n"}
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host_memory._left_in_control_groups(tmp_path, tmp_path / "own") == [500]
    assert host_memory.free_bytes() > 0
