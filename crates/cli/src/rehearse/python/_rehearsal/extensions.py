"""MindSpeed's C++ extensions, which it compiles at first use."""

from __future__ import annotations

import fcntl
import sys
from typing import IO, Any, Callable

from . import driver, play

# These return a tensor. The others write into one that Python has allocated.
ATB_FUNCTIONS_THAT_ALLOCATE = ("rms_norm", "swiglu")


class _BuildLock:
    """Stands for torch's `FileBaton`, whose file outlives a killed build and then blocks every later one."""

    def __init__(self, path: str, *unused: Any, **unused_named: Any) -> None:
        self._path = f"{path}.held"
        self._file: IO[str] | None = None

    def try_acquire(self) -> bool:
        # Each rank takes its turn. Ninja finds nothing to do for all but the first.
        play.tell(compiling=True)
        self._file = open(self._path, "w")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        if self._file is not None:
            self._file.close()
        play.tell(compiling=False)


def lock_builds_safely() -> None:
    extension: Any = sys.modules["torch.utils.cpp_extension"]
    extension.FileBaton = _BuildLock


class _AtbExtension:
    """An extension on Ascend Transformer Boost, which the null driver does not have."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        def record(*arguments: Any, **named: Any) -> None:
            if name in ATB_FUNCTIONS_THAT_ALLOCATE:
                play.give_up(f"the job calls ATB's {name}, whose result cannot be made without ATB")
            driver.note_kernel(f"atb.{name}", [*arguments, *named.values()])

        return record


def stand_in_for_atb() -> None:
    builder = sys.modules["mindspeed.op_builder.atb_builder"].AtbOpBuilder
    builder.load = lambda self, verbose=True: _AtbExtension()
