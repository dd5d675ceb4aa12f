"""The Python half of the `torch` back end: `torch.npu`, `torch.cuda`, or another accelerator's module.

Methods answer with a tuple of whole numbers, where -1 is unknown, or with None when it cannot be done now.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

from . import peaks

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING")
# Kept for later windows: freeing one on a thread that is on another device would start that device.
_events: dict[tuple[str, int], list[Any]] = {}


class Accelerator:
    def __init__(self, kind: str, index: int) -> None:
        torch: Any = sys.modules["torch"]
        # By the parameters' own device type, so a `torch.cuda` that means the NPU is never asked.
        module: Any = getattr(torch, kind, None)
        if not hasattr(module, "synchronize"):
            raise RuntimeError(f"the model is on {kind}, and there is no torch.{kind}.synchronize")
        self._module = module
        self._index = max(index, 0)
        # A module for one device, such as torch.mps, takes no index.
        self._device = (self._index,) if hasattr(module, "current_device") else ()
        self._events = _events.setdefault((kind, self._index), [])
        self._is_capturing = getattr(module, "is_current_stream_capturing", bool)
        self.version = str(sys.modules.get(f"torch_{kind}", torch).__version__)
        self.has_counters = hasattr(module, "memory_stats") and hasattr(module, "reset_peak_memory_stats")
        self.has_events = all(hasattr(module, name) for name in ("Event", "current_stream"))
        name = module.get_device_name(*self._device) if hasattr(module, "get_device_name") else kind
        peaks.keep_for_job(kind, self._index)
        total_bytes = self.read_usage()[1]
        self.description = json.dumps(
            {
                "backend": "torch",
                "name": str(name),
                "index": self._index,
                "total_bytes": total_bytes if total_bytes > 0 else None,
                "settings": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
            }
        )

    def _is_here(self) -> bool:
        return not self._device or self._module.current_device() == self._index

    def _in_graph_capture(self) -> bool:
        # Asking on a thread that is on another device would start that device.
        return self._is_here() and bool(self._is_capturing())

    def synchronize(self) -> tuple[()] | None:
        if self._in_graph_capture():
            return None
        self._module.synchronize(*self._device)
        return ()

    def read_memory(self) -> tuple[int, ...]:
        with peaks.unmended():
            return self._read_counters()

    def _read_counters(self) -> tuple[int, ...]:
        pools, fields = peaks.POOLS, ("current", "peak")
        # `memory_stats` flattens and sorts over a hundred statistics, which takes ten times as long.
        if hasattr(self._module, "memory_stats_as_nested_dict"):
            nested = self._module.memory_stats_as_nested_dict(*self._device)
            return tuple(
                nested[pool]["all"][field] if pool in nested else -1 for pool in pools for field in fields
            )
        flat = self._module.memory_stats(*self._device)
        return tuple(flat.get(f"{pool}.all.{field}", -1) for pool in pools for field in fields)

    def reset_peak(self) -> tuple[()]:
        with peaks.unmended():
            self._module.reset_peak_memory_stats(*self._device)
        return ()

    def read_usage(self) -> tuple[int, int]:
        if not hasattr(self._module, "mem_get_info"):
            return -1, -1
        free, total = self._module.mem_get_info(*self._device)
        return total - free, total

    def record_event(self, place: int) -> tuple[()] | None:
        if self._in_graph_capture():
            return None
        if place == len(self._events):
            self._events.append(self._module.Event(enable_timing=True))
        # Asking for a stream starts the thread's own device too.
        with contextlib.nullcontext() if self._is_here() else self._module.device(self._index):
            self._events[place].record(self._module.current_stream(*self._device))
        return ()

    def elapsed_ns(self, start: int, end: int) -> tuple[int]:
        return (round(self._events[start].elapsed_time(self._events[end]) * 1e6),)
