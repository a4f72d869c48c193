"""The definitions, written out again in NumPy and SciPy, one document at a time and in float64."""

import math
from collections import defaultdict

import numpy as np
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import log_softmax, logsumexp, softmax


def block_outputs(blocks, forward):
    """What `forward()` returns, and the `[layers, batch, time, width]` outputs of `blocks` during it."""
    outputs = []

    def keep(_module, _args, output):
        outputs.append((output[0] if isinstance(output, tuple) else output).detach().double())

    handles = [block.register_forward_hook(keep) for block in blocks]
    with torch.no_grad():
        result = forward()
    for handle in handles:
        handle.remove()
    return result, torch.stack(outputs).numpy()


class Reference:
    """Collects documents: `values[name]` is `[layers, count]`, and `losses[T]` lists the losses at `T`."""

    def __init__(self, boundary_ids=()):
        self.boundary_ids = list(boundary_ids)
        self._values, self.losses, self.log_z = defaultdict(list), defaultdict(list), []

    def add(self, ids, states, logits=None, targets=()):
        """One document: `[time]` ids, `[layers, time, width]` states, `[time, words]` logits, `[<= time]` targets."""
        self._values["norm"].append(np.linalg.norm(states, axis=-1))
        for level, chosen in (("token", states), ("segment", states[:, np.isin(np.asarray(ids), self.boundary_ids)])):
            self._values[f"distance/{level}"].append(np.linalg.norm(np.diff(chosen, axis=1), axis=-1))
            self._values[f"norm_change/{level}"].append(np.abs(np.diff(np.linalg.norm(chosen, axis=-1), axis=1)))
        for place, target in enumerate(np.asarray(targets)):
            if target >= 0:
                row = np.asarray(logits[place], dtype=np.float64)
                self.losses[place + 1].append(-log_softmax(row)[target])
                self.log_z.append(logsumexp(row))
        return self

    def values(self, name):
        return np.concatenate(self._values[name], axis=1)

    def check_jumps(self, record, rtol=1e-5):
        assert_distribution(record.norm, self.values("norm"), rtol)
        for measure in ("distance", "norm_change"):
            for level in ("token", "segment"):
                if (expected := self.values(f"{measure}/{level}")).size:
                    assert_distribution(getattr(record, measure)[level], expected, rtol)
                else:
                    assert level not in getattr(record, measure)

    def check_loss(self, record, rtol=1e-5):
        positions = sorted(self.losses)
        assert record.positions.tolist() == positions
        assert record.counts.tolist() == [len(self.losses[t]) for t in positions]
        np.testing.assert_allclose(record.loss, [np.mean(self.losses[t]) for t in positions], rtol=rtol)
        np.testing.assert_allclose(record.mean, np.mean(np.concatenate(list(self.losses.values()))), rtol=rtol)
        np.testing.assert_allclose(record.log_z, np.mean(self.log_z), rtol=rtol)


def assert_distribution(actual, values, rtol=1e-5):
    """`values` is `[layers, count]`."""
    assert actual.count.tolist() == [values.shape[1]] * len(values)
    atol = rtol * np.abs(values).max()  # a norm change is a small difference of large numbers
    np.testing.assert_allclose(actual.mean, values.mean(1), rtol=rtol, atol=atol)
    np.testing.assert_allclose(actual.max, values.max(1), rtol=rtol, atol=atol)
    np.testing.assert_allclose(actual.p50, np.quantile(values, 0.5, axis=1), rtol=0.01, atol=atol)
    np.testing.assert_allclose(actual.p99, np.quantile(values, 0.99, axis=1), rtol=0.01, atol=atol)


def layer_jsd(logits):
    """`[layers, tokens, words]` to `[layers, tokens]`, in bits."""
    p = softmax(np.asarray(logits, dtype=np.float64), axis=-1)
    return np.nan_to_num(np.stack([jensenshannon(layer, p[-1], base=2, axis=-1) for layer in p]) ** 2)


def check_jsd(record, logits, atol=1e-5):
    expected = layer_jsd(logits)
    np.testing.assert_allclose(record.jsd, expected, atol=atol)
    np.testing.assert_allclose(record.mean, expected.mean(1), atol=atol)
    depth = (expected <= record.threshold).argmax(0) + 1
    assert record.depth.tolist() == depth.tolist()
    np.testing.assert_allclose(record.settling_depth, depth.mean() / len(expected))
    deep = depth >= math.ceil(record.depth_fraction * len(expected))
    np.testing.assert_allclose(record.deep_thinking_ratio, deep.mean())


def of_gpt(model, batches, boundary_ids=(1, 2, 3, 4, 5, 6)):
    """The reference for a `GPT` with fixed weights, on bare tensors that the step slices."""
    reference = Reference(boundary_ids)
    for batch in batches:
        logits, states = block_outputs(model.blocks, lambda batch=batch: model(batch[:, :-1]))
        for row, ids in enumerate(batch):
            reference.add(ids[:-1], states[:, row], logits[row].double(), ids[1:])
    return reference


def gpt_readouts(model, ids):
    """`[layers, tokens, words]` for a `GPT`."""
    _, states = block_outputs(model.blocks, lambda: model(ids))
    with torch.no_grad():
        return model.head(model.norm(torch.from_numpy(states).to(model.head.weight))).flatten(1, 2).double().numpy()
