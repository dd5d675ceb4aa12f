"""MindSpeed-LLM's FSDP2 trainer: its rehearsals, and what `next` predicts from one of them for the others."""

import json
import os
from pathlib import Path

import pytest
from test_fsdp import predicted_mib

from conftest import cli, export
from installation import FOLDERS, VARIABLES, write_script

if not os.environ.get("TEST_MINDSPEED_FSDP"):
    pytest.skip("TEST_MINDSPEED_FSDP names no checkout", allow_module_level=True)

CHECKOUT = Path(os.environ["TEST_MINDSPEED_FSDP"])
RECIPES = CHECKOUT / "examples/fsdp2/qwen3"
QWEN3_8B = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
}
SETTINGS = {
    "TRAINING_BACKEND": "mindspeed_fsdp",
    "TASK_QUEUE_ENABLE": "2",
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
}
# The ranks, the micro-batch, recompute, the shard group and resharding. The recipe has 8, 1, True, 8, True.
VARIANTS = [
    (8, 3, True, 8, True),
    (8, 1, False, 8, True),
    (8, 1, True, 8, False),
    (32, 2, True, 32, True),
]


def rehearse(folder, recipe, overrides=(), *options, devices=8, status=0, has_config=True):
    if has_config:
        (folder / "config.json").write_text(json.dumps(QWEN3_8B))
    words = [
        RECIPES / f"{recipe}_qwen3_8b_4k_fsdp2_A2.yaml",
        "--model.model_name_or_path",
        folder,
        *overrides,
    ]
    script = write_script(folder / "train.sh", "train_fsdp2.py", map(str, words), devices, variables=SETTINGS)
    variables = {**VARIABLES, "PYTHONPATH": f"{CHECKOUT}:{FOLDERS}"}
    words = ["--script", script, "-o", folder / "out", "--device", "910b2", "--json", *options]
    return json.loads(cli("rehearse", *words, cwd=CHECKOUT, status=status, **variables).stdout)


def files():
    return {path: path.stat().st_mtime_ns for path in CHECKOUT.rglob("*")}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("recipe"), files()
    verdict = rehearse(folder, "pretrain")
    assert verdict["starts"] and verdict["fits"] and files() == before
    return folder / "out"


def test_the_capture_describes_the_job(recipe):
    (rank,) = export(recipe)["ranks"]
    sharding = {"kind": "fsdp2", "shard_size": 8, "reshards": True, "gathered_width": 0.5}
    assert rank["sharding"] == {**sharding, "ends_are_units": True, "needs_all_ranks": True}
    assert (rank["layout"]["mbs"], rank["layout"]["recompute"], rank["model"]["seq_length"]) == (1, 1, 4096)
    # An eighth of 8.19 billion weights in fp32.
    assert rank["parameter_bytes"] == 8_190_735_360 // 8 * 4
    assert sum(module["kind"] == "layer" for module in rank["modules"].values()) == 36


@pytest.mark.parametrize(("ranks", "mbs", "recompute", "shard_size", "reshards"), VARIANTS)
def test_the_need_of_another_setting_is_predicted(
    recipe, tmp_path, ranks, mbs, recompute, shard_size, reshards
):
    overrides = ["--training.per_device_train_batch_size", mbs, "--parallel.recompute", recompute]
    overrides += ["--parallel.fsdp_size", shard_size, "--parallel.reshard_after_forward", reshards]
    stage = rehearse(tmp_path, "pretrain", overrides, devices=ranks)["stages"][0]
    proposal = json.loads(cli("next", recipe, "--nodes", ranks // 8, "--json").stdout)
    predicted = predicted_mib(proposal, mbs, recompute, shard_size, reshards)
    (captured,) = export(recipe)["ranks"]
    beyond_peak = (sum(captured["need"].values()) - captured["peak_bytes"]) / 2**20
    peak = predicted - beyond_peak
    print(f"peak {peak / stage['peak_mib'] - 1:+.1%}, need {predicted / stage['needed_mib'] - 1:+.1%}")
    assert peak == pytest.approx(stage["peak_mib"], rel=0.05)


def test_a_smaller_group_is_refused_by_the_trainer_and_so_not_proposed(recipe, tmp_path):
    assert rehearse(tmp_path, "pretrain", ["--parallel.fsdp_size", 4], status=1)["starts"] is False
    others = json.loads(cli("next", recipe, "--json").stdout)["other_shardings"]
    assert {one["sharding"]["shard_size"] for one in others} == {8}


def test_fine_tuning_holds_for_the_length_that_is_given(tmp_path):
    verdict = rehearse(tmp_path, "tune", (), "--sample-length", 512)
    assert (verdict["fits"], verdict["sample_length"]) == (True, 512)
    assert export(tmp_path / "out")["ranks"][0]["model"]["seq_length"] == 512


def test_without_the_models_configuration_there_is_no_verdict(tmp_path):
    verdict = rehearse(tmp_path, "pretrain", status=1, has_config=False)
    assert verdict["starts"] is None and f"the config.json in {tmp_path}" in verdict["error"]
