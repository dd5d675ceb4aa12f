"""Hooks that the job cannot tell from none: copies, pickles, compilers and fast paths do not see them."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import OrderedDict
from typing import Any, Callable, Iterable

from torch import nn

from . import tree

# A module's table of hooks, and then the tables that say how each hook is called.
BEFORE = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
AFTER = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")

# torch counts its own hooks' keys up from 0.
_FIRST_KEY = -(1 << 40)
_keys = itertools.count(_FIRST_KEY, -1)
_switched_on: set[Hooks] = set()


def is_ours(key: object) -> bool:
    return isinstance(key, int) and key <= _FIRST_KEY


class Hooks:
    """Entries in torch's tables of hooks, switched on and off together. It keeps no module alive."""

    # How many tracers are at work. Meanwhile the tables hold no hook of the agent's.
    _all_hidden = 0

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._with_fast_path: set[int] = set()
        self._hidden = 0
        # `None` while the entries go in or out, so that the next switch mends an interrupted one.
        self._inserted: bool | None = False
        self.is_on = False

    @property
    def are_inserted(self) -> bool:
        return bool(self._inserted)

    def add(self, table: Any, hook: Callable[..., None]) -> None:
        """For one of torch's global tables."""
        self._add([_Entry(table, next(_keys), hook)])

    def keep_fast_paths(self, model: nn.Module) -> None:
        """`nn.TransformerEncoderLayer` gives other bits if it counts a hook on itself or below."""
        for layer in tree.modules(model):
            if isinstance(layer, nn.TransformerEncoderLayer):
                self._with_fast_path.update(map(id, tree.modules(layer)))

    @staticmethod
    def can_hook(module: nn.Module) -> bool:
        # A plain dict takes no attributes, and so could not hide the agent's entries from a copy.
        return all(isinstance(vars(module).get(name), OrderedDict) for name in (*BEFORE, *AFTER))

    def before(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._add_to(module, hook, *BEFORE)

    def after(self, module: nn.Module, hook: Callable[..., None]) -> None:
        self._add_to(module, hook, *AFTER)

    def switch(self, on: bool) -> None:
        self.is_on = on
        self._update_tables()

    def clear(self) -> None:
        self.switch(False)
        self._entries = []
        self._with_fast_path = set()

    def hide(self, hidden: bool) -> None:
        """Takes the hooks out for a while, however they are switched. Calls come in pairs, and nest."""
        self._hidden = max(self._hidden + (1 if hidden else -1), 0)
        self._update_tables()

    @staticmethod
    def hide_all(hidden: bool) -> None:
        Hooks._all_hidden = max(Hooks._all_hidden + (1 if hidden else -1), 0)
        for hooks in list(_switched_on):
            hooks._update_tables()

    def _add_to(self, module: nn.Module, hook: Any, name: str, *flags: str) -> None:
        if not self.can_hook(module):
            raise TypeError("its tables of hooks are not those of a torch.nn.Module")
        key = next(_keys)
        # Flags go in before their hook and come out after it, for a thread that is calling the module.
        entries: list[_Entry] = [_ModuleEntry(vars(module)[flag], key, True) for flag in flags]
        kind = _UncountedEntry if id(module) in self._with_fast_path else _HookEntry
        self._add([*entries, kind(module, name, key, hook)])

    def _add(self, entries: list[_Entry]) -> None:
        self._entries += entries
        if self._inserted:
            for entry in entries:
                entry.insert()

    def _update_tables(self) -> None:
        if self.is_on:
            _switched_on.add(self)
        else:
            _switched_on.discard(self)
        wanted = self.is_on and not self._hidden and not Hooks._all_hidden
        if wanted is self._inserted:
            return
        self._inserted = None
        if wanted:
            for entry in self._entries:
                entry.insert()
        else:
            for entry in reversed(self._entries):
                entry.remove()
        self._inserted = wanted


class _Entry:
    def __init__(self, table: Any, key: int, value: Any) -> None:
        self.table = table
        self.key = key
        self.value = value

    def insert(self) -> None:
        self.table[self.key] = self.value

    def remove(self) -> None:
        self.table.pop(self.key, None)


def _jobs_items(table: Any) -> list[tuple[Any, Any]]:
    return [item for item in table.items() if not is_ours(item[0])]


def _reduce_without_ours(table: Callable[[], Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_jobs_items(table()))


def _values_without_ours(table: Callable[[], Any]) -> Iterable[Any]:
    return OrderedDict(_jobs_items(table())).values()


def _copy_without_ours(table: Callable[[], Any]) -> Any:
    return OrderedDict(_jobs_items(table()))


class _ModuleEntry(_Entry):
    """An entry of a module's own table, which goes wherever the module is copied or pickled."""

    # Python looks these methods up on the instance first.
    DISGUISES: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce_without_ours}  # noqa: RUF012

    def insert(self) -> None:
        table = weakref.ref(self.table)
        for name, method in self.DISGUISES.items():
            setattr(self.table, name, functools.partial(method, table))
        self.table[self.key] = self.value

    def remove(self) -> None:
        self.table.pop(self.key, None)
        if not any(map(is_ours, self.table)):
            for name in self.DISGUISES:
                vars(self.table).pop(name, None)


class _HookEntry(_ModuleEntry):
    # torch calls hooks through `items`. Quantization and its kin move them to new modules through these.
    DISGUISES = {**_ModuleEntry.DISGUISES, "values": _values_without_ours, "copy": _copy_without_ours}  # noqa: RUF012

    def __init__(self, module: nn.Module, name: str, key: int, hook: Any) -> None:
        super().__init__(vars(module)[name], key, hook)
        self.module = weakref.ref(module)
        self.name = name

    def insert(self) -> None:
        super().insert()
        if self.name in BEFORE:
            # The job's own pre-hooks, such as FSDP's, are part of the module's cost.
            self.table.move_to_end(self.key, last=False)


class _UncountedTable(OrderedDict):  # type: ignore[type-arg]
    """A table whose length leaves the agent's hooks out. torch still calls them."""

    def __len__(self) -> int:
        return len(_jobs_items(self))

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_without_ours(lambda: self, 0)


class _UncountedEntry(_HookEntry):
    """Lends the module an `_UncountedTable`. With a hook of the job's, the fast path is off anyway."""

    replaced: Any = None

    def insert(self) -> None:
        module = self.module()
        if module is None:
            return
        self.table = vars(module)[self.name]
        if not self.table and not isinstance(self.table, _UncountedTable):
            self.replaced = self.table
            self.table = vars(module)[self.name] = _UncountedTable()
        super().insert()

    def remove(self) -> None:
        super().remove()
        module, replaced, self.replaced = self.module(), self.replaced, None
        # If the job has registered a hook meanwhile, its handle refers to the lent table, which stays.
        if module is not None and replaced is not None and not self.table:
            vars(module)[self.name] = replaced
