"""Lets Megatron-Core train on CPU over gloo, by answering its CUDA calls."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable

import torch

# Megatron names every optional GPU package that it does not find.
warnings.simplefilter("ignore")

CPU = torch.device("cpu")


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = CPU
        return function(*args, **kwargs)

    return wrapper


def _cuda_type_name(tensor: torch.Tensor, *args: Any, _type: Any = torch.Tensor.type, **kwargs: Any) -> Any:
    # Megatron's optimizers compare this name with torch.cuda.FloatTensor.
    result = _type(tensor, *args, **kwargs)
    return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def install() -> None:
    # Stands for the device's generator, which Megatron seeds and swaps apart from the host's.
    generator = torch.Generator()
    _replace(torch, zeros=_on_cpu(torch.zeros), tensor=_on_cpu(torch.tensor), empty=_on_cpu(torch.empty))
    _replace(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor)
    _replace(
        torch.cuda,
        current_device=lambda: CPU,
        synchronize=lambda *args: None,
        current_stream=lambda *args: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=generator.manual_seed,
        get_rng_state=lambda *args: generator.get_state(),
    )
    from megatron.core.tensor_parallel import random

    do_without_cuda()
    _replace(
        random,
        _get_cuda_rng_state=lambda *args, **kwargs: generator.get_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: generator.set_state(state),
    )


def do_without_cuda() -> None:
    """What any device but a GPU with Transformer Engine needs."""
    from megatron.core.transformer.moe import moe_utils

    _replace(torch.Tensor, type=_cuda_type_name)
    # Without Transformer Engine the router reads this name, which nothing has set.
    _replace(moe_utils, te_general_gemm=None)


class LayerNorm(torch.nn.LayerNorm):
    """Megatron's own wrapper of this refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **unused: Any) -> None:
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            _replace(parameter, sequence_parallel=config.sequence_parallel)
