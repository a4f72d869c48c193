"""Finding a model's blocks, embedding, final norm and head by structure."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.options import Options
from lightning_hstats.model.tree import ancestors, children, resolve, unwrapped, walk, within


@dataclass
class Parts:
    """The parts of the watched model, as paths into ``modules``."""

    modules: dict[str, nn.Module]
    blocks: tuple[str, ...]
    callers: tuple[str, ...]  # the modules above all blocks that have a forward of their own, outermost first
    embedding: str | None
    head: str | None
    final_norm: str | None  # a guess, until the probe has seen which of `norms` follows the last block
    norms: tuple[str, ...]
    words: int | None  # the width of the logits
    time_first: bool  # torch's own layers, built without `batch_first`

    @property
    def root(self) -> nn.Module:
        return self.modules[""]


def find_parts(root: nn.Module, options: Options, optimised: Collection[int] = ()) -> Parts:
    """``optimised`` holds the ``id`` of each parameter that an optimizer updates."""
    modules = dict(walk(root))
    paths = {id(module): path for path, module in modules.items()}
    model = paths[id(resolve(root, options.model, "model"))] if options.model is not None else ""

    def given(path: str, argument: str) -> str:
        relative = path.split(".")[0] in children(modules[model]) and not (model and within(path, model))
        return paths[id(resolve(modules[model] if relative else root, path, argument))]

    stacks = _stacks(modules)
    if options.blocks is None:
        blocks = _choose_blocks(modules, [stack for stack in stacks if within(stack[0], model)], model, optimised)
    elif isinstance(options.blocks, str):
        holder = given(options.blocks, "blocks")
        module = unwrapped(modules[holder])
        if not children(module):
            raise SetupError(f"`blocks={options.blocks!r}` is a {type(module).__name__}: pass the list of blocks.")
        listed = isinstance(module, nn.Sequential) or not _has_forward(module)
        inner = [paths[id(child)] for child in children(module).values()] if listed else None
        blocks = list(dict.fromkeys(inner or next((s for s in stacks if within(s[0], holder)), [holder])))
    else:
        blocks = [given(path, "blocks") for path in options.blocks]

    above = [path for path in ancestors(blocks[0]) if all(within(block, path) for block in blocks)]
    rivals = [
        next(path for path in reversed([stack[0], *ancestors(stack[0])]) if not within(blocks[0], path))
        for stack in stacks
        if not any(within(stack[0], block) or within(block, stack[0]) for block in blocks)
    ]
    fences = [*blocks, *rivals]
    outside = {path: unwrapped(m) for path, m in modules.items() if not any(within(path, fence) for fence in fences)}
    head = given(options.head, "head") if options.head is not None else None
    embedding, head = _embedding_and_head(outside, above, head)
    norms = [path for path, module in outside.items() if _is_norm(module)]
    if options.final_norm is not None:
        norms = [given(options.final_norm, "final_norm")]
    order = list(modules)
    later = [path for path in norms if order.index(path) > order.index(blocks[-1])]
    first = unwrapped(modules[blocks[0]])
    return Parts(
        modules=modules,
        blocks=tuple(blocks),
        callers=tuple(path for path in reversed(above) if _has_forward(unwrapped(modules[path]))),
        embedding=embedding,
        head=head,
        final_norm=next(iter(later or reversed(norms)), None),
        norms=tuple(norms),
        words=(_outputs(modules[head]) if head else None) or (_rows(modules[embedding]) if embedding else None),
        time_first=isinstance(first, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)
        and not first.self_attn.batch_first,
    )


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in module.parameters())


def _rows(module: nn.Module) -> int | None:
    return getattr(module, "num_embeddings", None)


def _outputs(module: nn.Module) -> int | None:
    """The output width of a linear layer, or of the last one inside a module."""
    module = unwrapped(module)
    own = getattr(module, "out_features", None)
    return own or next(filter(None, map(_outputs, reversed(children(module).values()))), None)


def _is_norm(module: nn.Module) -> bool:
    shapes = [parameter.ndim for parameter in module.parameters()]
    scales = any(hasattr(module, name) for name in ("eps", "variance_epsilon", "normalized_shape"))
    return not children(module) and all(ndim <= 1 for ndim in shapes) and (scales or bool(shapes))


def _stacks(modules: dict[str, nn.Module]) -> list[list[str]]:
    """Each group of sibling modules that could be a model's blocks, leaving out those inside another group."""
    paths = {id(module): path for path, module in modules.items()}
    stacks: list[list[str]] = []
    for path, holder in modules.items():
        if any(within(path, block) for stack in stacks for block in stack):
            continue
        members = [child for child in children(holder).values() if _could_be_block(child)]
        kinds = Counter(type(unwrapped(member)) for member in members)
        repeated = [member for member in members if kinds[type(unwrapped(member))] > 1]
        if isinstance(unwrapped(holder), nn.ModuleList):
            if any(isinstance(modules.get(above), nn.ModuleList) for above in ancestors(path)[:1]):
                continue  # a list of (attention, MLP) lists: no module gives the residual stream
        elif repeated or not isinstance(unwrapped(holder), nn.Sequential | nn.ModuleDict):
            members = repeated
        members = [member for member in members if not _holds_stack(member) or len(repeated) > 3]
        if members:
            stacks.append(list(dict.fromkeys(paths[id(member)] for member in members)))
    return stacks


