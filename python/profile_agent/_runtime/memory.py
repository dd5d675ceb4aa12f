"""Tensors that were alive before the CPU counter began, and running out of memory."""

from __future__ import annotations

import gc
import resource
import warnings
from typing import Any

import torch

from . import _native, signals

# CUDA's and torch_npu's words, and the CPU allocator's.
EXHAUSTED = ("out of memory", "can't allocate memory", "not enough memory")

_reported: tuple[int, str] | None = None


def count_from_now() -> None:
    if not _native.start_counting():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # By type, since `isinstance` would wake lazy modules and dead proxies.
        for tensor in [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]:
            try:
                _adopt(tensor)
                # A gradient has no Python object until someone asks for it.
                if tensor.is_leaf and tensor.grad is not None:
                    _adopt(tensor.grad)
            except Exception as error:
                # Sparse tensors and many subclasses have no storage to ask for.
                signals.reraise_if_from_handler(error)


def _adopt(tensor: Any) -> None:
    storage = tensor.untyped_storage()
    # NumPy's memory and shared memory never pass through the allocator, and would never be freed.
    if storage.device.type == "cpu" and storage.resizable() and not storage.is_shared():
        _native.adopt(storage.data_ptr(), storage.nbytes())


def is_exhausted(error: BaseException | None) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error).lower() for words in EXHAUSTED)


def report_if_exhausted(error: BaseException | None) -> None:
    """Records the error once, although it passes every enclosing module on its way out."""
    global _reported
    if is_exhausted(error) and _reported != (id(error), str(error)):
        _reported = (id(error), str(error))
        message = str(error).encode(errors="replace").decode() or type(error).__name__
        _native.out_of_memory(message, _address_room())


def _address_room() -> int:
    """The bytes that `ulimit -v` still lets this process map, or -1 without such a limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return -1
    try:
        with open("/proc/self/statm") as sizes:
            return max(limit - int(sizes.read().split()[0]) * resource.getpagesize(), 0)
    except (OSError, MemoryError):
        return -1
