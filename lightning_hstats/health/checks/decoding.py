"""Whether decoding with the model's cache of keys and values gives the states of one full pass."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.functional.movement import movement
from lightning_hstats.health.checks.deep import DeepFamily
from lightning_hstats.health.checks.family import Review
from lightning_hstats.health.checks.trained import TrainedBatch
from lightning_hstats.model.discovery.calls import Forward
from lightning_hstats.model.discovery.stream import float_tensors
from lightning_hstats.model.discovery.tree import unwrapped
from lightning_hstats.model.probe.operations import InFloat32
from lightning_hstats.model.probe.runner import Runner

_PROMPT, _DECODED = 8, 6  # tokens
_DIFFERENT, _DIFFERENT_IN_16_BITS = 2e-4, 2**-5  # of a state's norm. A cache may keep the weights' type


class CacheMismatch(DeepFamily):
    checks = ("cache_mismatch",)

    def examine(self, review: Review, runner: Runner, batch: TrainedBatch) -> None:
        parts = self.run.model
        callers = [unwrapped(parts.modules[path]) for path in reversed(parts.callers)]
        generating = [each for each in callers if hasattr(each, "generation_config") and hasattr(each, "generate")]
        caching = [each for each in callers if {"past_key_values", "use_cache"} <= Forward(each).names]
        is_ordinary = batch.token_mask & ~torch.isin(
            batch.ids, torch.tensor(sorted(self.special.all), dtype=torch.long)
        )
        ids = batch.ids[is_ordinary][None, : _PROMPT + _DECODED].to(runner.device)
        if not generating and not caching:
            review.skip("the model has no `generate`, and takes no `past_key_values`", *self.checks)
            return
        if "future_leak" not in review.open or not self.run.description.causal or batch.example.is_decoder:
            review.skip("the model is not a causal, decoder-only model", *self.checks)
            return
        if ids.shape[1] < _PROMPT + _DECODED:
            review.skip("no examined batch had enough tokens", *self.checks)
            return
        model, operations = (generating or caching)[0], InFloat32(1, ids.shape[1] - 1)
        try:
            cached = self._states(runner, InFloat32(1, 1), partial(_generate if generating else _decode, model, ids))
            whole = self._states(runner, operations, partial(model, ids[:, :-1], use_cache=False))
        except Exception as error:
            review.skip(f"the model could not decode from ids alone in float32: {error!r:.100}", *self.checks)
            return
        if operations.competes_after is not None or operations.quantizes:
            review.skip(
                "tokens share a scale or compete for experts, so decoding one at a time is expected to differ",
                *self.checks,
            )
        else:
            self._judge(review, cached, whole)

    def _states(self, runner: Runner, operations: InFloat32, work: Callable[[], Any]) -> dict[int, list[Tensor]]:
        """Return each block's ``[time, width]`` outputs, call by call."""
        parts, states = self.run.model, defaultdict[int, list[Tensor]](list)

        def keep(block: int, _module: nn.Module, _args: Any, output: Any) -> None:
            states[block] += [each.float().reshape(-1, each.shape[-1]).cpu() for each in float_tensors(output)[:1]]

        with runner.using_model(), ExitStack() as hooks, operations:
            for block, path in enumerate(parts.blocks):
                hooks.enter_context(parts.modules[path].register_forward_hook(partial(keep, block)))
            work()
        return states

    def _judge(self, review: Review, cached: dict[int, list[Tensor]], whole: dict[int, list[Tensor]]) -> None:
        is_narrow = any(each.dtype.itemsize < 4 for each in self.run.model.root.parameters())
        limit = _DIFFERENT_IN_16_BITS if is_narrow else _DIFFERENT
        for block, calls in whole.items():
            lengths = [len(each) for each in (*calls, *cached[block])]
            if lengths != [_PROMPT + _DECODED - 1, _PROMPT, *[1] * (_DECODED - 1)]:
                review.skip("the blocks do not decode one new token at a time", *self.checks)
                return
            moved = movement(calls[0], torch.cat(cached[block]))
            if not moved.isfinite().all() or moved[:_PROMPT].max() > limit:
                review.skip("the prompt's hidden states depend on its length", *self.checks)
                return
            if (size := float(moved[_PROMPT:].median())) > limit:
                review.find(
                    "cache_mismatch",
                    "error",
                    "Decoding with the KV cache does not match a full forward pass, which makes generation worse.",
                    evidence=(
                        f"the hidden states of decoded tokens differ by {size:.2g} of their norm, starting in block "
                        f"{block}"
                    ),
                    advice=(
                        "Offset a new token's position by the cache length, and let it attend to all cached tokens. "
                        "With a single query, `is_causal=True` masks them out."
                    ),
                    layer=block,
                )
                return
        review.passes(*self.checks)


def _generate(model: Any, ids: Tensor) -> None:
    """Only `generate` knows how each family passes its cache on. It is made to choose the given tokens."""
    wanted, prompt = ids[0].tolist(), ids[:, :_PROMPT]
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        generation_config=type(model.generation_config)(
            max_new_tokens=_DECODED, do_sample=False, num_beams=1, use_cache=True, pad_token_id=0, disable_compile=True
        ),
        prefix_allowed_tokens_fn=lambda _, so_far: [wanted[len(so_far)]],
    )


def _decode(model: nn.Module, ids: Tensor) -> None:
    cache = None
    for part in (ids[:, :_PROMPT], *ids[:, _PROMPT:-1].split(1, dim=1)):
        output = model(part, past_key_values=cache, use_cache=True)
        if isinstance(output, Mapping):
            cache = output["past_key_values"]
        else:
            cache = output[-1] if type(output) in (tuple, list) else output.past_key_values
