"""A batch of a Trainer's `eval_dataset`, for the default probe."""

import sys
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from lightning_hstats.model.discovery.sharding import Sharding
from lightning_hstats.model.probe.isolation import isolated
from lightning_hstats.transformers_private import evaluation_collator


def held_out_batch(trainer: Any) -> Any:
    """Return the first rows, collated. None if there are none, or if reading them might change anything."""
    data, args = trainer.eval_dataset, trainer.args
    if isinstance(data, dict):
        data = next(iter(data.values()), None)
    if not _is_plain_data(data):
        return None
    # No more than a training batch has, which is known to fit.
    count = min(len(data), args.per_device_eval_batch_size, args.per_device_train_batch_size)
    # A collator may draw random numbers, or count its calls. If it fails, the Trainer's own evaluation will say so.
    with suppress(Exception), isolated([], Sharding(nn.Module()), torch.device("cpu"), trainer.data_collator):
        return evaluation_collator(trainer)(deepcopy([data[index] for index in range(count)]))
    return None


def _is_plain_data(data: Any) -> bool:
    """Whether indexing runs none of the user's code."""
    if type(data) is Subset:
        return _is_plain_data(data.dataset)
    if type(data) is getattr(sys.modules.get("datasets"), "Dataset", None):
        return bool(data.format["type"] != "custom")  # as after `with_transform`
    return type(data) in (list, tuple, TensorDataset)
