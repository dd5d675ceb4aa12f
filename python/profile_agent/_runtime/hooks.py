"""Hooks that the job cannot tell from none: copies, pickles and compilers do not see them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
import weakref
from collections import OrderedDict
from typing import Any, Callable, Iterator

import torch
from torch.nn import Module

from . import _native, when_imported

# torch counts its own hooks' keys up from 0.
_FIRST_KEY = -(1 << 40)
_keys = itertools.count(_FIRST_KEY, -1)
_switched_on: set[Hooks] = set()


class Hooks:
    """Entries in torch's tables of hooks, switched on and off together. It keeps no module alive."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, Any, bool]] = []
        self.is_on = False

    def add(self, table: Any, hook: Any, *flag_tables: Any, first: bool = False) -> None:
        key = next(_keys)
        # Flags go in before their hook and come out after it, for a thread that is calling the module.
        entries = [(flags, key, True, False) for flags in flag_tables] + [(table, key, hook, first)]
        self._entries += entries
        if self.is_on:
            _insert(entries)

    def before(self, module: Module, hook: Callable[..., None]) -> None:
        self.add(module._forward_pre_hooks, hook, module._forward_pre_hooks_with_kwargs, first=True)

    def after(self, module: Module, hook: Callable[..., None]) -> None:
        flags = (module._forward_hooks_with_kwargs, module._forward_hooks_always_called)
        self.add(module._forward_hooks, hook, *flags)

    def switch(self, on: bool) -> None:
        if on == self.is_on:
            return
        self.is_on = on
        if on:
            _switched_on.add(self)
            _insert(self._entries)
            return
        _switched_on.discard(self)
        for table, key, _, _ in reversed(self._entries):
            table.pop(key, None)
            if not any(map(_is_ours, table)):
                vars(table).pop("__reduce_ex__", None)

    def clear(self) -> None:
        self.switch(False)
        self._entries = []


def _is_ours(key: object) -> bool:
    return isinstance(key, int) and key <= _FIRST_KEY


def _insert(entries: list[tuple[Any, int, Any, bool]]) -> None:
    for table, key, value, first in entries:
        table[key] = value
        if first:
            table.move_to_end(key, last=False)
        # `copy` and `pickle` look this up on the instance.
        table.__reduce_ex__ = functools.partial(_without_ours, weakref.ref(table))


def _without_ours(table: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in table().items() if not _is_ours(item[0])])


class Compilers:
    """Takes all hooks away while a compiler reads the model, so that it builds what it would have."""

    have_run = False
    _hidden: list[list[Hooks]] = []  # noqa: RUF012

    @classmethod
    def watch(cls) -> None:
        when_imported("torch._dynamo", cls._watch_dynamo)
        recursive = torch.jit._recursive
        recursive.create_script_module = cls._hiding()(recursive.create_script_module)

    @classmethod
    def _watch_dynamo(cls) -> None:
        # That warning would be about the agent's hook, which the job did not ask for.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        # Wrapped, since `torch._dynamo.reset()` forgets callbacks that are registered.
        handler = getattr(torch._dynamo, "callback_handler", None)
        for name, action in [("run_start_callbacks", cls._hide), ("run_end_callbacks", cls._restore)]:
            if hasattr(handler, name):
                setattr(
                    handler,
                    name,
                    functools.partial(_run_both, _native.guarded(action), getattr(handler, name)),
                )

    @classmethod
    def _hide(cls) -> None:
        cls.have_run = True
        cls._hidden.append(list(_switched_on))
        for hooks in cls._hidden[-1]:
            hooks.switch(False)

    @classmethod
    def _restore(cls) -> None:
        for hooks in cls._hidden.pop() if cls._hidden else ():
            hooks.switch(True)

    @classmethod
    @contextlib.contextmanager
    def _hiding(cls) -> Iterator[None]:
        cls._hide()
        try:
            yield
        finally:
            cls._restore()


def _run_both(ours: Callable[[], None], theirs: Callable[..., Any], *args: Any) -> Any:
    ours()
    return theirs(*args)
