"""Finds `libprofile_agent.so` and opens it."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Iterator

NAME = "libprofile_agent.so"


def loaded() -> Any:
    """The runtime that the library has put into this interpreter, or `None`."""
    return sys.modules.get("_profile_agent")


def load() -> Any:
    if loaded() is None:
        chosen = os.environ.get("PROFILE_AGENT_LIBRARY")
        # The bare name also finds a copy that is preloaded, or on the loader's path.
        path = chosen or next((str(path) for path in _candidates() if path.is_file()), NAME)
        try:
            failed = ctypes.PyDLL(path).pa_python_install()
        except (OSError, AttributeError) as error:
            raise OSError(f"cannot load the library ({error}): set PROFILE_AGENT_LIBRARY to {NAME}") from None
        if failed:
            raise OSError(f"{path} cannot run in this Python")
    return loaded()


def _candidates() -> Iterator[Path]:
    if "__file__" in globals():
        package = Path(__file__).resolve().parent
        yield package / NAME
        # A wheel's prefix lies above `lib/python3.x/site-packages`, or is the folder of `pip --target`.
        yield from (prefix / "lib" / NAME for prefix in list(package.parents)[:4])
        yield package.parent.parent / "target" / "release" / NAME
    command = shutil.which("profile-agent")
    if command:
        folder = Path(command).resolve().parent
        yield folder / NAME
        yield folder.parent / "lib" / NAME
