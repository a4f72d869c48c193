"""Which places of a batch are real tokens. Nothing here waits for the device."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_hstats.functional.late import late_field
from lightning_hstats.functional.layout import IGNORED
from lightning_hstats.model.discovery.nested import last_name

MASK_NAME = re.compile(r"(attention|attn|pad|padding|input|src)_mask$|^mask$")
POSITION_NAME = re.compile(r"(position|pos)_ids$|^positions$|^input_pos$")
LABEL_NAMES = ("labels", "shift_labels", "targets", "target", "y")
UNKNOWN_ID = -1  # on a rank that is given states, and not ids
_LOSS_NAME = re.compile(r"loss|label|target|completion|assistant")


@dataclass(frozen=True)
class Tokens:
    """Describes a batch of tokens. `batch_fn` returns it, and `forward_fn` receives it.

    All tensors have shape ``[batch, time]``.

    Args:
        ids: The model's input ids.
        mask: True at real tokens, and false at padding.
        positions: Position ids. A new document starts where they restart.
        targets: The token that each output should predict, or -100 to ignore it.
        sources: The data source for `DataLoss`: a name or an integer for each sequence, or for each token.

    Example:
        >>> text = torch.tensor([[5, 6, 7]])
        >>> Tokens(ids=text[:, :-1], targets=text[:, 1:]).targets
        tensor([[6, 7]])
    """

    ids: Tensor
    mask: Tensor | None = None
    positions: Tensor | None = None
    targets: Tensor | None = None
    sources: Any = None


@dataclass(frozen=True)
class TokenLayout:
    """What each position of a batch is. All tensors are ``[batch, time]``, and may be kept but not changed."""

    ids: Tensor
    token_mask: Tensor  # bool: a real token, not padding
    follows: Tensor  # bool: a real token that comes right after another of the same document
    position: Tensor  # how many tokens of its document come before a real token
    targets: Tensor | None  # what the output here should predict; negative where nothing counts

    @property
    def real(self) -> Tensor:
        """Another name for `token_mask`."""
        return self.token_mask

    @property
    def has_targets(self) -> bool:
        return self.targets is not None


class LateLayout(TokenLayout):
    """It is worked out when more than its ids is first read."""

    token_mask = late_field("token_mask")
    follows = late_field("follows")
    position = late_field("position")
    targets = late_field("targets")

    @property
    def has_targets(self) -> bool:
        return "targets" not in vars(self) or self.targets is not None


class Mask(NamedTuple):
    name: str
    token_mask: Tensor  # [batch, time], true at real tokens


def could_be_ids(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_floating_point() and tensor.dtype != torch.bool


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the model's device. A copy from the host does not wait for the device."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.is_cpu and not tensor.is_pinned())  # a loader reuses pinned memory


def find_ids(tensors: dict[str, Tensor]) -> str | None:
    """The name of the token ids among a call's or a batch's tensors."""
    names = tuple(compress(tensors, map(could_be_ids, tensors.values())))
    return _name_of_ids(names, len(names) < len(tensors) and holds_embeddings(tensors))


@lru_cache(maxsize=64)
def _name_of_ids(names: tuple[str, ...], has_embeddings: bool) -> str | None:
    fitting = [
        name for name in names if not MASK_NAME.search(last_name(name)) and not POSITION_NAME.search(last_name(name))
    ]
    if has_embeddings:
        fitting = [name for name in fitting if last_name(name) not in LABEL_NAMES]
    return min(fitting, key=lambda n: (last_name(n) != "input_ids", bool(_LOSS_NAME.search(n))), default=None)


def holds_embeddings(tensors: dict[str, Tensor]) -> bool:
    return any(tensor.ndim == 3 and "emb" in last_name(name) for name, tensor in tensors.items())


class Cut(NamedTuple):
    """Where a pass's ids lie in one of its batch's tensors."""

    shape: torch.Size  # of that tensor
    rows: slice
    columns: slice

    def of(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the same slice of the batch's other tensors."""
        return {name: t[self.rows, self.columns] if t.shape == self.shape else t for name, t in batch.items()}


