"""Our hooks are in no copy or export of a model, and take any argument through a compiled graph."""

import copy
import enum
import io
from collections import namedtuple

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_hstats import HStats, SetupError, read_run
from tests.callback.test_execution import Stateless
from tests.support import reference
from tests.support.checks import hook_count, train_both
from tests.support.models import GPT, Lit, cross_entropy, token_batches
from tests.support.runs import fit, monitors

BATCHES = token_batches(2)
IDS = BATCHES[0][:, :-1]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


class ScriptableBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)

    def forward(self, x):
        return x + self.mix(self.norm(x))


def scriptable():
    model = GPT()
    model.blocks = torch.nn.ModuleList(ScriptableBlock() for _ in range(3))
    return Lit(model)


def exports(model):
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"hstats" not in saved.getvalue()
    assert hook_count(copy.deepcopy(model)) == 0
    yield from (torch.jit.script(each) for each in (model, copy.deepcopy(model)))
    yield torch.jit.trace(model, IDS)
    for strict in (False, True):
        program = torch.export.export(model, (IDS,), strict=strict)
        assert "hstats" not in str(program.graph)
        yield program.module()


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_after_backward"])
def test_scripts_exports_and_copies_hold_nothing_of_ours(tmp_path, hook):
    done = []

    def export(_trainer, module):
        if module.global_step:
            with torch.no_grad():
                done.extend(torch.allclose(each(IDS), module.model(IDS), atol=1e-5) for each in exports(module.model))

    train_both(tmp_path, scriptable, BATCHES, others=lambda: [LambdaCallback(**{hook: export})])
    assert done == [True] * 10
    assert [record.norm.count[0] for record in read_run(tmp_path).jumps] == [48, 48]


def test_a_copy_keeps_the_users_own_hooks(tmp_path):
    module, counts = Lit(), []
    module.model.blocks[0].register_forward_hook(lambda *_: None, with_kwargs=True)
    count = LambdaCallback(on_train_batch_end=lambda *_: counts.append(hook_count(copy.deepcopy(module.model))))
    fit(tmp_path, module, BATCHES, HStats(), HStats(name="second"), count)
    assert counts == [1, 1]
    assert not vars(module.model.blocks[0]._forward_hooks)


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_scripted_blocks_are_refused_clearly(tmp_path, scope):
    module = scriptable()
    if scope == "model":
        module.model = torch.jit.script(module.model)
    else:
        module.model.blocks = torch.nn.ModuleList(map(torch.jit.script, module.model.blocks))
    with pytest.raises(SetupError, match=r"TorchScript.*`torch\.compile` is supported"):
        fit(tmp_path, module, BATCHES, HStats())


def test_a_scripted_part_of_a_block_is_no_obstacle(tmp_path):
    def make():
        module = Lit()
        for block in module.model.blocks:
            block.up, block.dropout = torch.jit.script(block.up), torch.jit.script(torch.nn.Dropout(0.5))
        return module

    module = train_both(tmp_path, make, BATCHES)
    reference.check_jsd(read_run(tmp_path).jsd[-1], reference.gpt_readouts(module.model.eval(), IDS))


class Mode(str, enum.Enum):  # noqa: UP042
    SHARP = "sharp"


class Level(enum.IntEnum):
    HIGH = 0


Pair = namedtuple("Pair", "first second")
ARGUMENTS = {
    "str enum": (Mode.SHARP, lambda value: value is Mode.SHARP),
    "int enum": (Level.HIGH, lambda value: value is Level.HIGH),
    "enum key": ({Mode.SHARP: "it's"}, lambda value: value[Mode.SHARP] == "it's"),
    "nan": (float("nan"), lambda value: value != value),
    "dtype": (torch.float16, lambda value: value == torch.float16),
    "named tuple": (Pair(True, -float("inf")), lambda value: value.second < 0),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_compiled_call_is_repeated_with_its_own_arguments(tmp_path, name):
    argument, is_right = ARGUMENTS[name]

    class Taking(GPT):
        def forward(self, ids, option):
            return super().forward(ids) * (1 if is_right(option) else 0)

    torch.compiler.reset()
    module = Stateless(Taking(), lambda model, batch: cross_entropy(model(batch[:, :-1], argument), batch[:, 1:]), lr=0)
    fit(tmp_path, torch.compile(module, backend="eager", fullgraph=True), BATCHES, HStats(monitors(1)))
    reference.check_jsd(read_run(tmp_path).jsd[-1], reference.gpt_readouts(GPT(), IDS))
