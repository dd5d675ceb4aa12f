"""The allocator's counters. A job may reset their peaks, and the verdict must not forget those."""

from __future__ import annotations

import sys
from typing import Any

_forgotten = {"peak_bytes": 0, "peak_reserved_bytes": 0}


def survive_npu_resets() -> None:
    _survive_resets(sys.modules["torch_npu._C"], "_npu_resetPeakMemoryStats")


def survive_cuda_resets() -> None:
    _survive_resets(sys.modules["torch._C"], "_cuda_resetPeakMemoryStats")


def _survive_resets(binding: Any, name: str) -> None:
    reset = getattr(binding, name, None)
    if reset is None:
        return

    def remember_and_reset(device: int) -> Any:
        now = read() or _forgotten
        _forgotten.update({name: now[name] for name in _forgotten})
        return reset(device)

    setattr(binding, name, remember_and_reset)


def accelerator() -> Any:
    """The module of the device that the job has started, or `None` on a CPU."""
    modules = (getattr(sys.modules.get("torch"), kind, None) for kind in ("npu", "cuda"))
    return next((module for module in modules if module is not None and module.is_initialized()), None)


def read() -> dict[str, int] | None:
    """`None` on a CPU, whose memory only the capture has."""
    device = accelerator()
    if device is None:
        return None
    return {
        "allocated_bytes": device.memory_allocated(),
        "peak_bytes": max(device.max_memory_allocated(), _forgotten["peak_bytes"]),
        "peak_reserved_bytes": max(device.max_memory_reserved(), _forgotten["peak_reserved_bytes"]),
    }


def restart() -> None:
    device = accelerator()
    if device is not None:
        device.reset_peak_memory_stats()
    _forgotten.update(dict.fromkeys(_forgotten, 0))
