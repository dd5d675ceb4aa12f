"""Walks the job's modules without calling their methods.

`nn.Module.modules` and its kin hash each module, which a class that defines `__eq__` forbids.
"""

from __future__ import annotations

from typing import Any, Iterator

from torch import nn

from . import signals


def attribute(value: object, name: str) -> Any:
    """An attribute or `None`. A `__getattr__` that is backed by a dict often raises `KeyError`."""
    try:
        return getattr(value, name, None)
    except Exception as error:
        signals.reraise_if_from_handler(error)
        return None


def is_a(module: nn.Module, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)


def named_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each child once, under its first name."""
    children: dict[int, tuple[str, nn.Module]] = {}
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None:
            children.setdefault(id(child), (name, child))
    return list(children.values())


def children(module: nn.Module) -> list[nn.Module]:
    return [child for _, child in named_children(module)]


def modules(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all below it, each once, parents first."""
    seen, waiting = set(), [module]
    while waiting:
        part = waiting.pop()
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += reversed(children(part))


def contains(outer: nn.Module, inner: nn.Module) -> bool:
    return any(part is inner for part in modules(outer))


def parameters(*models: nn.Module) -> Iterator[Any]:
    """Each parameter once, also where modules or models share it."""
    seen = set()
    for model in models:
        for part in modules(model):
            for _, parameter in vars(part).get("_parameters", {}).items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    yield parameter
