"""Lets process groups form with no other rank. The real `ProcessGroupHCCL` stays, on the null HCCL."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable, Iterator

from . import play

# What a rank reads when it waits for a communicator's root: `HcclRootInfo` has this size.
ROOT_INFO_BYTES = 4108

# Called as the job starts its first process group, when its modules are imported and patched.
on_meeting: list[Callable[[], None]] = []
# The C++ side holds only a part of a store that is written in Python.
_stores: list[Any] = []


def meet_nobody() -> None:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None:
        return
    c10d.rendezvous = _rendezvous
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_without_gloo(
        size: int, rank: int, ranks: Any, backend: Any, *rest: Any, **named: Any
    ) -> Any:
        # gloo would open sockets and wait for its peers. torch's `fake` returns at once.
        if "gloo" in str(backend) or str(backend) == "undefined":
            __import__("torch.testing._internal.distributed.fake_pg")
            stated = "cpu:gloo,npu:hccl" if str(backend) == "undefined" else str(backend)
            backend = c10d.Backend(stated.replace("gloo", "fake"))
        return make_group(size, rank, ranks, backend, *rest, **named)

    c10d._new_process_group_helper = make_group_without_gloo


def _rendezvous(
    url: str, rank: int = -1, world_size: int = -1, **unused: Any
) -> Iterator[tuple[Any, int, int]]:
    while on_meeting:
        on_meeting.pop()()
    play.tell(imported=True)
    rank = rank if rank >= 0 else int(os.environ["RANK"])
    world_size = world_size if world_size > 0 else int(os.environ["WORLD_SIZE"])
    _stores.append(_lone_store(world_size))
    yield _stores[-1], rank, world_size


def _lone_store(world_size: int) -> Any:
    base: Any = sys.modules["torch"].distributed.Store

    class LoneStore(base):  # type: ignore[misc]
        """A store in which every other rank has always arrived already."""

        def __init__(self) -> None:
            super().__init__()
            self._values: dict[str, bytes] = {}

        def set(self, key: str, value: bytes | str) -> None:
            self._values[key] = value.encode() if isinstance(value, str) else value

        def get(self, key: str) -> bytes:
            return self._values.get(key, bytes(ROOT_INFO_BYTES))

        def add(self, key: str, amount: int) -> int:
            return world_size

        def check(self, keys: list[str]) -> bool:
            # torch_npu asks this for keys by which other ranks report errors.
            return False

        def wait(self, *unused: Any) -> None:
            pass

        def delete_key(self, key: str) -> bool:
            return self._values.pop(key, None) is not None

        def clone(self) -> LoneStore:
            return self

    return LoneStore()
