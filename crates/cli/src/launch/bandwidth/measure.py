#!/usr/bin/env python3
"""One rank of `profile-agent bandwidth`: times transfers and collectives through torch.distributed.

usage: measure.py RESULT MAX_BYTES BACKEND CROWDING_SECONDS
   or: measure.py --count, for the ranks that this node has room for.
"""

from __future__ import annotations

import datetime
import functools
import importlib
import importlib.util
import itertools
import json
import math
import os
import socket
import statistics
import sys
import time
import zlib
from typing import Any, Callable

import torch
import torch.distributed as dist

Call = Callable[[], object]

MIB = 1 << 20
DEFAULT_MAX_BYTES = {"cpu": 64 * MIB, "npu": 1024 * MIB, "cuda": 1024 * MIB}
BACKENDS = {"cpu": "gloo", "npu": "hccl", "cuda": "nccl"}
SIZES = [1 << power for power in (10, 12, 14, 16, 18, *range(20, 35))]
ROUNDS = 8
ROUND_SECONDS = 0.03
MAX_CALLS = 100
# The tokens and the width of a block of compute, which then takes a millisecond or two; and how many blocks
# have weights of their own. A model's weights do not stay in the cache, so neither may these.
BLOCK_SIZES = {"cpu": (128, 512, 48), "npu": (4096, 4096, 8), "cuda": (4096, 4096, 8)}
# The blocks between two collectives.
STRETCHES = (1, 4, 16, 64, 256)
OVERLAPPED_STRETCH = 4
# The blocks that each kind of loop runs in a round.
LOOP_BLOCKS = STRETCHES[-1]
# The collectives that a loop runs at most, so that short stretches do not use up the time.
LOOP_MEETINGS = 48
TIMEOUT = datetime.timedelta(minutes=5)


def find_accelerator() -> str:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    usable = (
        kind for kind in ("npu", "cuda") if hasattr(torch, kind) and getattr(torch, kind).is_available()
    )
    return next(usable, "cpu")


