"""Follows probe tokens through a loop, through the blocks, or through the run."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError, whole_number
from lightning_hstats.functional import paths
from lightning_hstats.model.discovery.layers import unusual_layers
from lightning_hstats.monitors.base import Context, Monitor
from lightning_hstats.records.trajectories import Paths

PathAxis = Literal["recurrence", "depth", "training"]

MOST_TOKENS = 256
MOST_VALUES = 2**22  # tokens × points × width in one PCA
MOST_SNAPSHOTS = 32  # along "training"
MOST_SAVED_VALUES = 2**20  # in that history: 4 MiB of a checkpoint
STATE_VERSION = 1


class Trajectories(Monitor):
    """Logs the paths of the probe tokens' hidden states, after the final norm, on six principal components.

    Args:
        every_n_steps: Steps between snapshots. Each costs one pass over the probe and one PCA.
        axis: What a path follows: the blocks ("depth"), the calls of a repeated block ("recurrence"), or the snapshots
            of one block ("training").
        block: The index of the block to follow. For "recurrence", the default is the last of the blocks that run most
            often. For "training", it is the last block.
        max_tokens: How many of the probe's first tokens to follow. By default 256, or fewer for a large model.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[Trajectories(axis="recurrence")])
    """

    wants = frozenset({"probe"})
    reports_first_step = True

    def __init__(
        self,
        *,
        every_n_steps: int = 500,
        axis: PathAxis = "depth",
        block: int | None = None,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__(every_n_steps=every_n_steps)
        if axis not in get_args(PathAxis):
            raise SetupError(f'`axis` must be "recurrence", "depth" or "training", but is {axis!r:.60}.')
        if axis == "depth" and block is not None:
            raise SetupError('`axis="depth"` runs through all blocks. Omit `block`, or choose another axis.')
        self.axis = axis
        self.block = None if block is None else whole_number("block", block, least=0)
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens)
        self._forget()

    def _forget(self) -> None:
        self._followed = self.block
        self._directions: Tensor | None = None  # [components, width], of the last snapshot
        self._history: dict[int, Tensor] = {}  # step -> [tokens, width]
        self._ids: list[int] = []  # the tokens of the history

    def start(self, context: Context) -> None:
        super().start(context)
        self._forget()

    def check(self) -> None:
        order = self.context.probe.states().order
        if self.block is not None and self.block not in order:
            raise SetupError(f"`block` is {self.block}, but the blocks that run on the probe are {sorted(set(order))}.")
        if self.axis == "recurrence" and self._followed is None:
            self._followed, calls = Counter(reversed(order)).most_common(1)[0]
            if calls == 1:
                raise SetupError(
                    f'`axis="recurrence"` needs a block that runs repeatedly, but each of {len(order)} blocks ran '
                    'once on the probe, in eval mode. Pass `axis="depth"`. If a block will repeat later in the run, '
                    "pass `block=`."
                )
        self._states()

    def report(self, step: int) -> Iterable[Paths]:
        states = self._states()
        if states is None:
            return []
        tokens = self.context.probe.tokens
        ids = tokens.ids[tokens.token_mask][: len(states)].cpu()
        points = list(range(states.shape[1]))
        if self.axis == "training":
            self._remember(step, states[:, 0], ids.tolist())
            points, states = list(self._history), torch.stack(list(self._history.values()), 1)

        states = states.to(self.context.device)  # which has float64
        directions, explained = paths.principal_components(states)
        directions = paths.align(directions, self._directions)
        latest = directions.float().cpu()
        # A snapshot with fewer components, such as one of NaN, leaves the others' signs for the next.
        self._directions = latest if self._directions is None else torch.cat([latest, self._directions[len(latest) :]])
        record = Paths(
            step=step,
            axis=self.axis,
            block=self._followed,
            points=torch.tensor(points, device="cpu").numpy(),
            projected=paths.project(states, directions).float().cpu().numpy(),
            distance=paths.distance_to_end(states).float().cpu().numpy(),
            explained=explained.cpu().numpy(),
            token_ids=ids.numpy(),
            text=self.context.probe.texts(self.context.vocabulary)[: len(ids)],
            last_move=paths.last_move(states),
            mean_cosine=paths.mean_cosine(states),
            layers=unusual_layers(self.context.probe.states().order) if self.axis == "depth" else None,
        )
        return [record]

    def _states(self) -> Tensor | None:
        """This snapshot's ``[tokens, points, width]``, after the final norm. ``None`` if the block did not run."""
        states = self.context.probe.states()
        layers = [layer for layer, block in enumerate(states.order) if self._followed in (None, block)]
        if not layers:
            return None
        room = MOST_VALUES // len(layers)
        if self.axis == "training":
            layers, room = layers[-1:], MOST_SAVED_VALUES // MOST_SNAPSHOTS
        tokens = self.max_tokens or max(2, min(MOST_TOKENS, room // states.values.shape[2]))
        return self.context.probe.normalised(states.values[:, :tokens][layers]).transpose(0, 1)

    def _remember(self, step: int, states: Tensor, ids: list[int]) -> None:
        if ids != self._ids:  # a resume with another probe: the old paths are not these tokens'
            self._history, self._ids = {}, ids
        self._history = {earlier: kept for earlier, kept in self._history.items() if earlier < step}
        self._history[step] = states.to("cpu", torch.float32, copy=True)
        if len(self._history) > MOST_SNAPSHOTS:
            # Thin out where points are densest. The start stays, and so do the two that make the last move.
            steps = list(self._history)
            del self._history[steps[min(range(1, len(steps) - 2), key=lambda i: steps[i + 1] - steps[i - 1])]]

    def _settings(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "axis": self.axis, "block": self.block}

    def state_dict(self) -> dict[str, Any]:
        return {
            "settings": self._settings(),
            "followed": self._followed,
            "directions": self._directions,
            "steps": list(self._history),
            # With the model's weights, states give away their tokens too.
            "private": {"history": dict(self._history), "ids": self._ids} if self._history else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("settings") != self._settings():
            return
        private = state.get("private", state)  # until 0.3.0, it was not kept apart
        self._followed, self._ids = state["followed"], private.get("ids", [])
        self._directions = None if state["directions"] is None else state["directions"].cpu()
        self._history = {step: kept.cpu() for step, kept in private.get("history", {}).items()}
        if "steps" in state:  # the run may have gone on after this checkpoint
            self._history = {step: kept for step, kept in self._history.items() if step in state["steps"]}
