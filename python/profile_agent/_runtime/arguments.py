"""Reads the sizes and the layout of a Megatron or MindSpeed job from its arguments and configuration."""

from __future__ import annotations

from typing import Any

from torch import nn

from . import megatron

SIZES = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "ffn_hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_query_groups",
    "kv_channels": "kv_channels",
    "mtp_num_layers": "mtp_num_layers",
}
EXPERT_SIZES = {
    "num_experts": "num_moe_experts",
    "moe_router_topk": "moe_router_topk",
    "moe_ffn_hidden_size": "moe_ffn_hidden_size",
    "moe_shared_ffn_hidden_size": "moe_shared_expert_intermediate_size",
}
FUSED = {"mc2": ("use_ascend_mc2",), "coc": ("use_ascend_coc",), "userbuffers": ("tp_comm_overlap",)}
# A switch bears on cost when its name has one of these in it.
COST_WORDS = (
    "overlap",
    "swap",
    "recompute",
    "offload",
    "reuse",
    "flash",
    "ascend",
    "fsdp",
    "fp8",
    "zero",
    "compress",
)


def describe(root: nn.Module | None, model: Any) -> dict[str, Any]:
    """The job's sizes and layout, in the shape of `Job` in `capture/records.rs`.

    There is no root and no model where the job ran out of memory while it built them.
    """
    state, arguments = megatron.parallel_state(), megatron.parsed_arguments()
    config = getattr(model, "config", None)
    modules = [] if model is None else model.modules()
    ddp_config = getattr(root, "ddp_config", None)
    sources = [source for source in (arguments, config, ddp_config) if source is not None]

    def stated(*names: str) -> Any:
        values = (getattr(source, name, None) for name in names for source in sources)
        return next((value for value in values if value), None)

    is_tied = model is None and not stated("untie_embeddings_and_output_weights")
    names = dict(SIZES, **(EXPERT_SIZES if stated("num_moe_experts") else {}))
    if stated("multi_latent_attention"):
        names.update(q_lora_rank="q_lora_rank", kv_lora_rank="kv_lora_rank")
    sizes: dict[str, Any] = {
        key: value for key, name in names.items() if isinstance(value := stated(name), int)
    }
    sizes.update(
        vocab_size=getattr(model, "vocab_size", None) or stated("padded_vocab_size"),
        seq_length=getattr(arguments, "seq_length", None),
        swiglu=bool(stated("gated_linear_unit", "swiglu")),
        untied_embeddings=not getattr(model, "share_embeddings_and_output_weights", is_tied),
        flash_attention=bool(stated("use_flash_attn"))
        or any(megatron.is_a(m, "TEDotProductAttention") for m in modules),
        dropout=bool(stated("hidden_dropout", "attention_dropout")),
        dtype="bf16" if stated("bf16") else "fp16" if stated("fp16") else "fp32",
    )
    granularity = stated("recompute_granularity")
    by_block = granularity == "full" and stated("recompute_method") == "block"
    layout = {
        "tp": state.get_tensor_model_parallel_world_size(),
        "pp": state.get_pipeline_model_parallel_world_size(),
        "dp": state.get_data_parallel_world_size(),
        "cp": state.get_context_parallel_world_size(),
        "ep": state.get_expert_model_parallel_world_size() or 1,
        "vpp": state.get_virtual_pipeline_model_parallel_world_size() or 1,
        "sp": bool(getattr(config or arguments, "sequence_parallel", False)),
        "mbs": stated("micro_batch_size") or 0,
        "dist_opt": bool(stated("use_distributed_optimizer")),
        "recompute": granularity == "full",
        "recompute_layers": stated("recompute_num_layers") if by_block else None,
        "selective_recompute": granularity == "selective",
    }
    layout["num_layer_list"] = _uneven_stages(stated, layout["pp"])
    switched_on = {name for source in sources for name, value in vars(source).items() if value is True}
    switches = {name for name in switched_on if any(word in name for word in COST_WORDS)}
    if stated("schedules_method"):
        switches.add("schedules_method")
    return {
        "model": sizes,
        "layout": layout,
        "global_batch_size": stated("global_batch_size"),
        "stage": state.get_pipeline_model_parallel_rank(),
        "fused_communication": [kind for kind, flags in FUSED.items() if stated(*flags)],
        "switches": sorted("--" + name.replace("_", "-") for name in switches),
    }


def _uneven_stages(stated: Any, stages: int) -> list[int]:
    listed = stated("num_layer_list")
    if listed:
        counts = listed.split(",") if isinstance(listed, str) else listed
        return [int(count) for count in counts]
    first, last = stated("num_layers_in_first_pipeline_stage"), stated("num_layers_in_last_pipeline_stage")
    ends = [count for count in (first, last) if count]
    if not ends or stages < 2:
        return []
    middle = (stated("num_layers") - sum(ends)) // max(stages - len(ends), 1)
    return [first or middle, *[middle] * (stages - 2), last or middle]
