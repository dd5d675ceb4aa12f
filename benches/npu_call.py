"""The cost of a measured module call on real torch_npu, beside hooks that do what AutoPatcher's do.

Run by benches/npu-call. All variants alternate in one process, and the figures are medians of the process's
CPU time, less that of a module without hooks. The stand-in CANN answers at once, so these are host costs.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import profile_agent

ROUNDS = 41
CHAIN = 50
CHAINS = {"bare": 20, "empty": 20, "agent": 20, "patcher": 2}


class Block(nn.Module):
    """A view makes an autograd node and launches nothing, so the hooks' cost stands out."""

    def forward(self, x: torch.Tensor, make_node: bool) -> torch.Tensor:
        return torch.ops.aten._unsafe_view(x, (8,)) if make_node else x


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(8, device="npu"))
        self.agent = Block()


def hook_like_autopatcher(module: nn.Module) -> None:
    npu: Any = torch.get_device_module("npu")
    found: dict[str, float] = {}

    def before(*_: object) -> None:
        npu.synchronize()
        found["memory"] = npu.memory_allocated()
        found["peak"] = npu.max_memory_allocated()
        npu.reset_peak_memory_stats()
        found["time"] = time.time()

    def after(*_: object) -> None:
        npu.synchronize()
        found["time"] = time.time() - found["time"]
        found["peak"] = npu.max_memory_allocated() - found["memory"]
        found["memory"] = npu.memory_allocated() - found["memory"]

    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)


def time_calls(block: nn.Module, chains: int, start: torch.Tensor, gradient: bool) -> tuple[float, float]:
    """Microseconds a call: forward, and backward."""
    forward = backward = 0
    for _ in range(chains):
        x, began = start, time.process_time_ns()
        with torch.set_grad_enabled(gradient):
            for _ in range(CHAIN):
                x = block(x, gradient)
        turned = time.process_time_ns()
        if gradient:
            torch.autograd.grad(x, start, start.detach())
        forward, backward = forward + turned - began, backward + time.process_time_ns() - turned
    return forward / (1000 * chains * CHAIN), backward / (1000 * chains * CHAIN)


def main() -> None:
    torch.get_device_module("npu").set_device(0)
    model = Model()
    blocks = {"bare": Block(), "empty": Block(), "agent": model.agent, "patcher": Block()}
    blocks["empty"].register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    blocks["empty"].register_forward_hook(lambda *_: None, with_kwargs=True)
    hook_like_autopatcher(blocks["patcher"])
    samples: dict[tuple[str, bool], list[tuple[float, float]]] = {}

    def forward() -> None:
        for gradient in (False, True):
            for name, block in blocks.items():
                sample = time_calls(block, CHAINS[name], model.weight, gradient)
                samples.setdefault((name, gradient), []).append(sample)

    setattr(model, "forward", forward)  # noqa: B010
    with tempfile.TemporaryDirectory() as folder:
        profile_agent.attach(model, folder, backend="torch-npu", module_steps=ROUNDS + 1, log="warn", rank=1)
        for _ in range(ROUNDS):
            with profile_agent.step():
                model()
        profile_agent.detach()
        (capture,) = (path.read_bytes() for path in Path(folder).glob("*.pacap"))
    # No call's record is shorter than 16 bytes.
    if b'"backend":"torch-npu"' not in capture or len(capture) < 16 * 3 * ROUNDS * CHAINS["agent"] * CHAIN:
        raise SystemExit("the agent did not measure every call through the torch-npu back end")

    def added(name: str, gradient: bool, part: int = 0) -> float:
        pairs = zip(samples[name, gradient], samples["bare", gradient])
        return statistics.median(own[part] - bare[part] for own, bare in pairs)

    print(
        f"{'microseconds added to a call':34}{'empty hooks':>12}{'agent':>8}{'AutoPatcher':>13}{'ratio':>7}"
    )
    for title, gradient in (("forward, no gradient", False), ("forward, with a gradient", True)):
        empty, agent, patcher = (added(name, gradient) for name in ("empty", "agent", "patcher"))
        print(f"{title:34}{empty:12.2f}{agent:8.2f}{patcher:13.1f}{patcher / agent:7.0f}")
    print(f"{'its backward':34}{'':12}{added('agent', True, 1):8.2f}")
    print("goal: a ratio of 100 or more with no gradient")


main()
