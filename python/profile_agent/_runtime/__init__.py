"""The agent's Python half. The library embeds it, and runs it as `_profile_agent`.

Every Python of a preloaded job runs this file, so it imports next to nothing and only waits for torch.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable, ContextManager

    from .agent import Agent

# The library runs this file as a plain module; these make it a package.
__package__ = __name__
__path__ = globals()["__spec__"].submodule_search_locations = []

# These run MindSpore behind torch's names.
LOOK_ALIKES = ("msadapter", "msadaptor", "mindtorch")

_native: Any = None
_agent: Agent | None = None
_refused = False
_waiting: dict[str, list[Callable[[], None]]] = {}
# Called after each step that the agent has counted. A rehearsal reads its counters there.
step_listeners: list[Callable[[], None]] = []


class _Embedded:
    """Imports from the library. It stands last, so that an installed `profile_agent` comes first."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if "profile_agent" not in name or _native.source(name) is None:
            return None
        from importlib.machinery import ModuleSpec

        loader: Any = cls
        return ModuleSpec(name, loader, is_package="." not in name)

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        name = module.__name__
        exec(compile(_native.source(name), f"<{name}>", "exec", dont_inherit=True), vars(module))


class _ImportWatcher:
    """Finds nothing itself, but runs callbacks once a module that others find has been imported."""

    asking: set[str] = set()  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting or name in cls.asking:
            return None
        # Other import hooks ask every finder too, this one included.
        cls.asking.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            cls.asking.discard(name)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and hasattr(loader, "__dict__") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name or sys.modules.get(name) is module:
                    for callback in _waiting.pop(name, ()):
                        _native.guarded(callback)()

            loader.exec_module = execute_and_tell
        return spec


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        _native.guarded(callback)()
    else:
        _waiting.setdefault(name, []).append(callback)


def boot(native: Any, asked: bool) -> None:
    """The library's first call. `asked` says whether the environment names an output folder."""
    global _native
    _native = sys.modules[native.__name__] = native
    # After a fault every native function returns None, which the job would then be the one to call.
    guard, guard_after = native.guarded, native.guarded_after
    native.guarded = lambda function: guard(function) or _do_nothing
    native.guarded_after = lambda function: guard_after(function) or _do_nothing
    sys.meta_path.insert(0, _ImportWatcher)
    sys.meta_path.append(_Embedded)
    if asked:
        for name in LOOK_ALIKES:
            when_imported(name, _refuse_look_alike)
        when_imported("torch", lambda: None if _agent else _start(None, None))


def _do_nothing(*arguments: object) -> None:
    pass


def attach(model: Any, settings: dict[str, Any]) -> None:
    detach()
    _native.forget_failure()
    when_imported("torch", lambda: _start(model, settings))


def detach() -> None:
    global _agent
    agent, _agent = _agent, None
    if agent is not None:
        _native.guarded(agent.close)()


def step() -> ContextManager[None] | None:
    return None if _agent is None else _agent.steps.explicit()


def _start(model: Any, settings: dict[str, Any] | None) -> None:
    global _agent
    extension = getattr(getattr(sys.modules["torch"], "_C", None), "__file__", None) or ""
    if _refused or not extension.endswith(".so") or "mindspore" in extension:
        _refuse_look_alike()
        return
    torch = sys.modules["torch"]
    given = list(model) if isinstance(model, (list, tuple)) else [] if model is None else [model]
    wrong = [type(each).__name__ for each in given if not isinstance(each, torch.nn.Module)]
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 1):
        _native.switch_off(f"PyTorch {torch.__version__} lacks hooks that came with 2.1")
    elif wrong:
        _native.switch_off(f"attach takes a torch.nn.Module or a list of them, not a {wrong[0]}")
    else:
        from .agent import Agent

        detach()
        _agent = Agent(given, settings)


def _refuse_look_alike() -> None:
    global _refused
    detach()
    if not _refused:
        _refused = True
        _native.switch_off(
            "this job's `torch` is a look-alike, such as MindSpore's MSAdapter, and not PyTorch"
        )
