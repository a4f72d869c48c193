"""Finding a model's blocks, embedding, norms and head by structure."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.module_kinds import (
    embedding_rows,
    has_forward,
    is_norm,
    is_same_vocabulary,
    is_scripted,
    output_width,
)
from lightning_hstats.model.discovery.nested import last_name, outline
from lightning_hstats.model.discovery.options import Options
from lightning_hstats.model.discovery.sharding import Sharding, is_distributed
from lightning_hstats.model.discovery.stacks import choose_blocks, find_stacks
from lightning_hstats.model.discovery.tree import ancestors, children, resolve, unwrapped, walk, within


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The parts of the watched model, as paths into ``modules``."""

    modules: dict[str, nn.Module]
    blocks: tuple[str, ...]
    callers: tuple[str, ...]  # the modules above all blocks that have a forward of their own, outermost first
    embedding: str | None
    head: str | None
    has_logits: bool  # false for an encoder, since the logits that its model returns are the decoder's
    norms: tuple[str, ...]  # those outside the blocks; the first pass shows which is the final norm
    likely_final_norm: str | None  # for a model that uses the norm's weights without calling it
    unwatched: tuple[str, ...]  # other stacks of blocks, such as an encoder or a vision tower
    vocab_size: int | None  # the width of the logits
    id_limit: int | None  # the rows of the embedding
    position_tables: tuple[int, ...]  # the rows of the other embeddings, which may limit a row's length
    time_first: bool  # torch's own layers, built without `batch_first`
    sharding: Sharding
    readout_fn: Callable[[nn.Module, Tensor], Tensor] | None = None  # the user's, in place of the norm and the head
    stage: int = 0  # of a pipeline, which this rank holds
    stages: int = 1

    def share(self, tensor: Tensor, ranks: int) -> float:
        """Return one over the number of ranks that hold the same values of a parameter or its gradient as this one."""
        return self.sharding.shards(tensor) / (ranks // self.stages)

    @property
    def root(self) -> nn.Module:
        return self.modules[""]

    @property
    def logit_widths(self) -> tuple[int, ...]:
        """The sizes that the last dimension of logits may have, on this rank."""
        size, ranks = self.vocab_size or 0, self.sharding.tensor_ranks
        # Without a head, a model whose states are as wide as its vocabulary could be returning either.
        width = getattr(unwrapped(self.modules[self.embedding]), "embedding_dim", 0) if self.embedding else 0
        return (size, -(-size // ranks), size // ranks) if self.has_logits and (self.head or size != width) else ()

    def read_out(self, states: Tensor) -> Tensor:
        """Return the logits that `readout_fn` makes of ``[batch, time, width]`` states."""
        assert self.readout_fn is not None
        try:
            logits = self.readout_fn(unwrapped(self.root), states.clone())  # it may work in place
        except Exception as error:
            raise SetupError(f"`readout_fn` raised {error!r:.300} on states of {outline(states)}.") from error
        if not isinstance(logits, Tensor) or logits.shape[:-1] != states.shape[:-1]:
            raise SetupError(
                f"`readout_fn` must return [batch, time, vocabulary] logits, but for states of {outline(states)} it "
                f"returned {outline(logits)}."
            )
        return logits

    def compute_device(self) -> torch.device:
        """Return the device on which the blocks run. Under FSDP's CPU offload, their parameters lie elsewhere."""
        if self.sharding.wrappers:
            return torch.device(self.sharding.wrappers[0].compute_device)
        weight = next((each for path in self.blocks for each in self.modules[path].parameters()), torch.empty(0))
        if is_distributed(weight) and weight.device_mesh.device_type != weight.device.type:
            return torch.device(weight.device_mesh.device_type, torch.accelerator.current_device_index())
        return weight.device

    def longest_row(self, accepted: int) -> int | None:
        """Return how many positions the model has embeddings for, given a length that it has accepted."""
        return min((rows for rows in self.position_tables if rows >= accepted > 2), default=None)


def find_parts(root: nn.Module, options: Options, optimised: Collection[int] = ()) -> Parts:
    """Find the parts of the model in ``root``. ``optimised`` holds the ``id`` of each parameter that is trained."""
    modules = dict(walk(root))
    paths = {id(module): path for path, module in modules.items()}
    model = paths[id(resolve(root, options.model, "model"))] if options.model is not None else ""

    def given(path: str, argument: str) -> str:
        relative = path.split(".")[0] in children(modules[model]) and not (model and within(path, model))
        return paths[id(resolve(modules[model] if relative else root, path, argument))]

    stacks = find_stacks(modules)
    if options.blocks is None:
        blocks = choose_blocks(modules, [stack for stack in stacks if within(stack[0], model)], model, optimised)
    elif isinstance(options.blocks, str):
        holder = given(options.blocks, "blocks")
        module = unwrapped(modules[holder])
        if not children(module):
            raise SetupError(f"`blocks={options.blocks!r}` is a {type(module).__name__}: pass the list of blocks.")
        listed = isinstance(module, nn.Sequential) or not has_forward(module)
        inner = [paths[id(child)] for child in children(module).values()] if listed else None
        blocks = list(dict.fromkeys(inner or next((s for s in stacks if within(s[0], holder)), [holder])))
    else:
        blocks = [given(path, "blocks") for path in options.blocks]

    above = [path for path in ancestors(blocks[0]) if all(within(block, path) for block in blocks)]
    if scripted := next((path for path in (*reversed(above), *blocks) if is_scripted(unwrapped(modules[path]))), None):
        raise SetupError(
            f"`{scripted}` is a TorchScript module, which does not support hooks. Train the model without "
            "`torch.jit.script` or `torch.jit.trace`. `torch.compile` is supported."
        )
    rivals = {
        next(path for path in reversed([stack[0], *ancestors(stack[0])]) if not within(blocks[0], path)): stack
        for stack in stacks
        if not any(within(stack[0], block) or within(block, stack[0]) for block in blocks)
    }
    kinds = {type(unwrapped(modules[path])) for path in blocks if children(modules[path])} - {nn.Sequential}
    alike = [path for path, module in modules.items() if type(unwrapped(module)) in kinds and path not in above]
    fences = [*blocks, *alike, *(path for path, stack in rivals.items() if len(stack) > 1)]
    outside = {path: unwrapped(m) for path, m in modules.items() if not any(within(path, fence) for fence in fences)}
    head = given(options.head, "head") if options.head is not None else _named_head(outside, above)
    embedding, head = _embedding_and_head(outside, above, head)
    order = list(modules)
    if embedding is None and head is None:
        head = _head_of_bare_table(outside, order[order.index(blocks[-1]) :])
    has_logits = options.head is not None or not _is_encoder(modules, above, blocks[0])
    norms = [path for path, module in outside.items() if is_norm(module) and not is_scripted(module)]
    if options.final_norm is not None:
        norms = [given(options.final_norm, "final_norm")]
    later = [path for path in norms if order.index(path) > order.index(blocks[-1])]
    first = unwrapped(modules[blocks[0]])
    embedded = embedding_rows(modules[embedding]) if embedding else None
    return Parts(
        modules=modules,
        blocks=tuple(blocks),
        callers=tuple(path for path in reversed(above) if has_forward(unwrapped(modules[path]))),
        embedding=embedding,
        head=head if has_logits else None,
        has_logits=has_logits,
        likely_final_norm=next(iter(later or reversed(norms)), None),
        norms=tuple(norms),
        unwatched=tuple(path for path, stack in rivals.items() if len(stack) > 1),
        vocab_size=(output_width(modules[head]) if head else None) or embedded,
        id_limit=embedded,
        position_tables=tuple(
            rows
            for path, module in outside.items()
            if (rows := embedding_rows(module)) and rows != embedded and "rel" not in last_name(path)
        ),
        time_first=isinstance(first, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        and not first.self_attn.batch_first,
        sharding=Sharding(root),
        readout_fn=options.readout_fn,
    )


def _embedding_and_head(
    outside: dict[str, nn.Module], above: list[str], head: str | None
) -> tuple[str | None, str | None]:
    """The nearest embedding and linear layer of about the same vocabulary; without a head, the largest embedding."""
    tables = {path: rows for path, module in outside.items() if (rows := embedding_rows(module))}
    linear = [path for path, module in outside.items() if hasattr(module, "out_features")]
    linear = [path for path in linear if not any(parent in linear or parent in tables for parent in ancestors(path))]
    by_scope = ([path for path in tables if within(path, scope)] for scope in above)
    nearest_first = [found for found in by_scope if found]
    for near, scope in product(nearest_first, above):
        pairs = []
        for (order, path), table in product(enumerate([head] if head else linear), near):
            width = output_width(outside.get(path, nn.Identity())) or 0
            if within(path, scope) and is_same_vocabulary(width, tables[table]):
                square = getattr(outside[path], "in_features", None) == width
                pairs.append((square, abs(width - tables[table]), -order, near.index(table), table, path))
        if pairs:
            return min(pairs)[-2:]
    embedding = max(next(iter(nearest_first), []), key=tables.__getitem__, default=None)
    return embedding, head


def _head_of_bare_table(outside: dict[str, nn.Module], after_blocks: list[str]) -> str | None:
    """Where the embedding is a bare parameter, the head is the last linear layer of about its shape."""
    others = (module for module in outside.values() if not hasattr(module, "out_features"))
    weights = (each for module in others for each in module.parameters(recurse=False))
    tables = [each.shape for each in weights if not nn.parameter.is_lazy(each) and each.ndim == 2]
    for path in reversed(after_blocks):
        inputs, outputs = (getattr(outside.get(path), name, 0) for name in ("in_features", "out_features"))
        if inputs != outputs and any(width == inputs and is_same_vocabulary(outputs, rows) for rows, width in tables):
            return path
    return None


def _is_encoder(modules: dict[str, nn.Module], above: list[str], block: str) -> bool:
    models: list[Any] = [unwrapped(modules[path]) for path in above]
    pairs = (model for model in models if getattr(getattr(model, "config", None), "is_encoder_decoder", False))
    encoders = (
        model.get_encoder() for model in pairs if hasattr(model, "get_decoder") and model.get_encoder() is not model
    )
    return any(module is modules[block] for encoder in encoders for module in encoder.modules())


def _named_head(outside: dict[str, nn.Module], above: list[str]) -> str | None:
    """Hugging Face models name their head, whose vocabulary may differ much from the embedding's."""
    getters = (getattr(outside.get(path), "get_output_embeddings", None) for path in above)
    named = [getter() for getter in getters if callable(getter)]
    return next((path for path, module in outside.items() if any(module is each for each in named)), None)
