"""Shows the job the peak memory that it would have read, had no window reset the device's counter."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any, Iterator

from . import _do_nothing, _native
from .patches import Patches

# Every function that reads or resets the peaks ends in one of these, by any of its names.
BINDINGS = {
    "npu": ("torch_npu._C", "_npu_memoryStats", "_npu_resetPeakMemoryStats"),
    "cuda": ("torch._C", "_cuda_memoryStats", "_cuda_resetPeakMemoryStats"),
    "xpu": ("torch._C", "_xpu_memoryStats", "_xpu_resetPeakMemoryStats"),
}
# `torch.accelerator` has its own.
COMMON_BINDING = ("torch._C", "_accelerator_getDeviceStats", "_accelerator_resetPeakStats")
POOLS = ("allocated_bytes", "reserved_bytes")

# The wrappers outlive the window, since a job reads its peak whenever it likes.
_patches = Patches()
_measured_device = 0
_this_thread = threading.local()


def keep_for_job(kind: str, index: int) -> None:
    global _measured_device
    if kind not in BINDINGS:
        return
    _measured_device = index
    for name, read, reset in (BINDINGS[kind], COMMON_BINDING):
        module = sys.modules.get(name)
        if module is not None:
            _patches.around(module, read, _is_jobs_call, _restore_peaks)
            _patches.around(module, reset, _before_reset, _do_nothing)


@contextlib.contextmanager
def unmended() -> Iterator[None]:
    """For the agent's own reads and resets."""
    try:
        _this_thread.is_agent = True
        yield
    finally:
        _this_thread.is_agent = False


def _is_jobs_call(arguments: tuple[Any, ...]) -> bool:
    return arguments[:1] == (_measured_device,) and not getattr(_this_thread, "is_agent", False)


def _restore_peaks(is_jobs_call: bool | None, statistics: Any, error: BaseException | None) -> None:
    if is_jobs_call and error is None:
        for pool, peak in zip(POOLS, _native.erased_peaks()):
            if pool in statistics:
                total = statistics[pool]["all"]
                total["peak"] = max(total["peak"], peak)


def _before_reset(arguments: tuple[Any, ...]) -> None:
    if _is_jobs_call(arguments):
        _native.job_resets_peaks()
