"""Jobs for the null driver under the real torch_npu. Each runs in a child of one import.

Usage: null_scenarios.py FOLDER. Each leaves NAME.json, its result, and NAME.report, the driver's report.
"""

import ctypes
import json
import os
import resource
import sys
import traceback
from pathlib import Path

import null_kernels
import torch
import torch.distributed as dist
import torch_npu

FOLDER = Path(sys.argv[1])
driver = ctypes.CDLL("libhccl.so")


def kernels():
    return null_kernels.differences()


def training():
    """About 40 GiB of weights, gradients and moments."""
    with torch.device("npu"):
        layers = [torch.nn.Linear(16384, 16384, bias=False) for _ in range(10)]
        model = torch.nn.Sequential(*layers, torch.nn.GELU())
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    side = torch.npu.Stream()
    for step in range(2):
        driver.null_driver_mark(f"step {step}".encode())
        batch = torch.randn(512 * (step + 1), 16384, device="npu")
        batch.record_stream(side)
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        del batch
    driver.null_driver_note(b"a stubbed kernel")
    files = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    return {
        "loss": loss.item(),
        "allocated": torch.npu.memory_allocated(),
        "reserved": torch.npu.max_memory_reserved(),
        "grown_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
        "files": files,
        "libraries": sorted({line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}),
    }


def filling():
    held = []
    try:
        while len(held) < 20:
            held.append(torch.empty(100 << 20, dtype=torch.uint8, device="npu"))
    except torch.OutOfMemoryError:
        pass
    return {"held": len(held), "free_and_total": torch.npu.mem_get_info()}


def routing():
    """Megatron's way from a router's scores to each expert's tokens, at a size past every limit on floats."""

    def tokens_of_experts():
        scores = torch.randn(16384, 64, device="npu") @ torch.randn(64, 256, device="npu")
        weights, experts = scores.softmax(-1).topk(8)
        chosen = torch.zeros_like(scores).int().scatter(1, experts, 1).bool()
        gates = torch.zeros_like(scores).scatter(1, experts, weights)
        return {"counts": chosen.sum(0).tolist(), "selected": len(gates.T.masked_select(chosen.T))}

    balanced = tokens_of_experts()
    driver.null_driver_route_worst()
    return balanced, tokens_of_experts()


def missing():
    order = torch.randperm(6, device="npu")
    (order + 1)[2:].sum().item()
    torch.ones(1 << 25, dtype=torch.bool, device="npu").sum().item()
    # Its memory is used again for values that are true.
    del order
    return torch.arange(6, device="npu").sum().item()


def workspace():
    strided = torch.empty(4096, 2, 4096, device="npu")[:, 0]
    torch.npu.reset_peak_memory_stats()
    result = strided.exp()
    return torch.npu.max_memory_allocated() - torch.npu.memory_allocated(), len(result)


def products():
    """The MiB that each product takes beside its factors and its result."""

    def matrix(rows, columns, dtype=torch.bfloat16):
        return torch.empty(rows, columns, dtype=dtype, device="npu")

    def workspace_of(left, right):
        torch.npu.reset_peak_memory_stats()
        result = left @ right
        taken = torch.npu.max_memory_allocated() - torch.npu.memory_allocated()
        del result
        return taken >> 20

    logits, hidden = matrix(4096, 131072), matrix(4096, 1024)
    return {
        "logits": workspace_of(hidden, matrix(131072, 1024).t()),
        "weight gradient": workspace_of(logits.t(), hidden),
        "input gradient": workspace_of(logits.view(4096, 1, -1), matrix(131072, 1024)),
        "small input gradient": workspace_of(matrix(512, 32768), matrix(32768, 1024)),
        "ragged": workspace_of(matrix(65536, 8), matrix(8, 1024)),
        "32 bits": workspace_of(matrix(1024, 131072, torch.float32).t(), matrix(1024, 64, torch.float32)),
    }


class LoneStore(dist.Store):
    """Whatever a peer would have stored is zeroes."""

    def set(self, key, value):
        pass

    def get(self, key):
        return bytes(4108)

    def add(self, key, amount):
        return 4

    def check(self, keys):
        return False

    def wait(self, *arguments):
        pass

    def clone(self):
        return self


def joined(rank):
    global store
    store = LoneStore()
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", store=store, rank=rank, world_size=4)


def tensor(*values):
    return torch.tensor(values, device="npu")


def first_stage():
    joined(0)
    dist.send(tensor(4096, 1, 512), 1)


def collectives():
    joined(1)
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 30}
    pair = dist.new_group([0, 1], pg_options=options)
    got = {name: tensor(1, 2) for name in ("sum", "max", "pair", "scattered", "broadcast")}
    got.update({name: tensor(*[9] * 8) for name in ("gathered", "exchanged", "uneven")})
    got.update(flags=tensor(0, 0, 0), shape=tensor(9, 9, 9), received=tensor(9.0, 9.0))
    eight = tensor(*range(8))
    dist.all_reduce(got["sum"])
    dist.all_reduce(got["max"], dist.ReduceOp.MAX)
    dist.all_reduce(got["pair"], group=pair)
    dist.reduce_scatter_tensor(got["scattered"], eight)
    dist.all_gather_into_tensor(got["gathered"], tensor(1, 2))
    dist.all_to_all_single(got["exchanged"], eight)
    dist.all_to_all_single(got["uneven"], eight, [3, 3, 1, 1], [1, 3, 2, 2])
    dist.broadcast(got["broadcast"], 0)
    dist.broadcast(got["flags"], 0)
    dist.recv(got["shape"], 0)
    for request in dist.batch_isend_irecv([dist.P2POp(dist.irecv, got["received"], 2)]):
        request.wait()
    dist.all_reduce(torch.empty(1 << 30, dtype=torch.bfloat16, device="npu"))
    dist.barrier()
    return {name: values.tolist() for name, values in got.items()}


def run(name, scenario, **variables):
    if os.fork():
        os.wait()
        return
    try:
        os.environ.update(variables, PROFILE_AGENT_NULL_REPORT=str(FOLDER / f"{name}.report"))
        (FOLDER / f"{name}.json").write_text(json.dumps(scenario()))
        driver.null_driver_write_report()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


ONE_GIB = {"PROFILE_AGENT_NULL_CAPACITY": str(1 << 30)}
EXPANDABLE = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
MAIL = {"PROFILE_AGENT_NULL_MAIL": str(FOLDER)}
# The optimizer imports this at its first use, which takes seconds.
__import__("torch._dynamo")
run("kernels", kernels)
run("kernels_queued", kernels, TASK_QUEUE_ENABLE="2")
run("training", training)
run("training_again", training)
run("training_expandable", training, **EXPANDABLE)
run("filling", filling, **ONE_GIB)
run("filling_expandable", filling, **ONE_GIB, **EXPANDABLE)
run("overcommitted", filling, **ONE_GIB, PROFILE_AGENT_NULL_OVERCOMMIT="1")
run("routing", routing)
run("missing", missing)
run("workspace", workspace)
run("workspace_claimed", workspace, PROFILE_AGENT_NULL_WORKSPACES="claim")
run("products", products, **EXPANDABLE, PROFILE_AGENT_NULL_WORKSPACES="claim")
run("first_stage", first_stage, **MAIL)
run("collectives", collectives, **MAIL, HCCL_BUFFSIZE="120", PROFILE_AGENT_NULL_ROOT_FLAGS="1,1,0")
