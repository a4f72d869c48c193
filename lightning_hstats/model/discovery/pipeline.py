"""Pipeline parallelism: each rank holds only some of the blocks, so the ranks number them together."""

from dataclasses import replace

import torch
from torch import nn

from lightning_hstats.distributed import Ranks, Share
from lightning_hstats.model.discovery.parts import Parts


def with_other_stages(parts: Parts, ranks: Ranks) -> Parts:
    """If the ranks hold different stages of one model, return parts that list the blocks of all stages, in order.

    An empty module stands for each block of another stage, which so looks like a block that this rank skips.
    Every rank must call it.
    """
    own = (parts.blocks, parts.embedding is not None, parts.head is not None)
    is_first_stage = own == ranks.elect(own)
    counts = Share(torch.tensor([is_first_stage, is_first_stage and ranks.rank == 1], dtype=torch.int64), "sum", 2)
    ranks.merge([counts])
    copies, stages_are_contiguous = counts.value.tolist()
    if copies == ranks.size or ranks.size % copies:
        return parts
    stages = ranks.size // copies
    stage = ranks.rank // copies if stages_are_contiguous else ranks.rank % stages
    modules, blocks = dict(parts.modules), list[str]()
    for index in range(stages):
        paths = ranks.elect(parts.blocks if index == stage else None) or ()
        if index != stage:
            paths = tuple(f"{path} of stage {index}" for path in paths)
            modules |= {path: nn.Identity() for path in paths}
        blocks += paths
    return replace(parts, modules=modules, blocks=tuple(blocks), stage=stage, stages=stages)
