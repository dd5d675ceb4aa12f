"""Lets process groups form with no other rank. The real `ProcessGroupHCCL` stays, on the null HCCL."""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, Callable, Iterator

from . import play, solo

# What a rank reads when it waits for a communicator's root: `HcclRootInfo` has this size.
ROOT_INFO_BYTES = 4108
# Only the real back end can take these.
REAL_OPTIONS = ("backend_options", "pg_options", "device_id")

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
    def make_group_without_peers(
        size: int, rank: int, ranks: Any, backend: Any, *rest: Any, **named: Any
    ) -> Any:
        # These would open sockets and wait for their peers. torch's `fake` returns at once.
        stated = str(backend)
        if stated == "undefined":
            stated = "cpu:gloo,npu:hccl" if "torch_npu" in sys.modules else "gloo"
        absent = re.sub("gloo|nccl" if solo.IS_SOLO else "gloo", "fake", stated)
        if absent != stated:
            __import__("torch.testing._internal.distributed.fake_pg")
            backend = c10d.Backend(absent)
            if "hccl" not in absent:
                named.update({name: None for name in REAL_OPTIONS if name in named})
        return make_group(size, rank, ranks, backend, *rest, **named)

    c10d._new_process_group_helper = make_group_without_peers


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
