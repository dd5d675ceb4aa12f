"""Solo runs on a GPU, beside real ranks that share it over gloo, since NCCL wants a GPU for each rank."""

import sys

import pytest
from on_gpu import MEGATRON, MIB, PATH, SHORT, ask, solo

from conftest import cli, export
from launching import free_port

MODEL = "--distributed-backend nccl --hidden-size 512 --seq-length 512 --global-batch-size 8 --bf16"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
LAYOUTS = {
    "dp": "",
    "tp": TP,
    "sp": f"{TP} --sequence-parallel",
    "distributed optimizer": "--use-distributed-optimizer",
    "ep": "--num-experts 4 --moe-router-topk 4 --expert-model-parallel-size 2",
}
OVER_GLOO = f"""
    import os, runpy, sys, torch
    os.environ["LOCAL_RANK"] = "0"
    start = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend: start("gloo")
    sys.path.insert(0, {str(MEGATRON.parent)!r})
    runpy.run_path({str(MEGATRON)!r}, run_name="__main__")
"""


def two_real_ranks(training, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address]
    cli("run", "-o", training.out, "--stop", *SHORT, "--", *launcher, training.script, *arguments)
    return export(training.out)["ranks"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_solo_ranks_peak_is_that_of_the_real_rank(job, tmp_path, layout):
    flags = f"{MODEL} {LAYOUTS[layout]}".split()
    verdict = solo(tmp_path, "--rank", 1, "--world-size", 2, "--", "python", MEGATRON, *flags)
    played = verdict["stages"][0]["peak_mib"]
    real = two_real_ranks(job(OVER_GLOO), *flags)[1]["peak_bytes"] / MIB
    print(f"solo {played:.1f} MiB, real {real:.1f} MiB")
    assert played == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize("virtual", ["", "--num-layers-per-virtual-pipeline-stage 1"])
def test_each_stage_of_a_job_for_16_gpus_plays_on_one(tmp_path, virtual):
    launcher = "torchrun --nnodes 2 --nproc_per_node 8"
    (tmp_path / "train.sh").write_text(f"{launcher} {MEGATRON} {MODEL} {TP} {PP} {virtual}\n")
    verdict = solo(tmp_path, "--script", "train.sh")
    assert (verdict["starts"], verdict["fits"], len(verdict["stages"])) == (True, True, 2)
    assert verdict["rests_on"]["time"] == "solo" and verdict["time_ms"] > 0


SHARDED = """
    import sys, torch
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl")
    layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4).cuda()
    if sys.argv[1] == "fsdp":
        model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({type(layer)}))
    else:
        for part in [*model.layers, model]:
            fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        model(torch.randn(2, 128, 512, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_fsdp_is_named(job, tmp_path, kind):
    solo(tmp_path, "--rank", 0, "--world-size", 8, "--", "python", job(SHARDED).script, kind)
    (rank,) = export(tmp_path / "solo")["ranks"]
    print(cli("show", tmp_path / "solo").stdout)
    assert rank["sharding"] == {"kind": kind, "shard_size": 8, "reshards": True}
    assert rank["modules"]["layers.1"]["backward_ms"]["median"] > 0


def test_tune_returns_a_script_that_it_has_timed(tmp_path):
    sizes = "--num-layers 4 --num-attention-heads 4 --vocab-size 512 --micro-batch-size 1"
    address = f"--master_addr 127.0.0.1 --master_port {free_port()}"
    script = f"torchrun --nnodes 1 --nproc_per_node 1 {address} {MEGATRON} {MODEL} {sizes}\n"
    (tmp_path / "train.sh").write_text(script)
    tuned = ask("tune", "--script", "train.sh", "-o", "tuned", "--budget", 2, *SHORT, cwd=tmp_path)
    print(tuned["best"], tuned["gain"])
    assert tuned["best"]["rests_on"]["time"] == "trial" and tuned["best"]["mbs"] > 1
    cli("run", "-o", "best", "--", "bash", "tuned/best.sh", cwd=tmp_path, PATH=PATH)
    assert export(tmp_path / "best")["ranks"][0]["layout"]["mbs"] == tuned["best"]["mbs"]
