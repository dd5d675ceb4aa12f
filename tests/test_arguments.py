"""A script and a capture of one job give the same job, with Megatron's own parser and checks in between."""

import json
import random
import shlex

import pytest

from conftest import LIBRARY, OTHER_PYTHON, ROOT, cli, execute

DEVICES = 16
JOBS = 40
COMMON = """
    --num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 64 --max-position-embeddings 64
    --global-batch-size 64 --train-iters 10 --lr 0.01 --tokenizer-type NullTokenizer --vocab-size 1000
    --disable-bias-linear --no-rope-fusion --no-persist-layer-norm --no-gradient-accumulation-fusion
    --rope-type rope
    --transformer-impl local --load /home/me/ckpt --data-path /home/me/text --split 9,1,0 --wandb-project mine
"""
PIPELINE = "--pipeline-model-parallel-size 2"
# A job takes one choice from each list.
CHOICES = [
    ["", "--tensor-model-parallel-size 2 --sequence-parallel", "--tensor-model-parallel-size=4"],
    [
        "",
        PIPELINE,
        f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 2",
        f"{PIPELINE} --num-virtual-stages-per-pipeline-rank 4",
        f"{PIPELINE} --decoder-first-pipeline-num-layers 3",
        f"{PIPELINE} --pipeline-model-parallel-layout Et*3|t*2|t*2|tL",
        f"{PIPELINE} --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
    ],
    [
        "",
        "--num-query-groups 4",
        "--group-query-attention --num-query-groups 4 --kv-channels 16",
        "--multi-latent-attention --q-lora-rank 48 --qk-head-dim 24 --v-head-dim 16",
    ],
    ["", "--swiglu", "--quick-geglu --no-bias-gelu-fusion --ffn-hidden-size 512", "--squared-relu"],
    [
        "",
        "--num-experts 8",
        "--num-experts 8 --expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --moe-router-topk 4 "
        "--moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 128 --moe-layer-freq ([0]*2+[1]*6)",
    ],
    [
        "",
        "--recompute-activations",
        "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ],
    ["--micro-batch-size 1 --bf16", "--micro-batch-size 2 --attention-dropout 0 --hidden-dropout 0"],
    ["", "--use-distributed-optimizer --overlap-grad-reduce --untie-embeddings-and-output-weights"],
]


def shown(folder, words):
    script = folder / "train.sh"
    script.write_text(f"torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py {shlex.join(words)}\n")
    return json.loads(cli("script", "show", script, "--json").stdout)


def test_megatron_and_the_script_reader_agree(tmp_path):
    if not list(OTHER_PYTHON.parent.parent.glob(".megatron-*")):
        pytest.skip("run scripts/setup-megatron")
    chance = random.Random(14)
    chosen = [" ".join(chance.choice(choices) for choices in CHOICES).split() for _ in range(JOBS)]
    (tmp_path / "jobs.json").write_text(json.dumps([COMMON.split() + words for words in chosen]))
    done = execute(
        OTHER_PYTHON,
        ROOT / "tests/programs/megatron_arguments.py",
        tmp_path / "jobs.json",
        LD_PRELOAD=LIBRARY,
        PROFILE_AGENT_OUTPUT=tmp_path / "out",
        WORLD_SIZE=DEVICES,
        CUDA_DEVICE_MAX_CONNECTIONS=1,
    )
    answer = json.loads(done.stdout.splitlines()[-1])
    assert shown(tmp_path, answer["flags"])["unrecognised_flags"] == []

    accepted = [(words, job) for words, job in zip(chosen, answer["jobs"]) if job]
    assert len(accepted) > JOBS / 2, done.stderr
    for words, job in accepted:
        script = shown(tmp_path, COMMON.split() + words)
        assert job["model"].pop("vocab_multiple") == 128 * job["layout"]["tp"]
        assert (job["model"], job["layout"]) == (script["model"], script["layout"]), words
        # Every flag chosen here bears on cost, and no default is taken for one.
        recorded = " ".join(job["switches"]).replace("=", " ")
        assert recorded.endswith(" ".join(words).replace("=", " ")) and not job["implied_switches"]
        assert "/home" not in json.dumps(job) and "mine" not in json.dumps(job)
