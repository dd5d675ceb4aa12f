"""Collectives and transfers during module steps. The agent only watches; it never takes part.

They are seen at the process group's methods, since Megatron binds `torch.distributed`'s functions by
name as it is imported.
"""

from __future__ import annotations

import functools
import json
import sys
import zlib
from typing import Any, Callable, Dict

import torch
from torch import nn

from . import _do_nothing, _native, calls, signals, tree
from .hooks import Hooks
from .patches import Patches
from .weak import WeakMap

Record = Dict[str, Any]

# Each method's kind, and the places of its outputs and inputs among the arguments.
METHODS = {
    **dict.fromkeys(["allreduce", "allreduce_coalesced"], ("all_reduce", 1, 1)),
    **dict.fromkeys(
        ["allgather", "_allgather_base", "all_gather_single", "allgather_coalesced"], ("all_gather", 1, 2)
    ),
    **dict.fromkeys(["allgather_into_tensor_coalesced", "all_gather_single_coalesced"], ("all_gather", 1, 2)),
    **dict.fromkeys(
        ["reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"], ("reduce_scatter", 1, 2)
    ),
    **dict.fromkeys(
        ["reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"], ("reduce_scatter", 1, 2)
    ),
    **dict.fromkeys(["alltoall", "alltoall_base", "all_to_all_single"], ("all_to_all", 1, 2)),
    "broadcast": ("broadcast", 1, 1),
    "reduce": ("reduce", 1, 1),
    "gather": ("gather", 1, 2),
    "scatter": ("scatter", 1, 2),
    "send": ("send", None, 1),
    "recv": ("recv", 1, None),
}
PARTS = {"self_attention": "attention", "self_attn": "attention", "mlp": "mlp"}


