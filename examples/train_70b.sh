#!/usr/bin/env bash
# A GPT of 70 billion parameters on 64 NPUs, for `profile-agent rehearse`.
export CUDA_DEVICE_MAX_CONNECTIONS=1
export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True

torchrun --nnodes 8 --nproc_per_node 8 --node_rank "${NODE_RANK:-0}" \
    --master_addr "${MASTER_ADDR:-127.0.0.1}" --master_port "${MASTER_PORT:-29512}" \
    "$(dirname "$0")/megatron_gpt.py" \
    --distributed-backend hccl \
    --tensor-model-parallel-size 8 \
    --pipeline-model-parallel-size 4 \
    --sequence-parallel \
    --use-distributed-optimizer \
    --recompute-granularity selective \
    --num-layers 80 \
    --hidden-size 8192 \
    --ffn-hidden-size 28672 \
    --num-attention-heads 64 \
    --group-query-attention \
    --num-query-groups 8 \
    --swiglu \
    --seq-length 4096 \
    --vocab-size 128256 \
    --untie-embeddings-and-output-weights \
    --attention-dropout 0 \
    --hidden-dropout 0 \
    --bf16 \
    --micro-batch-size 1 \
    --global-batch-size 256 \
    --train-iters 1000
