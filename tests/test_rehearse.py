"""`rehearse` on the real torch_npu. `scripts/test-mindspeed` has the checks that need MindSpeed."""

import json
import signal
import subprocess
import textwrap
import time
from pathlib import Path

import pytest

from ascend import MIB, rehearsal_variables
from conftest import COMMAND, ROOT, cli, environment, export

# torch_npu pads each block by 32 bytes, and rounds it up to 512.
PADDING = 512
LOOP = """
    import os, sys, torch
    from torch import nn

    def allocate(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="npu")

    class Spike(nn.Module):
        def forward(self, x):
            allocate(30_000)
            return x

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("hccl")
    allocate(41_000)
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    held = allocate(10_000)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Spike()).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    while True:
        model(torch.ones(1, 1, device="npu")).sum().backward()
        torch.distributed.all_reduce(model[0].weight.grad)
        optimizer.step()
        moments = allocate(100)
"""
SMALL = {
    "layers 80": "layers 4",
    "parallel-size 4": "parallel-size 2",
    "length 4096": "length 512",
    "--recompute-granularity selective": "",
}


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return {
        **rehearsal_variables(),
        "PROFILE_AGENT_CACHE": tmp_path_factory.mktemp("cache"),
    }


def rehearse(folder, variables, *options, status=0):
    done = cli("rehearse", "-o", folder / "out", "--json", *options, cwd=folder, status=status, **variables)
    return json.loads(done.stdout)


