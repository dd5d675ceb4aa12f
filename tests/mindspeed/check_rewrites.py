"""The best scripts that `search -o` writes for MindSpeed-LLM's examples start, and build the same layers."""

import json
import math
import re
from pathlib import Path

import pytest

from conftest import cli
from installation import TRAINER, rehearse

BEST = 3
EXAMPLES = [
    # The kind of a layer follows its number.
    "deepseek4_flash/pretrain_deepseek4_flash_4k_A3_ptd",
    "qwen3_next/pretrain_qwen3_next_80b_16K_A3_ptd",
    "gemma2/pretrain_gemma2_9b_ptd",
    "gemma2/pretrain_gemma2_27b_ptd",
    "gated_deltanet/pretrain_gated_deltanet_340M_4K_A2_ptd",
    # Dense layers come before the experts, and some of these have no-op layers or DualPipeV.
    "deepseek2_lite/pretrain_deepseek2_lite_16b_ptd_8p",
    "kimi2/pretrain_kimi2_18b_4k_8p_ptd",
    "ling_v2/tune_ling_mini_16b_4k_full_ptd",
    "glm45-air/pretrain_glm45_air_106b_4k_A3_ptd",
    "deepseek3/pretrain_deepseek3_671b_4k_A3_ptd",
    # Other models with experts.
    "minimax27/pretrain_minimax27_229b_4K_A3_ptd",
    "phi35/pretrain_phi35_moe_ptd",
    "qwen3_moe/tune_qwen3_30b_a3b_32K_full_pack_A3_ptd",
    "qwen3_moe/dpo_qwen3_30b_a3b_16K_A3_ptd",
    "longcat/pretrain_longcat_flash_560b_4k_A3_ptd",
    # Dense models: packed, unpadded, with LoRA, and with context parallelism.
    "llama2/pretrain_llama2_13b_pack_ptd",
    "plm/tune_plm_1point8b_full_ptd",
    "qwen3/tune_qwen3_8b_4K_lora_ptd",
    "seed_oss/pretrain_seed_oss_36b_ptd_2k_A3",
    "qwen25/tune_qwen25_72b_32k_full_pack",
]

# Settings that say where a layer stands or which share of it a rank holds, and not what it computes.
OF_THE_LAYOUT = re.compile(
    r"""layer_number | _per_partition | local | world_size | parallel | (^|_)(tp|cp|ep)(_|$) | rank$
      | allreduce_dgrad | explicit_expert_comm | recompute | checkpoint""",
    re.VERBOSE,
)


def shown(script):
    return json.loads(cli("script", "show", script, "--json").stdout)


def best_scripts(script, device, folder):
    answer = json.loads(cli("search", "--script", script, "--device", device, "-o", folder, "--json").stdout)
    written = Path(answer["folder"])
    return [path for rank in range(1, BEST + 1) for path in written.rglob(f"*-rank{rank}_*.sh")]


def built_layers(script, device):
    """The model's real layers in order, or the trainer's refusal."""
    report = shown(script)
    options = [] if report["model"].get("vocab_size") else ["--vocab-size", 32000]
    verdict = rehearse(script, "--device", device, "--build-only", "--layers", *options)
    assert verdict["starts"], f"{script.name} does not start: {verdict['error']}"
    is_folded = report["flags"].get("--schedules-method") == "dualpipev"
    placed = []
    for stage in verdict["stages"]:
        for place, layer in enumerate(stage["layers"]):
            # DualPipeV's second chunks run back up the pipeline.
            direction = -1 if is_folded and layer["chunk"] % 2 else 1
            order = (layer["path"].startswith("mtp"), layer["chunk"], direction * stage["stage"], place)
            if layer["classes"][""] != "NoopTransformerLayer":
                placed.append((order, layer))
    return [described(layer, report) for _, layer in sorted(placed, key=lambda pair: pair[0])]


def described(layer, report):
    """What two layouts of one model must agree on, as one flat dictionary."""
    facts = {}
    for path, name in layer["classes"].items():
        facts[f"class of {of_any_expert(path)}"] = name
    for path, value in layer["settings"].items():
        if not OF_THE_LAYOUT.search(path.rpartition(".")[2]):
            facts[of_any_expert(path)] = value
    # The number of routing groups defaults to EP, and is read only where a token is limited to some of them.
    for path in [path for path in facts if path.endswith(".n_group")]:
        if facts.get(path.replace(".n_group", ".topk_group")) is None:
            del facts[path]
    layout = report["layout"]
    expert_shares = layout["ep"] * (layout["tp"] if "--moe-tp-extend-ep" in report["flags"] else 1)
    for path, shape in layer["sizes"].items():
        # DeepSeek-V4 shards its sinks by head without marking them as sharded.
        if path.endswith("attn_sink"):
            shape = [shape[0] * layout["tp"]]
        key = f"size of {of_any_expert(path)}"
        facts[key] = facts.get(key, 0) + math.prod(shape) * expert_shares if ".experts." in path else shape
    return facts


def of_any_expert(path):
    return re.sub(r"(local_experts\.|experts\.linear_fc\d\.weight)\d+", r"\1*", path)


def differences(original, rewritten):
    if len(original) != len(rewritten):
        return {"layers": (len(original), len(rewritten))}
    found = {}
    for number, (old, new) in enumerate(zip(original, rewritten)):
        for key in old.keys() | new.keys():
            if old.get(key) != new.get(key):
                found.setdefault(key, (f"layer {number}", old.get(key), new.get(key)))
    return found


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_best_scripts_build_the_originals_layers(example, tmp_path):
    script = TRAINER / "examples/mcore" / f"{example}.sh"
    device = "a3" if "_A3" in example else "910b2"
    scripts = best_scripts(script, device, tmp_path)
    assert len(scripts) == BEST
    original = built_layers(script, device)
    assert len(original) >= shown(script)["model"]["num_layers"]
    for rewritten in scripts:
        assert differences(original, built_layers(rewritten, device)) == {}, rewritten.name


def test_misnumbered_layers_are_noticed(tmp_path):
    """The comparison above can fail: under this list, Gemma 2's second stage has its windows swapped."""
    script = TRAINER / "examples/mcore/gemma2/pretrain_gemma2_9b_ptd.sh"
    listed = tmp_path / "listed.sh"
    cli("script", "apply", script, "--tp", 4, "--pp", 2, "--sp", 1, "--num-layer-list", "19,23", "-o", listed)
    listed.write_text(listed.read_text().replace("19,23", "20,22"))
    assert "is_sliding" in differences(built_layers(script, "910b2"), built_layers(listed, "910b2"))
