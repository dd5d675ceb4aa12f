"""What a running Megatron or MindSpeed job gives away. Nothing is imported that the job has not."""

from __future__ import annotations

import copy
import sys
from types import FrameType, ModuleType
from typing import Any

from torch import nn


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


def is_a(module: nn.Module, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)


def is_model(model: nn.Module) -> bool:
    return parallel_state() is not None and hasattr(
        getattr(model, "config", None), "tensor_model_parallel_size"
    )


def chunk(model: nn.Module) -> int | None:
    """The model's virtual stage. Older versions keep it in the parallel state while the chunk runs."""
    if not is_model(model) or not parallel_state().get_virtual_pipeline_model_parallel_world_size():
        return None
    stage = getattr(model, "vp_stage", None)
    return (
        int(parallel_state().get_virtual_pipeline_model_parallel_rank() or 0) if stage is None else int(stage)
    )


def layer_number(layer: nn.Module) -> int | None:
    """A layer's number in the whole model, from 0."""
    number = getattr(layer, "layer_number", None) if parallel_state() is not None else None
    return number - 1 if isinstance(number, int) and number > 0 else None


def layer_kind(layer: nn.Module) -> str:
    if is_a(layer, "MultiTokenPredictionLayer"):
        return "mtp_layer"
    if is_a(layer, "NoopTransformerLayer"):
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
