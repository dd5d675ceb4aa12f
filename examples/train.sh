#!/usr/bin/env bash
# A launch script as people write them, for megatron_gpt.py on two CPU ranks.
export OMP_NUM_THREADS=1

GPUS_PER_NODE=2
TP=2
PP=1
MBS=1
GBS=16

DISTRIBUTED_ARGS="
    --nproc_per_node $GPUS_PER_NODE \
    --nnodes 1 \
    --master_addr 127.0.0.1 \
    --master_port ${MASTER_PORT:-29511}
"

GPT_ARGS="
    --tensor-model-parallel-size $TP \
    --pipeline-model-parallel-size $PP \
    --num-layers 4 \
    --hidden-size 128 \
    --num-attention-heads 4 \
    --seq-length 128 \
    --vocab-size 512 \
    --attention-dropout 0 \
    --hidden-dropout 0 \
    --micro-batch-size $MBS \
    --global-batch-size $GBS \
    --recompute-granularity full \
    --recompute-method uniform \
    --recompute-num-layers 1 \
    --train-iters 12
"

mkdir -p out
# shellcheck disable=SC2086 # The flags are meant to split.
torchrun $DISTRIBUTED_ARGS "$(dirname "$0")/megatron_gpt.py" $GPT_ARGS | tee out/train.log
