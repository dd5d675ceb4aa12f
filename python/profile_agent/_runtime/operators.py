"""Records the operators of the step after a window, with the framework's own profiler."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
import warnings
from typing import Any, Callable

import torch

from . import _native, signals


class Operators:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._profiler: Any = None
        self._scratch = ""

    def start(self, device: torch.device) -> None:
        if torch._C._autograd._profiler_enabled():
            _native.warn("no operators are recorded, since the job's own profiler is running")
        else:
            self._attempt(lambda: self._start(device.type))

    def stop(self) -> None:
        if self._profiler is not None:
            self._attempt(self._stop)

    def _start(self, kind: str) -> None:
        self._scratch = tempfile.mkdtemp(prefix=".operators-", dir=self._folder)
        if kind == "npu":
            tools: Any = sys.modules["torch_npu"].profiler
            profiler = tools.profile(
                activities=[tools.ProfilerActivity.CPU, tools.ProfilerActivity.NPU],
                record_shapes=True,
                # Below this level, kernel_details.csv has no shapes.
                experimental_config=tools._ExperimentalConfig(profiler_level=tools.ProfilerLevel.Level1),
                on_trace_ready=tools.tensorboard_trace_handler(self._scratch),
            )
        else:
            path = os.path.join(self._scratch, "trace.json")
            profiler = torch.profiler.profile(
                record_shapes=True, on_trace_ready=lambda done: done.export_chrome_trace(path)
            )
        profiler.start()
        self._profiler = profiler

    def _stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        for place, _, names in os.walk(self._scratch):
            os.chmod(place, 0o750)
            for name in names:
                os.chmod(os.path.join(place, name), 0o640)
        os.rename(self._scratch, os.path.join(self._folder, os.path.basename(self._scratch)[1:]))

    def _attempt(self, work: Callable[[], None]) -> None:
        # The window's capture is whole by now, and `--stop` must still end the job.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                work()
        except Exception as error:
            shutil.rmtree(self._scratch, ignore_errors=True)
            signals.reraise_if_from_handler(error)
            _native.warn(f"no operators are recorded: {error}")
