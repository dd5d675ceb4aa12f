"""The null driver's own functions."""

from __future__ import annotations

import ctypes
import functools
import json
import sys
from typing import Any, Iterable


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libhccl.so")


def is_loaded() -> bool:
    """torch_npu links HCCL, and so has loaded the driver. A solo run on another device has none."""
    return "torch_npu" in sys.modules


def mark(label: str) -> None:
    """Starts a section of the report."""
    if is_loaded():
        _library().null_driver_mark(label.encode())


def note_kernel(name: str, arguments: Iterable[Any]) -> None:
    """Records a kernel that was replaced in Python, and that the driver therefore does not see."""
    tensors = [
        {"shape": list(value.shape), "dtype": str(value.dtype).replace("torch.", "")}
        for value in arguments
        if isinstance(value, sys.modules["torch"].Tensor)
    ]
    _library().null_driver_note(json.dumps({"name": name, "tensors": tensors}).encode())


def write_report() -> None:
    _library().null_driver_write_report()


def route_to_own_experts() -> None:
    _library().null_driver_route_worst()


def chip_name() -> str:
    function = _library().aclrtGetSocName
    function.restype = ctypes.c_char_p
    return str(function().decode())


def memory_info(attribute: int) -> tuple[int, int, int]:
    """Free bytes, total bytes and a status, as CANN's `acl.rt.get_mem_info` gives them."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    status = _library().aclrtGetMemInfo(attribute, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value, status
