"""A map from the job's objects that keeps none of them alive."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class WeakMap(Generic[Value]):
    """Goes by identity, so keys need no hash.

    Unlike `weakref.WeakKeyDictionary` it runs no callback when a key dies. Python discards what a
    signal's handler raises inside such a callback.
    """

    _FIRST_SWEEP = 1024

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._sweep_at = self._FIRST_SWEEP

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None and entry[0]() is key else None

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def __setitem__(self, key: object, value: Value) -> None:
        if len(self._entries) >= self._sweep_at:
            self._sweep_at = 2 * len(self.items()) + self._FIRST_SWEEP
        self._entries[id(key)] = (weakref.ref(key), value)

    def pop(self, key: object) -> Value | None:
        value = self.get(key)
        self._entries.pop(id(key), None)
        return value

    def items(self) -> list[tuple[Any, Value]]:
        """The entries whose keys are alive. The others are dropped."""
        alive = []
        for place, (reference, value) in list(self._entries.items()):
            key = reference()
            if key is None:
                self._entries.pop(place, None)
            else:
                alive.append((key, value))
        return alive

    def clear(self) -> None:
        self._entries = {}
