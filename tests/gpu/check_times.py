"""The agent's times on CUDA, beside what CUDA's own events and a trace of the kernels say."""

import json
import sys

import pytest
from on_gpu import MEGATRON, PATH, run_gpt, solo

from conftest import cli, export
from launching import free_port

WINDOW = ["--module-steps", 5, "--timed-steps", 10]
PRODUCTS = """
    import torch
    from torch import nn

    model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(3))).cuda().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    batch = torch.randn(16384, 8192, device="cuda").bfloat16()
    for _ in range(10):
        model(batch).mean().backward()
        optimizer.step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(10):
        batch @ model[1].weight.T
    end.record()
    end.synchronize()
    print(start.elapsed_time(end) / 10)
"""


@pytest.mark.parametrize("timing", ["sync", "events"])
def test_a_layers_time_is_its_kernels(job, timing):
    training = job(PRODUCTS, python=sys.executable)
    product_ms = float(training.preloaded(PROFILE_AGENT_TIMING=timing).stdout)
    layer = training.rank()["modules"]["1"]
    forward, backward = layer["forward_ms"]["median"], layer["backward_ms"]["median"]
    print(f"a product {product_ms:.2f} ms, forward {forward:.2f} ms, backward {backward:.2f} ms")
    assert forward == pytest.approx(product_ms, rel=0.15)
    assert backward == pytest.approx(2 * product_ms, rel=0.15)


@pytest.mark.parametrize(("width", "mbs"), [(128, 1), (512, 1), (512, 2), (512, 4), (1024, 2), (1024, 16)])
def test_the_wait_for_the_host_is_the_time_without_a_kernel(tmp_path, width, mbs):
    flags = f"--steps 20 --layers 12 --seq-length 512 --micro-batches 2 --hidden-size {width} --mbs {mbs}"
    run_gpt(tmp_path, flags, *WINDOW, "--operators")
    (rank,) = export(tmp_path)["ranks"]
    (trace,) = tmp_path.glob("operators-*/*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    kernels_ms = sum(event["dur"] for event in events if event.get("cat") == "kernel") / 1000
    step_ms = rank["step_ms"]["median"]
    estimated = (rank["host_wait_ms"] + rank["data_wait_ms"]["median"]) / step_ms
    traced = 1 - kernels_ms / step_ms
    print(f"a step of {step_ms:.1f} ms: idle {estimated:.0%} by the agent, {traced:.0%} by the trace")
    assert estimated == pytest.approx(traced, abs=0.15)


def test_a_step_that_is_predicted_from_a_solo_run_is_the_real_one(tmp_path):
    """With one rank nothing is exchanged, so this checks how a short step is made a whole one."""
    sizes = "--hidden-size 4096 --num-attention-heads 32 --seq-length 2048 --global-batch-size 16 --bf16"
    address = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    launcher = f"torchrun --nnodes 1 --nproc_per_node 1 {address}"
    (tmp_path / "train.sh").write_text(f"{launcher} {MEGATRON} --distributed-backend nccl {sizes}\n")
    predicted = solo(tmp_path, "--script", "train.sh")["time_ms"]
    cli("run", "-o", "real", "--stop", "--", "bash", "train.sh", cwd=tmp_path, PATH=PATH)
    real = export(tmp_path / "real")["ranks"][0]["step_ms"]["median"]
    print(f"predicted {predicted:.1f} ms, real {real:.1f} ms")
    assert predicted == pytest.approx(real, rel=0.05)
