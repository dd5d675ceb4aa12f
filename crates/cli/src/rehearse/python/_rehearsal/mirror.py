"""Gives a solo rank's collectives results, as if every peer held what this rank holds.

On an NPU the null HCCL does that. Elsewhere torch's `fake` back end returns at once and leaves the buffers as
they were, and real kernels would go on to compute with whatever lay there.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import weakref
from typing import Any, Callable

from . import play

# A message of up to so many `int64` is the shape of what a pipeline stage sends next.
SHAPE_LENGTH = 8
# Megatron's first rank broadcasts whether to train, to validate and to test.
ROOT_FLAGS = (1, 0, 0)

_shapes: dict[int, list[int]] = {}
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def answer_collectives() -> None:
    distributed = sys.modules["torch"].distributed
    if not distributed.is_available():
        return
    group = distributed.ProcessGroup
    for names, answer in ANSWERS:
        for name in names:
            if name in vars(group):
                setattr(group, name, _answering(getattr(group, name), answer))
    if "_start_coalescing" in vars(group):
        group._start_coalescing = _unless_absent(group._start_coalescing, lambda group: None)
        group._end_coalescing = _unless_absent(group._end_coalescing, lambda group: _finished([]))
    for module in (distributed, distributed.distributed_c10d):
        module.broadcast_object_list = _keep_own_objects
    parallel = sys.modules["torch"].nn.parallel.DistributedDataParallel
    parallel.forward = _reducing_in_python(parallel.forward)


def _keep_own_objects(*unused: Any, **unused_named: Any) -> None:
    """The root would send their size first, and this rank would allocate whatever its buffer held."""


def _reducing_in_python(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`DistributedDataParallel` reduces from C++, where nothing answers it and the agent does not see it."""

    @functools.wraps(forward)
    def hook_and_forward(model: Any, *arguments: Any, **named: Any) -> Any:
        if model not in _hooked:
            _hooked.add(model)
            hooks = importlib.import_module("torch.distributed.algorithms.ddp_comm_hooks.default_hooks")
            # It refuses where the job has registered a hook of its own.
            with contextlib.suppress(RuntimeError):
                model.register_comm_hook(model.process_group, hooks.allreduce_hook)
        return forward(model, *arguments, **named)

    return hook_and_forward


def _finished(results: list[Any]) -> Any:
    """The `fake` back end's own work has no results for those who ask its future."""
    torch = sys.modules["torch"]
    future = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)


