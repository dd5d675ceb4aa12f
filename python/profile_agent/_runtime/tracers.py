"""Keeps the agent out of whatever traces, compiles or transforms a model."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
from types import CodeType
from typing import Any, Callable, Protocol

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import _do_nothing, _native, calls, tree, when_imported
from .hooks import Hooks, is_ours
from .patches import Patches, wrapper_code
from .weak import WeakMap

# These read a module's hooks, or call it from a module of their own. Each PyTorch has only some of them.
ENTRY_POINTS = {
    "torch._dynamo.convert_frame": ["_compile", "fullgraph_capture"],
    "torch._export": ["export", "capture_pre_autograd_graph"],
    "torch.export._trace": ["_export", "_export_for_training"],
    "torch.jit": ["_get_trace_graph"],
    "torch.jit._recursive": ["create_script_module"],
    "torch.cuda": ["make_graphed_callables"],
    "torch_npu.npu": ["make_graphed_callables"],
}
# Other dispatch modes, such as selective checkpointing's, run real work.
TRACING_MODES = ("FakeTensorMode", "ProxyTorchDispatchMode", "FunctionalTensorMode")
GLOBAL_TABLES = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)

# Finding that a model has no parameters takes a walk through all of it, which is too slow for each call.
_without_parameters: WeakMap[bool] = WeakMap()


def is_tracing() -> bool:
    """Whether a call on this thread only records operators or works out shapes."""
    if torch._C._is_tracing() or _is_fx_tracing():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    classes = (base for mode in _get_current_dispatch_mode_stack() for base in type(mode).__mro__)
    return any(base.__name__ in TRACING_MODES for base in classes)


def is_transforming() -> bool:
    """Under `torch.func` the work is real, but shapes and autograd nodes are not the tensors' own."""
    return torch._C._are_functorch_transforms_active()


def has_no_data(tensor: Any) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor) or bool(tree.attribute(tensor, "is_meta"))


def is_dry_call(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Whether a module's call computes nothing: it is traced, or its tensors are fake or meta."""
    if is_tracing() or any(map(has_no_data, calls.tensors(args))):
        return True
    # `torch._dynamo.export` calls the model through the same wrapper as `torch.compile`.
    if getattr(vars(module).get("dynamo_ctx"), "export", False):
        return True
    if module in _without_parameters:
        return False
    # One real parameter is enough, since offloading keeps the others on `meta` until they are needed.
    has_parameters = False
    for parameter in tree.parameters(module):
        if not has_no_data(parameter):
            return False
        has_parameters = True
    if not has_parameters:
        _without_parameters[module] = True
    return has_parameters


def _is_fx_tracing() -> bool:
    # The public function logs a warning in newer versions, which keep the flag for each thread.
    fx = vars(torch.fx._symbolic_trace)
    return bool(fx["_get_is_fx_tracing"]() if "_get_is_fx_tracing" in fx else fx.get("_is_fx_tracing_flag"))


class Listener(Protocol):
    def global_hooks(self) -> list[Hooks]:
        """Those in torch's global tables, which compiled code checks at each call."""

    def on_trace(self, optimizer: Any) -> None:
        """A tracer begins. If it is about to compile an optimizer's step, this is the optimizer."""

    def before_compiled_call(self) -> None: ...

    def after_compiled_call(self) -> None: ...


class Tracers:
    """Takes hooks away while a tracer reads the model, so that it builds what it would have.

    There is one for the life of the process.
    """

    def __init__(self) -> None:
        # Whether a model may have trained without a hook seeing it.
        self.have_run = False
        self.listener: Listener | None = None
        self._patches = Patches()
        self._enter_compiled = _native.guarded(self._hide_global_hooks)

    def watch(self) -> None:
        for name in ENTRY_POINTS:
            when_imported(name, functools.partial(self._wrap_entry_points, name))
        has_contexts = "torch._dynamo" in sys.modules
        when_imported("torch._dynamo", lambda: self._watch_dynamo(has_contexts))
        autograd = getattr(torch._C._dynamo, "compiled_autograd", None)
        if autograd is not None:
            self._patches.around(autograd, "set_autograd_compiler", _follow_compiled_autograd, _do_nothing)

    def _wrap_entry_points(self, module: str) -> None:
        for name in ENTRY_POINTS[module]:
            self._patches.around(sys.modules[module], name, self._hide, lambda *_: Hooks.hide_all(False))

    def _hide(self, arguments: tuple[Any, ...]) -> None:
        Hooks.hide_all(True)
        self.have_run = True
        if self.listener is not None:
            self.listener.on_trace(_optimizer_being_compiled(arguments))

    def _watch_dynamo(self, has_contexts: bool) -> None:
        # Where it has not been traced through, a wrapper runs as it is.
        torch._dynamo.eval_frame.skip_code(wrapper_code())
        context = torch._dynamo.eval_frame.OptimizeContext
        self._patches.around(context, "__init__", lambda arguments: arguments[0], self._join_context)
        if has_contexts:
            for value in gc.get_objects():
                if type(value) is context:
                    self._join_context(value)
        # `torch.compile` warns of global hooks, and a job may have made warnings errors.
        tables = vars(nn.modules.module)
        has_any = tables.get("_has_any_global_hook")
        if has_any is not None:
            tables["_has_any_global_hook"] = lambda: has_any() and _job_has_global_hook()

    def _join_context(self, context: Any, *outcome: object) -> None:
        """Has the global hooks taken away around each call of the code that this context compiles."""
        enter = functools.partial(_call_for_clean_up, self._enter_compiled)
        if hasattr(context, "enter_exit_hooks"):
            context.enter_exit_hooks.append(enter)
        elif hasattr(context, "extra_ctx_ctor"):
            # PyTorch 2.1 has room for one context manager instead.
            context.extra_ctx_ctor = functools.partial(_both, enter, context.extra_ctx_ctor)

    def _hide_global_hooks(self) -> Callable[[], None] | None:
        listener = self.listener
        if listener is None:
            return None
        listener.before_compiled_call()
        hidden = listener.global_hooks()
        for hooks in hidden:
            hooks.hide(True)

        def restore() -> None:
            for hooks in hidden:
                hooks.hide(False)
            listener.after_compiled_call()

        guarded: Callable[[], None] = _native.guarded(restore)
        return guarded


def _optimizer_being_compiled(arguments: tuple[Any, ...]) -> Any:
    """`_compile` gets a frame's code, globals and locals. An optimizer's step is a frame of its own."""
    if len(arguments) < 3 or not isinstance(arguments[0], CodeType):
        return None
    if "_global_optimizer_pre_hooks" not in arguments[0].co_names:
        return None
    return next(iter(arguments[2].get("args", ())), None)


def _call_for_clean_up(enter: Callable[[], Callable[[], None] | None]) -> Callable[[], None]:
    # The context calls what it gets back, so that must not be `None`.
    return enter() or _do_nothing


def _both(enter: Callable[[], Callable[[], None]], make_theirs: Callable[[], Any]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.callback(enter())
    stack.enter_context(make_theirs())
    return stack


def _follow_compiled_autograd(arguments: tuple[Any, ...]) -> None:
    _native.hook_backward(not arguments or arguments[0] is None)


def _job_has_global_hook() -> bool:
    return any(not is_ours(key) for name in GLOBAL_TABLES for key in getattr(nn.modules.module, name))
