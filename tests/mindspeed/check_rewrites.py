"""The best scripts that `search -o` writes for MindSpeed-LLM's examples start, and build the same layers."""

import hashlib
import json
import math
import re
from pathlib import Path

import pytest

from conftest import cli
from installation import TRAINER, rehearse_and_keep

BEST = 3
CONTEXT = "has context parallelism"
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

# Between them, the best scripts under these bounds get most of the switches.
SWITCHED = [
    ("llama2/pretrain_llama2_13b_pack_ptd", "--tp 1"),
    ("qwen3/pretrain_qwen3_8b_4K_ptd", "--tp 2 --cp 2 --memory-limit 30GiB"),
    ("deepseek2_lite/pretrain_deepseek2_lite_16b_ptd_8p", "--ep 8 --memory-limit 36GiB"),
    ("seed_oss/pretrain_seed_oss_36b_ptd_2k_A3", "--tp 4"),
]
SWITCHES = {
    "--swap-optimizer",
    "--reuse-fp32-param",
    "--swap-attention",
    "--recompute-norm",
    "--recompute-activation-function",
    "--use-ascend-mc2",
    "--use-ascend-coc",
    "--overlap-grad-reduce",
    "--moe-fb-overlap",
}

# The flags that decide which layers a stage builds, and under which numbers.
STAGE_FLAGS = [
    "--pipeline-model-parallel-size",
    "--num-layers",
    "--noop-layers",
    "--num-layer-list",
    "--num-layers-per-virtual-pipeline-stage",
    "--num-virtual-stages-per-pipeline-rank",
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--pipeline-model-parallel-layout",
    "--schedules-method",
]

# Settings that say where a layer stands or which share of it a rank holds, and not what it computes.
OF_THE_LAYOUT = re.compile(
    r"""layer_number | _per_partition | local | world_size | parallel | (^|_)(tp|cp|ep)(_|$) | rank$
      | allreduce_dgrad | explicit_expert_comm | recompute | checkpoint""",
    re.VERBOSE,
)


def shown(script):
    return json.loads(cli("script", "show", script, "--json").stdout)


def original_and_device(example):
    return TRAINER / "examples/mcore" / f"{example}.sh", "a3" if "_A3" in example else "910b2"


def best_scripts(script, device, folder, *options):
    words = ["search", "--script", script, "--device", device, "-o", folder, "--json", *options]
    written = Path(json.loads(cli(*words).stdout)["folder"])
    return [path for rank in range(1, BEST + 1) for path in written.rglob(f"*-rank{rank}_*.sh")]


def started(script, device, *options):
    """The verdict of a script that starts. It is kept under what the trainer gets, so none is made twice."""
    report = shown(script)
    if not report["model"].get("vocab_size"):
        options = ("--vocab-size", 32000, *options)
    question = json.dumps([report["flags"], device, options], sort_keys=True)
    name = f"rewrites/{hashlib.sha256(question.encode()).hexdigest()[:16]}"
    verdict = rehearse_and_keep(name, script, "--device", device, *options)
    assert verdict["starts"], f"{script.name} does not start: {verdict['error']}"
    return verdict


def built_layers(script, device, stages=()):
    """The real layers of these stages or of all, in the model's order, each under its place."""
    report = shown(script)
    options = ["--stages", ",".join(map(str, stages))] if stages else []
    verdict = started(script, device, "--build-only", "--layers", *options)
    is_folded = report["flags"].get("--schedules-method") == "dualpipev"
    layers = {}
    for stage in verdict["stages"]:
        for place, layer in enumerate(stage["layers"]):
            # DualPipeV's second chunks run back up the pipeline.
            direction = -1 if is_folded and layer["chunk"] % 2 else 1
            order = (layer["path"].startswith("mtp"), layer["chunk"], direction * stage["stage"], place)
            if layer["classes"][""] != "NoopTransformerLayer":
                layers[order] = described(layer, report)
    return dict(sorted(layers.items()))


