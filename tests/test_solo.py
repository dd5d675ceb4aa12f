"""`rehearse --on-device`: one rank with real kernels, beside the same rank of a real run."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from test_tune import Project

from ascend import solo_variables
from conftest import ROOT, cli, export
from launching import torchrun

PROGRAM = ROOT / "examples/megatron_gpt.py"
MODEL = "--num-layers 4 --hidden-size 64 --seq-length 64 --micro-batch-size 1 --global-batch-size 8"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LAYOUTS = {
    "tp": TP,
    "sp": f"{TP} --sequence-parallel",
    "pp": PP,
    "virtual stages": f"{PP} --num-layers-per-virtual-pipeline-stage 1",
    "distributed optimizer": "--use-distributed-optimizer",
    # Every token goes to every expert. Otherwise a rank's load depends on its peer's samples.
    "ep": "--num-experts 4 --moe-router-topk 4 --expert-model-parallel-size 2",
}
SHORT = ["--module-steps", 2, "--timed-steps", 1]


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"PATH": path, "PROFILE_AGENT_CACHE": tmp_path_factory.mktemp("cache")}


def solo(folder, variables, *options, status=0):
    words = ["rehearse", "--on-device", "-o", folder / "solo", "--json", *options]
    return json.loads(cli(*words, cwd=folder, status=status, **variables).stdout)


def one_rank(folder, source, rank=2, size=4):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return ["--rank", rank, "--world-size", size, "--", "python", "train.py"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_solo_ranks_peak_is_that_of_the_real_rank(tmp_path, variables, layout):
    flags = f"{MODEL} {LAYOUTS[layout]}"
    cli("run", "-o", tmp_path / "real", "--stop", *SHORT, "--", *torchrun(2), PROGRAM, *flags.split())
    real = [rank["peak_bytes"] / 2**20 for rank in export(tmp_path / "real")["ranks"]]
    if PP in flags:
        (tmp_path / "train.sh").write_text(f"torchrun --nnodes 1 --nproc_per_node 2 {PROGRAM} {flags}\n")
        verdict = solo(tmp_path, variables, *SHORT, "--script", "train.sh")
        assert [stage["rank"] for stage in verdict["stages"]] == [0, 1]
    else:
        rank = ["--rank", int(layout != "sp"), "--world-size", 2]
        verdict = solo(tmp_path, variables, *SHORT, *rank, "--", "python", PROGRAM, *flags.split())
    for stage in verdict["stages"]:
        assert stage["peak_mib"] == pytest.approx(real[stage["rank"]], rel=0.01)
    assert verdict["rests_on"] == {"starts": "solo", "memory": "solo", "time": "solo"}
    played = export(tmp_path / "solo")["ranks"][0]
    assert played["evidence"] == "solo" and played["modules"]["embedding"]["forward_ms"]["median"] > 0
    assert any(call["bytes"] > 1000 for call in played["collectives"])
    # The rank plays only some micro-batches, and the example states no global batch.
    assert played["global_batch_size"] == 8
    left_out = 8 / played["layout"]["dp"] / played["micro_batches"]
    passes_ms = played["step_ms"]["median"] - played["optimizer_ms"]["median"]
    assert left_out > 1 and verdict["time_ms"] > 0.8 * left_out * passes_ms


MIRRORED = """
    import time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    own = torch.arange(8.0)
    total = own.clone()
    dist.all_reduce(total)
    assert total.equal(4 * own)
    dist.all_reduce(total, op=dist.ReduceOp.MAX)
    assert total.equal(4 * own)
    gathered, part, dealt = torch.empty(32), torch.empty(2), torch.empty(8)
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(part, own)
    dist.all_to_all_single(dealt, own)
    assert gathered.equal(own.repeat(4)) and part.tolist() == [16, 20] and dealt.tolist() == [4, 5] * 4
    names = [None] * 4
    dist.all_gather_object(names, "mine")
    dist.broadcast_object_list(names, src=0)
    assert names == ["mine"] * 4
    shape, hidden = torch.zeros(3, dtype=torch.int64), torch.zeros(64)
    transfers = [dist.P2POp(dist.isend, torch.tensor([5, 1, 7]), 3), dist.P2POp(dist.irecv, shape, 1)]
    for work in dist.batch_isend_irecv([*transfers, dist.P2POp(dist.irecv, hidden, 1)]):
        work.wait()
    assert shape.tolist() == [5, 1, 7] and hidden.unique().numel() > 32

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.ones(2, 500)).sum().backward()
        optimizer.step()
