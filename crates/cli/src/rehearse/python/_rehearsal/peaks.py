"""The allocator's counters. A job may reset their peaks, and the verdict must not forget those."""

from __future__ import annotations

import sys
from typing import Any

_forgotten = {"peak_bytes": 0, "peak_reserved_bytes": 0}


def survive_resets() -> None:
    binding: Any = sys.modules["torch_npu._C"]
    reset = binding._npu_resetPeakMemoryStats

    def remember_and_reset(device: int) -> Any:
        now = read()
        _forgotten.update({name: now[name] for name in _forgotten})
        return reset(device)

    binding._npu_resetPeakMemoryStats = remember_and_reset


def read() -> dict[str, int]:
    npu = sys.modules["torch"].npu
    return {
        "allocated_bytes": npu.memory_allocated(),
        "peak_bytes": max(npu.max_memory_allocated(), _forgotten["peak_bytes"]),
        "peak_reserved_bytes": max(npu.max_memory_reserved(), _forgotten["peak_reserved_bytes"]),
    }


def restart() -> None:
    sys.modules["torch"].npu.reset_peak_memory_stats()
    _forgotten.update(dict.fromkeys(_forgotten, 0))
