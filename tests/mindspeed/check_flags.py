"""The table of flags against MindSpeed-LLM: its examples, and what its trainer makes of a script's flags."""

import json
import re

import pytest

from conftest import cli, export
from installation import TRAINER, rehearse, write_script

COMMON = """
    --use-mcore-models --transformer-impl local --ckpt-format torch --bf16 --use-flash-attn --swiglu
    --num-layers 4 --hidden-size 512 --num-attention-heads 8 --normalization RMSNorm --seq-length 1024
    --max-position-embeddings 1024 --position-embedding-type rope --disable-bias-linear --lr 1e-5
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --attention-dropout 0 --hidden-dropout 0
    --train-iters 100 --eval-iters 0 --split 100,0,0 --padded-vocab-size 4096 --data-path /secret/text
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path /secret/tokens
    --tensor-model-parallel-size 2 --sequence-parallel --micro-batch-size 1 --global-batch-size 16
"""
KINDS = {
    "ulysses": """
        --context-parallel-size 2 --context-parallel-algo ulysses_cp_algo --pipeline-model-parallel-size 2
        --noop-layers 3
    """,
    "old-names": """
        --num-experts 8 --expert-model-parallel-size 4 --expert-tensor-parallel-size 1 --moe-grouped-gemm
        --moe-token-dispatcher-type alltoall --moe-intermediate-size 256 --n-shared-experts 2
        --first-k-dense-replace 1 --moe-layer-freq 1 --multi-latent-attention --qk-layernorm
        --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec
        --q-lora-rank 128 --kv-lora-rank 64 --qk-rope-head-dim 64 --qk-nope-head-dim 64 --v-head-dim 64
    """,
}


def shown(script):
    return json.loads(cli("script", "show", script, "--json").stdout)


def test_the_table_has_every_flag_of_the_examples(tmp_path):
    flags = set()
    for script in (TRAINER / "examples").rglob("*.sh"):
        code = re.sub(r"(?m)^\s*#.*", "", script.read_text(errors="replace"))
        flags.update(re.findall(r"(?<![\w-])--[A-Za-z][\w.-]*", code))
    assert len(flags) > 300
    script = write_script(tmp_path / "all.sh", "pretrain_gpt.py", sorted(flags))
    assert shown(script)["unrecognised_flags"] == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_and_its_capture_give_the_same_job(kind, tmp_path):
    script = write_script(tmp_path / "train.sh", "pretrain_gpt.py", f"{COMMON} {KINDS[kind]}".split())
    out = tmp_path / "out"
    verdict = rehearse(script, "--vocab-size", 4096, output=out)
    assert verdict["starts"], verdict["error"]
    scripted = shown(script)
    for rank in export(out)["ranks"]:
        assert (rank["model"], rank["layout"]) == (scripted["model"], scripted["layout"])
    assert not any(b"/secret" in capture.read_bytes() for capture in out.rglob("*.pacap"))

    layout = re.search(r"^layout +(.*)", cli("script", "show", script).stdout, re.MULTILINE)[1].split()
    from_capture, from_both = (
        json.loads(cli("simulate", out, *more, *layout, "--json").stdout)
        for more in ([], ["--script", script])
    )
    for key in ("unmodelled_flags", "unrecognised_flags"):
        assert from_capture[key] == from_both[key]
    for key in ("time_ms", "memory_mib"):
        assert from_capture["results"][0][key] == pytest.approx(from_both["results"][0][key])

    cli("export", out, "--format", "mindspeed", "--memory-only", "-o", tmp_path)
    assert any("_UP2_" in file.name for file in tmp_path.rglob("*_MODULE.json")) == (kind == "ulysses")
