"""Megatron-Core's GPT, on CPU, NPUs or GPUs. It takes Megatron-LM's flags and knows nothing of profile-agent.

torchrun --nproc-per-node 2 examples/megatron_gpt.py --pipeline-model-parallel-size 2
"""

from __future__ import annotations

import argparse
import importlib
import os
from typing import Any, Iterator

import megatron_cpu
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models import backends
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig, transformer_block
from megatron.core.transformer.module import Float16Module
from torch import Tensor


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    counts = {
        "train-iters": 12,
        "num-layers": 4,
        "hidden-size": 128,
        "ffn-hidden-size": None,
        "num-attention-heads": 4,
        "num-query-groups": None,
        "kv-channels": None,
        "seq-length": 64,
        "vocab-size": 512,
        "micro-batch-size": 1,
        "global-batch-size": 4,
        "tensor-model-parallel-size": 1,
        "pipeline-model-parallel-size": 1,
        "expert-model-parallel-size": 1,
        "num-layers-per-virtual-pipeline-stage": None,
        "decoder-first-pipeline-num-layers": None,
        "decoder-last-pipeline-num-layers": None,
        "num-experts": None,
        "moe-router-topk": 2,
        "recompute-num-layers": None,
    }
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    switches = [
        "sequence-parallel",
        "use-distributed-optimizer",
        "overlap-grad-reduce",
        "group-query-attention",
        "swiglu",
        "untie-embeddings-and-output-weights",
        "bf16",
    ]
    for name in switches:
        parser.add_argument(f"--{name}", action="store_true")
    for name in ("attention-dropout", "hidden-dropout"):
        parser.add_argument(f"--{name}", type=float, default=0.0)
    parser.add_argument("--recompute-granularity", choices=["full", "selective"])
    parser.add_argument("--recompute-method", choices=["uniform", "block"])
    parser.add_argument("--distributed-backend", choices=["gloo", "hccl", "nccl"], default="gloo")
    return parser.parse_args()


def choose_device(options: argparse.Namespace) -> None:
    """Megatron is written for CUDA, so on any other device its calls are redirected."""
    if options.distributed_backend == "gloo":
        megatron_cpu.install()
        return
    if options.distributed_backend == "hccl":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    megatron_cpu.do_without_cuda()


def configure(options: argparse.Namespace) -> Any:
    per_chunk, stages = options.num_layers_per_virtual_pipeline_stage, options.pipeline_model_parallel_size
    shared = {
        name: value for name, value in vars(options).items() if name in TransformerConfig.__dataclass_fields__
    }
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    return TransformerConfig(
        **shared,
        gated_linear_unit=options.swiglu,
        activation_func=torch.nn.functional.silu if options.swiglu else torch.nn.functional.gelu,
        virtual_pipeline_model_parallel_size=per_chunk and options.num_layers // stages // per_chunk,
        num_layers_in_first_pipeline_stage=options.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=options.decoder_last_pipeline_num_layers,
        num_moe_experts=options.num_experts,
        moe_token_dispatcher_type="allgather",
        add_bias_linear=not options.num_experts,
        use_cpu_initialization=options.distributed_backend == "gloo",
        params_dtype=dtype,
        pipeline_dtype=dtype,
        deallocate_pipeline_outputs=True,
        # Batched transfers on gloo mix up the two directions between two interleaved stages.
        batch_p2p_comm=False,
        finalize_model_grads_func=finalize_model_grads,
    )


def build_chunks(options: argparse.Namespace, config: Any) -> list[Any]:
    backends.LNImpl = transformer_block.LayerNormImpl = megatron_cpu.LayerNorm
    virtual = config.virtual_pipeline_model_parallel_size
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=options.use_distributed_optimizer,
        overlap_grad_reduce=options.overlap_grad_reduce,
        grad_reduce_in_fp32=options.bf16,
    )
    chunks = []
    for stage in range(virtual) if virtual else [None]:
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=options.num_experts),
            vocab_size=options.vocab_size,
            max_sequence_length=options.seq_length,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
        ).cuda()
        if options.bf16:
            model = Float16Module(config, model)
        chunks.append(DistributedDataParallel(config, ddp, model))
    if options.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if virtual else chunks[0].no_sync
    return chunks


def batches(options: argparse.Namespace) -> Iterator[Tensor]:
    """Sequences that count up from a random start. Every stage of a pipeline draws the same ones."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        starts = torch.randint(options.vocab_size, (options.micro_batch_size, 1), generator=generator)
        yield ((starts + torch.arange(options.seq_length + 1)) % options.vocab_size).cuda()


def forward_step(data: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    tokens = next(data)
    batch, length = tokens.shape[0], tokens.shape[1] - 1
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
    positions = torch.arange(length, device=tokens.device).expand(batch, length)
    output = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return output, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def train_step(
    options: argparse.Namespace, chunks: list[Any], data: list[Any], optimizer: Any
) -> list[float]:
    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    across_ranks = options.micro_batch_size * parallel_state.get_data_parallel_world_size()
    results = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=data,
        model=chunks,
        num_microbatches=options.global_batch_size // across_ranks,
        seq_length=options.seq_length,
        micro_batch_size=options.micro_batch_size,
        forward_only=False,
    )
    optimizer.step()
    return [result["loss"] for result in results]


def main() -> None:
    options = parse_options()
    choose_device(options)
    torch.distributed.init_process_group(options.distributed_backend)
    config = configure(options)
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        config.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
    )
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = build_chunks(options, config)
    sharded = options.use_distributed_optimizer
    settings = OptimizerConfig(
        lr=3e-3, use_distributed_optimizer=sharded, bf16=options.bf16, params_dtype=config.params_dtype
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    data = [batches(options) for _ in chunks]
    for step in range(options.train_iters):
        losses = train_step(options, chunks, data, optimizer)
        if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
            print(f"step {step} loss {sum(losses) / len(losses)}", flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
