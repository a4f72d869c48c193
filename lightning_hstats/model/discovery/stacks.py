"""Finding the stack of blocks of the model that is being trained."""

import re
from collections import Counter
from collections.abc import Collection

from torch import nn

from lightning_hstats.errors import SetupError
from lightning_hstats.model.discovery.module_kinds import (
    embedding_rows,
    has_forward,
    is_norm,
    is_same_vocabulary,
    parameter_count,
)
from lightning_hstats.model.discovery.tree import ancestors, children, unwrapped, within

_MOST_TOWERS = 3  # more siblings of one kind are blocks, even if each holds a list of its own, as of experts
_WRAPPER_SHARE = 0.9  # of a module's parameters: if a list holds more, the module only wraps it
_LEAST_PARALLEL_LISTS = 4  # attention, its norm, the MLP and its norm
_MOST_NAMES = 12
_LOOKS_AHEAD = re.compile(r"mtp|nextn|multi_?token|medusa|eagle|draft", re.IGNORECASE)


def find_stacks(modules: dict[str, nn.Module]) -> list[list[str]]:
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
        members = [member for member in members if not _holds_stack(member) or len(repeated) > _MOST_TOWERS]
        if members:
            stacks.append(list(dict.fromkeys(paths[id(member)] for member in members)))
    return stacks


def _could_be_block(module: nn.Module) -> bool:
    """A block is made of several layers, and takes states rather than ids."""
    inner = unwrapped(module)
    layers = [layer for layer in inner.modules() if any(p.ndim != 1 for p in layer.parameters(recurse=False))]
    takes_ids = any(embedding_rows(child) for child in children(inner).values()) or embedding_rows(inner)
    is_layer = not children(inner) or hasattr(inner, "out_features")
    return has_forward(inner) and bool(layers or parameter_count(inner)) and not takes_ids and not is_layer


def _holds_stack(module: nn.Module) -> bool:
    """Whether a module only wraps the blocks, as an encoder or a whole model does."""
    inner = unwrapped(module)
    if any(embedding_rows(layer) for child in children(inner).values() for layer in children(child).values()):
        return any(isinstance(layer, nn.ModuleList | nn.Sequential) for layer in inner.modules())
    for holder in (inner, *children(inner).values()):
        if isinstance(holder, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            kinds = Counter(type(unwrapped(child)) for child in children(holder).values() if _could_be_block(child))
            is_stack = bool(kinds) and (max(kinds.values()) > 1 or len(holder) == 1)
            if is_stack and parameter_count(holder) > _WRAPPER_SHARE * parameter_count(inner):
                return True
    return False


def choose_blocks(
    modules: dict[str, nn.Module], stacks: list[list[str]], model: str, optimised: Collection[int]
) -> list[str]:
    """The blocks of the one model that is being trained."""
    embeddings = [path for path, module in modules.items() if embedding_rows(unwrapped(module))]
    by_model: dict[str, list[list[str]]] = {}
    for stack in stacks:
        tables = [path for path in embeddings if not any(within(path, block) for block in stack)]
        owner = next((path for path in ancestors(stack[0]) if any(within(table, path) for table in tables)), "")
        by_model.setdefault(owner, []).append(stack)
    if not by_model:
        if lone := _lone_block(modules, model):
            return lone
        named = list(children(modules[model]).items())[:_MOST_NAMES]
        found = ", ".join(f"{name} ({type(child).__name__})" for name, child in named)
        raise SetupError(
            f"Found no stack of blocks in {type(unwrapped(modules[model])).__name__}, which contains: "
            f"{found or 'nothing'}. Pass `blocks=` with the path of the list of blocks, or with a list of their paths."
        )

    def weight(stack: list[str]) -> int:
        return sum(parameter_count(modules[path]) for path in stack)

    def trained(owner: str) -> int:
        """Return 2 if an optimizer trains the model, 1 if one could, and 0 if it is frozen."""
        trainable = [parameter for parameter in modules[owner].parameters() if parameter.requires_grad]
        if any(id(parameter) in optimised for parameter in trainable):
            return 2
        return 1 if trainable else 0

    # A stack that has the embeddings only through another model (a projector, a vision tower) is no model.
    owners = [owner for owner in by_model if not any(other != owner and within(other, owner) for other in by_model)]
    own_tables = [owner for owner in by_model if any(ancestors(table)[0] == owner for table in embeddings)]
    owners = list(dict.fromkeys(owners + own_tables))
    best = [owner for owner in owners if trained(owner) == max(map(trained, owners))]
    decoder = _feeds_the_head(modules, best) if len(best) > 1 else None
    if decoder is not None:
        best = [decoder]
    if len(best) > 1:
        raise SetupError(
            f"Found {len(best)} models that could be the one being trained: {', '.join(map(repr, best))}. Pass the "
            f"one to monitor, as in `model={best[0]!r}`."
        )
    largest = max(by_model[best[0]], key=weight)
    if closing := _closing_norms(modules, largest):
        return closing
    kinds = {type(unwrapped(modules[path])) for path in largest} - {nn.Sequential}
    # A looped model keeps blocks of the same kind in several places: before, in and after its loop.
    others = [owner for owner in by_model if owner != best[0] and within(owner, best[0])]
    blocks: list[str] = []
    for path, module in modules.items():
        alike = path in largest or (type(unwrapped(module)) in kinds and within(path, best[0]))
        if alike and not any(within(path, fence) for fence in blocks + others):
            blocks.append(path)
    return [path for path in blocks if not _predicts_further(modules, path, largest)] or blocks


def _predicts_further(modules: dict[str, nn.Module], block: str, stack: list[str]) -> bool:
    """Whether a block stands behind the trunk, and belongs to a head for multi-token prediction."""
    own_names = block.removeprefix(next((path for path in ancestors(block) if within(stack[0], path)), ""))
    if block != stack[0] and _LOOKS_AHEAD.search(own_names + type(unwrapped(modules[block])).__name__):
        return True
    paths = list(modules)
    if block in stack or paths.index(block) < paths.index(stack[-1]):
        return False
    # The last blocks of a looped model come before the head, and no layer joins their input with an embedding.
    later = [
        path for path in paths[paths.index(stack[-1]) :] if not within(path, stack[-1]) and not within(path, block)
    ]
    tables = [(rows, getattr(m, "embedding_dim", 0)) for m in modules.values() if (rows := embedding_rows(m))]
    blocks = [path for path in later if type(modules[path]) is type(modules[block])]
    for path in later:
        layer = unwrapped(modules[path])
        inputs, outputs = getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)
        if not outputs or any(within(path, other) for other in blocks):
            continue
        is_head = any(is_same_vocabulary(outputs, rows) for rows, _ in tables) and inputs != outputs
        is_joining = any(inputs == 2 * outputs == 2 * width for _, width in tables) and len(blocks) + 1 < len(stack)
        if is_joining or (is_head and paths.index(path) < paths.index(block)):
            return True
    return False


