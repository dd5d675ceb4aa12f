"""Which modules of a model are measured, and under which paths."""

from __future__ import annotations

from collections import Counter
from fnmatch import fnmatchcase
from typing import Iterator, NamedTuple

from torch import nn

from . import megatron, tree

# Where torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Block(NamedTuple):
    path: str
    module: nn.Module
    kind: str


def unwrap(module: nn.Module, names: tuple[str, ...] = ("module", *WRAPPED)) -> nn.Module:
    """The model inside data-parallel, half-precision, compiling and adapting wrappers."""
    adapted = megatron.adapted_model(module)
    if adapted is not None:
        return adapted
    children = tree.named_children(module)
    return unwrap(children[0][1], names) if len(children) == 1 and children[0][0] in names else module


def select(model: nn.Module, globs: list[str]) -> list[Block]:
    blocks = _blocks(model)
    if not globs:
        return blocks
    kinds = {id(block.module): block.kind for block in blocks}
    everything = _descendants(model, "", set())
    return [
        Block(path, m, kinds.get(id(m), "other"))
        for path, m in everything
        if any(_matches(path, g) for g in globs)
    ]


def compiled_parts(root: nn.Module) -> set[int]:
    """The ids of the modules that run inside `torch.compile`'s wrappers, where no hook is called."""
    inside = (dict(tree.named_children(part)).get("_orig_mod") for part in tree.modules(root))
    return {id(part) for module in inside if module is not None for part in tree.modules(module)}


def _matches(path: str, glob: str) -> bool:
    return fnmatchcase(path if "." in glob else path.rpartition(".")[2], glob)


def _children(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in tree.named_children(unwrap(module, WRAPPED)):
        # A layer's parts carry its number too, and can stand in a list of their own.
        if name.isdecimal() and prefix.endswith("layers."):
            name = str(megatron.layer_number(unwrap(child, WRAPPED), int(name)))
        yield prefix + name, child


def _descendants(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    for path, child in _children(module, prefix):
        if id(child) not in seen:
            seen.add(id(child))
            if not _is_never_called(child):
                yield path, child
            yield from _descendants(child, path + ".", seen)


def _is_never_called(module: nn.Module) -> bool:
    # A TorchScript class has a `forward` that raises when it is asked for.
    return tree.attribute(type(module), "forward") is nn.Module.forward and "forward" not in vars(module)


def _is_layer_list(module: nn.Module) -> bool:
    elements = [unwrap(child, WRAPPED) for child in tree.children(module)]
    if isinstance(module, nn.ModuleList):
        return bool(elements)
    if isinstance(module, nn.ModuleDict):
        return bool(elements) and all(name.isdigit() for name, _ in tree.named_children(module))
    # A Sequential is also how a small head is written, so it must repeat one kind of module.
    if isinstance(module, nn.Sequential) and len(elements) > 1:
        kinds = Counter(type(element) for element in elements)
        composite = Counter(type(element) for element in elements if tree.children(element))
        return len(kinds) == 1 or 2 * max(composite.values(), default=0) > len(elements)
    return False


def _holds_only_norms(module: nn.Module) -> bool:
    """Such a list stands beside the layers, as MindSpeed-LLM's `mtp.final_layernorms` does."""
    elements = tree.children(module)
    return all("Norm" in type(element).__name__ and not tree.children(element) for element in elements)


def _walk(module: nn.Module, prefix: str, in_list: bool) -> Iterator[tuple[str, nn.Module, bool]]:
    for path, child in _children(module, prefix):
        leads_to_list = not in_list and any(map(_is_layer_list, tree.modules(child)))
        if leads_to_list or _is_never_called(child):
            inner = unwrap(child, WRAPPED)
            yield from _walk(child, path + ".", _is_layer_list(inner) and not _holds_only_norms(inner))
        else:
            yield path, child, in_list


def _blocks(model: nn.Module) -> list[Block]:
    # Of a Sequential model's children, those of the repeated class are its layers.
    found = list(_walk(model, "", _is_layer_list(model)))
    layer_class = None
    if isinstance(model, nn.Sequential) and _is_layer_list(model):
        layer_class = Counter(type(module) for _, module, _ in found).most_common(1)[0][0]
    blocks: dict[int, Block] = {}
    after_layers = False
    for path, module, in_list in found:
        inner = unwrap(module, WRAPPED)
        name = f"{path.rpartition('.')[2]} {type(inner).__name__}".lower()
        if in_list and layer_class in (None, type(module)):
            kind, after_layers = megatron.layer_kind(inner), True
        elif "embed" in name or not after_layers:
            kind = "head"
        else:
            kind = "norm" if "norm" in name else "tail"
        blocks.setdefault(id(module), Block(path, module, kind))
    return list(blocks.values())