def _answering(call: Callable[..., Any], answer: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(call)
    def call_and_answer(group: Any, *arguments: Any, **named: Any) -> Any:
        work = call(group, *arguments, **named)
        tensors = _flat(arguments[0]) if arguments else []
        if not tensors or tensors[0].device.type == "npu":
            return work
        with sys.modules["torch"].no_grad():
            answer(group, *arguments)
        return None if work is None else _finished(tensors)

    return call_and_answer


def _unless_absent(call: Callable[..., Any], instead: Callable[[Any], Any]) -> Callable[..., Any]:
    """Older releases of the `fake` back end cannot batch their calls."""

    @functools.wraps(call)
    def call_on_npu(group: Any, device: Any) -> Any:
        return call(group, device) if str(device).startswith("npu") else instead(group)

    return call_on_npu


def _flat(value: Any) -> list[Any]:
    return (
        [tensor for item in value for tensor in _flat(item)] if isinstance(value, (list, tuple)) else [value]
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _sums(options: tuple[Any, ...]) -> bool:
    operation = getattr(options[0], "reduceOp", options[0]) if options else None
    return operation is None or bool(operation == sys.modules["torch"].distributed.ReduceOp.SUM)


def _fill(output: Any, source: Any) -> None:
    """Repeats `source` until `output` is full."""
    if not output.is_contiguous():
        output.copy_(source.reshape(output.shape))
        return
    output, source = output.view(-1), source.reshape(-1)
    if not source.numel():
        output.zero_()
        return
    for start in range(0, output.numel(), source.numel()):
        part = output[start : start + source.numel()]
        # A distributed optimizer gathers into the very buffer that holds its own part.
        if part.data_ptr() != source.data_ptr():
            part.copy_(source[: part.numel()])


def _all_reduce(group: Any, tensors: Any, *options: Any) -> None:
    for tensor in _flat(tensors):
        if _sums(options) and tensor.dtype != sys.modules["torch"].bool:
            tensor.mul_(group.size())


def _all_gather(group: Any, outputs: Any, inputs: Any, *unused: Any) -> None:
    sources = _as_list(inputs)
    for output, source in zip([outputs] if len(sources) == 1 else outputs, sources):
        for part in _flat(output):
            _fill(part, source)
        if _flat(output)[0].device.type == "cpu":
            _hold_a_copy_as_gloo_does(_flat(output))


def _reduce_scatter(group: Any, outputs: Any, inputs: Any, *options: Any) -> None:
    results = _as_list(outputs)
    for output, whole in zip(results, [inputs] if len(results) == 1 else inputs):
        parts = _flat(whole)
        own = parts[0].reshape(group.size(), -1)[group.rank()] if len(parts) == 1 else parts[group.rank()]
        _fill(output, own)
        _all_reduce(group, output, *options)
        if output.device.type == "cpu":
            _hold_a_copy_as_gloo_does(parts)


def _hold_a_copy_as_gloo_does(tensors: list[Any]) -> None:
    """gloo works on a copy of the whole buffer, which counts in a real rank's peak."""
    tensors[0].new_empty(sum(tensor.numel() for tensor in tensors))


def _all_to_all_single(group: Any, output: Any, source: Any, taken: Any, given: Any, *unused: Any) -> None:
    """Each peer sends what this rank sends itself. On the way back, the sizes are those that went out."""
    own = (source.split(list(given)) if given else source.chunk(group.size()))[group.rank()]
    _fill(output, own if own.numel() * group.size() == output.numel() else source)


def _all_to_all(group: Any, outputs: Any, inputs: Any, *unused: Any) -> None:
    for output in outputs:
        _fill(output, inputs[group.rank()])


def _broadcast(group: Any, tensors: Any, *options: Any) -> None:
    root = getattr(options[0], "rootRank", options[0]) if options else 0
    for tensor in _flat(tensors) if root != group.rank() else []:
        if _is_shape(tensor) and tensor.numel() == len(ROOT_FLAGS) and not tensor.any():
            tensor.copy_(tensor.new_tensor(ROOT_FLAGS))
        elif not tensor.is_floating_point():
            play.tell_once("has_awaited_integers")


def _is_shape(tensor: Any) -> bool:
    is_short_list = tensor.dim() == 1 and tensor.numel() <= SHAPE_LENGTH
    return bool(is_short_list and tensor.dtype == sys.modules["torch"].int64)


def _mail(length: int) -> str:
    return os.path.join(play.samples_folder(), f"shape-{length}.json")


def _send(group: Any, tensors: Any, *unused: Any) -> None:
    for tensor in _flat(tensors):
        if _is_shape(tensor) and tensor.numel() not in _shapes:
            _shapes[tensor.numel()] = tensor.tolist()
            if not os.path.exists(_mail(tensor.numel())):
                with open(play.path("shape.part"), "w", encoding="utf-8") as file:
                    json.dump(tensor.tolist(), file)
                os.replace(play.path("shape.part"), _mail(tensor.numel()))


def _receive(group: Any, tensors: Any, *unused: Any) -> None:
    for tensor in _flat(tensors):
        if tensor.is_floating_point():
            # Zeroes would send every token to the same experts, and let a GPU run faster than on data.
            tensor.detach().normal_()
        elif _is_shape(tensor) and tensor.numel() in _shapes:
            tensor.copy_(tensor.new_tensor(_shapes[tensor.numel()]))
        elif _is_shape(tensor) and os.path.exists(_mail(tensor.numel())):
            with open(_mail(tensor.numel()), encoding="utf-8") as file:
                tensor.copy_(tensor.new_tensor(json.load(file)))
        else:
            tensor.zero_()
            play.tell_once("has_awaited_integers")


# The methods of `ProcessGroup`, under the names that PyTorch's releases have for them.
ANSWERS: list[tuple[tuple[str, ...], Callable[..., None]]] = [
    (("allreduce", "allreduce_coalesced"), _all_reduce),
    (("allgather", "_allgather_base", "all_gather_single", "gather"), _all_gather),
    (("allgather_into_tensor_coalesced", "all_gather_single_coalesced"), _all_gather),
    (("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"), _reduce_scatter),
    (("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"), _reduce_scatter),
    (("alltoall_base", "all_to_all_single"), _all_to_all_single),
    (("alltoall",), _all_to_all),
    (("broadcast",), _broadcast),
    (("send",), _send),
    (("recv",), _receive),
]
