"""The `torch` back end on CUDA: its memory figures, its advice, and that the job does not notice it."""

import json
import sys

import pytest
from on_gpu import GPT, MIB, SHORT, ask, run_gpt

from conftest import cli, export

TRAINING = """
    import os
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.drop, self.down = nn.Linear(256, 1024), nn.Dropout(0.1), nn.Linear(1024, 256)

        def forward(self, x):
            return x + self.down(self.drop(self.up(x).relu()))

    class Model(nn.Module):
        recomputes = False

        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer() for _ in range(3))

        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
            return x.square().mean()

    model = Model().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.randn(4096, 256, device="cuda")

    def step(model=model):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def train(step=step):
        for _ in range(12):
            print(step().item().hex())
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
"""
JOBS = {
    "plain": "train()",
    "recompute": "Model.recomputes = True\ntrain()",
    "a loss scaler": """
        scaler = torch.amp.GradScaler()

        def scaled():
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss.detach()

        train(scaled)
    """,
    "a graph of the whole step": """
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            loss = step()
        train(lambda: (graph.replay(), loss)[1])
    """,
    "graphed layers": """
        inputs = tuple((batch.clone().requires_grad_(place > 0),) for place in range(3))
        torch.cuda.make_graphed_callables(tuple(model.layers), inputs)
        train()
    """,
    "compiled into graphs": """
        compiled = torch.compile(model, backend="cudagraphs")
        train(lambda: step(compiled).clone())
    """,
}


def test_doctor_passes():
    report = ask("doctor", "--python", sys.executable)
    assert report["backend"] == "torch" and report["devices"]
    assert [check["passed"] for check in report["self_test"]] == [True] * 3


@pytest.mark.parametrize("timing", ["sync", "events"])
@pytest.mark.parametrize("kind", JOBS)
def test_losses_and_the_jobs_own_peak_are_unchanged(job, kind, timing):
    rank = job(TRAINING, JOBS[kind], python=sys.executable).unchanged_by_agent(PROFILE_AGENT_TIMING=timing)
    assert (rank["backend"], rank["timing"]) == ("torch", timing) and rank["steps"] >= 3
    assert rank["layout"]["recompute"] == (kind == "recompute")


def test_a_layers_bytes_are_exact(job):
    training = job(TRAINING, "train()", python=sys.executable)
    peak_of_job = int(training.preloaded().stdout.split()[-2])
    rank = training.rank()
    # It keeps the activation, dropout's output and mask, and its own output in place of nothing.
    wide = 4096 * 1024
    assert rank["modules"]["layers.1"]["activation_bytes"] == 4 * wide + 4 * wide + wide + 4 * 4096 * 256
    assert rank["peak_bytes"] == peak_of_job
    assert sum(holder["bytes"] for holder in rank["memory"]["holders"]) == rank["memory"]["allocated_bytes"]


def test_the_peak_at_another_batch_is_predicted(tmp_path):
    flags = "--hidden-size 1024 --heads 8 --seq-length 1024 --vocab-size 8192 --mbs"
    for mbs in (2, 8):
        run_gpt(tmp_path / str(mbs), f"{flags} {mbs}", *SHORT)

    def peak_mib(folder):
        candidates = ask("next", folder)["candidates"]
        return next(one["memory_mib"] for one in candidates if (one["mbs"], one["recompute"]) == (8, 0))

    # Other checks share the GPU, so what lies outside the allocator is taken out.
    def outside_mib(folder):
        steps = export(folder)["ranks"][0]["step_records"]
        return max(step["device_used_bytes"] - step["reserved_bytes"] for step in steps) / MIB

    predicted, real = (peak_mib(tmp_path / mbs) - outside_mib(tmp_path / mbs) for mbs in "28")
    print(f"predicted {predicted:.0f} MiB, real {real:.0f} MiB")
    assert predicted == pytest.approx(real, rel=0.1)


def test_the_advice_after_running_out_of_memory_works(job):
    source = f"""
        import runpy, sys, torch
        torch.cuda.set_per_process_memory_fraction(6 * 2**30 / torch.cuda.mem_get_info()[1])
        sys.argv[1:1] = "--device cuda --steps 3 --seq-length 1024 --vocab-size 65536".split()
        runpy.run_path({str(GPT)!r}, run_name="__main__")
    """
    training = job(source, python=sys.executable)
    training.preloaded("--mbs", 16, status=1)
    assert training.rank()["out_of_memory"]["requested_bytes"] == 16 * 1024 * 65536 * 4
    advised = ask("next", training.out)["next"]
    print(cli("show", training.out).stdout)
    training.plain("--mbs", advised["mbs"])


def test_operators_are_recorded_with_their_kernels_times(tmp_path):
    run_gpt(tmp_path, "--hidden-size 1024 --heads 8 --seq-length 1024", *SHORT, "--operators")
    database = ["--db", tmp_path / "ops.db"]
    ask("ops", "import", tmp_path, *database)
    rows = ask("ops", "list", *database)["results"]
    (trace,) = tmp_path.glob("operators-*/*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    launchers = {event["args"]["External id"]: event for event in events if event.get("cat") == "cpu_op"}
    kernels_us = 0
    for kernel in (event for event in events if event.get("cat") == "kernel"):
        launcher = launchers[kernel["args"]["External id"]]
        # The trace has no shapes for a long list of tensors, as in the optimizer's `_foreach` calls.
        if any(launcher["args"].get("Input Dims", [])):
            kernels_us += kernel["dur"]
        else:
            print(f"left out: {launcher['name']}, {kernel['dur']} us")
    assert sum(row["calls"] * row["duration_us"] for row in rows) == pytest.approx(kernels_us, rel=0.001)
    assert {row["environment"]["device"] for row in rows} == {export(tmp_path)["ranks"][0]["device"]["name"]}