class Collectives:
    def __init__(self) -> None:
        self._patches = Patches()
        self._hooks: Hooks | None = None
        self._parts = _Parts()
        self._on_host = True
        self._records: list[Record] = []
        # Weak, since a work object keeps its tensors alive.
        self._outstanding: WeakMap[list[Record]] = WeakMap()
        self._batch: list[Record] | None = None
        self._members: WeakMap[list[int]] = WeakMap()

    def start(self, hooks: Hooks, on_host: bool) -> None:
        """Watches whenever `hooks` are on."""
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        self._hooks, self._on_host, self._parts = hooks, on_host, _Parts()
        group = distributed.ProcessGroup
        for name, signature in METHODS.items():
            self._patches.around(group, name, functools.partial(self._launching, *signature), self._launched)
        self._patches.around(group, "_start_coalescing", self._open_batch, _do_nothing)
        self._patches.around(group, "_end_coalescing", self._close_batch, self._launched)
        self._patches.around(
            torch._C._distributed_c10d.Work, "wait", lambda arguments: arguments[0], self._waited
        )
        hccl = getattr(sys.modules.get("torch_npu._C._distributed_c10d"), "ProcessGroupHCCL", None)
        if hccl is not None:
            self._patches.around(hccl, "batch_isend_irecv", self._launching_transfers, self._launched)

    def stop(self) -> None:
        self._patches.undo()
        self._hooks = None
        self._records = []

    def watch_parts(self, layers: Callable[[], list[nn.Module]]) -> None:
        if self._hooks is not None:
            self._parts.watch(self._hooks, layers())

    def write(self) -> None:
        """Writes the step's records in the order of their calls, which is the same on every rank."""
        records, self._records = self._records, []
        for record in records:
            _native.collective(calls.encode(record))
        self._outstanding.clear()
        self._parts.forget_graph()

    def _may_synchronize(self) -> bool:
        # Waiting for the device while an exchange is half issued could wait for ever.
        return bool(_native.synchronizes()) and self._batch is None and not self._outstanding.items()

    def _launching(self, kind: str, outputs: int | None, inputs: int | None, arguments: Any) -> list[Record]:
        if self._hooks is None or not self._hooks.are_inserted or arguments[0].size() < 2:
            return []
        sides = [arguments[place : place + 1] if place else () for place in (inputs, outputs)]
        members = self._members_of(arguments[0])
        is_transfer = kind in ("send", "recv")
        peer = arguments[2] if is_transfer and len(arguments) > 2 else None
        record = {
            **json.loads(_native.enclosing()),
            "kind": kind,
            "part": self._parts.current(),
            "group_size": arguments[0].size(),
            "group_stride": abs(members[1] - members[0]) if len(members) > 1 else None,
            "group": f"{zlib.crc32(repr(members).encode()):08x}",
            "peer": members[peer] if peer is not None and members else None,
            "input_shapes": calls.shapes(sides[0]),
            "output_shapes": calls.shapes(sides[1]),
            "bytes": max(sum(t.numel() * t.element_size() for t in calls.tensors(side)) for side in sides),
            "asynchronous": is_transfer or bool(getattr(arguments[-1], "asyncOp", False)),
            "start_ns": _native.now(self._may_synchronize()),
        }
        self._records.append(record)
        return [record]

    def _launching_transfers(self, arguments: Any) -> list[Record]:
        """torch_npu's `batch_isend_irecv` goes straight to the back end, unless it and CANN are new."""
        backend, operations, tensors, peers = arguments[:4]
        groups = torch.distributed.distributed_c10d._world.pg_map
        group = next((group for group in groups if _is_backend_of(group, backend)), None)
        if group is None:
            return []
        records = []
        for operation, tensor, peer in zip(operations, tensors, peers):
            kind = "send" if operation == "isend" else "recv"
            records += self._launching(*METHODS[kind], (group, tensor, peer))
        return records

    def _launched(self, records: list[Record] | None, work: Any, error: BaseException | None) -> None:
        if not records or error is not None:
            return
        if self._batch is not None:
            self._batch += records
        elif work is None:
            self._finish(records)
        else:
            self._outstanding[work] = records

    def _waited(self, work: Any, result: Any, error: BaseException | None) -> None:
        records = self._outstanding.pop(work)
        if records and error is None:
            self._finish(records)

    def _finish(self, records: list[Record]) -> None:
        # On an accelerator, `wait` only orders streams: without a synchronize the time is unknown.
        if self._on_host or self._may_synchronize():
            end_ns = _native.now(not self._on_host)
            for record in records:
                record["duration_ns"] = max(end_ns - record["start_ns"], 0)

    def _open_batch(self, arguments: Any) -> None:
        self._batch = []

    def _close_batch(self, arguments: Any) -> list[Record] | None:
        records, self._batch = self._batch, None
        return records

    def _members_of(self, group: Any) -> list[int]:
        members = self._members.get(group)
        if members is None:
            try:
                members = torch.distributed.get_process_group_ranks(group)
            except (KeyError, ValueError) as error:
                # A group that was built by hand is in no table.
                signals.reraise_if_from_handler(error)
                members = []
            self._members[group] = members
        return members


def _is_backend_of(group: Any, backend: Any) -> bool:
    return any(
        device.type == "npu" and group._get_backend(device) is backend for device in group._device_types
    )


class _Parts:
    """Says whether a layer's attention or its MLP is running, in forward and in backward."""

    def __init__(self) -> None:
        self._watched: WeakMap[bool] = WeakMap()
        self._running: tuple[str, int] | None = None
        # Autograd numbers its nodes as forward makes them.
        self._spans: list[tuple[str, range]] = []

    def watch(self, hooks: Hooks, layers: list[nn.Module]) -> None:
        for layer in (layer for layer in layers if layer not in self._watched):
            self._watched[layer] = True
            for name, child in tree.named_children(layer):
                if name in PARTS and hooks.can_hook(child):
                    hooks.before(child, _native.guarded(functools.partial(self._enter, PARTS[name])))
                    hooks.after(child, _native.guarded_after(self._leave))

    def current(self) -> str | None:
        if self._running is not None:
            return self._running[0]
        node: Any = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        return next((part for part, span in reversed(self._spans) if number in span), None)

    def forget_graph(self) -> None:
        self._spans = []

    def _enter(self, part: str, *arguments: Any) -> None:
        self._running = (part, torch._C._autograd._get_sequence_nr())

    def _leave(self, *arguments: Any) -> None:
        if self._running is not None:
            part, first = self._running
            self._spans.append((part, range(first, torch._C._autograd._get_sequence_nr())))
            self._running = None
