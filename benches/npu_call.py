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


def view(x: torch.Tensor) -> torch.Tensor:
    """It makes an autograd node and launches nothing, so the hooks' cost stands out."""
    result: torch.Tensor = torch.ops.aten._unsafe_view(x, (8,)) if torch.is_grad_enabled() else x
    return result


class Plain(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return view(x)

    def call(self, x: torch.Tensor, constant: torch.Tensor) -> Any:
        return self(x)


class LikeMegatron(nn.Module):
    """A layer that takes keywords, most of them `None`, and returns a pair."""

    def forward(self, hidden_states: torch.Tensor, **others: Any) -> tuple[torch.Tensor, None]:
        return view(hidden_states), None

    def call(self, x: torch.Tensor, constant: torch.Tensor) -> Any:
        unused = dict.fromkeys(("context", "context_mask", "attention_bias", "inference_context", "packed"))
        return self(hidden_states=x, attention_mask=constant, rotary_pos_emb=constant, **unused)[0]


class LikeTransformers(nn.Module):
    """A layer that takes its hidden state, and keywords among which is a pair of tensors."""

    def forward(self, hidden_states: torch.Tensor, **others: Any) -> torch.Tensor:
        return view(hidden_states)

    def call(self, x: torch.Tensor, constant: torch.Tensor) -> Any:
        positions = {"position_ids": constant, "position_embeddings": (constant, constant)}
        return self(x, attention_mask=constant, past_key_values=None, use_cache=False, **positions)


class Model(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(8, device="npu"))
        self.agent = block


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


def time_calls(block: Any, chains: int, start: torch.Tensor, gradient: bool) -> tuple[float, float]:
    """Microseconds a call: forward, and backward."""
    forward = backward = 0
    constant = start.detach()
    for _ in range(chains):
        x, began = start, time.process_time_ns()
        with torch.set_grad_enabled(gradient):
            for _ in range(CHAIN):
                x = block.call(x, constant)
        turned = time.process_time_ns()
        if gradient:
            torch.autograd.grad(x, start, start.detach())
        forward, backward = forward + turned - began, backward + time.process_time_ns() - turned
    return forward / (1000 * chains * CHAIN), backward / (1000 * chains * CHAIN)


def compare(kind: type[nn.Module]) -> None:
    blocks = {name: kind() for name in CHAINS}
    model = Model(blocks["agent"])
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

    for title, gradient in (("forward, no gradient", False), ("forward, with a gradient", True)):
        empty, agent, patcher = (added(name, gradient) for name in ("empty", "agent", "patcher"))
        print(f"{kind.__name__:18}{title:26}{empty:12.2f}{agent:8.2f}{patcher:13.1f}{patcher / agent:7.0f}")
    print(f"{kind.__name__:18}{'its backward':26}{'':12}{added('agent', True, 1):8.2f}")


def main() -> None:
    torch.get_device_module("npu").set_device(0)
    print(
        f"{'microseconds added to a call':44}{'empty hooks':>12}{'agent':>8}{'AutoPatcher':>13}{'ratio':>7}"
    )
    for kind in (Plain, LikeMegatron, LikeTransformers):
        compare(kind)
    print("goal: a ratio of 150 or more with no gradient, and of 75 with one")


main()