def _could_be_block(module: nn.Module) -> bool:
    """A block is made of several layers, and takes states rather than ids."""
    inner = unwrapped(module)
    layers = [layer for layer in inner.modules() if any(p.ndim != 1 for p in layer.parameters(recurse=False))]
    takes_ids = any(_rows(child) for child in children(inner).values()) or _rows(inner)
    is_layer = not children(inner) or hasattr(inner, "out_features")
    return _has_forward(inner) and bool(layers or _size(inner)) and not takes_ids and not is_layer


def _holds_stack(module: nn.Module) -> bool:
    """Whether a module only wraps the blocks, as an encoder or a whole model does."""
    inner = unwrapped(module)
    if any(_rows(layer) for child in children(inner).values() for layer in children(child).values()):
        return any(isinstance(layer, nn.ModuleList | nn.Sequential) for layer in inner.modules())
    for holder in (inner, *children(inner).values()):
        if isinstance(holder, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            kinds = Counter(type(unwrapped(child)) for child in children(holder).values() if _could_be_block(child))
            if kinds and _size(holder) > 0.9 * _size(inner) and (max(kinds.values()) > 1 or len(holder) == 1):
                return True
    return False


def _choose_blocks(
    modules: dict[str, nn.Module], stacks: list[list[str]], model: str, optimised: Collection[int]
) -> list[str]:
    """The blocks of the one model that is being trained."""
    embeddings = [path for path, module in modules.items() if _rows(unwrapped(module))]
    by_model: dict[str, list[list[str]]] = {}
    for stack in stacks:
        tables = [path for path in embeddings if not any(within(path, block) for block in stack)]
        owner = next((path for path in ancestors(stack[0]) if any(within(table, path) for table in tables)), "")
        by_model.setdefault(owner, []).append(stack)
    if not by_model:
        if lone := _lone_block(modules, model):
            return lone
        found = ", ".join(f"{name} ({type(m).__name__})" for name, m in list(children(modules[model]).items())[:12])
        raise SetupError(
            f"Found no stack of blocks in {type(unwrapped(modules[model])).__name__}, which holds: {found or 'nothing'}"
            ". Pass `blocks=` with the path of the list of blocks, or with a list of their paths."
        )

    def weight(stack: list[str]) -> int:
        return sum(_size(modules[path]) for path in stack)

    def trained(owner: str) -> tuple[bool, bool]:
        parameters = list(modules[owner].parameters())
        return any(id(p) in optimised and p.requires_grad for p in parameters), any(p.requires_grad for p in parameters)

    # A stack that has the embeddings only through another model (a projector, a vision tower) is no model.
    owners = [owner for owner in by_model if not any(other != owner and within(other, owner) for other in by_model)]
    own_tables = [owner for owner in by_model if any(ancestors(table)[0] == owner for table in embeddings)]
    owners = list(dict.fromkeys(owners + own_tables))
    best = [owner for owner in owners if trained(owner) == max(map(trained, owners))]
    if len(best) > 1:
        raise SetupError(
            f"Found {len(best)} models that could be the one in training: {', '.join(map(repr, best))}. "
            f"Pass the one to watch, as in `model={best[0]!r}`."
        )
    largest = max(by_model[best[0]], key=weight)
    kinds = {type(unwrapped(modules[path])) for path in largest} - {nn.Sequential}
    # A looped model keeps blocks of the same kind in several places: before, in and after its loop.
    others = [owner for owner in by_model if owner != best[0] and within(owner, best[0])]
    blocks: list[str] = []
    for path, module in modules.items():
        alike = path in largest or (type(unwrapped(module)) in kinds and within(path, best[0]))
        if alike and not any(within(path, fence) for fence in blocks + others):
            blocks.append(path)
    return blocks


def _lone_block(modules: dict[str, nn.Module], model: str) -> list[str]:
    """The single block of a model that keeps it in no list, as one that loops over it does."""
    for path, holder in modules.items():
        parts = children(holder)
        if within(path, model) and any(_rows(child) for child in parts.values()):
            names = [
                name
                for name, child in parts.items()
                if _could_be_block(child)
                and not isinstance(child, nn.Sequential)
                and any(map(_is_norm, child.modules()))
            ]
            if len(names) == 1:
                return [f"{path}.{names[0]}".lstrip(".")]
    return []


def _embedding_and_head(
    outside: dict[str, nn.Module], above: list[str], head: str | None
) -> tuple[str | None, str | None]:
    """The nearest embedding and linear layer of about the same vocabulary; without a head, the largest embedding."""
    tables = {path: rows for path, module in outside.items() if (rows := _rows(module))}
    near = next((found for scope in above if (found := [path for path in tables if within(path, scope)])), [])
    linear = [path for path, module in outside.items() if hasattr(module, "out_features")]
    linear = [path for path in linear if not any(parent in linear or parent in tables for parent in ancestors(path))]
    for scope in above:
        pairs = []
        for order, path in enumerate([head] if head else linear):
            for table in near:
                gap = abs((_outputs(outside.get(path, nn.Identity())) or 0) - tables[table])
                # Vocabularies are padded, and a mask token may have no logit.
                if within(path, scope) and gap <= max(2, tables[table] // 50):
                    square = getattr(outside[path], "in_features", None) == _outputs(outside[path])
                    pairs.append((square, gap, -order, near.index(table), table, path))
        if pairs:
            return min(pairs)[-2:]
    return max(near, key=tables.__getitem__, default=None), head
