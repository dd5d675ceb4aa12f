"""What the agent records under MindSpeed-LLM's own trainer, for a small job of each kind."""

import functools
import json
from typing import NamedTuple

import pytest
from check_rehearsal import EXPERTS, TUNING, script_of

from conftest import cli, execute, export
from installation import PYTHON, VARIABLES, rehearse


class Kind(NamedTuple):
    flags: str
    # The stage and the chunk of each layer that computes, by its number.
    places: tuple = ((0, 0), (0, 0), (1, 0), (1, 0))
    layer: str = "layer"


DUALPIPE = f"{EXPERTS} --schedules-method dualpipev"
PAIRS = "--finetune --stage dpo --is-pairwise-dataset --prompt-type qwen3 --dpo-loss-type sigmoid"
V_SHAPE = ((0, 0), (1, 0), (1, 1), (0, 1))
KINDS = {
    "dense": Kind("--eval-iters 10 --split 98,2,0 --num-layer-list 3,1", ((0, 0), (0, 0), (0, 0), (1, 0))),
    "moe": Kind(f"{EXPERTS} --mtp-num-layers 1", layer="moe_layer"),
    "noop": Kind("--noop-layers 3", ((0, 0), (0, 0), (1, 0))),
    "dualpipev": Kind(DUALPIPE, V_SHAPE, "moe_layer"),
    "overlapped": Kind(f"{DUALPIPE} --moe-fb-overlap", V_SHAPE, "moe_layer"),
    "lora": Kind(
        f"{TUNING} --stage sft --lora-r 8 --lora-alpha 16 --lora-target-modules linear_qkv linear_fc1"
    ),
    # A pipeline of DPO must send its shapes, since they are four times the micro-batch.
    "dpo": Kind(f"{PAIRS} --no-pad-to-seq-lengths"),
}
# MindSpeed's own functions name the folder, and read the figures that its memory model takes.
READER = """
import json, pathlib, sys, types
from mindspeed.auto_settings.utils.utils import get_module_info, get_prof_dir

sizes = dict(tp=2, dp=2, pp=2, cp=1, mbs=1, ep=2, num_experts=8, seq_length=1024, use_ascend_mc2=False)
figures = {}
for name, (exported, has_experts) in json.loads(sys.argv[1]).items():
    folder = get_prof_dir(types.SimpleNamespace(**sizes, is_moe=lambda: has_experts))
    (file,) = pathlib.Path(exported, folder).glob("PP2_TP2_DP2_CP1_*_MBS1_*_node0_MODULE.json")
    figures[name] = [get_module_info(file, key, "memory") for key in ("embedding", "0", "output_layer")]
print(json.dumps(figures))
"""


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    """Gives the folder of a kind's rehearsal, which runs once."""

    @functools.lru_cache(maxsize=None)
    def rehearsed(name):
        folder = tmp_path_factory.mktemp(name)
        verdict = rehearse(script_of(folder, KINDS[name].flags), "--vocab-size", 4096, output=folder / "out")
        assert verdict["starts"] and verdict["fits"], verdict["error"]
        assert (verdict["stages"][0]["worst_case_mib"] is not None) == (KINDS[name].layer == "moe_layer")
        return folder / "out"

    return rehearsed


@pytest.mark.parametrize("name", KINDS)
def test_the_capture_describes_the_job(captures, name):
    kind, layers = KINDS[name], []
    for rank in export(captures(name))["ranks"]:
        assert (rank["evidence"], rank["complete"], rank["steps"]) == ("rehearsal", True, 2)
        assert (rank["backend"], rank["step_source"]) == ("torch-npu", "train_step")
        assert [rank["layout"][size] for size in ("tp", "pp", "dp", "mbs")] == [2, 2, 2, 1]
        assert rank["global_batch_size"] == 64
        assert (rank["model"]["num_layers"], rank["model"]["vocab_size"]) == (len(kind.places), 4096)
        assert rank["model"].get("num_query_groups") in (None, 8)
        assert {"send", "recv"} <= {collective["kind"] for collective in rank["collectives"]}
        for path, module in rank["modules"].items():
            if module["kind"] == kind.layer:
                layers.append((path, (rank["stage"], module["chunk"])))
                assert module["activation_bytes"] > 0 and module["backward_peak_bytes"] is not None, path
                assert module["calls"] == 2 * rank["micro_batches"], path
    assert sorted(layers) == [(f"decoder.layers.{number}", place) for number, place in enumerate(kind.places)]


def test_multi_token_prediction_has_kinds_of_its_own(captures):
    modules = export(captures("moe"))["ranks"][-1]["modules"]
    kinds = {path: module["kind"] for path, module in modules.items() if path.startswith("mtp.")}
    assert kinds == {"mtp.layers.0": "mtp_layer", "mtp.final_layernorms.0": "norm"}


def test_mindspeeds_reader_accepts_the_memory_of_each_kind(captures, tmp_path):
    exported = {name: (str(tmp_path / name), kind.layer == "moe_layer") for name, kind in KINDS.items()}
    for name, (folder, _) in exported.items():
        cli("export", captures(name), "--format", "mindspeed", "--memory-only", "-o", folder)
    read = execute(
        PYTHON, "-B", "-c", READER, json.dumps(exported), TORCH_DEVICE_BACKEND_AUTOLOAD=0, **VARIABLES
    )
    for name, (embedding, first_layer, output_layer) in json.loads(read.stdout.splitlines()[-1]).items():
        layer = export(captures(name))["ranks"][0]["modules"]["decoder.layers.0"]
        assert first_layer * 2**30 == pytest.approx(layer["activation_bytes"], abs=1), name
        # The reader gives infinity for what it does not find.
        assert 0 < embedding < first_layer and 0 < output_layer < 1, name
