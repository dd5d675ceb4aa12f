"""Tells the job's exceptions from the agent's own.

Python runs a signal's handler wherever the main thread happens to be, the agent's code included.
The library also runs this file by itself, so it imports nothing of the package.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
from types import FrameType, TracebackType

_TAKES_VARARGS = 0x04


def raised_by_handler(traceback: TracebackType | None) -> bool:
    # A handler may have replaced itself before it raised, so its arguments are looked at as well.
    handlers = [_signal.getsignal(number) for number in range(1, _signal.NSIG)]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    while traceback is not None:
        frame = traceback.tb_frame
        if frame.f_code in codes or _was_called_as_handler(frame):
            return True
        traceback = traceback.tb_next
    return False


def reraise_if_from_handler(error: Exception) -> None:
    """The first call in each `except` clause of the agent that would otherwise swallow `error`."""
    if raised_by_handler(error.__traceback__):
        raise error


def _was_called_as_handler(frame: FrameType) -> bool:
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount]
    # `del signum, frame` is a common way to mark the two as unused.
    if len(names) >= 2 and names[-1] not in variables:
        return True
    values = [variables.get(name) for name in names]
    if code.co_flags & _TAKES_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        if rest is None:
            return not names
        values += rest if type(rest) is tuple else ()
    kinds = [type(value) for value in values]
    return any(issubclass(first, int) and second is FrameType for first, second in zip(kinds, kinds[1:]))
