"""The rare parts of a measured call, which the native hooks hand back to Python."""

from __future__ import annotations

import itertools
import json
import sys
import types
from typing import Any, Callable, Iterable, Iterator

import torch

from . import _native, memory, signals, tree

MAX_TENSORS = 16

# Called with a module's id, its arguments and its output, at its first measured call.
on_first_call: Callable[[int, Any, Any], None] | None = None


def bind(is_unmeasured: Callable[[], bool]) -> None:
    """Gives the native hooks the parts of PyTorch that `src/python/torch.rs` names."""
    parts = types.SimpleNamespace(
        Tensor=torch.Tensor,
        graph_task_id=torch._C._current_graph_task_id,
        is_grad_enabled=torch.is_grad_enabled,
        queue_callback=torch.autograd.Variable._execution_engine.queue_callback,
        set_eval_frame=torch._C._dynamo.eval_frame.set_eval_frame,
        hook_carrier=torch.empty(0, device="cpu"),
        returned_none=_returned_none,
        describe_call=_describe_call,
        is_jit_tracing=torch._C._is_tracing,
        count_dispatch_modes=torch._C._len_torch_dispatch_stack,
        is_transforming=torch._C._are_functorch_transforms_active,
        is_unmeasured=is_unmeasured,
    )
    _native.bind(parts)


def encode(value: object) -> str:
    """JSON that Rust can read, even of text that is not valid Unicode."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()


def tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    # By type, since `isinstance` would wake lazy objects and dead proxies.
    if issubclass(type(value), torch.Tensor):
        yield value
    elif depth < 4:
        for item in itertools.islice(_contents(value), 64):
            yield from tensors(item, depth + 1)


def _contents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list):
        return list.__iter__(value)
    if issubclass(kind, tuple):
        return tuple.__iter__(value)
    if any("__dataclass_fields__" in vars(base) for base in kind.__mro__):
        return dict.values(tree.attribute(value, "__dict__") or {})
    return ()


def shapes(value: Any) -> list[dict[str, Any]]:
    described = filter(None, map(_shape, tensors(value)))
    return list(itertools.islice(described, MAX_TENSORS))


def _shape(tensor: torch.Tensor) -> dict[str, Any] | None:
    try:
        if tensor.is_nested:
            return None
        return {"shape": [int(size) for size in tensor.shape], "dtype": str(tensor.dtype).rpartition(".")[2]}
    except Exception as error:
        # A subclass need not answer.
        signals.reraise_if_from_handler(error)
        return None


def _describe_call(module: int, arguments: tuple[Any, ...]) -> None:
    if on_first_call is not None:
        on_first_call(module, arguments[1:-1], arguments[-1])


def _returned_none() -> bool:
    """Whether the forward that gave no output raised. PyTorch then calls hooks from its handler."""
    _, error, traceback = sys.exc_info()
    caller: types.FrameType | None = sys._getframe(1)
    while caller is not None and caller.f_globals.get("__package__") == __package__:
        caller = caller.f_back
    # Otherwise the job itself is handling some exception, further up.
    if error is None or traceback is None or traceback.tb_frame is not caller:
        return False
    memory.report_if_exhausted(error)
    return True
