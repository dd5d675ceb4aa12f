"""Wrappers around the job's functions, for what PyTorch has no hook for."""

from __future__ import annotations

import functools
from typing import Any, Callable

from . import _native

Enter = Callable[..., Any]
Leave = Callable[[Any, Any, "BaseException | None"], None]


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def around(self, owner: Any, name: str, enter: Enter, leave: Leave) -> None:
        """Wraps what a class or module itself defines under `name`, unless it is wrapped already.

        `enter` gets the arguments as a tuple. `leave` gets what `enter` returned, the result, and the
        exception if there was one.
        """
        stored = vars(owner).get(name)
        if stored is None or any(stored is wrapper for _, _, _, wrapper in self._applied):
            return
        original = getattr(owner, name)
        enter, leave = _native.guarded(enter), _native.guarded(leave)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            state = enter(args)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                leave(state, None, error)
                raise
            leave(state, result, None)
            return result

        setattr(owner, name, wrapper)
        self._applied.append((owner, name, stored, wrapper))

    def undo(self) -> None:
        for owner, name, stored, wrapper in reversed(self._applied):
            # What the job has put there since stays.
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, stored)
        self._applied = []
