"""What a running Megatron or MindSpeed job gives away. Nothing is imported that the job has not."""

from __future__ import annotations

import copy
import sys
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from . import tree

DUALPIPE_SCHEDULE = "mindspeed.core.pipeline_parallel.dualpipev.dualpipev_schedules"


def parallel_state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def parsed_arguments() -> Any:
    """Megatron-LM's parsed command line. A job on Megatron-Core alone has none."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    calculators = sys.modules.get("megatron.core.num_microbatches_calculator")
    calculator = getattr(calculators, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    size = getattr(calculator, "micro_batch_size", None)
    if arguments is not None and size:
        # MindSpeed-LLM's DPO doubles the argument while the model runs. The calculator keeps the job's own.
        arguments = copy.copy(arguments)
        arguments.micro_batch_size = size
    return arguments


def is_model(model: nn.Module) -> bool:
    config = None if parallel_state() is None else tree.attribute(model, "config")
    return tree.attribute(config, "tensor_model_parallel_size") is not None


def adapted_model(module: nn.Module) -> nn.Module | None:
    """The model inside PEFT's wrappers, which MindSpeed-LLM puts around it for LoRA."""
    if parallel_state() is None or not tree.is_a(module, "PeftModel"):
        return None
    wrapper: Any = module
    model: nn.Module = wrapper.get_base_model()
    return model if is_model(model) else None


def chunk(model: nn.Module) -> int | None:
    """The model's virtual stage, or its half of a DualPipeV stage. It must be about to run."""
    if not is_model(model):
        return None
    # Only DualPipeV's schedule sets this, before it runs a chunk.
    half = getattr(sys.modules.get(DUALPIPE_SCHEDULE), "_DUALPIPE_CHUNK", None)
    if half is not None:
        return int(half)
    state = parallel_state()
    if not state.get_virtual_pipeline_model_parallel_world_size():
        return None
    stage = getattr(model, "vp_stage", None)
    # Older versions keep it in the parallel state while the chunk runs.
    return int(state.get_virtual_pipeline_model_parallel_rank() or 0) if stage is None else int(stage)


def layer_number(layer: nn.Module, place: int) -> int:
    """A layer's number in the whole model, from 0, given its place in its own list."""
    state = parallel_state()
    number = None if state is None else tree.attribute(layer, "layer_number")
    if not isinstance(number, int) or number <= 0:
        return place
    listed = getattr(parsed_arguments(), "num_layer_list", None)
    if not listed or tree.is_a(layer, "MultiTokenPredictionLayer"):
        return number - 1
    # MindSpeed-LLM numbers its layers as if the stages were even, so two stages can share a number.
    counts = listed.split(",") if isinstance(listed, str) else listed
    return sum(map(int, counts[: state.get_pipeline_model_parallel_rank()])) + place


def layer_kind(layer: nn.Module) -> str:
    if tree.is_a(layer, "MultiTokenPredictionLayer"):
        return "mtp_layer"
    if tree.is_a(layer, "NoopTransformerLayer"):
        return "noop_layer"
    names = (name for part in tree.modules(layer) for name, _ in tree.named_children(part))
    return "moe_layer" if "experts" in names else "layer"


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