"""


def slow_links(folder, operation, ranks):
    """Links on which this operation takes a hundred seconds for a million bytes."""
    links = folder / "links"
    links.mkdir()
    points = [{"bytes": 10**6, "seconds": 100}]
    curve = {"operation": operation, "ranks": ranks, "ranks_per_node": ranks, "points": points}
    measured = {"backend": "gloo", "device": "cpu", "torch": "2", "nodes": 1, "ranks_per_node": ranks}
    (links / "bandwidth.json").write_text(json.dumps({**measured, "curves": [curve]}))
    (links / "p2p_intra_node.csv").write_text("1,2\n1,1\n")
    return links


def test_peers_mirror_the_rank_and_its_gradients_are_priced_from_the_links(tmp_path, variables):
    links = slow_links(tmp_path, "all_reduce", 4)
    verdict = solo(tmp_path, variables, "--bandwidth", links, *one_rank(tmp_path, MIRRORED))
    assert (verdict["starts"], verdict["fits"], verdict["device"] != "") == (True, True, True)
    assert 100_000 < verdict["time_ms"] < 110_000


def test_an_optimizers_equal_buckets_are_exchanged_once_a_step(tmp_path, variables):
    source = f"""
        import sys, torch
        sys.path.insert(0, {str(PROGRAM.parent)!r})
        import megatron_gpt

        def train_step(*arguments, original=megatron_gpt.train_step):
            for _ in range(6):
                torch.distributed.all_to_all_single(torch.empty(250_000), torch.zeros(250_000))
            return original(*arguments)

        megatron_gpt.train_step = train_step
        megatron_gpt.main()
    """
    job = [*one_rank(tmp_path, source, rank=0, size=2), *f"{MODEL} {TP}".split()]
    verdict = solo(tmp_path, variables, "--bandwidth", slow_links(tmp_path, "all_to_all", 2), *job)
    assert export(tmp_path / "solo")["ranks"][0]["micro_batches"] < 6
    assert 600_000 < verdict["time_ms"] < 660_000


def test_blocking_and_asynchronous_calls_and_each_neighbour_are_counted_apart(tmp_path, variables):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            model(torch.ones(2, 4)).sum().backward()
            dist.all_reduce(torch.ones(8))
            dist.all_reduce(torch.ones(8), async_op=True).wait()
            dist.send(torch.ones(8), 1)
            dist.send(torch.ones(8), 3)
            optimizer.step()
    """
    solo(tmp_path, variables, *SHORT, *one_rank(tmp_path, source))
    calls = export(tmp_path / "solo")["ranks"][0]["collectives"]
    assert [call["async"] for call in calls if call["kind"] == "all_reduce"] == [False, True]
    assert [call["peer"] for call in calls if call["kind"] == "send"] == [1, 3]
    assert len({call["calls"] for call in calls}) == 1


def test_a_failure_after_a_peers_integers_is_no_verdict(tmp_path, variables):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        count = torch.empty(1, dtype=torch.int32)
        dist.recv(count, src=0)
        assert count.item() > 0
    """
    verdict = solo(tmp_path, variables, *one_rank(tmp_path, source), status=1)
    assert verdict["starts"] is None and "awaited integers from a peer" in verdict["error"]


def test_on_an_npu_only_hccl_is_replaced(tmp_path, variables):
    """The whole null driver stands for the installed CANN here, so no kernel is real."""
    source = """
        import os, torch, torch_npu
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group("hccl")
        model = torch.nn.Linear(4, 4).npu()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        while True:
            model(torch.ones(1, 4, device="npu")).sum().backward()
            total = torch.ones(2, dtype=torch.int32, device="npu")
            torch.distributed.all_reduce(total)
            assert total.tolist() == [4, 4] and os.environ["TASK_QUEUE_ENABLE"] == "1"
            optimizer.step()
    """
    on_npu = {**variables, **solo_variables(tmp_path / "cann"), "TASK_QUEUE_ENABLE": 1}
    (tmp_path / "cann/lib64/libhccl.so").unlink()
    verdict = solo(tmp_path, on_npu, *SHORT, *one_rank(tmp_path, source))
    assert verdict["device"].startswith("Ascend") and verdict["memory_limit_mib"] > 60_000
    assert verdict["stages"][0]["need"]["hccl_mib"] == 400


def test_tune_times_layouts_on_one_device_and_ends_with_a_trial_only_on_the_cluster(tmp_path, variables):
    project = Project(tmp_path)
    project.options.update(variables)
    bounds = ["--method", "solo", "--tp", 1, "--pp", 1, "--dist-opt", 0, "--recompute", 0, "--cp", 1]
    alone = project.tune(*bounds, "--profile-devices", 1, "--budget", 2)
    assert [(run["kind"], run["outcome"]) for run in alone["rehearsals"]] == [("solo", "fits")] * 2
    assert (alone["trials"], alone["confirmed"], alone["gain"]["basis"]) == ([], False, "predicted")
    assert alone["best"]["rests_on"]["time"] == alone["original"]["rests_on"]["time"] == "solo"
    assert alone["best"]["time_ms"] == pytest.approx(min(run["time_ms"] for run in alone["rehearsals"]))

    whole = project.tune(*bounds, "--budget", 3)
    assert [run["cached"] for run in whole["rehearsals"]] == [True, True]
    assert len(whole["trials"]) == 1 and whole["confirmed"]
    assert whole["best"]["rests_on"] == {"starts": "trial", "memory": "trial", "time": "trial"}
