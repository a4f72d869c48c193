"""Rows that are packed by an attention mask alone count as their documents."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from lightning_hstats import HStats
from tests.model.discovery.test_batches import DOCUMENTS, check, packed
from tests.support import families
from tests.support.checks import of_documents
from tests.support.families import family
from tests.support.models import GPT, Block, Lit, cross_entropy
from tests.support.runs import fit, monitors

IDS, POSITIONS = packed()["input_ids"], packed()["position_ids"]
NUMBERS = (POSITIONS == 0).cumsum(1)
SEES = (NUMBERS[:, :, None] == NUMBERS[:, None, :]).tril()
ADDED = torch.zeros(SEES.shape).masked_fill(~SEES, torch.finfo(torch.float32).min)


def in_document(row, _head, query, key):
    return (NUMBERS[row, query] == NUMBERS[row, key]) & (key <= query)


MASKS = {
    "bool": lambda: SEES[:, None],
    "bool, 3D": lambda: SEES,
    "0 and 1": lambda: SEES[:, None].long(),
    "0.0 and 1.0, 3D": lambda: SEES.float(),
    "added": lambda: ADDED[:, None],
    "added, by head": lambda: ADDED[:, None].repeat(1, 2, 1, 1),
    "flex": lambda: create_block_mask(in_document, len(IDS), None, IDS.shape[1], IDS.shape[1], "cpu"),
}


class Masked(GPT):
    """It has no positions, so a document's states do not depend on where in a row it is."""

    def forward(self, ids, attention_mask=None):
        sees = attention_mask
        if isinstance(sees, BlockMask):  # FlexAttention has no backward pass on a CPU
            sees = create_mask(sees.mask_mod, len(ids), 1, *sees.seq_lengths, device="cpu")
        elif sees is not None:
            sees = (sees == 0 if sees.min() < 0 else sees != 0).view(len(ids), -1, *sees.shape[-2:])
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, sees)
        return self.head(self.norm(x))


class MaskedBlock(Block):
    def forward(self, x, sees):
        q, k, v = self.qkv(self.norm_1(x)).unflatten(-1, (-1, 3, 8)).permute(3, 0, 2, 1, 4)
        return x + self.mix(
            F.scaled_dot_product_attention(q, k, v, sees, is_causal=sees is None).transpose(1, 2).flatten(2)
        )


def masked():
    model = Masked()
    for block in model.blocks:
        block.__class__ = MaskedBlock
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", MASKS)
def test_any_form_of_mask(tmp_path, kind):
    def loss(model, batch):
        logits = model(batch["input_ids"], attention_mask=MASKS[kind]())
        return cross_entropy(logits[:, :-1], batch["labels"][:, 1:])

    batch = {"input_ids": IDS, "labels": IDS.masked_fill(POSITIONS == 0, -100)}
    fit(tmp_path, Lit(masked(), loss), [batch], HStats(monitors(1)))
    model = masked()
    run = check(tmp_path, of_documents(model.blocks, model, [(ids, ids[1:]) for ids in DOCUMENTS]))
    assert run.jsd[0].token_ids.tolist() == torch.cat(DOCUMENTS).tolist()


def test_a_hugging_face_model(tmp_path):
    """Its rotary positions are relative."""
    fit(
        tmp_path,
        Lit(family()),
        [{"input_ids": IDS, "labels": IDS, "attention_mask": ADDED[:, None]}],
        HStats(monitors(1)),
    )
    check(tmp_path, of_documents(*families.parts(family()), [(ids, ids[1:]) for ids in DOCUMENTS]))
