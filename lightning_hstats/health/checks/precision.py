"""Whether rounding in training's precision grows with the position, as when rotary angles are computed in 16 bits."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.functional.movement import movement
from lightning_hstats.health.checks.deep import DeepFamily, longest_row
from lightning_hstats.health.checks.family import Review
from lightning_hstats.health.checks.repeats import Repeats
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.probe.operations import InFloat32, Operations
from lightning_hstats.model.probe.runner import Runner

_SHORTEST, _LONGEST = 120, 4096  # tokens
_FIRST, _COMPARED = 8, 24  # the first positions have little to attend to, and so little to get wrong
_CHANNELS = 512
_GROWTH = 4  # from early to late positions
_HARM, _WRONG_ANGLE = 0.02, 0.2  # of a norm; in radians
_SUMMARY = "A block loses precision at late positions, so the model is worse on long contexts."
_ADVICE = "Compute positions, rotary angles and running sums in float32, outside autocast. Cast only sines and cosines."


class PrecisionLoss(DeepFamily):
    """Compares what the linear layers are given, since the residual stream would hide an error of attention."""

    checks = ("precision_loss",)

    def examine(self, review: Review, runner: Runner, batch: TrainedBatch) -> None:
        cut = longest_row(runner, batch, _LONGEST)

        def repeats(autocast: torch.dtype | None) -> Repeats:
            in_precision = replace(runner, pass_options=replace(runner.pass_options, autocast=autocast))
            return Repeats(in_precision, batch.example, cut, in_training_mode=True)

        as_trained, exact = repeats(runner.first.autocast), repeats(None)
        position = exact.tokens.position.cpu().masked_fill(~exact.tokens.token_mask.cpu(), -1)
        if (last := int(position.max())) < _SHORTEST:
            review.skip(f"no examined document had over {_SHORTEST} tokens", *self.checks)
            return
        in_row = torch.arange(len(position))[:, None] == position.amax(1).argmax()
        is_late = in_row & (position > last - _COMPARED)
        kept = is_late | (in_row & (position >= _FIRST) & (position < _FIRST + _COMPARED))
        in_float32, as_it_is = InFloat32(*kept.shape), Operations(*kept.shape)
        try:
            wide = self._layer_inputs(exact, kept, in_float32)
        except RuntimeError:
            review.skip("the model's kernels do not run in float32", *self.checks)
            return
        for (block, name), narrow in self._layer_inputs(as_trained, kept, as_it_is).items():
            error = movement(wide.get((block, name), narrow), narrow)
            early, late = float(error[~is_late[kept]].median()), float(error[is_late[kept]].median())
            if late > max(_HARM, _GROWTH * early):
                evidence = f"in block {block}, the input of `{name}` differs from float32 by {late:.2g} of its norm "
                evidence += f"near position {last:,}, and by {early:.2g} at early positions"
                review.find("precision_loss", "error", _SUMMARY, evidence=evidence, advice=_ADVICE, layer=block)
                return
        # Early in training, attention is too even for wrong angles to show in its output.
        for (block, right), (_, rounded) in zip(in_float32.angles, as_it_is.angles, strict=False):
            off = float((right - rounded).abs().max()) if right.shape == rounded.shape else 0.0
            if off > _WRONG_ANGLE and right.abs().max() >= _SHORTEST:  # only positions make such large angles
                evidence = f"rotary angles differ from float32 by up to {off:.2g} radians"
                review.find("precision_loss", "error", _SUMMARY, evidence=evidence, advice=_ADVICE, layer=block)
                return
        if wide:
            review.passes(*self.checks)
        else:
            review.skip("the blocks have no linear layers that take all tokens", *self.checks)

    def _layer_inputs(self, repeats: Repeats, kept: Tensor, operations: Operations) -> dict[tuple[int, str], Tensor]:
        parts, inputs = self.run.model, dict[tuple[int, str], Tensor]()

        def keep(key: tuple[int, str], _module: nn.Module, args: Any) -> None:
            if args and type(args[0]) is Tensor and args[0].ndim == 3 and args[0].shape[:2] == kept.shape:
                inputs.setdefault(key, args[0][..., :_CHANNELS][kept.to(args[0].device)].float().cpu())

        with ExitStack() as hooks:
            for block, path in enumerate(parts.blocks):
                for name, module in parts.modules[path].named_modules():
                    if any(each.ndim == 2 for each in module.parameters(recurse=False)):
                        hooks.enter_context(module.register_forward_pre_hook(partial(keep, (block, name))))
            repeats.run(torch.zeros_like(kept), operations=operations)
        return inputs
