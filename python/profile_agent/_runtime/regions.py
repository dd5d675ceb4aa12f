"""Sees recompute that calls no measured module. `src/python/regions.rs` says how."""

from __future__ import annotations

from typing import Any

import torch

from . import _do_nothing, _native
from .hooks import Hooks
from .patches import Patches


def watch(patches: Patches, hooks: Hooks) -> None:
    """Watches whenever `hooks` are in place."""
    # The contexts that opened a scope. Backward may run on several threads, so these need not nest.
    opening: set[int] = set()

    def on_enter(arguments: tuple[Any, ...]) -> None:
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and hooks.are_inserted and _native.region_begin():
            opening.add(id(arguments[0]))

    def on_exit(arguments: tuple[Any, ...]) -> None:
        if id(arguments[0]) in opening:
            opening.discard(id(arguments[0]))
            _native.region_end()

    patches.around(torch.enable_grad, "__enter__", on_enter, _do_nothing)
    patches.around(torch.enable_grad, "__exit__", on_exit, _do_nothing)
