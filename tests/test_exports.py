"""MindSpeed's and Tinker's formats, from a real Megatron-Core job."""

import json
from pathlib import Path

import pytest

from conftest import ROOT, cli, export
from launching import torchrun


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    out = tmp_path_factory.mktemp("captures")
    job = [*torchrun(2), ROOT / "examples" / "megatron_gpt.py"]
    layout = ["--tensor-model-parallel-size=2", "--sequence-parallel", "--train-iters=5"]
    cli("run", "-o", out, "--module-steps=2", "--timed-steps=2", "--", *job, *layout)
    return out


def test_mindspeeds_file_is_complete(captures, tmp_path):
    done = cli("export", captures, "--format=mindspeed", "-o", tmp_path)
    assert "warning" not in done.stderr
    folder = tmp_path / "auto_settings_profiling_2tp_1dp_1pp_1cp_1mbs_64seq"
    content = json.loads((folder / "PP1_TP2_DP1_CP1_UPNone_MBS1_VPNone_EPNone_node0_MODULE.json").read_text())
    layer = export(captures)["ranks"][0]["modules"]["decoder.layers.0"]
    assert content["0"]["time"] == pytest.approx(layer["forward_ms"]["median"])
    assert content["0"]["memory"] * 2**30 == pytest.approx(layer["activation_bytes"], abs=1)
    assert content["forward_step_mem"] > 4 * content["0"]["memory"] * 0.9
    for part in ("attention", "moe/mlp"):
        calls = [(call["type"], call["output_shapes"]) for call in content["comm_operators"][part]]
        assert calls == [("allGather", [64, 1, 128]), ("reduceScatter", [32, 1, 128])]
        assert len(content["comm_operators"][f"{part}_grad"]) == 3


def test_tinkers_folder_gives_the_same_search(captures, tmp_path):
    folder = Path(cli("export", captures, "--format=tinker", "-o", tmp_path).stdout.strip())
    cluster = ["--nodes=1", "--devices-per-node=8", "--global-batch-size=16", "--memory-limit=1000"]
    direct, read_back = (
        json.loads(cli("search", profile, *cluster, "--cost-model=tinker", "--top=all", "--json").stdout)[
            "results"
        ]
        for profile in (captures, folder)
    )
    assert direct and len(direct) == len(read_back)
    for ours, theirs in zip(direct, read_back):
        for key in ("tp", "dp", "recompute", "dist_opt", "time_ms", "memory_mib"):
            assert theirs[key] == pytest.approx(ours[key], rel=1e-9)