def program(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return ["--rank", 3, "--world-size", 16, "--", "python", "train.py"]


def test_known_allocations_are_exact_and_a_low_limit_is_placed(tmp_path, variables):
    verdict = rehearse(tmp_path, variables, "--memory-limit", 30_000, *program(tmp_path, LOOP))
    assert (verdict["starts"], verdict["fits"], verdict["error"]) == (True, False, None)
    (stage,) = verdict["stages"]
    assert (stage["stage"], stage["rank"], stage["worst_case_mib"]) == (0, 3, None)
    # Beside the large blocks there are the weight, its gradient, and in a pass the input and the output.
    assert stage["first_step"] == {
        "allocated_mib": 10_000 + 3 * PADDING / MIB,
        "peak_mib": 41_000 + PADDING / MIB,
    }
    assert stage["allocated_mib"] == 10_100 + 4 * PADDING / MIB
    assert stage["peak_mib"] == 40_100 + 7 * PADDING / MIB
    assert stage["need"]["hccl_mib"] == 400
    assert stage["needed_mib"] == sum(stage["need"].values()) > 41_000
    assert verdict["shortfall"]["over_mib"] == stage["needed_mib"] - 30_000
    assert verdict["shortfall"]["words"] == "before the first step"


@pytest.fixture(scope="module")
def megatron(tmp_path_factory, variables):
    """The demo's job with fewer layers, in a script that would do harm, under a limit that is too low."""
    folder = tmp_path_factory.mktemp("megatron")
    text = (ROOT / "examples/train_70b.sh").read_text().replace('$(dirname "$0")', str(ROOT / "examples"))
    for old, new in SMALL.items():
        text = text.replace(old, new)
    text = text.replace("torchrun", "rm -r ckpt\ntorchrun").replace("--bf16", "--bf16 --save ckpt")
    (folder / "train.sh").write_text(text.rstrip() + " | tee train.log\n")
    (folder / "ckpt").mkdir()
    return folder, rehearse(folder, variables, "--script", "train.sh", "--memory-limit", "3GiB", "--layers")


def test_megatron_holds_exactly_its_state(megatron):
    folder, verdict = megatron
    assert (verdict["starts"], verdict["fits"]) == (True, False)
    assert [(stage["stage"], stage["rank"]) for stage in verdict["stages"]] == [(0, 0), (1, 32)]
    for stage, rank in zip(verdict["stages"], export(folder / "out")["ranks"]):
        # A bf16 weight and an fp32 gradient, and three fp32 values that are shared out among four ranks.
        state = rank["parameter_bytes"] / 2 * (2 + 4 + 12 / 4) / MIB
        # Sequence parallelism keeps a buffer for what it gathers. The allocator rounds blocks up.
        held = state + 512 * 8192 * 2 / MIB
        assert held <= stage["allocated_mib"] < held * 1.001
        assert stage["allocated_mib"] < stage["peak_mib"] == rank["peak_bytes"] / MIB < stage["needed_mib"]
    fullest = max(verdict["stages"], key=lambda stage: stage["needed_mib"])
    assert verdict["shortfall"]["stage"] == fullest["stage"]
    assert verdict["shortfall"]["over_mib"] == fullest["needed_mib"] - 3072
    assert verdict["time_ms"] > 0 and verdict["device"] == "910b2"
    assert "all but 3 of a step's 64 micro-batches" in verdict["left_out"]


def test_layers_are_described_at_their_whole_sizes(megatron):
    layers = [layer for stage in megatron[1]["stages"] for layer in stage["layers"]]
    assert [layer["settings"]["layer_number"] for layer in layers] == [1, 2, 3, 4]
    assert {layer["classes"]["self_attention"] for layer in layers} == {"SelfAttention"}
    assert layers[3]["sizes"]["mlp.linear_fc2.weight"] == [8192, 28672]


def test_only_the_output_folder_is_written(megatron):
    folder, _ = megatron
    assert sorted(path.name for path in folder.rglob("*") if "out" not in path.relative_to(folder).parts) == [
        "ckpt",
        "train.sh",
    ]
    assert sorted(path.suffix for path in (folder / "out").rglob("*") if path.is_file()) == [
        *[".log"] * 2,
        *[".pacap"] * 2,
    ]


def test_no_report_has_a_time(megatron):
    out = megatron[0] / "out"

    def times(value):
        if isinstance(value, dict):
            return [
                t for key, inner in value.items() for t in ([inner] if key.endswith("_ms") else times(inner))
            ]
        return [time for inner in value for time in times(inner)] if isinstance(value, list) else []

    exported = export(out)
    assert len(times(exported)) > 50 and not any(times(exported))
    first = exported["ranks"][0]
    assert first["evidence"] == "rehearsal" and first["modules"]["decoder.layers.1"]["activation_bytes"] > 0
    assert any(call["name"] == "HcclReduceScatter" and call["group_size"] == 8 for call in first["operators"])
    shapes = [tensor["shape"] for call in first["operators"] for tensor in call["tensors"]]
    assert [8192, 2 * 28672 // 8] in shapes
    shown = cli("show", out).stdout
    assert "rehearsed" in shown and "decoder.layers.3" in shown and " ms" not in shown and "µs" not in shown
    assert {row["unit"] for row in json.loads(cli("diff", out, out, "--json").stdout)["results"]} == {"bytes"}
    assert "counts events, not time" in cli("export", out, "--format", "trace").stdout
    assert '"is_timed":false' in cli("export", out, "--format", "html").stdout


@pytest.mark.parametrize("kind", ["mindspeed", "tinker"])
def test_formats_that_cannot_mark_a_time_take_only_memory(megatron, kind, tmp_path):
    words = ["export", megatron[0] / "out", "--format", kind, "-o", tmp_path]
    assert "--memory-only" in cli(*words, status=1).stderr
    folder = Path(cli(*words, "--memory-only").stdout.strip())
    if kind == "mindspeed":
        text = next(folder.glob("*node0*")).read_text()
        assert json.loads(text)["0"]["memory"] > 0 and "time" not in text
    else:
        layer = (folder / "profiled_data.csv").read_text().splitlines()[2].split(",")
        assert layer[1:4] == ["transformer_block", "0", "0"] and float(layer[7]) > 0


@pytest.mark.parametrize(
    ("source", "starts", "words"),
    [
        ("import argparse; argparse.ArgumentParser().error('no such --x')", False, "error: no such --x"),
        ("assert 7 % 2 == 0, 'heads must be divisible'", False, "AssertionError: heads must be divisible"),
        ("import flash_gordon", None, "No module named 'flash_gordon'"),
        ("open('corpus.bin')", None, "corpus.bin"),
        ("import os; os.kill(os.getpid(), 9)", None, "SIGKILL"),
        ("print('done')", None, "after 0 of the two optimizer steps"),
    ],
)
def test_only_the_trainers_own_failure_is_a_verdict(tmp_path, variables, source, starts, words):
    verdict = rehearse(tmp_path, variables, *program(tmp_path, source), status=1)
    assert (verdict["starts"], verdict["fits"], verdict["stages"]) == (starts, None, [])
    assert words in verdict["error"]


def test_a_script_saved_as_gbk_gives_the_trainer_its_own_bytes(tmp_path, variables):
    word = "训练数据".encode("gbk")
    source = """
        import os, sys
        words = [sys.argv[2], os.environ["EXPORTED"], os.environ["ASSIGNED"]]
        raise ValueError(" ".join([os.fsencode(word).hex() for word in words] + words))
    """
    program(tmp_path, source)
    launch = b"env ASSIGNED=@ torchrun --nnodes 1 --nproc_per_node 8 train.py --name @ --micro-batch-size 1"
    (tmp_path / "train.sh").write_bytes(b"export EXPORTED=@\n%s\n".replace(b"%s", launch).replace(b"@", word))
    verdict = rehearse(tmp_path, variables, "--script", "train.sh", status=1)
    assert verdict["starts"] is False and f"ValueError: {f'{word.hex()} ' * 3}" in verdict["error"]


def test_one_stage_is_played_with_a_switch_and_the_others_are_named(tmp_path, variables):
    program(tmp_path, "import os, sys; raise ValueError(os.environ['RANK'], *sys.argv)")
    text = (ROOT / "examples/train_70b.sh").read_text()
    (tmp_path / "train.sh").write_text(text.replace('$(dirname "$0")/megatron_gpt.py', "train.py"))
    options = ["--script", "train.sh", "--stages", 2, "--add-flag=--overlap-grad-reduce"]
    verdict = rehearse(tmp_path, variables, *options, status=1)
    assert "ValueError: ('32', " in verdict["error"] and "'--overlap-grad-reduce'" in verdict["error"]
    assert (verdict["stages_left_out"], verdict["left_out"]) == ([0, 1, 3], ["stages 0, 1, 3"])


def test_a_python_without_torch_npu_is_named(tmp_path, variables):
    verdict = rehearse(tmp_path, {**variables, "PYTHONPATH": ""}, *program(tmp_path, ""), status=1)
    assert verdict["starts"] is None and "has no torch_npu" in verdict["error"]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_no_process_is_left_behind(tmp_path, variables, is_interrupted):
    source = """
        import os, subprocess, time
        helper = subprocess.Popen(["sleep", "300"], start_new_session=True)
        with open("part", "w") as file:
            file.write(f"{os.getpid()} {helper.pid}")
        os.rename("part", "pids")
        time.sleep(300)
    """
    limit = "5" if is_interrupted else "8s"
    words = [COMMAND, "rehearse", "-o", "out", "--json", "--minutes", limit, *program(tmp_path, source)]
    options = dict(cwd=tmp_path, env=environment(**variables), stdout=subprocess.PIPE)
    with subprocess.Popen(list(map(str, words)), **options) as command:
        while not (tmp_path / "pids").exists() and command.poll() is None:
            time.sleep(0.05)
        if is_interrupted:
            command.send_signal(signal.SIGINT)
        printed, _ = command.communicate(timeout=60)
    assert command.returncode == (130 if is_interrupted else 1)
    assert is_interrupted or "time limit" in json.loads(printed)["error"]
    assert not any(Path("/proc", pid).exists() for pid in (tmp_path / "pids").read_text().split())
    assert not list((tmp_path / "out").glob(".*"))
