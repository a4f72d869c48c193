"""Every causal and masked family in `transformers` that can be built small, against a run without the callback."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from lightning_hstats import HStats, HStatsWarning, SetupError, read_run
from tests.support import reference
from tests.support.checks import train_both
from tests.support.models import Lit, cross_entropy
from tests.support.runs import monitors


def states_and_logits(model, blocks, batch, swap=None):
    """Each block call's `[batch, time, width]` states. `swap` takes the place of the last call's."""
    raw, calls = [], None if swap is None else swap[1]

    def hook(_module, _args, output):
        first = output[0] if isinstance(output, tuple | list) else output
        if first.numel() < 2 * 12 * first.shape[-1]:  # pooled
            return None
        raw.append(first.detach().clone())
        if len(raw) == calls:
            return swap[0] if first is output else (swap[0], *output[1:])

    handles = [block.register_forward_hook(hook) for block in blocks]
    torch.manual_seed(0)
    with torch.no_grad():
        logits = model(**batch).logits
    for handle in handles:
        handle.remove()
    return raw, logits


def by_token(states, rows=2, time=12):
    if states.ndim == 4:  # several streams
        states = (states if len(states) == rows else states.movedim(0, 2)).flatten(2)
    states = states.reshape(rows, time, -1) if states.ndim == 2 else states
    return (states if len(states) == rows else states.transpose(0, 1)).double().numpy()


def only(distribution, rows):
    return replace(
        distribution, **{name: getattr(distribution, name)[rows] for name in ("count", "mean", "p50", "p99", "max")}
    )


def compare(directory, make, batch):
    """Raises `SetupError` if a monitor cannot run, and anything else if a value is wrong."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = train_both(directory, lambda: Lit(make(), lr=1e-3), [batch] * 3, HStats(monitors(1)))
    if told := [str(each.message) for each in caught if each.category is HStatsWarning]:
        raise SetupError(told[0])
    run = read_run(directory)
    paths, ids, labels = [path.removeprefix("model.") for path in run.starts[0].blocks], *batch.values()

    model = make()
    raw, logits = states_and_logits(model, [model.get_submodule(path) for path in paths], batch)
    states = np.stack([by_token(each) for each in raw])
    is_masked = bool((labels < 0).any())
    states = states[:, :, :12] if is_masked else states[:, :, -12:]  # some pad their rows, and some add a prompt
    ran = run.jumps[0].norm.count > 0
    norm, distance = (only(each, ran) for each in (run.jumps[0].norm, run.jumps[0].distance["token"]))
    reference.assert_distribution(norm, np.linalg.norm(states, axis=-1).reshape(len(raw), -1), 1e-3)
    distances = np.linalg.norm(np.diff(states, axis=2), axis=-1).reshape(len(raw), -1)
    reference.assert_distribution(distance, distances, 1e-3)
    loss = cross_entropy(logits, labels) if is_masked else cross_entropy(logits[:, :-1], ids[:, 1:])
    # A few causal models expect their labels shifted already, and so train on copying when given the ids.
    assert run.losses[0].mean in (
        pytest.approx(float(loss), rel=1e-4),
        pytest.approx(float(module.losses[0]), rel=1e-4),
    )

    model = module.model.eval()
    blocks = [model.get_submodule(path) for path in paths]
    raw, _ = states_and_logits(model, blocks, batch)
    lens = [states_and_logits(model, blocks, batch, (each, len(raw)))[1].flatten(0, 1) for each in raw]
    np.testing.assert_allclose(run.jsd[-1].jsd, reference.layer_jsd(torch.stack(lens)), atol=1e-4)
    assert run.jumps[-1].distance["step"].count[ran].tolist() == [24] * len(raw)


def outcome(directory, kind, name):
    from tests.support import every_family

    batch = every_family.batch(kind)
    for fill in (False, True):
        try:
            every_family.tiny(kind, name, fill)(**batch).loss.backward()
            break
        except Exception as error:
            why = repr(error)[:150]
    else:
        return "not built", why
    try:
        compare(directory, lambda: every_family.tiny(kind, name, fill), batch)
    except SetupError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong", repr(error)[:600]
    return "right", ""


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "least"), [("causal", 100), ("masked", 30)])
def test_no_family_is_wrong_and_nearly_all_need_no_argument(tmp_path, kind, least):
    from tests.support.every_family import CLASSES

    found = {"right": {}, "refused": {}, "wrong": {}, "not built": {}}
    for name in (name for its_kind, name in CLASSES if its_kind == kind):
        verdict, why = outcome(tmp_path / name, kind, name)
        found[verdict][name] = why
    print(kind, {verdict: len(names) for verdict, names in found.items()}, found["refused"])
    assert not found["wrong"]
    assert len(found["right"]) >= max(least, 0.95 * (len(found["right"]) + len(found["refused"])))
