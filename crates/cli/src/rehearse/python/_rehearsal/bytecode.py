"""Keeps the bytecode that Python compiles in the rehearsal's cache, and not beside the job's sources.

`PYTHONPYCACHEPREFIX` would do that too, but then Python ignores the bytecode that was installed with torch.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

FOLDER_VARIABLE = "PROFILE_AGENT_REHEARSAL_BYTECODE"


def keep_in_cache() -> None:
    folder = os.environ[FOLDER_VARIABLE]
    loader: Any = SourceFileLoader
    read, write = loader.get_data, loader.set_data

    def in_cache(path: str) -> str:
        return folder + os.path.abspath(path)

    def read_from_cache_first(self: Any, path: str) -> Any:
        is_cached = str(path).endswith(".pyc") and os.path.exists(in_cache(path))
        return read(self, in_cache(path) if is_cached else path)

    def write_to_cache(self: Any, path: str, data: bytes, **options: Any) -> None:
        write(self, in_cache(path), data, **options)

    loader.get_data = read_from_cache_first
    loader.set_data = write_to_cache
    sys.dont_write_bytecode = False
