"""What a rank keeps from step to step: its weights, their gradients, and the optimizers' state."""

from __future__ import annotations

import sys
from typing import Any, Iterable

import torch
from torch import nn

from . import tree


def held_bytes(tensors: Iterable[Any]) -> int:
    """What this rank holds: of a sharded tensor, its shard."""
    total = 0
    for tensor in tensors:
        if not isinstance(tensor, nn.UninitializedParameter):
            shard = tree.attribute(tensor, "_local_tensor")
            held = tensor if shard is None else shard
            total += held.numel() * held.element_size()
    return total


def of_weights(parameters: list[Any]) -> dict[str, int]:
    buffers = (tree.attribute(parameter, "main_grad") for parameter in parameters)
    return {
        "parameter_bytes": held_bytes(parameters),
        "trained_bytes": held_bytes(parameter for parameter in parameters if parameter.requires_grad),
        "gradient_buffer_bytes": held_bytes(buffer for buffer in buffers if _is_tensor(buffer)),
    }


def of_optimizer(optimizer: Any, parameters: list[Any], device: torch.device) -> int:
    """Its state on `device`, and the copies of the weights that it updates in place of the model's own."""
    own = set(map(id, parameters))
    groups, state = vars(optimizer).get("param_groups", ()), vars(optimizer).get("state", {})
    types = {parameter.dtype for parameter in parameters}
    # In the model's own type, a distributed optimizer's parameter is a view of the model's.
    tensors = [
        one for group in groups for one in group["params"] if id(one) not in own and one.dtype not in types
    ]
    for entry in dict.values(state) if isinstance(state, dict) else ():
        tensors.extend(dict.values(entry) if isinstance(entry, dict) else ())
    return held_bytes(
        tensor for tensor in tensors if _is_tensor(tensor) and tensor.device.type == device.type
    )


def sharding(root: nn.Module) -> dict[str, Any] | None:
    """How a layer is sharded under FSDP. The outermost unit keeps its weights gathered in any case."""
    units = [unit for unit in (_fsdp2(module) or _fsdp(module) for module in tree.modules(root)) if unit]
    if not units:
        return None
    # Experts may have a smaller group of their own.
    largest_group = max(unit["shard_size"] for unit in units)
    widest = [unit for unit in units if unit["shard_size"] == largest_group]
    # The first and the last units are the embedding and the output layer, which are often set apart.
    layer = widest[len(widest) // 2]
    embeddings = (module for module in tree.modules(root) if issubclass(type(module), nn.Embedding))
    return {
        **layer,
        "is_one_unit": len(units) == 1,
        "has_several_groups": len(widest) < len(units),
        "ends_are_units": any(map(_fsdp2, embeddings)),
        # MindSpeed-LLM's trainer refuses a group of any other size.
        "needs_all_ranks": "mindspeed_llm.fsdp2" in sys.modules,
    }


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor)


def _fsdp2(module: Any) -> dict[str, Any] | None:
    if not tree.is_a(module, "FSDPModule"):
        return None
    state = vars(module._get_fsdp_state())
    groups = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
    size = getattr(getattr(groups[0], "mesh_info", None), "shard_mesh_size", None)
    if size is None:
        return None
    reshards = getattr(groups[0], "post_forward_mesh_info", None) is not None
    width = _gathered_width(module, getattr(groups[0], "mp_policy", None))
    return {"kind": "fsdp2", "shard_size": size, "reshards": reshards, "gathered_width": width}


def _fsdp(module: Any) -> dict[str, Any] | None:
    if not tree.is_a(module, "FullyShardedDataParallel"):
        return None
    strategy = getattr(vars(module).get("sharding_strategy"), "name", "")
    size = 1 if strategy == "NO_SHARD" else vars(module).get("world_size", 1)
    reshards = strategy in ("FULL_SHARD", "HYBRID_SHARD")
    width = _gathered_width(module, vars(module).get("mixed_precision"))
    return {"kind": "fsdp", "shard_size": size, "reshards": reshards, "gathered_width": width}


def _gathered_width(module: Any, policy: Any) -> float | None:
    gathered = getattr(policy, "param_dtype", None)
    stored = next(iter(tree.parameters(module)), None)
    if gathered is None or stored is None:
        return None
    return float(torch.finfo(gathered).bits / (8 * stored.element_size()))
