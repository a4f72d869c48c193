"""Other libraries' private names are in one file each. A new version that drops one fails here, and ends no run."""

import ast
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE
from torch.nn.attention.flex_attention import flex_attention_hop
from torch.utils.tensorboard import SummaryWriter

import lightning_hstats
from lightning_hstats import (
    HStats,
    HStatsWarning,
    PositionLoss,
    SetupError,
    lightning_private,
    read_run,
    tensorboard_private,
    torch_private,
    transformers_private,
)
from lightning_hstats.huggingface import HStatsCallback
from lightning_hstats.wrapping import missing_names
from tests.support.models import Lit, token_batches
from tests.support.runs import fit, scalars, trainer
from tests.test_huggingface import trainer as hugging_face_trainer

# Names that only look private, or that belong to none of those libraries.
OTHERS = {"_fields", "_make", "_replace", "_thread", "_queue", "_exit"}  # of the standard library
OTHERS |= {"_hstats", "_live"}  # our folder, and an attribute of our monitors
OTHERS |= {"_global_grad_norm"}  # of DeepSpeed
OTHERS |= {"_apply", "_computed", "_reductions", "_to_sync", "_update_count"}  # of torchmetrics


def private_names(source):
    """Return the private names of others that some code uses: as attributes, as text or in imports."""
    used, own = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):  # its pieces are no names
            for piece in filter(lambda piece: isinstance(piece, ast.Constant), node.values):
                piece.value = ""
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (own if is_own else used).add(node.attr)
        elif isinstance(node, ast.ClassDef):
            own.add(node.name)  # it may be quoted in an annotation
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            used.update(re.split(r"\.", node.value) if isinstance(node.value, str) else ())
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for path in (getattr(node, "module", None) or "", *(alias.name for alias in node.names)):
                used.update(path.split("."))
    return {name for name in used - own if re.fullmatch(r"_[A-Za-z]\w*|f_locals|fit_loop", name)}


def test_each_way_to_use_a_private_name_is_seen():
    source = "import a._b\nfrom c._d import _e\nself._own, other._own, self.x._f, getattr(y, '_g'), z.__dict__, 'h._i'"
    assert private_names(source) == {"_b", "_d", "_e", "_f", "_g", "_i"}


def test_only_a_librarys_own_file_uses_its_private_names():
    package = Path(lightning_hstats.__file__).parent
    files = set(package.rglob("*.py")) - set(package.glob("*_private.py"))
    found = {str(path.relative_to(package)): private_names(path.read_text()) - OTHERS for path in files}
    assert {path: names for path, names in found.items() if names} == {}


def test_lightning_has_its_names(tmp_path):
    assert missing_names(trainer(tmp_path), lightning_private.TRAINER) == ""
    assert missing_names(ModelCheckpoint(), lightning_private.MODEL_CHECKPOINT) == ""
    model = nn.Linear(1, 1)
    assert L.Fabric(accelerator="cpu").setup(model).get_submodule(lightning_private.FABRIC_CHILD) is model


def test_transformers_has_its_names(tmp_path):
    made = hugging_face_trainer(tmp_path)
    assert missing_names(made, transformers_private.TRAINER) == ""
    made.hp_search_backend = None
    made._hp_search_setup(trial := object())
    assert transformers_private.current_trial(made) is trial
    assert transformers_private.run_folder(made, None) == str(tmp_path)
    assert set(transformers_private.evaluation_collator(made)([{"input_ids": [1], "unused": 2}])) == {"input_ids"}

    model, accelerator = nn.Linear(1, 1), Accelerator(cpu=True)
    accelerator.native_amp, forward = True, model.forward
    assert vars(accelerator.prepare_model(model))[transformers_private.UNCAST_FORWARD] == forward


def test_tensorboard_has_its_names(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        thread = tensorboard_private.WriterThread(writer)
        thread.flush()
        tensorboard_private.open_file(thread.records).write(b"our bytes")
    assert Path(thread.path).read_bytes().endswith(b"our bytes")


def test_torch_has_the_names_whose_absence_would_raise_nothing():
    model = nn.Linear(1, 1)
    (checkpointed,), (compiled,) = (dict(wrap(model).named_children()) for wrap in (checkpoint_wrapper, torch.compile))
    assert all(map(torch_private.is_wrapper_name, (checkpointed, compiled, FSDP_WRAPPED_MODULE)))
    assert set(torch_private.MEMBER_TABLES) <= set(vars(model))
    assert torch_private.is_flex_attention(flex_attention_hop)
    assert torch_private.flex_masks() is not None
    assert type(torch_private.awaited(AsyncCollectiveTensor(torch.ones(1)))) is torch.Tensor


def test_a_trainer_without_a_name_is_refused_before_it_trains(tmp_path, monkeypatch):
    for module in (lightning_private, transformers_private):
        monkeypatch.setattr(module, "TRAINER", (*module.TRAINER, "_gone"))
    module = Lit()
    with pytest.raises(SetupError, match=r"has no `_gone`.*pip install"):
        fit(tmp_path, module, token_batches(2), HStats())
    made = hugging_face_trainer(tmp_path, HStatsCallback())
    with pytest.raises(SetupError, match=r"has no `_gone`.*pip install"):
        made.train()
    assert (module.global_step, made.state.global_step) == (0, 0)


def test_a_checkpoint_callback_without_a_name_saves_by_itself(tmp_path):
    saver = ModelCheckpoint(tmp_path, "saved")
    del saver._last_checkpoint_saved
    with pytest.warns(HStatsWarning, match="`ModelCheckpoint` has no `_last_checkpoint_saved`"):
        fit(tmp_path, Lit(), token_batches(2), HStats([PositionLoss()]), saver, enable_checkpointing=True)
    assert (read_run(tmp_path).status, (tmp_path / "saved.ckpt").exists()) == ("finished", True)


def test_a_tensorboard_writer_without_a_name_is_left_alone(tmp_path):
    class Renames(L.Callback):
        def on_fit_start(self, trainer, module):
            del trainer.logger.experiment._get_file_writer().event_writer._file_name

    with pytest.warns(HStatsWarning, match="TensorBoardLogger's file cannot be opened"):
        fit(tmp_path, Lit(), token_batches(2), Renames(), HStats([PositionLoss()]))
    assert read_run(tmp_path).losses[0].step == 1
    assert list(scalars(tmp_path)["hstats_loss/train/mean"]) == [1]
