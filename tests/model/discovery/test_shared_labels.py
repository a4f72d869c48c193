"""Labels that are the ids' own memory are read without comparing them, and with the same result."""

from dataclasses import asdict

import pytest
import torch

from lightning_hstats.kernels.choice import Kernels
from lightning_hstats.model.discovery import targets
from lightning_hstats.model.discovery.batches import BatchNotes, BatchReader
from lightning_hstats.model.discovery.options import Options

FORMS = {
    "a bare tensor": lambda text: {"ids": text[:, :-1], "text": text},
    "shifted labels": lambda text: {"ids": text[:, :-1], "labels": text[:, 1:]},
    "both": lambda text: {"ids": text[:, :-1], "labels": text[:, 1:], "text": text},
    "the ids as labels": lambda text: {"ids": text, "labels": text},
    "shorter labels": lambda text: {"ids": text, "labels": text[:, 1:]},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_shared_labels_give_the_layout_of_copied_ones(monkeypatch, form, dtype):
    generator, findings = torch.Generator().manual_seed(0), BatchNotes()
    reader = BatchReader(Options(), Kernels(), None)

    def read(tensors):
        return asdict(reader.read(tensors["ids"], torch.device("cpu"), tensors, {}, findings).tokens)

    read(FORMS[form](torch.randint(50, (3, 9), generator=generator, dtype=dtype)))
    findings.close()
    for length in range(3, 20):  # few ids, so that they repeat; a negative one is a placeholder for an image
        shared = FORMS[form](torch.randint(-1, length // 3, (2, length), generator=generator, dtype=dtype))
        expected = read({name: tensor.clone() for name, tensor in shared.items()})
        with monkeypatch.context() as patch:
            patch.delattr(targets, "next_token_targets")
            torch.testing.assert_close(read(shared), expected)
