"""Stand-ins for Python packages that come with CANN, or that would compile kernels for a real device."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Callable

from . import driver, play

TRITON_VARIABLE = "PROFILE_AGENT_REHEARSAL_TRITON"
# An Atlas A2's cores. Kernels' callers divide their work by these.
CORES = {"num_vectorcore": 48, "num_aicore": 24, "multiprocessor_count": 24, "max_shared_mem": 1}


class StandIn:
    """Anything in such a package. It can be called, indexed and used as a decorator or an annotation."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        decorates = len(arguments) == 1 and not named and isinstance(arguments[0], FunctionType)
        return arguments[0] if decorates else self

    def __getattr__(self, name: str) -> StandIn:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __getitem__(self, key: Any) -> StandIn:
        return self

    def __iter__(self) -> Any:
        # Without this, iteration would go on indexing for ever.
        return iter(())

    __or__ = __ror__ = __getitem__


class StandInModule(ModuleType):
    __path__: list[str] = []  # noqa: RUF012

    def __getattr__(self, name: str) -> Any:
        return getattr(StandIn(), name) if not name.startswith("__") else super().__getattribute__(name)


class _Finder:
    """Answers for each of `packages` and everything below it."""

    packages: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(
        cls, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        loader: Any = cls
        is_ours = name.partition(".")[0] in cls.packages
        return importlib.machinery.ModuleSpec(name, loader, is_package=True) if is_ours else None

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return StandInModule(spec.name)

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        pass


def _replace(package: str) -> Any:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _Finder.packages.add(package)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    return importlib.import_module(package)


def stand_in_for_cann() -> None:
    """Also where CANN is installed, since its `acl` would reach a real device."""
    acl = _replace("acl")
    acl.get_soc_name = driver.chip_name
    acl.rt = SimpleNamespace(get_mem_info=driver.memory_info)


def stand_in_for_graph_mode() -> None:
    """torch_npu has a lazy `torchair`, which needs CANN's graph engine as soon as it is touched."""
    _replace("torchair")


class _Kernel:
    """A Triton kernel that does nothing. The Python around it has allocated its outputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__name__ = function.__name__

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self._launch

    def _launch(self, *arguments: Any, **named: Any) -> None:
        play.note("Triton kernels did nothing, so memory that they take for themselves is not counted")
        driver.note_kernel(f"triton.{self.__name__}", [*arguments, *named.values()])


def stand_in_for_triton() -> None:
    """Only for a job that has or needs Triton, since MindSpeed's MoE takes another path where it is."""
    is_asked_for = os.environ.get(TRITON_VARIABLE) or any(
        word.startswith("--use-triton") for word in sys.argv
    )
    if not is_asked_for and "triton" not in sys.modules and importlib.util.find_spec("triton") is None:
        return
    triton = _replace("triton")
    triton.__version__ = "3.2.0"
    triton.jit = lambda function=None, **options: _Kernel(function) if function else _Kernel
    triton.autotune = triton.heuristics = lambda *arguments, **options: lambda kernel: kernel
    triton.cdiv = lambda size, block: (size + block - 1) // block
    triton.next_power_of_2 = lambda size: 1 << max(size - 1, 0).bit_length()
    runtime: Any = importlib.import_module("triton.runtime.driver")
    runtime.active = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(backend="npu"),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: CORES),
    )
