"""Whose fault an uncaught exception is. Only the trainer's own would also happen on a device."""

from __future__ import annotations

import os
import re
import sys
import traceback
from typing import Iterator

from . import solo

OWN_FOLDER = os.path.dirname(__file__)
# What torch_npu says when CANN fails or lacks something, and what torch says when it has no GPU.
DEVICE_WORDS = re.compile(
    r"\bacl[a-zA-Z]{2}|\bHccl|Failed to find function|ERR\d{5}|NVIDIA|CUDA enabled|No CUDA"
)
# With no device, only the first is about the job. The host is not the one that it would run on.
EXHAUSTED = ("npu out of memory", "cuda out of memory", "can't allocate memory")
MAX_CHARACTERS = 2000


def describe(error: BaseException) -> dict[str, str | None]:
    words = "".join(traceback.format_exception_only(type(error), error)).strip()[:MAX_CHARACTERS]
    frames = traceback.extract_tb(error.__traceback__)
    if frames:
        words += f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}"
    missing = next((cause for cause in _causes(error) if isinstance(cause, ImportError)), None)
    fault = "trainer"
    if _is_out_of_memory(error):
        fault = "memory"
    elif missing is not None:
        fault = "rehearsal"
        words = f"{sys.executable} cannot import what the job needs: {missing}"
    elif any(frame.filename.endswith("cpp_extension.py") for frame in frames):
        fault = "rehearsal"
        words = (
            f"one of the job's extensions could not be built, which takes a C++ compiler and ninja: {words}"
        )
    elif any(isinstance(cause, (OSError, MemoryError)) for cause in _causes(error)):
        fault = "rehearsal"
        words = f"the job needs something that this machine lacks: {words}"
    elif "StandIn" in words or DEVICE_WORDS.search(str(error)) or (frames and _is_ours(frames[-1])):
        fault = "unknown"
    return {"fault": fault, "words": words, "missing_module": missing.name if missing else None}


def _is_out_of_memory(error: BaseException) -> bool:
    words = EXHAUSTED if solo.IS_SOLO else EXHAUSTED[:1]
    return isinstance(error, RuntimeError) and any(own in str(error).lower() for own in words)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(OWN_FOLDER)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
