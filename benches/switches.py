"""Times the planning commands on DeepSeek-V3 for 512 devices. The goal is a second of CPU for each.

Run it after `cargo build --release`:

    python benches/switches.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from planner import measure

MODEL = """--num-layers 64 --noop-layers 61,62,63 --hidden-size 7168 --ffn-hidden-size 18432
    --num-attention-heads 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512
    --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --first-k-dense-replace 3
    --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-router-num-groups 8
    --moe-router-group-topk 4 --moe-shared-expert-intermediate-size 2048 --mtp-num-layers 1
    --vocab-size 129280 --seq-length 4096 --swiglu --untie-embeddings-and-output-weights
    --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --bf16 --use-flash-attn
    --transformer-impl local --moe-grouped-gemm --moe-token-dispatcher-type alltoall
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 8
    --expert-model-parallel-size 32 --expert-tensor-parallel-size 1 --use-distributed-optimizer
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --micro-batch-size 1 --global-batch-size 3840"""
# The device, the devices of a node, and the script's own switches. The fewer those, the more layouts remain.
JOBS = [
    ("a3", 16, "--schedules-method dualpipev --moe-fb-overlap --swap-optimizer"),
    ("910b2", 8, "--moe-alltoall-overlap-comm --reuse-fp32-param"),
]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "train.sh"
        for device, width, switches in JOBS:
            launcher = f"torchrun --nproc_per_node {width} --nnodes {512 // width}"
            script.write_text(f"{launcher} pretrain_gpt.py {' '.join(MODEL.split())} {switches}\n")
            for title, words in (
                ("search --switches all", ["search", "--switches=all"]),
                ("search -o", ["search", "-o", folder]),
                ("next", ["next"]),
            ):
                seconds, mib = measure([*words, "--script", str(script), "--device", device], 3)
                print(f"{title} on {device}: {1e3 * seconds:.0f} ms, {mib:.0f} MiB")


if __name__ == "__main__":
    main()
