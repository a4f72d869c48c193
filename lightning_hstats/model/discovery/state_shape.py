"""How a block's states are laid out, and which of their positions belong to the token ids."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_hstats.model.discovery.sharding import Sharding, gathered

_COMPARED = 64  # tokens, to find where the ids lie among virtual tokens
_NEARLY_BEST = 0.8  # of the best cosine: added positions blur it


@dataclass(frozen=True)
class StateShape:
    """Converts between a model's own states and ``[batch, time, width]``."""

    time_first: bool = False
    streams_first: bool = False  # [streams, batch, time, width]; several streams count as one wide state
    offset: int | None = None  # where states are longer than the ids: how many virtual tokens come first

    def fitted(self, shape: torch.Size, rows: int, time: int, sharding: Sharding) -> "StateShape | None":
        """Return the layout nearest to this one in which states of ``shape`` have one position per id, if any."""
        if len(shape) == 2:
            return self if shape[0] == rows * time else None
        stream_orders = [self.streams_first] if len(shape) == 3 else [self.streams_first, not self.streams_first]
        for streams_first in stream_orders:
            first, second = shape[1:3] if streams_first else shape[:2]
            for time_first in (self.time_first, not self.time_first):
                held_rows, held_time = (second, first) if time_first else (first, second)
                longer = self.offset is not None and time_first == self.time_first and held_time >= self.offset + time
                if held_rows == rows and (held_time == time or longer or sharding.is_chunk(held_time, time)):
                    is_same = (time_first, streams_first) == (self.time_first, self.streams_first)
                    return self if is_same else replace(self, time_first=time_first, streams_first=streams_first)
        return None

    def by_token(self, states: Tensor, rows: int, time: int, sharding: Sharding) -> Tensor:
        """Return the states of the ids as a plain ``[batch, time, width]`` tensor."""
        states = gathered(states)
        if states.ndim == 2:
            return states.reshape(rows, time, -1)
        if states.ndim == 4:
            states = (states.movedim(0, 2) if self.streams_first else states).flatten(2)
        states = sharding.whole(states.transpose(0, 1) if self.time_first else states, 1, time)
        return states if self.offset is None else states[:, self.offset : self.offset + time]

    def as_model_has(self, states: Tensor, like: Tensor) -> Tensor:
        """Lay ``[batch, time, width]`` states out as the model's own states ``like`` are."""
        if like.ndim == 2:
            return states.flatten(0, 1)
        states = states.transpose(0, 1) if self.time_first else states
        if like.ndim == 4:
            states = states.unflatten(2, (-1, like.shape[-1]))
        return states.movedim(2, 0) if self.streams_first else states


def find_offset(embeddings: Tensor, first_input: Tensor) -> int | None:
    """Return where the tokens' ``[batch, time, width]`` embeddings start in the first block's longer input.

    None if they do not lie there in one piece. Waits for the device.
    """
    time, extra = embeddings.shape[1], first_input.shape[1] - embeddings.shape[1]
    picked = torch.arange(0, time, -(-time // _COMPARED))
    tokens, places = (t[0].detach().float().cpu() for t in (embeddings, first_input))
    tokens = torch.nn.functional.normalize(tokens[picked], dim=1)
    cosines = tokens @ torch.nn.functional.normalize(places, dim=1).T
    scores = cosines.gather(1, picked[:, None] + torch.arange(extra + 1))  # [tokens, offsets]
    best = int(scores.mean(0).argmax())
    # Tokens that were put in the middle would leave the start of the row at another offset than its end.
    ends = (part.mean(0) for part in scores.tensor_split(min(4, len(scores))))
    return best if all(end[best] > _NEARLY_BEST * end.max() for end in ends) else None
