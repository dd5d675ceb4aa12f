"""Describes the layers that a Megatron job has built, so that two layouts can be shown to be one model."""

from __future__ import annotations

import enum
import functools
import sys
from typing import Any

# `nn.Module`'s own state.
NOT_SETTINGS = ("training",)


def describe(chunks: list[Any]) -> list[dict[str, Any]]:
    """Each element of this rank's lists of layers, in the order in which a token meets them."""
    layers = []
    for number, chunk in enumerate(chunks):
        for path, layer in _layers_of(chunk, ""):
            layers.append({"chunk": number, "path": path, **_describe_layer(layer)})
    return layers


def _layers_of(module: Any, prefix: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    for name, child in module.named_children():
        if name == "layers":
            found += [(f"{prefix}layers.{place}", layer) for place, layer in child.named_children()]
        else:
            # Wrappers hold the model as `module`, and which there are depends on the layout.
            found += _layers_of(child, prefix if name == "module" else f"{prefix}{name}.")
    return found


def _describe_layer(layer: Any) -> dict[str, Any]:
    parts = dict(layer.named_modules())
    return {
        "classes": {path: type(part).__name__ for path, part in parts.items()},
        "settings": {
            f"{path}.{name}".lstrip("."): value
            for path, part in parts.items()
            for name, value in _settings(part).items()
        },
        "sizes": {name: _whole_shape(parameter) for name, parameter in layer.named_parameters()},
    }


def _settings(module: Any) -> dict[str, Any]:
    settings = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name in NOT_SETTINGS:
            continue
        if isinstance(value, (tuple, list)) and all(_is_plain(item) for item in value):
            settings[name] = [_plain(item) for item in value]
        elif _is_plain(value):
            settings[name] = _plain(value)
    return settings


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (bool, int, float, str, enum.Enum))


def _plain(value: Any) -> Any:
    # JSON has no infinity, and no enumerations.
    return repr(value) if isinstance(value, (float, enum.Enum)) else value


def _whole_shape(parameter: Any) -> list[int]:
    """Its shape before tensor parallelism split it. Experts are those of this rank."""
    shape = list(parameter.shape)
    if getattr(parameter, "tensor_model_parallel", False) and shape:
        is_expert = not getattr(parameter, "allreduce", True)
        shape[parameter.partition_dim] *= _tensor_parallel_size(is_expert)
    return shape


@functools.lru_cache(maxsize=None)
def _tensor_parallel_size(is_expert: bool) -> int:
    state = sys.modules["megatron.core.parallel_state"]
    if is_expert and hasattr(state, "get_expert_tensor_parallel_world_size"):
        return int(state.get_expert_tensor_parallel_world_size())
    return int(state.get_tensor_model_parallel_world_size())
