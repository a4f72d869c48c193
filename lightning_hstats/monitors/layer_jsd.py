"""`LayerJSD`: at which depth the model has made up its mind."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_hstats.functional.jsd import deep_from, layer_jsd, settling_depth
from lightning_hstats.metrics import DeepThinking
from lightning_hstats.model.discovery.layers import unusual_layers
from lightning_hstats.monitors.base import Monitor
from lightning_hstats.records.base import Record
from lightning_hstats.records.jsd import JSDSnapshot


class LayerJSD(Monitor):
    """Logs the Jensen-Shannon divergence between each block's prediction and the model's, on the probe.

    Args:
        every_n_steps: Steps between snapshots.
        threshold: A token has settled once its divergence is at most this many bits.
        depth_fraction: A token that settles at or after this fraction of the layers is deep-thinking.

    Example:
        >>> from lightning_hstats import HStats
        >>> callback = HStats(extra=[LayerJSD(every_n_steps=200)])
    """

    wants = frozenset({"probe"})
    reports_first_step = True

    def __init__(self, *, every_n_steps: int = 500, threshold: float = 0.5, depth_fraction: float = 0.85) -> None:
        super().__init__(every_n_steps=every_n_steps)
        self._metric = DeepThinking(threshold=threshold, depth_fraction=depth_fraction, sync_on_compute=False)
        self.threshold, self.depth_fraction = self._metric.threshold, self._metric.depth_fraction

    def check(self) -> None:
        # Two layers take as much memory as all of them, which are read one at a time.
        self._divergence(self.context.probe.states().values[-2:])

    def report(self, step: int) -> Iterable[Record]:
        states = self.context.probe.states()
        divergence, top_ids = self._divergence(states.values)
        tokens = self.context.probe.tokens
        ids = tokens.ids[tokens.token_mask].cpu()
        summary = self._summary(divergence, None)
        supervised: dict[str, Tensor] = {}
        answers = None
        if tokens.targets is not None:
            counted = tokens.targets >= 0
            # A document's last token has no target either, and is no prompt.
            if (tokens.follows[:, 1:] & ~counted[:, :-1]).any() and counted.any():
                answers = counted[tokens.token_mask].cpu()
                supervised = self._summary(divergence, answers)
        snapshot = JSDSnapshot(
            step=step,
            jsd=divergence.float().numpy(),
            mean=summary["jsd"].reshape(-1).numpy(),  # torchmetrics makes a scalar of one layer
            depth=settling_depth(divergence, self.threshold).numpy(),
            token_ids=ids.numpy(),
            rows=tokens.token_mask.nonzero()[:, 0].cpu().numpy(),
            text=self.context.probe.texts(self.context.vocabulary),
            threshold=self.threshold,
            depth_fraction=self.depth_fraction,
            deep_from=deep_from(len(divergence), self.depth_fraction),
            deep_thinking_ratio=float(summary["deep_thinking_ratio"]),
            settling_depth=float(summary["settling_depth"]),
            supervised_deep_thinking_ratio=float(supervised["deep_thinking_ratio"]) if supervised else None,
            supervised_settling_depth=float(supervised["settling_depth"]) if supervised else None,
            supervised=None if answers is None else answers.numpy(),
            supervised_mean=supervised["jsd"].reshape(-1).numpy() if supervised else None,
            top_ids=top_ids.numpy(),
            top_text={str(token): self._text(token) for token in top_ids.unique().tolist()},
            layers=unusual_layers(states.order),
        )
        return [snapshot]

    def _text(self, token: int) -> str:
        # Some tokenizers drop the space of a text's first token, so it is read after itself.
        first, second = self.context.vocabulary.each([token, token])
        return second if second.strip() == first.strip() else self.context.vocabulary.each([token])[0]

    def _divergence(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return each layer's divergence and its likeliest token, both ``[layers, tokens]`` and on the host."""

        def measure(readout: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
            top_ids = states.new_empty(states.shape[:2], dtype=torch.long)
            return layer_jsd(states, readout, self.context.probe.vocab_size, top_ids).cpu(), top_ids.cpu()

        return self.context.probe.read(measure)

    def _summary(self, divergence: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        self._metric.reset()
        self._metric.update(divergence, mask)
        return self._metric.compute()
