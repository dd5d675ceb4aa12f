"""The rare parts of a measured call, which the native hooks hand back to Python."""

from __future__ import annotations

import dataclasses
import itertools
import json
import sys
import types
from typing import Any, Callable, Iterator

import torch

from . import _native, memory

MAX_TENSORS = 16

# Called with a module's id, its arguments and its output, at its first measured call.
on_first_call: Callable[[int, Any, Any], None] | None = None


def bind() -> None:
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
    )
    _native.bind(parts)


def encode(value: object) -> str:
    """JSON that Rust can read, even of text that is not valid Unicode."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()


def tensors(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < 4:
        if dataclasses.is_dataclass(value) and not isinstance(value, dict):
            value = getattr(value, "__dict__", None)
        items = (
            dict.values(value)
            if isinstance(value, dict)
            else value
            if isinstance(value, (list, tuple))
            else ()
        )
        for item in itertools.islice(items, 64):
            yield from tensors(item, depth + 1)


def shapes(value: Any) -> list[dict[str, Any]]:
    regular = (tensor for tensor in tensors(value) if not tensor.is_nested)
    return [
        {"shape": [int(size) for size in tensor.shape], "dtype": str(tensor.dtype).rpartition(".")[2]}
        for tensor in itertools.islice(regular, MAX_TENSORS)
    ]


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
