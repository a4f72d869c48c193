"""Telling embeddings, norms and linear layers apart by what they hold, whichever library defines them."""

import torch
from torch import nn

from lightning_hstats.model.discovery import deepspeed
from lightning_hstats.model.discovery.tree import children, unwrapped


def has_forward(module: nn.Module) -> bool:
    return is_scripted(module) or type(module).forward is not nn.Module.forward


def is_scripted(module: nn.Module) -> bool:
    """Whether it is TorchScript, which takes no hooks."""
    return isinstance(module, torch.jit.ScriptModule)


def parameter_count(module: nn.Module) -> int:
    """A lazy parameter counts as none, since it has no size before its first call."""
    sized = (parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
    return sum(map(deepspeed.whole_size, sized))


def embedding_rows(module: nn.Module) -> int | None:
    """Return the number of rows of an embedding table, and None for any other module."""
    return getattr(module, "num_embeddings", None)


def output_width(module: nn.Module) -> int | None:
    """The output width of a linear layer, or of the last one inside a module."""
    module = unwrapped(module)
    own = getattr(module, "out_features", None)
    return own or next(filter(None, map(output_width, reversed(children(module).values()))), None)


def is_norm(module: nn.Module) -> bool:
    shapes = [parameter.ndim for parameter in module.parameters()]
    scales = any(hasattr(module, name) for name in ("eps", "variance_epsilon", "normalized_shape"))
    return not children(module) and all(ndim <= 1 for ndim in shapes) and (scales or bool(shapes))


def is_same_vocabulary(outputs: int, rows: int) -> bool:
    """Whether a head could go with an embedding: vocabularies are padded, and a mask token may have no logit."""
    return abs(outputs - rows) <= max(2, rows // 50)
