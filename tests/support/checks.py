"""The two things that every supported setting must show: the right values, and unchanged training."""

import random
import threading

import numpy as np
import torch

from lightning_hstats import HStats, read_run
from tests.support import reference
from tests.support.runs import assert_same_weights, fit, monitors, weights

BOUNDARIES = (1, 2, 3, 4, 5, 6)


def hook_count(module):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in module.modules())


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("hstats")]


def train_both(directory, make, batches, callback=None, *, exact=True, others=lambda: (), **options):
    """Train `make()` without the callback and with it, see that nothing differs, and return the watched module.

    The records are in `directory`. `others` makes further callbacks for both runs.
    """
    outcomes = []
    for place, ours in (
        (directory.with_name(f"{directory.name}-bare"), []),
        (directory, [callback or HStats(monitors(1))]),
    ):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        module = make()
        fit(place, module, batches, *ours, *others(), **options)
        traces = (random.random(), np.random.rand(), torch.get_rng_state().tolist(), hook_count(module))
        outcomes.append((weights(module), traces, [m.training for m in module.modules()], list(module.state_dict())))
    (bare, *bare_rest), (watched, *watched_rest) = outcomes
    if exact:
        assert_same_weights(bare, watched)
    else:
        torch.testing.assert_close(watched, bare, rtol=1e-5, atol=1e-6)
    assert bare_rest == watched_rest
    assert not our_threads()
    return module


def of_documents(blocks, logits_of, documents):
    """The reference for `(ids, targets)` pairs, each run through the model on its own."""
    expected = reference.Reference(BOUNDARIES)
    for ids, targets in documents:
        logits, states = reference.block_outputs(blocks, lambda ids=ids: logits_of(ids[None]))
        states = states.reshape(len(states), len(ids), -1)
        expected.add(ids, states, logits.reshape(len(ids), -1).double(), targets)
    return expected


def readouts(blocks, logits_of, ids):
    """`[layers, tokens, words]`: each block's output is put in place of the last one's, and the model finishes."""
    _, states = reference.block_outputs(blocks, lambda: logits_of(ids))
    logits = []
    for layer in torch.from_numpy(states):

        def swap(_module, _args, output, layer=layer):
            return (layer.to(output[0]), *output[1:]) if isinstance(output, tuple) else layer.to(output)

        with blocks[-1].register_forward_hook(swap), torch.no_grad():
            logits.append(logits_of(ids).flatten(0, 1).double().numpy())
    return np.stack(logits)


def check_model(directory, make, batches, parts, *, ids_of=lambda batch: batch[:, :-1], callback=None, **options):
    """All default monitors against the definitions. `parts(model)` gives its blocks and a function from ids to logits.

    Row by row, the batches hold ids and then one more, or they are dicts whose labels are their ids.
    """
    trained = train_both(directory, make, batches, callback, **options)
    torch.manual_seed(0)
    first, run = batches[0], read_run(directory)
    if isinstance(first, dict):
        documents, probe = [(row, row[1:]) for row in first["input_ids"]], first["input_ids"]
    else:
        documents, probe = [(row[:-1], row[1:]) for row in first], ids_of(first)
    expected = of_documents(*parts(make().model), documents)
    expected.check_jumps(run.jumps[0], rtol=1e-4)
    expected.check_loss(run.losses[0], rtol=1e-4)
    reference.check_jsd(run.jsd[-1], readouts(*parts(trained.model.eval()), probe), atol=1e-4)
    assert "step" in run.jumps[-1].distance
    return trained
