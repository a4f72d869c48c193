"""The probe's tokens: a slice of a batch that was seen, or all of one that was given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_hstats.errors import SetupError
from lightning_hstats.model.calls import Template
from lightning_hstats.model.capture import Example
from lightning_hstats.model.nested import describe, last_name, tensors_in, with_tensors
from lightning_hstats.model.reader import Findings, Reader
from lightning_hstats.model.seen import Layout
from lightning_hstats.model.tokens import find_ids

TOKENS, LENGTH = 256, 128  # of the default probe
_VIEWS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda t: t,
    lambda t: t[:, :-1],
    lambda t: t[:, 1:],
    lambda t: t.T,
    lambda t: t[:-1].T,
    lambda t: t[1:].T,
)


@dataclass(frozen=True)
class ProbeBatch:
    layout: Layout
    arguments: dict[str, Tensor] = field(default_factory=dict)  # like `Template.per_row`
    source: str = ""

    @classmethod
    def of_ids(cls, ids: Tensor, real: Tensor | None = None) -> "ProbeBatch":
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        return cls(Layout(ids, real, real & real.roll(1, 1), real.cumsum(1) - 1, None))

    @classmethod
    def restored(cls, state: dict[str, Any], device: torch.device) -> "ProbeBatch":
        state = with_tensors(state, lambda _, tensor: tensor.to(device).clone())
        return cls(Layout(**state["layout"]), state["arguments"], state["source"])

    def stored(self) -> dict[str, Any]:
        state = {"layout": dict(vars(self.layout)), "arguments": self.arguments, "source": self.source}
        with torch.inference_mode(False):
            return dict(with_tensors(state, lambda _, tensor: tensor.detach().cpu().clone()))

    def sliced(self, rows: Any, length: int) -> "ProbeBatch":
        time = self.layout.ids.shape[1]

        def cut(_: str, tensor: Tensor) -> Tensor:
            tensor = tensor[rows]
            for dim in range(1, tensor.ndim):
                if (spare := tensor.shape[dim] - time) in (0, 1) and (dim == 1 or (tensor.ndim == 4 and dim > 1)):
                    tensor = tensor.narrow(dim, 0, min(length, time) + spare)
            return tensor.contiguous()

        return ProbeBatch(with_tensors(self.layout, cut), with_tensors(self.arguments, cut), self.source)

    def supervised(self) -> Tensor:
        targets = self.layout.targets
        return self.layout.real if targets is None or not (targets >= 0).any() else targets >= 0

    def capped(self, unit: int) -> "ProbeBatch":
        """Cut to the default length, or as much longer as it takes to reach some supervised tokens."""
        first = int(self.supervised().any(0).long().argmax())
        length = -(-max(LENGTH, first + 32) // unit) * unit
        return self.sliced(slice(max(1, TOKENS // min(length, self.layout.ids.shape[1]))), length)


def from_example(example: Example, source: str) -> ProbeBatch:
    """The few rows of a seen batch in which supervision starts first, at their full length."""
    arguments = Template(example.call, example.layout).per_row() if example.call else {}
    batch = ProbeBatch(example.layout, arguments, source)
    supervised, time = batch.supervised(), example.layout.ids.shape[1]
    starts = torch.where(supervised.any(1), supervised.long().argmax(1), time).clamp_min(LENGTH // 2)
    return batch.sliced(starts.argsort(stable=True)[: max(1, TOKENS // min(time, LENGTH))], time)


def from_given(probe: Any, example: Example, template: Template | None, reader: Reader) -> ProbeBatch:
    """Cut a user's probe as the training step cut its batch."""
    device = example.layout.ids.device
    probe = with_tensors(probe, lambda _, tensor: tensor.to(device))
    tensors, given = tensors_in(probe), reader.given(probe, device)
    seen = template.per_row() if template else {}
    ids_name = template.ids if template and template.ids else "ids"
    arguments = {}
    for name, value in ({ids_name: example.layout.ids} | seen).items():
        for source, view in _origins(value, example.batch):
            alike = [key for key in tensors if last_name(key) == last_name(source)]
            key = source if source in tensors else find_ids(tensors) if name == ids_name else next(iter(alike), None)
            if key is not None:
                arguments[name] = view(tensors[key])
                break
    if given is not None:
        ids = given.ids
    elif ids_name in arguments:
        spare = seen[ids_name].shape[1] - example.layout.ids.shape[1] if ids_name in seen else 0
        ids = arguments[ids_name][:, : arguments[ids_name].shape[1] - spare]
    elif (name := find_ids(tensors) or "") in tensors:
        ids = tensors[name]  # the step makes its own ids, by masking or joining
    else:
        raise SetupError(
            f"`probe` must be one batch with integer ids, shaped like a training batch ({describe(example.batch)}), "
            f"but is {describe(probe)}."
        )
    arguments = {name: value for name, value in arguments.items() if len(value) == len(ids)}
    findings = Findings(open=False)
    layout = reader.read(ids, arguments, tensors, findings, given=given, time_first=example.time_first)
    if not layout.real.any():
        raise SetupError(f"`probe` ({describe(probe)}) has no real token: all of it is padding.")
    return ProbeBatch(layout, arguments, "the given batch")


def _origins(value: Tensor, batch: dict[str, Tensor]) -> list[tuple[str, Any]]:
    """The tensors of a batch, each with a view of it, that equal ``value``."""
    return [
        (name, view)
        for name, tensor in batch.items()
        for view in (_VIEWS if tensor.ndim == 2 else _VIEWS[:1])
        if view(tensor).shape == value.shape and bool((view(tensor).to(value) == value).all())
    ]
