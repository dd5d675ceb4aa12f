"""Wrappers around the job's functions, for what PyTorch has no hook for."""

from __future__ import annotations

import functools
from types import CodeType
from typing import Any, Callable

import torch

from . import _do_nothing, _native

Enter = Callable[..., Any]
Leave = Callable[[Any, Any, "BaseException | None"], None]

# The compiler reads this as true, and so traces straight through a wrapper.
_is_compiling = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling


class Patches:
    def __init__(self) -> None:
        self._applied: list[tuple[Any, str, Any, Any]] = []

    def around(self, owner: Any, name: str, enter: Enter, leave: Leave) -> bool:
        """Wraps what a class or module itself defines under `name`, and says whether it had to.

        `enter` gets the arguments as a tuple. `leave` gets what `enter` returned, the result, and the
        exception if there was one. A signal's handler can raise inside either of them. `leave` is then
        called with that exception, maybe for the second time, and maybe with `None` from `enter`.
        """
        stored = vars(owner).get(name)
        if stored is None or any(stored is wrapper for _, _, _, wrapper in self._applied):
            return False
        wrapper = _wrap(getattr(owner, name), _native.guarded(enter), _native.guarded(leave))
        self._applied.append((owner, name, stored, wrapper))
        setattr(owner, name, wrapper)
        return True

    def undo(self) -> None:
        for owner, name, stored, wrapper in reversed(self._applied):
            # What the job has put there since stays.
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, stored)
        self._applied = []


def wrapper_code() -> CodeType:
    """The code that all wrappers share."""
    return _wrap(_do_nothing, _do_nothing, _do_nothing).__code__


def _wrap(original: Callable[..., Any], enter: Enter, leave: Leave) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return original(*args, **kwargs)
        state = None
        try:
            state = enter(args)
            result = original(*args, **kwargs)
            leave(state, result, None)
        except BaseException as error:
            leave(state, None, error)
            raise
        return result

    return wrapper
