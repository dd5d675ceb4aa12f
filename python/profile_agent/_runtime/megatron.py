"""What a running Megatron or MindSpeed job gives away. Nothing is imported that the job has not."""

from __future__ import annotations

import sys
from types import FrameType, ModuleType
from typing import Any

from torch import nn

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


def _state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def _arguments() -> Any:
    """Megatron-LM's parsed command line. A job on Megatron-Core alone has none."""
    return getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)


def _is_a(module: nn.Module, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)


def is_model(model: nn.Module) -> bool:
    return _state() is not None and hasattr(getattr(model, "config", None), "tensor_model_parallel_size")


def chunk(model: nn.Module) -> int | None:
    """The model's virtual stage. Older versions keep it in the parallel state while the chunk runs."""
    if not is_model(model) or not _state().get_virtual_pipeline_model_parallel_world_size():
        return None
    stage = getattr(model, "vp_stage", None)
    return int(_state().get_virtual_pipeline_model_parallel_rank() or 0) if stage is None else int(stage)


def layer_number(layer: nn.Module) -> int | None:
    """A layer's number in the whole model, from 0."""
    number = getattr(layer, "layer_number", None) if _state() is not None else None
    return number - 1 if isinstance(number, int) and number > 0 else None


def layer_kind(layer: nn.Module) -> str:
    if _is_a(layer, "MultiTokenPredictionLayer"):
        return "mtp_layer"
    if _is_a(layer, "NoopTransformerLayer"):
        return "noop_layer"
    return (
        "moe_layer"
        if any(name.rpartition(".")[2] == "experts" for name, _ in layer.named_modules())
        else "layer"
    )


def loss_owner(model: nn.Module) -> type | None:
    return next((base for base in type(model).__mro__ if "compute_language_model_loss" in vars(base)), None)


def optimizer_classes() -> list[type]:
    """Megatron's optimizers are no torch optimizers, and do much of their work around the inner step."""
    base = getattr(sys.modules.get("megatron.core.optimizer.optimizer"), "MegatronOptimizer", None)
    classes = [] if base is None else [base]
    for known in classes:
        classes.extend(known.__subclasses__())
    return classes


def train_step_owners() -> list[ModuleType]:
    """The modules through which the running `train_step` may be called next time.

    MindSpeed imports the function by name and replaces it late, so only the stack says who calls what.
    """
    if "megatron.core" not in sys.modules:
        return []
    names: set[str] = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if names or frame.f_code.co_name == "train_step":
            names.add(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    modules = (sys.modules.get(name) for name in sorted(names))
    return [module for module in modules if module is not None and callable(vars(module).get("train_step"))]


def describe(root: nn.Module, model: Any) -> dict[str, Any]:
    """The job's sizes and layout, in the shape of `Job` in `capture/records.rs`."""
    state, config, arguments = _state(), model.config, _arguments()
    ddp_config = getattr(root, "ddp_config", None)
    sources = [source for source in (arguments, config, ddp_config) if source is not None]

    def stated(*names: str) -> Any:
        values = (getattr(source, name, None) for name in names for source in sources)
        return next((value for value in values if value), None)

    names = dict(SIZES, **(EXPERT_SIZES if stated("num_moe_experts") else {}))
    if stated("multi_latent_attention"):
        names.update(q_lora_rank="q_lora_rank", kv_lora_rank="kv_lora_rank")
    sizes: dict[str, Any] = {
        key: value for key, name in names.items() if isinstance(value := stated(name), int)
    }
    sizes.update(
        vocab_size=getattr(model, "vocab_size", None),
        seq_length=getattr(arguments, "seq_length", None),
        swiglu=bool(stated("gated_linear_unit")),
        untied_embeddings=not getattr(model, "share_embeddings_and_output_weights", False),
        flash_attention=bool(stated("use_flash_attn"))
        or any(_is_a(m, "TEDotProductAttention") for m in model.modules()),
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
        "sp": bool(getattr(config, "sequence_parallel", False)),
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
