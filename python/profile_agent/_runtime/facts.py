"""What the job says about itself: its model's sizes, its layout, and versions."""

from __future__ import annotations

import platform
import sys
import traceback
from typing import Any, Iterator

import torch
from torch import nn

from . import _native, arguments, blocks, calls, megatron, tree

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


class Facts:
    def __init__(self) -> None:
        self._job: dict[str, Any] = {}
        self._is_megatron = False
        self._knows_batch = False
        # A Megatron model's token ids, as batch and sequence, for when none of its layers is measured.
        self._tokens: tuple[int, int] | None = None

    def learn_model(self, root: nn.Module, model: nn.Module, layers: int) -> None:
        self._is_megatron = megatron.is_model(model)
        described = arguments.describe(root, model) if self._is_megatron else _describe_plain(model, layers)
        self.update(**described, versions=_versions())

    def learn_from_failure(self, error: BaseException) -> None:
        """For a Megatron job that ends before its first forward, so that no model has been seen."""
        if megatron.parallel_state() is None:
            return
        if megatron.parsed_arguments() is not None:
            self.update(**arguments.describe(None, None), versions=_versions())
            return
        # A job on Megatron-Core alone has no arguments, but the functions that failed hold its model.
        for root in _modules_in(error):
            model = blocks.unwrap(root)
            if megatron.is_model(model):
                self.update(**arguments.describe(root, model), versions=_versions())
                return

    def learn_batch(self, kind: str, inputs: Any) -> None:
        """Reads the batch's shape from the first call of a module of this kind."""
        described = [] if self._knows_batch else calls.shapes(next(calls.tensors(inputs), None))
        layout, sizes = self._job.get("layout"), self._job.get("model")
        if not described or not layout or sizes is None:
            return
        shape, is_float = described[0]["shape"], "float" in described[0]["dtype"]
        if self._is_megatron and kind.endswith("layer") and len(shape) == 3:
            # A layer's input is [sequence, batch, hidden], with this rank's share of the sequence.
            shares = layout["cp"] * (layout["tp"] if layout["sp"] else 1)
            layout["mbs"] = layout["mbs"] or shape[1]
            sizes["seq_length"] = sizes["seq_length"] or shape[0] * shares
        elif not self._is_megatron and kind == "root" and len(shape) > 0:
            layout["mbs"] = shape[0]
            if len(shape) == (3 if is_float else 2):
                sizes["seq_length"] = shape[1]
        else:
            if kind == "root" and len(shape) == 2 and not is_float:
                self._tokens = shape[0], shape[1]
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


def _modules_in(error: BaseException) -> Iterator[nn.Module]:
    """The modules that the functions in its traceback hold, alone or first in a list, outermost first."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in list(frame.f_locals.values()):
            held = value[0] if type(value) is list and value else value
            if issubclass(type(held), nn.Module):
                yield held


def _versions() -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in PACKAGES}
    versions["python"] = platform.python_version()
    return {name: str(version) for name, version in versions.items() if version}


def _describe_plain(model: nn.Module, layers: int) -> dict[str, Any]:
    config = vars(model).get("config")
    stated = {key: tree.attribute(config, name) for key, name in CONFIG_NAMES.items()}
    sizes: dict[str, Any] = {key: value for key, value in stated.items() if type(value) is int and value > 0}
    first = next(tree.parameters(model), None)
    sizes.update(num_layers=layers or None, dtype=None if first is None else DTYPES.get(first.dtype))
    return {"model": sizes, "layout": {"dp": rank_settings().get("world_size", 1), "mbs": 0}}