def find_cut(batch: dict[str, Tensor], ids: Tensor) -> Cut | None:
    """Return None unless ``ids`` are a part of one of the batch's tensors."""
    rows, time = ids.shape
    for whole in batch.values():
        if whole is ids:
            return None
        if whole.ndim != 2 or (whole.dtype, whole.device) != (ids.dtype, ids.device) or whole.stride(0) < 1:
            continue
        row, column = divmod((ids.data_ptr() - whole.data_ptr()) // ids.element_size(), whole.stride(0))
        if 0 <= row <= len(whole) - rows and column + time <= whole.shape[1] and ids.stride(1) == whole.stride(1) == 1:
            # One spare column is the label shift, which is worked out from the values.
            columns = slice(column, column + time) if whole.shape[1] - time > 1 else slice(None)
            if rows == len(whole) and columns == slice(None):
                return None
            return Cut(whole.shape, slice(row, row + rows), columns)
    return None


def find_mask(tensors: dict[str, Tensor], ids: Tensor, *, any_name: bool) -> Mask | None:
    """Return the one padding mask among ``tensors``."""
    found = {}
    for name, tensor in tensors.items():
        unnamed = any_name and tensor.dtype == torch.bool and not _LOSS_NAME.search(name)
        mask = _per_token(tensor, ids) if MASK_NAME.search(last_name(name)) or unnamed else None
        if mask is not None:
            found[name] = mask
    sure = [name for name in found if name.endswith(("attention_mask", "key_padding_mask"))]
    names = sure or list(found)
    if not names or (len(names) > 1 and not any_name):
        return None
    name, mask = names[0], on_device(found[names[0]], ids.device)
    if mask.is_floating_point():  # either 0 and 1, or added to the attention scores
        token_mask = torch.where((mask > 0).any(), mask > 0, mask == 0)
    elif sure:
        token_mask = mask == 0 if name.endswith("key_padding_mask") else mask != 0
    else:  # under other names, true may mean either. Padding is the side that holds a single id
        token_mask = (mask != 0) ^ (_one_id(ids, mask != 0) & ~_one_id(ids, mask == 0))
    if not sure and token_mask.shape[0] == token_mask.shape[1]:  # a causal mask has this shape too
        causal = torch.ones_like(token_mask).tril()
        token_mask = token_mask | (token_mask == causal).all() | (token_mask != causal).all()
    return Mask(name, token_mask)


def _per_token(mask: Tensor, ids: Tensor) -> Tensor | None:
    rows, time = ids.shape
    if mask.ndim in (3, 4) and mask.shape[0] == rows and mask.shape[-1] == time:
        mask = mask[:, 0] if mask.ndim == 4 else mask
        mask = mask.diagonal(dim1=1, dim2=2) if mask.shape[1] == time else mask[:, -1]
    if mask.shape in ((rows, time), (rows, time + 1)):
        return mask[:, :time]
    return mask.T if mask.shape == (time, rows) else None


def _one_id(ids: Tensor, where: Tensor) -> Tensor:
    return ((ids == torch.where(where, ids, -1).max()) | ~where).all()


def find_positions(tensors: dict[str, Tensor], ids: Tensor) -> tuple[str, Tensor] | None:
    rows, time = ids.shape
    for name, tensor in tensors.items():
        if POSITION_NAME.search(last_name(name)) and tensor.shape in ((rows, time), (rows, time + 1), (1, time)):
            return name, tensor[:, :time].expand(rows, time)
    return None


def predicted(ids: Tensor, targets: Tensor) -> Tensor:
    """True at each token that is the target of the position before it."""
    return pad(targets[..., :-1] == ids[..., 1:], (1, 0))


def with_own_targets(tokens: TokenLayout) -> TokenLayout:
    """For a model that shifts its own input: make each token that is trained the target of its own position."""
    if tokens.targets is None:
        return tokens
    starts_trained = (tokens.position == 0) & (tokens.targets >= 0)
    is_trained = predicted(tokens.ids, tokens.targets) | (tokens.targets == tokens.ids) | starts_trained
    return replace(tokens, targets=torch.where(is_trained & tokens.token_mask, tokens.ids, IGNORED))


def any_in_pass(marks: Tensor) -> Tensor:
    """``[..., batch, time]`` to ``[..., 1, 1]``"""
    return marks.any((-2, -1), keepdim=True)


def between_pads(ids: Tensor, pad_id: int) -> Tensor:
    """True but at a row's leading and trailing runs of ``pad_id``."""
    other = ids != pad_id
    return (other.cumsum(-1) > 0) & up_to_last(other)


def up_to_last(marks: Tensor) -> Tensor:
    """True in each row up to its last mark."""
    seen = marks.cumsum(-1)
    return (seen < seen[..., -1:]) | marks