def variable(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


class Rank:
    def __init__(self, backend: str) -> None:
        rank = variable("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
        size = variable("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")
        if rank is None or size is None or size < 2:
            sys.exit("profile-agent: the launcher must start two or more ranks")
        if "MASTER_ADDR" not in os.environ:
            sys.exit("profile-agent: set MASTER_ADDR to the first node's address")
        os.environ.setdefault("MASTER_PORT", "29500")
        self.rank, self.size = rank, size
        self.kind = "cpu" if backend == "gloo" else find_accelerator()
        self.backend = BACKENDS[self.kind]
        if backend not in ("auto", self.backend):
            sys.exit(f"profile-agent: there is no device for {backend} on {socket.gethostname()}")
        self.device_name = "cpu"
        if self.kind != "cpu":
            index = variable("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK") or 0
            # A scheduler may show each rank its own device only.
            index = index if self.runtime.device_count() > 1 else 0
            self.runtime.set_device(index)
            self.device_name = self.runtime.get_device_name(index)
        dist.init_process_group(self.backend, rank=rank, world_size=size, timeout=TIMEOUT)

    @property
    def runtime(self) -> Any:
        return getattr(torch, self.kind)

    def synchronize(self) -> None:
        if self.kind != "cpu":
            self.runtime.synchronize()

    def announce(self, part: str) -> None:
        if self.rank == 0:
            print(f"profile-agent: {part}", file=sys.stderr, flush=True)

    def seconds(self, call: Call, calls: int) -> float:
        """This rank's own time for a call."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        self.synchronize()
        return (time.perf_counter() - start) / calls

    def slowest(self, seconds: float) -> float:
        """The largest value over all ranks. It also lines them up."""
        value = torch.tensor([seconds], dtype=torch.float32, device=self.kind)
        dist.all_reduce(value, op=dist.ReduceOp.MAX)
        return float(value.item())

    def nodes(self) -> list[list[int]]:
        """The ranks of each node. The launcher's numbering counts before the host's name."""
        node = variable("GROUP_RANK", "SLURM_NODEID")
        labels = torch.zeros(self.size, dtype=torch.int32, device=self.kind)
        labels[self.rank] = zlib.crc32(socket.gethostname().encode()) >> 1 if node is None else node
        dist.all_reduce(labels)
        nodes: dict[int, list[int]] = {}
        for rank, label in enumerate(labels.tolist()):
            nodes.setdefault(label, []).append(rank)
        return list(nodes.values())


class Curves:
    """The time of each operation at each size. All groups work at once, as they do in training."""

    def __init__(self, rank: Rank, most: int) -> None:
        self.rank, self.most = rank, most
        # Zeros stay finite however often they are summed.
        self.buffers = [torch.zeros(most // 4, dtype=torch.float32, device=rank.kind) for _ in range(2)]

    def operation(self, kind: str, size: int, members: list[int], group: Any) -> Call:
        """One call on a buffer of `size` bytes."""
        whole, received = (buffer[: size // 4] for buffer in self.buffers)
        part = received[: whole.numel() // len(members)]
        if kind == "all_reduce":
            return lambda: dist.all_reduce(whole, group=group)
        if kind == "all_gather":
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return lambda: gather(whole, part, group=group)
        if kind == "reduce_scatter":
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return lambda: scatter(part, whole, group=group)
        if kind == "all_to_all":
            return lambda: dist.all_to_all_single(received, whole, group=group)
        first, second = members
        if self.rank.rank == first:
            return lambda: (dist.send(whole, second, group), dist.recv(whole, second, group))
        return lambda: (dist.recv(whole, first, group), dist.send(whole, first, group))

    def calls_a_round(self, call: Call) -> int:
        # The first call sets up connections and buffers.
        self.rank.slowest(self.rank.seconds(call, 1))
        seconds = self.rank.slowest(self.rank.seconds(call, 1))
        return min(MAX_CALLS, math.ceil(ROUND_SECONDS / max(seconds, 1e-9)))

    def one_round(self, loops: list[tuple[Call, int]]) -> list[float]:
        return [self.rank.slowest(self.rank.seconds(call, calls)) for call, calls in loops]

    def usual_seconds(self, calls: list[Call]) -> list[float]:
        """The calls take turns, so that a passing disturbance touches only one round of each."""
        loops = [(call, self.calls_a_round(call)) for call in calls]
        rounds = [self.one_round(loops) for _ in range(ROUNDS)]
        # A step adds up its delays, which a median would leave out. But a single stall must not bend a curve.
        return [statistics.fmean(sorted(seconds)[1:-1]) for seconds in zip(*rounds)]

    def measure(self, kinds: list[str], groups: list[list[int]], per_node: int) -> list[dict[str, Any]]:
        """A rank in none of the groups only waits."""
        handles = [(members, dist.new_group(members, timeout=TIMEOUT)) for members in groups]
        own = next((handle for handle in handles if self.rank.rank in handle[0]), None)
        ranks = len(groups[0])
        self.rank.announce(f"{', '.join(kinds)} over {ranks} ranks, {per_node} a node")

        cases = list(itertools.product(kinds, sizes(self.most, ranks)))
        calls = [self.operation(kind, size, *own) if own else lambda: None for kind, size in cases]
        points: dict[str, list[dict[str, float]]] = {kind: [] for kind in kinds}
        for (kind, size), seconds in zip(cases, self.usual_seconds(calls)):
            points[kind].append({"bytes": size, "seconds": seconds / 2 if kind == "p2p" else seconds})
        # Each group holds buffers on the device.
        if own:
            dist.destroy_process_group(own[1])
        form = {"ranks": ranks, "ranks_per_node": per_node}
        return [{"operation": kind, **form, "points": points[kind]} for kind in kinds]


class Crowding:
    """How much ranks slow and wait for each other, which a collective timed alone does not show."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        tokens, width, count = BLOCK_SIZES[rank.kind]
        dtype = torch.float32 if rank.kind == "cpu" else torch.bfloat16
        self.hidden = torch.ones(tokens, width, dtype=dtype, device=rank.kind)
        self.weights = [
            torch.full((width, width), 1 / width, dtype=dtype, device=rank.kind) for _ in range(count)
        ]
        self.gradients = [torch.zeros_like(weights) for weights in self.weights]
        self.message = torch.zeros(tokens, width, device=rank.kind)
        self.turn = 0

    def compute(self, blocks: int) -> None:
        for _ in range(blocks):
            self.turn = (self.turn + 1) % len(self.weights)
            output = torch.nn.functional.gelu(self.hidden @ self.weights[self.turn]).add_(self.hidden)
            self.gradients[self.turn].add_(self.hidden.t() @ output)

    def mean(self, value: float) -> float:
        total = torch.tensor([value], dtype=torch.float32, device=self.rank.kind)
        dist.all_reduce(total)
        return float(total.item()) / self.rank.size

    def meet_after(self, blocks: int) -> None:
        self.compute(blocks)
        dist.all_reduce(self.message)

    def meet_during(self, blocks: int) -> None:
        work = dist.all_reduce(self.message, async_op=True)
        self.compute(blocks)
        work.wait()

    def undisturbed(self, is_working: bool) -> float:
        """A block's time on the ranks that work, and 0 on the others.

        A processor that has just waited computes more slowly for a while. A solo run never waits, so this is
        timed only after a run-up. The loops with collectives then show all that waiting costs.
        """
        if not is_working:
            return 0.0
        self.compute(LOOP_BLOCKS)
        return self.rank.seconds(lambda: self.compute(1), LOOP_BLOCKS)

    def meeting(self, meet: Callable[[int], None], stretch: int) -> float:
        calls = min(LOOP_MEETINGS, LOOP_BLOCKS // max(stretch, 1))
        return self.mean(self.rank.seconds(functools.partial(meet, stretch), calls))

    def one_round(self, turn: int) -> dict[str, float]:
        loops = {
            "alone": self.rank.slowest(self.undisturbed(self.rank.rank == turn % self.rank.size)),
            "together": self.mean(self.undisturbed(True)),
            "message": self.meeting(self.meet_after, 0),
            "beside": self.meeting(self.meet_during, OVERLAPPED_STRETCH),
        }
        for stretch in STRETCHES:
            loops[f"after {stretch}"] = self.meeting(self.meet_after, stretch)
        return loops

    def measure(self, seconds: float) -> dict[str, Any]:
        """The kinds of loop take turns, so that a drift of the machine's speed touches all alike."""
        self.rank.announce("how the ranks slow each other down")
        self.meet_after(2)
        start = time.perf_counter()
        rounds = [self.one_round(0)]
        while self.rank.slowest(time.perf_counter() - start) < seconds:
            rounds.append(self.one_round(len(rounds)))

        # A step adds up all its delays, the rare long ones too.
        usual = {name: statistics.fmean(loops[name] for loops in rounds) for name in rounds[0]}
        block = max(usual["together"], usual["alone"])
        waits = []
        for stretch in STRETCHES:
            wait = usual[f"after {stretch}"] - stretch * block - usual["message"]
            waits.append({"compute_seconds": stretch * block, "wait_seconds": max(wait, 0.0)})
        blocking = usual[f"after {OVERLAPPED_STRETCH}"]
        cost = max(blocking - OVERLAPPED_STRETCH * block, usual["message"])
        return {
            "slowdown": block / usual["alone"],
            "waits": waits,
            "hidden_share": min(max((blocking - usual["beside"]) / cost, 0.0), 1.0),
        }


def sizes(most: int, ranks: int) -> list[int]:
    """In bytes, each cut to a count of floats that the ranks can share evenly."""
    unit = 4 * ranks
    return [size - size % unit for size in SIZES if unit <= size <= most]


def runs_of(ranks: list[int], length: int) -> list[list[int]]:
    return [ranks[start : start + length] for start in range(0, len(ranks) - length + 1, length)]


def measure_curves(rank: Rank, nodes: list[list[int]], width: int, most: int) -> list[dict[str, Any]]:
    """The first `width` ranks of each node take part."""
    collectives = ["all_reduce", "all_gather", "all_to_all"]
    # gloo has had it since PyTorch 2.3.
    if rank.backend != "gloo" or tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 3):
        collectives.append("reduce_scatter")
    curves = Curves(rank, most)
    found = []
    for length in sorted({size for size in (2, 4, 8, 16, 32, width) if 2 <= size <= width}):
        groups = [group for node in nodes for group in runs_of(node[:width], length)]
        found += curves.measure(["p2p"] * (length == 2) + collectives, groups, length)
    if len(nodes) > 1:
        rails = [[node[place] for node in nodes] for place in range(width)]
        found += curves.measure(["p2p"], [pair for rail in rails for pair in runs_of(rail, 2)], 1)
        found += curves.measure(collectives, rails, 1)
        if width > 1:
            found += curves.measure(collectives, [[each for node in nodes for each in node[:width]]], width)
    return found


def measure(rank: Rank, most: int, crowding_seconds: float) -> dict[str, Any]:
    nodes = rank.nodes()
    width = min(len(node) for node in nodes)
    return {
        "backend": rank.backend,
        "device": rank.device_name,
        "torch": torch.__version__,
        "nodes": len(nodes),
        "ranks_per_node": width,
        "curves": measure_curves(rank, nodes, width, most),
        "crowding": Crowding(rank).measure(crowding_seconds) if crowding_seconds else None,
        "writes": any(node[0] == rank.rank for node in nodes),
    }


def main() -> None:
    # torch.distributed.launch puts --local-rank first.
    arguments = [word for word in sys.argv[1:] if not word.startswith("--local")]
    if arguments == ["--count"]:
        kind = find_accelerator()
        print(2 if kind == "cpu" else getattr(torch, kind).device_count())
        return
    path, most, backend, crowding_seconds = arguments
    rank = Rank(backend)
    result = measure(rank, int(most) or DEFAULT_MAX_BYTES[rank.kind], float(crowding_seconds))
    # One rank of each node writes, since the nodes need not share the folder.
    if result.pop("writes"):
        with open(f"{path}.{rank.rank}", "w", encoding="utf-8") as file:
            json.dump(result, file)
        os.replace(file.name, path)
    rank.slowest(0.0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
