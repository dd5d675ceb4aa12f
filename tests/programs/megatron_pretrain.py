"""Megatron's own parser, checks and `pretrain` loop on the CPU, with a small GPT and random tokens.

    megatron_pretrain.py FLAGS...          trains
    megatron_pretrain.py --check FILE      only checks each {"world_size": 8, "argv": [...]} line of FILE,
                                           and prints null or the trainer's refusal for each, as JSON

Only what needs a GPU is replaced.
"""

import contextlib
import io
import json
import os
import sys
import types
import warnings
from pathlib import Path
from unittest.mock import MagicMock

import torch

warnings.simplefilter("ignore")
# This file holds only Triton kernels, and is the one that Megatron cannot import without Triton.
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()
sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))

import megatron_cpu  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.training import argument_utils, arguments, get_args, initialize, training  # noqa: E402


def answer_for_the_gpu():
    megatron_cpu.install()
    for name in ("ones", "full", "arange"):
        setattr(torch, name, megatron_cpu._on_cpu(getattr(torch, name)))
    properties = types.SimpleNamespace(major=8, minor=0, total_memory=80 << 30)
    torch.cuda.get_device_properties = lambda *_: properties
    torch.cuda.get_device_capability = lambda *_: (properties.major, properties.minor)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = lambda *_, **__: MagicMock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.cuda.memory_stats = lambda *_, **__: {}
    initialize_megatron = training.initialize_megatron
    training.initialize_megatron = lambda **options: initialize_megatron(allow_no_cuda=True, **options)
    # The first warms up GPU kernels, and the second runs `make` in the installed package.
    training.set_jit_fusion_options = lambda **_: None
    initialize._compile_dependencies = lambda: None
    # Megatron makes its process groups and seeds its generators only where it counts a device.
    torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = lambda _: None


def refusal(world_size, argv):
    os.environ["WORLD_SIZE"] = str(world_size)
    sys.argv[1:] = argv
    said = io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said):
            args = arguments.parse_args()
            arguments.validate_args(args)
            argument_utils.core_transformer_config_from_args(args)
    except SystemExit:
        return said.getvalue().splitlines()[-1]
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def datasets(sizes, vp_stage=None):
    args = get_args()
    generator = torch.Generator().manual_seed(0)
    shapes = [(size, args.seq_length + 1) for size in sizes]
    return [torch.randint(args.vocab_size, shape, generator=generator) for shape in shapes]


def forward_step(data, model):
    sample = next(data)
    tokens, labels = sample[:, :-1].contiguous(), sample[:, 1:].contiguous()
    length = tokens.shape[1]
    positions = torch.arange(length).expand_as(tokens)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)

    def reduce(losses):
        loss = losses.float().mean()
        # One write, since the ranks share the stream.
        os.write(1, f"loss {loss.item().hex()};\n".encode())
        return loss, {"lm loss": loss.detach().view(1)}

    return model(tokens, positions, mask, labels=labels), reduce


def main():
    answer_for_the_gpu()
    if sys.argv[1] == "--check":
        for line in Path(sys.argv[2]).read_text().splitlines():
            print(json.dumps(refusal(**json.loads(line))), flush=True)
        return
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    datasets.is_distributed = True
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
