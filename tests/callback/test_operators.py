"""Every operator of a whole run, against what CUDA's deterministic mode and MPS accept."""

import re
import traceback
import weakref
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lightning_hstats
from lightning_hstats import Checks, DataLoss, HStats, Stability, Trajectories
from lightning_hstats.recorder import engine
from tests.model.discovery.test_batches import LAYOUTS
from tests.support.families import family
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, monitors

pytestmark = pytest.mark.slow

HOST = torch.device("cpu", 0)  # plain "cpu" devices stand for the accelerator
PACKAGE = str(Path(lightning_hstats.__file__).parent)


class Recording(TorchDispatchMode):
    """Follows which tensors would be on an accelerator, and notes our operators on those."""

    def __init__(self, on_device):
        super().__init__()
        self.on_device, self.on_host = weakref.WeakSet(t.untyped_storage() for t in on_device), weakref.WeakSet()
        self.calls = {}  # (operator, types, whether a host tensor is among the inputs) -> where
        self.words = set()  # among their arguments

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        inputs, outputs = ([t for t in tree_leaves(x) if torch.is_tensor(t)] for x in ((args, kwargs), result))
        mixed = any(each.ndim and each.untyped_storage() in self.on_host for each in inputs)
        if any(each.untyped_storage() in self.on_device for each in inputs):
            self.on_device.update(
                each.untyped_storage() for each in outputs if each.untyped_storage() not in self.on_host
            )
            ours = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith(PACKAGE))
            frame = next((frame for frame in ours if frame.f_code.co_name != "__torch_dispatch__"), None)
            if frame and not operator.is_view and "for_cpu" not in operator.name():  # each device has its own attention
                types = frozenset(each.dtype for each in (*inputs, *outputs))
                self.calls[operator, types, mixed] = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self.words.update(each for each in args if isinstance(each, str))
        elif mixed:
            self.on_host.update(each.untyped_storage() for each in outputs)
        return result

    def moved(self, tensor, to_host):
        copy = tensor.clone()
        (self.on_device if to_host else self.on_host).discard(copy.untyped_storage())
        (self.on_host if to_host else self.on_device).add(copy.untyped_storage())
        return copy


@pytest.fixture(scope="module", params=["bare tensor", "packed"])
def calls(request, tmp_path_factory):
    bare = request.param == "bare tensor"
    module, batches = Lit() if bare else Lit(family()), token_batches(5) if bare else [LAYOUTS[request.param]] * 5
    mode, to, make_context = (
        Recording([*module.parameters(), *filter(torch.is_tensor, tree_leaves(batches))]),
        torch.Tensor.to,
        engine.make_context,
    )

    def moving(tensor, *args, **kwargs):
        target = next((each for each in (*args, kwargs.get("device")) if isinstance(each, str | torch.device)), None)
        if args and torch.is_tensor(args[0]):
            target = HOST if args[0].untyped_storage() in mode.on_host else args[0].device
        to_host = target == HOST or isinstance(target, str)
        if target is not None and tensor.untyped_storage() in (mode.on_device if to_host else mode.on_host):
            tensor = mode.moved(tensor, to_host)
        return to(tensor, *args, **kwargs)

    listed = [*monitors(2), Stability(every_n_steps=2), Trajectories(every_n_steps=2), Checks()]
    listed.append(DataLoss(every_n_steps=2))
    with pytest.MonkeyPatch.context() as patch, mode:
        patch.setattr("lightning_hstats.outputs.images.draw", lambda subject: None)
        patch.setattr("lightning_hstats.torch_private.outside_dispatch_modes", nullcontext)
        patch.setattr("lightning_hstats.functional.devices.HOST", None)
        patch.setattr(torch.Tensor, "to", moving)
        patch.setattr(torch.Tensor, "cpu", lambda tensor: tensor.to("cpu"))
        # As on MPS, where the windows are on the host.
        patch.setattr(engine, "make_context", lambda *args: replace(make_context(*args), device=HOST))
        fit(tmp_path_factory.mktemp("run"), module, batches, HStats(listed), val=batches[:1])
        on_mps = dict(mode.calls)
        patch.setattr(engine, "make_context", make_context)
        fit(tmp_path_factory.mktemp("run"), module, batches, HStats(listed), val=batches[:1])
    assert len(on_mps) > 50
    return {"mps": on_mps, "cuda": mode.calls, "words": mode.words}


def test_no_operator_raises_on_cuda_in_deterministic_mode(calls):
    listed = torch.use_deterministic_algorithms.__doc__.partition("nondeterministic operations will throw a")[
        2
    ].partition("In addition")[0]
    forward = [entry for entry in listed.split("* :") if "differentiate" not in entry]
    names = {name.lower() for entry in forward for name in re.findall(r"^\w+:`torch[\w.]*\.(\w+?)_?`", entry)}
    assert {"median", "histc", "bincount"} <= names
    if "prod" not in calls["words"]:  # the only reduction for which it is listed
        names.remove("scatter_reduce")
    refused = {}
    for (operator, types, _), where in calls["cuda"].items():
        name = operator.overloadpacket.__name__.strip("_")
        exact = name == "cumsum" and not any(each.is_floating_point for each in types)
        if name.removeprefix("nan") in names and not exact:
            refused[str(operator)] = where
    assert refused == {}


def test_every_operator_exists_on_mps_and_needs_no_float64(calls):
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def exists(name):
        entry = entries.get(name, {})  # what is not listed is generated from what is
        backends = " ".join(entry.get("dispatch", {}))
        if "structured_delegate" in entry and not re.search(r"\bMPS\b", backends):
            return exists(entry["structured_delegate"])
        return not backends or bool(re.search(r"\bMPS\b|Composite", backends))

    assert [exists(name) for name in ("add.Tensor", "mode")] == [True, False]
    missing = {
        str(operator): where
        for (operator, types, _), where in calls["mps"].items()
        if torch.float64 in types or not exists(operator.name().removeprefix("aten::"))
    }
    assert missing == {}


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_no_operator_mixes_tensors_of_the_host_and_the_device(calls, device):
    allowed = ("copy_", "index", "index_put_")  # which take the host's values or indices
    mixed = {
        str(op): where
        for (op, _, mixed), where in calls[device].items()
        if mixed and op.overloadpacket.__name__ not in allowed
    }
    assert mixed == {}