def _closing_norms(modules: dict[str, nn.Module], stack: list[str]) -> list[str]:
    """Where sublayers stand in parallel lists and each block ends with a norm, as in XLM, return those norms."""
    holder, parent, *_ = [*ancestors(stack[0]), "", ""]
    siblings = {f"{parent}.{name}".lstrip("."): child for name, child in children(modules[parent]).items()}
    lists = [path for path, child in siblings.items() if isinstance(child, nn.ModuleList) and len(child) == len(stack)]
    if holder not in lists or len(lists) < _LEAST_PARALLEL_LISTS:
        return []
    if not all(map(is_norm, children(siblings[lists[-1]]).values())):
        return []
    has_final_norm = any(is_norm(siblings[path]) for path in list(siblings)[list(siblings).index(lists[0]) :])
    return [] if has_final_norm else [f"{lists[-1]}.{name}" for name in children(siblings[lists[-1]])]


def _feeds_the_head(modules: dict[str, nn.Module], owners: list[str]) -> str | None:
    """Of the towers of one model, such as an encoder and its decoder, return the one that the language head reads."""
    heads = {}
    for owner in owners:
        tables = (embedding_rows(module) for path, module in modules.items() if within(path, owner))
        sizes = [rows for rows in tables if rows]
        heads[owner] = {
            path
            for path, module in modules.items()
            if sizes and is_same_vocabulary(getattr(module, "out_features", 0), max(sizes))
        }
    whole = [owner for owner in owners if any(within(path, owner) for path in heads[owner])]
    shared = next(path for path in ancestors(owners[0]) or [""] if all(within(owner, path) for owner in owners))
    # Hugging Face models name their decoder. Elsewhere, modules are usually registered in the order in which they run.
    for path in (shared, *ancestors(shared)):
        getter = getattr(unwrapped(modules[path]), "get_decoder", None)
        if callable(getter):
            inside = {id(module) for module in getter().modules()}
            named = [owner for owner in owners if id(modules[owner]) in inside]
            if outer := [owner for owner in named if all(within(other, owner) for other in named)]:
                return outer[0]  # a decoder may hold the towers that embed its images and sounds
    if len(whole) > 1:
        return None
    if whole:
        return whole[0]
    return next((owner for owner in reversed(owners) if heads[owner]), None)


def _lone_block(modules: dict[str, nn.Module], model: str) -> list[str]:
    """The single block of a model that keeps it in no list, as one that loops over it does."""
    for path, holder in modules.items():
        parts = children(holder)
        if within(path, model) and any(embedding_rows(child) for child in parts.values()):
            names = [
                name
                for name, child in parts.items()
                if _could_be_block(child)
                and not isinstance(child, nn.Sequential)
                and any(map(is_norm, child.modules()))
            ]
            if len(names) == 1:
                return [f"{path}.{names[0]}".lstrip(".")]
    return []
