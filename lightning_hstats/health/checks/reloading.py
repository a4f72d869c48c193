"""Whether the model that is trained is the one that will be saved and loaded again."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.health.checks import weights
from lightning_hstats.health.checks.family import Family, Review, some_names
from lightning_hstats.model.discovery.parameters import held_by, is_dense
from lightning_hstats.model.discovery.sharding import is_distributed
from lightning_hstats.model.discovery.tree import unwrapped, within

_TIE_FLAGS = ("tie_word_embeddings", "tie_embeddings", "tie_weights", "weight_tying")
_ROTARY = re.compile(r"(^|_)(inv_freq|freqs|cos|sin)(_|$)")
_SAMPLE = 64  # values


class Reloading(Family):
    checks = ("weights_untied", "buffers_differ", "checkpoint_incomplete")
    needs_training = False

    def review(self, review: Review) -> None:
        for check, judge in zip(self.checks, (self._ties, self._buffers, self._checkpoint), strict=True):
            # What a trainer saves may be known only after its first save.
            is_due = review.is_early or (check == "checkpoint_incomplete" and review.is_thorough)
            if is_due and check in review.open and check not in review.passed_before:
                with review.guard(check):
                    judge(review)

    def _ties(self, review: Review) -> None:
        parts = self.run.model
        if parts.head is None or parts.embedding is None or parts.sharding.swaps_storage:
            review.skip("the embedding's and the head's weights cannot be compared", "weights_untied")
            return
        owners = [unwrapped(parts.modules[path]) for path in parts.callers if within(parts.head, path)]
        owner = next((each for each in reversed(owners) if hasattr(each, "config")), None)
        flags = [name for name in _TIE_FLAGS if getattr(getattr(owner, "config", None), name, False) is True]
        # Some Hugging Face classes have the flag and nothing to tie.
        if not flags or not getattr(owner, "all_tied_weights_keys", True):
            review.skip("the model's config does not tie the head to the embedding", "weights_untied")
            return
        # PEFT keeps the tied original beside a copy that it trains, and loads that copy again.
        modules = [unwrapped(parts.modules[path]) for path in (parts.embedding, parts.head)]
        table, head = (getattr(getattr(each, "original_module", each), "weight", None) for each in modules)
        if table is None or head is None or table.shape != head.shape or not (is_dense(table) and is_dense(head)):
            review.skip("the embedding's and the head's weights cannot be compared", "weights_untied")
        elif table is head or (not is_distributed(table) and not is_distributed(head) and table.is_set_to(head)):
            review.passes("weights_untied")
        elif is_distributed(table) != is_distributed(head) or not _are_alike(table, head):
            review.find(
                "weights_untied",
                "error",
                "The config ties the head to the embedding, but they are trained separately, so one is lost on "
                "loading.",
                evidence=f"`{flags[0]}` is set, but the weights of `{parts.head}` and `{parts.embedding}` differ",
                advice=(
                    "Call `model.tie_weights()` after `to_empty()` or a load with `assign=True`, and before you "
                    f"create the optimizer. To keep them separate, set `{flags[0]}` to False."
                ),
            )
        else:
            review.skip("the head and the embedding are separate, but still equal", "weights_untied")

    def _buffers(self, review: Review) -> None:
        outcomes = dict(self._compared_buffers())
        wrong = [name for name, is_right in outcomes.items() if not is_right]
        if wrong:
            review.find(
                "buffers_differ",
                "error",
                "Some buffers differ from what the model's own code computes, so the model will change when it is "
                "reloaded.",
                evidence=f"{some_names(wrong)} is empty, or differs from what its module builds from its config",
                advice=(
                    "Recompute the buffers after `to_empty()`. It leaves them uninitialized, and checkpoints do not "
                    "contain non-persistent buffers."
                ),
                layer=weights.first_block(self.run.model, wrong),
            )
        elif outcomes:
            review.passes("buffers_differ")
        else:
            review.skip("the model has no buffer whose correct value is known", "buffers_differ")

    def _compared_buffers(self) -> Iterator[tuple[str, bool]]:
        for path, module in self.run.model.root.named_modules():
            buffers = {name: each for name, each in module.named_buffers(recurse=False) if each.numel() > 1}
            rebuilt = _rebuilt_buffers(module) if buffers else {}
            for name, buffer in buffers.items():
                full_name = weights.without_wrappers(f"{path}.{name}".lstrip("."))
                if name in rebuilt and rebuilt[name].shape == buffer.shape and is_dense(buffer):
                    # A buffer may have been through 16 bits, on the way to its present type.
                    yield full_name, torch.allclose(buffer.float().cpu(), rebuilt[name].float(), rtol=0.01, atol=1e-7)
                elif _ROTARY.search(name) and (is_dense(buffer) or buffer.is_complex()):
                    yield full_name, bool(buffer.isfinite().all() and buffer.abs().max() > 1e-20)

    def _checkpoint(self, review: Review) -> None:
        parts = self.run.model
        if self.run.saved_tensors is None or self.run.inspecting:
            review.skip("no trainer saves this model", "checkpoint_incomplete")
            return
        if parts.sharding.passes_are_collective:
            review.skip("the model is sharded", "checkpoint_incomplete")
            return
        if (tensors := self.run.saved_tensors()) is None:
            review.skip(
                "`on_save_checkpoint` decides what is saved, and nothing has been saved yet", "checkpoint_incomplete"
            )
            return
        saved, held = [each for each in tensors if is_dense(each)], held_by(self.run.optimizers)
        places = {each.data_ptr() for each in saved}
        missing = [
            name
            for name, each in weights.named_parameters(parts).items()
            if each.requires_grad and id(each) in held and is_dense(each) and each.data_ptr() not in places
            if not any(other.shape == each.shape and _are_alike(each, other) for other in saved)
        ]
        if not missing:
            review.passes("checkpoint_incomplete")
            return
        layer = weights.first_block(parts, missing)
        advice = "With PEFT, list their modules in `modules_to_save`. Otherwise, keep them in the `state_dict`."
        if layer is None:
            advice += " An auxiliary head need not be saved, and PEFT saves a resized embedding itself."
        review.find(
            "checkpoint_incomplete",
            "warning" if layer is None else "error",
            "Some parameters are trained but not saved, so checkpoints do not contain the trained model.",
            evidence=f"what the trainer saves does not include {some_names(missing)}",
            advice=advice,
            layer=layer,
            parameters=tuple(missing),
        )


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """One may be a copy in a narrower type."""
    one, other = (weights.sample(each, _SAMPLE).cpu() for each in (first, second))
    narrow = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return torch.equal(one.to(narrow), other.to(narrow))


def _rebuilt_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that no checkpoint holds, of a Hugging Face rotary embedding that is built anew."""
    kind: Any = type(module)
    is_rotary = (
        kind.__module__.startswith("transformers.") and hasattr(module, "config") and hasattr(module, "rope_type")
    )
    if not is_rotary or next(module.parameters(), None) is not None:
        return {}
    with torch.device("cpu"):
        fresh = kind(module.config)
    changes_with_length = re.search("dynamic|longrope", str(module.rope_type))
    saved = fresh.state_dict()
    return {
        n: each for n, each in fresh.named_buffers() if n not in saved and ("original" in n or not changes_with_length)
    }
