"""Reads the raw values of a Megatron or MindSpeed job. The library's table of flags says what they mean."""

from __future__ import annotations

import enum
import json
import math
import sys
from typing import Any

from torch import nn

from . import _native, megatron, tree

PACKAGES = ("megatron.core", "mindspeed", "mindspeed_llm")
# The functions of Megatron's parallel state that give each dimension's size.
GROUP_SIZES = {
    "tp": "get_tensor_model_parallel_world_size",
    "cp": "get_context_parallel_world_size",
    "ep": "get_expert_model_parallel_world_size",
    "pp": "get_pipeline_model_parallel_world_size",
    "vpp": "get_virtual_pipeline_model_parallel_world_size",
    "dp": "get_data_parallel_world_size",
}
# A longer list is a blend of data sets, and not something with an entry for each layer.
MOST_ITEMS = 1024


def describe(root: nn.Module | None, model: Any) -> dict[str, Any]:
    """The job's sizes, layout and flags, in the shape of `Job` in `capture/job.rs`.

    There is no root and no model where the job ran out of memory while it built them.
    """
    state, arguments = megatron.parallel_state(), megatron.parsed_arguments()
    config = _plain_attributes(getattr(root, "ddp_config", None))
    config.update(_plain_attributes(getattr(model, "config", None)))
    imported = {name: sys.modules[name] for name in PACKAGES if name in sys.modules}
    # This has the shape of `RunningTrainer` in `trainers/running.rs`, which drops paths and secrets.
    trainer = {
        "command_line": [str(word) for word in sys.argv[1:]],
        "arguments": None if arguments is None else _plain_attributes(arguments),
        "config": config,
        "groups": {name: int(getattr(state, size)() or 1) for name, size in GROUP_SIZES.items()},
        "model": None if model is None else _built(model),
        "packages": {name: str(vars(module).get("__version__", "")) for name, module in imported.items()},
    }
    # A path that is not UTF-8 reaches Python with surrogates, which JSON cannot carry.
    text = json.dumps(trainer, ensure_ascii=False).encode(errors="replace").decode()
    job = json.loads(_native.job_of_trainer(text))
    # The caller knows these better, or fills them in from the first batch.
    for key in ("versions", "step_source", "parameter_bytes"):
        del job[key]
    job["model"].setdefault("seq_length", None)
    return dict(job, stage=state.get_pipeline_model_parallel_rank())


def _built(model: nn.Module) -> dict[str, Any]:
    vocabulary = getattr(model, "vocab_size", None)
    kinds = {type(module) for module in tree.modules(model)}
    return {
        "vocab_size": vocabulary if isinstance(vocabulary, int) and vocabulary > 0 else None,
        "share_embeddings_and_output_weights": bool(
            getattr(model, "share_embeddings_and_output_weights", False)
        ),
        "classes": sorted({base.__name__ for kind in kinds for base in kind.__mro__}),
    }


def _plain_attributes(holder: Any) -> dict[str, Any]:
    """The attributes that JSON can hold. Others, such as functions and tensors, are left out."""
    plain: dict[str, Any] = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, enum.Enum):
            plain[name] = value.name
        elif _is_scalar(value):
            plain[name] = value
        elif (
            isinstance(value, (list, tuple, set)) and len(value) <= MOST_ITEMS and all(map(_is_scalar, value))
        ):
            plain[name] = sorted(value, key=repr) if isinstance(value, set) else list(value)
    return plain


def _is_scalar(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, (str, int))
