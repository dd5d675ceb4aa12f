"""What the agent would record of each command line, after Megatron's own parser and checks have been at it.

    megatron_arguments.py FILE

FILE is a JSON list of command lines for `WORLD_SIZE` devices. The agent must be loaded. It prints one JSON
object: `jobs`, with null for a command line that Megatron refuses, and `flags`, which its parser has.
"""

import argparse
import contextlib
import importlib
import io
import json
import sys
import types
from pathlib import Path

import megatron_pretrain
from megatron.training import argument_utils, arguments, global_vars

recorder = importlib.import_module("_profile_agent.arguments")


def process_groups(args):
    """Stands in for the parallel state, which would take as many processes as the job has devices."""
    sizes = {name: getattr(args, name[4:].replace("_world", "")) for name in recorder.GROUP_SIZES.values()}
    getters = {name: (lambda size=size: size) for name, size in sizes.items()}
    return types.SimpleNamespace(**getters, get_pipeline_model_parallel_rank=lambda: 0)


def recorded(words):
    sys.argv[1:] = words
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            args = arguments.validate_args(arguments.parse_args())
            config = argument_utils.core_transformer_config_from_args(args)
    except (AssertionError, ValueError, RuntimeError) as refusal:
        print(refusal, file=sys.stderr)
        return None
    global_vars._GLOBAL_ARGS = args
    recorder.megatron.parallel_state = lambda: process_groups(args)
    model = megatron_pretrain.torch.nn.Module()
    model.config = config
    model.share_embeddings_and_output_weights = not args.untie_embeddings_and_output_weights
    return recorder.describe(model, model)


def main():
    megatron_pretrain.answer_for_the_gpu()
    parser = argparse.ArgumentParser(add_help=False)
    arguments.add_megatron_arguments(parser)
    jobs = [recorded(words) for words in json.loads(Path(sys.argv[1]).read_text())]
    print(json.dumps({"jobs": jobs, "flags": list(parser._option_string_actions)}))


main()
