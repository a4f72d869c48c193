"""Which tokens a model's output at a position depends on."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hstats.functional.movement import movement_beyond_noise
from lightning_hstats.model.probe.batch import ProbeBatch
from lightning_hstats.model.probe.operations import Operations
from lightning_hstats.model.probe.runner import Runner

_REPEATS = 3


class Sight(NamedTuple):
    causal: bool = True  # no output depends on a token that is two or more places later
    #: The latest token that an output depends on: 0 for its own, -1 in a model that shifts its input, 1 for the next.
    latest: int | None = None


def find_sight(runner: Runner, sample: ProbeBatch) -> Sight:
    """Change the last token but one of a ``sample`` of two equal rows, and see which outputs of the first row move.

    The change is made in one row and then in the other, so that statistics of the whole batch stay the same.
    """
    places = sample.tokens.token_mask[0].nonzero()[:, 0]
    if runner.on_any_rank(len(places) < 4):
        return Sight()
    operations, changed = Operations(*sample.tokens.ids.shape), len(places) - 2
    arguments = {name: t for name, t in sample.arguments.items() if not runner.template or name != runner.template.ids}

    def outputs(row: int) -> list[Tensor]:
        """Return the last states, and the logits if the model gives them."""
        ids = sample.tokens.ids.clone()
        ids[row, places[changed]] = int(ids[row, places[changed]] == 0)
        batch = ProbeBatch(replace(sample.tokens, ids=ids), arguments)
        result = runner.states(batch, logits=True, around=operations)
        found = [result.states.values[-1][: len(places)]]
        if (logits := runner.logits_by_token(result.logits, batch)) is not None:
            logits = logits[0, places].float().nan_to_num(0.0, 0.0, 0.0)
            found.append((logits - logits.mean(1, keepdim=True)).to(found[0].dtype))
        return found

    unchanged, others = [outputs(1)], [outputs(0)]
    if runner.on_any_rank(any(_moved(unchanged, others)[:changed])):
        unchanged += [outputs(1) for _ in range(_REPEATS - 1)]
        others += [outputs(0) for _ in range(_REPEATS - 1)]
    moved = _moved(unchanged, others)
    if any(moved[: changed - 1]):
        return Sight(causal=operations.competes_after is not None)
    return Sight(latest=changed - moved.index(True) if any(moved) else None)


def _moved(unchanged: list[list[Tensor]], changed: list[list[Tensor]]) -> list[bool]:
    """By the logits, unless none of them moves, as under a head that starts at zero."""
    rounding = 8 * torch.finfo(unchanged[0][0].dtype).eps  # experts round differently when their tokens change
    for output in (-1, 0):
        size = movement_beyond_noise(*([each[output].float() for each in side] for side in (unchanged, changed)))
        moved = size > rounding + 1e-4 * size.max()
        if moved.any():
            break
    return list(moved.tolist())