def described(layer, report):
    """What two layouts of one model must agree on, as one flat dictionary."""
    facts = {CONTEXT: report["layout"]["cp"] > 1}
    for path, name in layer["classes"].items():
        facts[f"class of {in_any_layout(path)}"] = name
    for path, value in layer["settings"].items():
        if not OF_THE_LAYOUT.search(path.rpartition(".")[2]):
            facts[in_any_layout(path)] = value
    # The number of routing groups defaults to EP, and is read only where a token is limited to some of them.
    for path in [path for path in facts if path.endswith(".n_group")]:
        if facts.get(path.replace(".n_group", ".topk_group")) is None:
            del facts[path]
    # The attention of context parallelism has no ALiBi, and so lacks these two where the other has them off.
    for path in [path for path in facts if path.endswith((".fill_neg_inf", ".square_alibi_mask"))]:
        if facts[path] is False:
            del facts[path]
    # That attention writes that it has no position bias as 1, and the other as None.
    for path in [path for path in facts if path.endswith(".pse_type") and facts[path] == 1]:
        facts[path] = None
    layout = report["layout"]
    expert_shares = layout["ep"] * (layout["tp"] if "--moe-tp-extend-ep" in report["flags"] else 1)
    for path, shape in layer["sizes"].items():
        # DeepSeek-V4 shards its sinks by head without marking them as sharded.
        if path.endswith("attn_sink"):
            shape = [shape[0] * layout["tp"]]
        key = f"size of {in_any_layout(path)}"
        facts[key] = facts.get(key, 0) + math.prod(shape) * expert_shares if ".experts." in path else shape
    return facts


def in_any_layout(path):
    # Ulysses wraps the attention kernel.
    path = path.replace("core_attention.local_attn", "core_attention")
    return re.sub(r"(local_experts\.|experts\.linear_fc\d\.weight)\d+", r"\1*", path)


def differences(original, rewritten):
    if len(original) != len(rewritten):
        return {"layers": (len(original), len(rewritten))}
    found = {}
    for number, (old, new) in enumerate(zip(original.values(), rewritten.values())):
        keys = old.keys() | new.keys()
        if old[CONTEXT] != new[CONTEXT]:
            # Context parallelism has its own attention kernel, so only shared settings compare.
            shared = {key for key in old.keys() & new.keys() if not key.startswith("class of")}
            keys = {key for key in keys if "core_attention" not in key or key in shared} - {CONTEXT}
        for key in keys:
            if old.get(key) != new.get(key):
                found.setdefault(key, (f"layer {number}", old.get(key), new.get(key)))
    return found


def stage_flags(script):
    flags = shown(script)["flags"]
    return tuple(flags.get(name) for name in STAGE_FLAGS)


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_best_scripts_build_the_originals_layers(example, tmp_path):
    script, device = original_and_device(example)
    scripts = best_scripts(script, device, tmp_path)
    assert len(scripts) == BEST
    original = built_layers(script, device)
    assert len(original) >= shown(script)["model"]["num_layers"]
    compared = {stage_flags(script): original}
    for rewritten in scripts:
        alike = compared.get(stage_flags(rewritten))
        if alike is None:
            built = compared[stage_flags(rewritten)] = built_layers(rewritten, device)
            assert differences(original, built) == {}, rewritten.name
        else:
            # These stages are known to number their layers rightly, so the first and the last will do.
            ends = sorted({0, shown(rewritten)["layout"]["pp"] - 1})
            expected = {order: layer for order, layer in alike.items() if abs(order[2]) in ends}
            assert differences(expected, built_layers(rewritten, device, ends)) == {}, rewritten.name


@pytest.mark.parametrize(("example", "options"), SWITCHED)
def test_the_trainer_takes_steps_with_the_switches_that_the_search_adds(example, options, tmp_path):
    script, device = original_and_device(example)
    best = best_scripts(script, device, tmp_path, "--switches", "all", *options.split())[0]
    assert shown(best)["flags"].keys() & SWITCHES - shown(script)["flags"].keys()
    started(best, device, "--quick", "--stages", 0)


def test_misnumbered_layers_are_noticed(tmp_path):
    """The comparison above can fail: under this list, Gemma 2's second stage has its windows swapped."""
    script = TRAINER / "examples/mcore/gemma2/pretrain_gemma2_9b_ptd.sh"
    listed = tmp_path / "listed.sh"
    cli("script", "apply", script, "--tp", 4, "--pp", 2, "--sp", 1, "--num-layer-list", "19,23", "-o", listed)
    listed.write_text(listed.read_text().replace("19,23", "20,22"))
    assert "is_sliding" in differences(built_layers(script, "910b2"), built_layers(listed, "910b2"))
