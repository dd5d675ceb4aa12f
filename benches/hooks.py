"""What a measured module call costs, beside no hooks, empty Python hooks and torch.profiler.

The variants take turns in one process, and each figure is the fastest of its batches.
"""

from __future__ import annotations

import contextlib
import gc
import tempfile
import time
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor, nn

import profile_agent

LAYERS = 200
ROUNDS = 150


class Layer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.neg()


def stack() -> nn.Sequential:
    return nn.Sequential(*(Layer() for _ in range(LAYERS)))


def with_empty_hooks() -> nn.Sequential:
    model = stack()
    for layer in model:
        layer.register_forward_pre_hook(lambda module, args, kwargs: None, with_kwargs=True)
        layer.register_forward_hook(lambda module, args, kwargs, output: None, with_kwargs=True)
    return model


def microseconds_a_call(model: nn.Module, around: Callable[[], ContextManager[Any]], gradient: bool) -> float:
    x = torch.ones(1, requires_grad=gradient)
    with around(), torch.set_grad_enabled(gradient):
        start = time.thread_time_ns()
        result = model(x)
        elapsed = time.thread_time_ns() - start
        del result
    return elapsed / LAYERS / 1000


def main() -> None:
    torch.set_num_threads(1)
    gc.disable()
    measured = stack()
    variants: dict[str, tuple[nn.Module, Callable[[], ContextManager[Any]]]] = {
        "no hooks": (stack(), contextlib.nullcontext),
        "empty Python hooks": (with_empty_hooks(), contextlib.nullcontext),
        "profile-agent": (measured, profile_agent.step),
        "torch.profiler": (stack(), lambda: torch.profiler.profile(profile_memory=True, record_shapes=True)),
    }
    with tempfile.TemporaryDirectory() as folder:
        profile_agent.attach(measured, output=folder, module_steps=2 * ROUNDS + 1, log="error")
        for gradient, goal in [(False, 2), (True, 5)]:
            best = dict.fromkeys(variants, float("inf"))
            for _ in range(ROUNDS):
                for name, (model, around) in variants.items():
                    best[name] = min(best[name], microseconds_a_call(model, around, gradient))
            added = {name: cost - best["no hooks"] for name, cost in best.items()}
            print(
                f"A forward call {'with' if gradient else 'without'} a gradient (goal: {goal} times or less)"
            )
            for name, cost in best.items():
                ratio = added[name] / added["empty Python hooks"]
                print(f"  {name:20}{cost:7.2f} us, adds {added[name]:6.2f} us, ratio {ratio:5.2f}")
        profile_agent.detach()


if __name__ == "__main__":
    main()
