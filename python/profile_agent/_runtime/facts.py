"""What the job says about itself: its model's sizes, its layout, and versions."""

from __future__ import annotations

import platform
import sys
from typing import Any, Iterable

import torch
from torch import nn

from . import _native, arguments, calls, megatron

PACKAGES = ("torch", "torch_npu", "megatron.core", "mindspeed", "transformers")
# Hugging Face's names for the sizes.
CONFIG_NAMES = {
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def rank_settings() -> dict[str, int]:
    """The process group knows the rank also where no launcher put it in the environment."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
    return {}


def parameter_bytes(parameters: Iterable[Any]) -> int:
    """What this rank holds: of a sharded parameter, its shard."""
    held = (
        getattr(p, "_local_tensor", p) for p in parameters if not isinstance(p, nn.UninitializedParameter)
    )
    return sum(tensor.numel() * tensor.element_size() for tensor in held)


class Facts:
    def __init__(self) -> None:
        self._job: dict[str, Any] = {}
        self._is_megatron = False
        self._knows_batch = False
        # A Megatron model's token ids, as batch and sequence, for when none of its layers is measured.
        self._tokens: tuple[int, int] | None = None

    def learn_model(self, root: nn.Module, model: nn.Module, layers: int) -> None:
        self._is_megatron = megatron.is_model(model)
        versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
        versions["python"] = platform.python_version()
        self.update(
            **(arguments.describe(root, model) if self._is_megatron else _describe_plain(model, layers)),
            versions={name: str(version) for name, version in versions.items() if version},
        )

    def learn_batch(self, kind: str, inputs: Any) -> None:
        """Reads the batch's shape from the first call of a module of this kind."""
        first = None if self._knows_batch else next(calls.tensors(inputs), None)
        layout, sizes = self._job.get("layout"), self._job.get("model")
        if first is None or first.is_nested or not layout or sizes is None:
            return
        if self._is_megatron and kind.endswith("layer") and first.dim() == 3:
            # A layer's input is [sequence, batch, hidden], with this rank's share of the sequence.
            shares = layout["cp"] * (layout["tp"] if layout["sp"] else 1)
            layout["mbs"] = layout["mbs"] or first.shape[1]
            sizes["seq_length"] = sizes["seq_length"] or first.shape[0] * shares
        elif not self._is_megatron and kind == "root" and first.dim() > 0:
            layout["mbs"] = first.shape[0]
            if first.dim() == (3 if first.is_floating_point() else 2):
                sizes["seq_length"] = first.shape[1]
        else:
            if kind == "root" and first.dim() == 2 and not first.is_floating_point():
                self._tokens = first.shape[0], first.shape[1]
            return
        self._knows_batch = True
        self.update()

    def new_window(self) -> None:
        """The batch is read once a window, so that an epoch's short last one does not replace it."""
        self._knows_batch = False

    def learn_step(self, micro_batches: int) -> None:
        # A plain loop's batch follows its micro-batch size, so it has no global batch to keep.
        layout, sizes = self._job.get("layout"), self._job.get("model")
        if layout and sizes and self._tokens and not layout["mbs"]:
            layout["mbs"] = self._tokens[0]
            sizes["seq_length"] = sizes["seq_length"] or self._tokens[1] * layout["cp"]
            self.update()
        if self._is_megatron and layout and not self._job.get("global_batch_size"):
            self.update(global_batch_size=micro_batches * layout["mbs"] * layout["dp"] or None)

    def update(self, **facts: Any) -> None:
        if not facts or any(self._job.get(name) != value for name, value in facts.items()):
            self._job.update(facts)
            _native.describe_job(calls.encode(self._job))


def _describe_plain(model: nn.Module, layers: int) -> dict[str, Any]:
    config = vars(model).get("config")
    stated = {key: getattr(config, name, None) for key, name in CONFIG_NAMES.items()}
    sizes: dict[str, Any] = {key: value for key, value in stated.items() if type(value) is int and value > 0}
    sizes.update(
        num_layers=layers or None, dtype=next((DTYPES.get(p.dtype) for p in model.parameters()), None)
    )
    return {"model": sizes, "layout": {"dp": rank_settings().get("world_size", 1), "mbs": 0}}
