"""The time that the training thread waits for its samples."""

from __future__ import annotations

import threading
import time
from typing import Any

from torch.utils.data import dataloader

from . import _native
from .patches import Patches


class Loaders:
    def __init__(self) -> None:
        self._patches = Patches()
        self._thread = 0
        self._is_waiting = False

    def start(self) -> None:
        """Called on the training thread. A loader that another thread drives holds nothing up."""
        self._thread = threading.get_ident()
        self._patches.around(dataloader._BaseDataLoaderIter, "__next__", self._enter, self._leave)

    def stop(self) -> None:
        self._patches.undo()

    def _enter(self, arguments: tuple[Any, ...]) -> int | None:
        # One loader may draw from another.
        if self._is_waiting or threading.get_ident() != self._thread:
            return None
        self._is_waiting = True
        return time.monotonic_ns()

    def _leave(self, start_ns: int | None, result: Any, error: BaseException | None) -> None:
        if start_ns is not None and self._is_waiting:
            self._is_waiting = False
            _native.data_wait(time.monotonic_ns() - start_ns)
