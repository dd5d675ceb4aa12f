"""Fits a Megatron or MindSpeed job to a rehearsal, after it has checked its arguments as they were given."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any, Callable

from . import layers, play, samples, vocabulary


def skip_dataset_compiler() -> None:
    """Megatron would run `make` inside its own source tree."""
    utilities: Any = sys.modules["megatron.core.datasets.utils"]
    utilities.compile_helpers = lambda: None
    helpers: Any = ModuleType("megatron.core.datasets.helpers_cpp")
    helpers.build_sample_idx_int32 = helpers.build_sample_idx_int64 = samples.sample_starts
    sys.modules[helpers.__name__] = helpers
    vars(sys.modules["megatron.core.datasets"])["helpers_cpp"] = helpers


def settle_arguments() -> None:
    """The tokenizer is the first thing that Megatron builds from arguments that it has accepted."""
    variables: Any = sys.modules["megatron.training.global_vars"]
    build = variables._build_tokenizer

    @functools.wraps(build)
    def build_for_rehearsal(arguments: Any) -> Any:
        vocabulary.choose(arguments, variables.build_tokenizer)
        try:
            tokenizer = build(arguments)
        except Exception as error:
            play.give_up(f"the tokenizer does not load here; give --vocab-size to do without it: {error!r}")
        evaluates = _evaluates(arguments)
        if not arguments.mock_data:
            samples.provide(arguments, variables.get_tokenizer().eod, evaluates)
        _shorten_training(arguments, evaluates)
        return tokenizer

    variables._build_tokenizer = build_for_rehearsal


def _evaluates(arguments: Any) -> bool:
    if not arguments.eval_iters:
        return False
    if not arguments.split:
        return bool(arguments.mock_data or arguments.valid_data_path or arguments.test_data_path)
    return any(float(share) for share in arguments.split.replace("/", ",").split(",")[1:] if share.strip())


def _shorten_training(arguments: Any, evaluates: bool) -> None:
    planned_steps = play.planned_steps()
    arguments.num_workers = 0
    # This tracker would want a folder beside the checkpoints.
    arguments.wandb_project = ""
    if arguments.train_iters:
        arguments.train_iters = max(arguments.train_iters, planned_steps)
    if evaluates:
        arguments.eval_iters = 1
        arguments.eval_interval = play.measured_steps()
        play.expect_evaluation()
    # The real count would have the datasets index every sample of the whole training.
    count = planned_steps * arguments.global_batch_size
    _wrap_everywhere("get_train_valid_test_num_samples", lambda original: lambda: (count, count, count))


def shorten_steps() -> None:
    _wrap_everywhere("get_forward_backward_func", _with_few_micro_batches)


def _wrap_everywhere(name: str, wrap: Callable[[Any], Any]) -> None:
    """Trainers import functions by name and MindSpeed replaces them, so many modules have their own."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if callable(names.get(name)):
            names[name] = wrap(names[name])


def _with_few_micro_batches(get_schedule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_schedule)
    def get_short_schedule(*arguments: Any, **named: Any) -> Any:
        schedule = get_schedule(*arguments, **named)
        is_short = isinstance(schedule, functools.partial) and schedule.func is _run_schedule
        return schedule if is_short else functools.partial(_run_schedule, schedule)

    return get_short_schedule


def _run_schedule(schedule: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if "num_microbatches" not in named:
        return schedule(*arguments, **named)
    chunks = named["model"] if isinstance(named["model"], list) else [named["model"]]
    state = sys.modules["megatron.core.parallel_state"]
    stages = int(state.get_pipeline_model_parallel_world_size())
    config = _configuration(chunks[0])
    sends_shapes = stages > 1 and getattr(config, "variable_seq_lengths", True)
    play.model_built(state.get_pipeline_model_parallel_rank(), lambda: layers.describe(chunks), sends_shapes)

    whole = named["num_microbatches"]
    played = min(whole, _enough_micro_batches(stages, len(chunks), config))
    if not named.get("forward_only"):
        play.tell(micro_batches={"played": played, "whole": whole})
    result = schedule(*arguments, **{**named, "num_microbatches": played})
    if named.get("forward_only"):
        play.evaluation_ended()
    return result


def _configuration(chunk: Any) -> Any:
    return next((part.config for part in chunk.modules() if hasattr(part, "config")), None)


def _enough_micro_batches(stages: int, chunks: int, config: Any) -> int:
    """With this many the pipeline fills and runs one more round, so further ones only repeat its peak."""
    if chunks == 1:
        return stages + 1
    return 2 * max(stages, getattr(config, "microbatch_group_size_per_vp_stage", None) or 0)
