"""Fits MindSpeed-LLM's FSDP2 trainer to a rehearsal. It then needs only the model's `config.json`."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

from . import play, samples, vocabulary

PACKAGE = "mindspeed_llm.fsdp2"


def settle_arguments() -> None:
    module: Any = sys.modules[f"{PACKAGE}.utils.arguments"]
    parse = module.fsdp2_parse_args

    @functools.wraps(parse)
    def parse_for_rehearsal(*given: Any) -> Any:
        arguments = parse(*given)
        if not hasattr(arguments, "training"):
            play.give_up("the program does not train, so it has no steps to rehearse")
        _do_without_weights(arguments.model)
        _write_nothing(arguments.training)
        return arguments

    module.fsdp2_parse_args = parse_for_rehearsal


def _do_without_weights(model: Any) -> None:
    folder = model.model_name_or_path
    if not os.path.isfile(os.path.join(folder, "config.json")):
        play.give_up(
            f"the model is described by the config.json in {folder}, which is not here: point "
            "model_name_or_path in the job's YAML to a folder that has it. No weights or tokenizer are needed"
        )
    model.train_from_scratch = model.init_model_with_meta_device = True
    play.note("the model was built from its config.json on the meta device, and no weights were read")


def _write_nothing(training: Any) -> None:
    training.output_dir = play.path("output")
    training.resume_from_checkpoint = None
    training.save_steps = training.save_epochs = 0
    training.save_hf_weights = training.profile = training.dataloader_persistent_workers = False
    training.dataloader_num_workers, training.dataloader_prefetch_factor = 0, None
    if training.max_steps > 0:
        training.max_steps = max(training.max_steps, play.planned_steps())


def make_up_tokenizer() -> None:
    """The model's size comes from its configuration, so the tokenizer only pads."""

    def create(model_arguments: Any) -> Any:
        folder = vocabulary.write_word_tokenizer(vocabulary.SMALL_VOCABULARY)
        return importlib.import_module("transformers").AutoTokenizer.from_pretrained(folder)

    sys.modules[f"{PACKAGE}.data.tokenizer"].TokenizerFactory.create = staticmethod(create)


def make_up_samples() -> None:
    """The trainer would convert the job's raw data, and write the result beside it."""
    factory: Any = sys.modules[f"{PACKAGE}.data.data_factory"]
    factory.get_dataset = _fine_tuning_samples
    factory.train_valid_test_datasets_provider = _pretraining_samples


def _count(training: Any) -> int:
    a_step = training.per_device_train_batch_size * training.gradient_accumulation_steps
    return int(a_step * int(os.environ["WORLD_SIZE"]) * play.planned_steps())


def _tokens(length: int) -> list[int]:
    return samples.made_up_tokens(length, vocabulary.SMALL_VOCABULARY, vocabulary.END_TOKEN)


def _fine_tuning_samples(
    template: Any, model: Any, data: Any, training: Any, **unused: Any
) -> dict[str, Any]:
    # The trainer has taken one from the length of packed samples, and pads them by one again.
    length = data.cutoff_len + 1 if data.packing else samples.unpadded_length(data.cutoff_len)
    tokens = _tokens(length)
    sample = {
        "input_ids": tokens,
        "attention_mask": [1] * length,
        "labels": [samples.PROMPT_LABEL, *tokens[1:]],
    }
    if data.packing:
        sample["position_ids"] = list(range(length))
    return {"train_dataset": [dict(sample) for _ in range(_count(training))]}


def _pretraining_samples(model: Any, data: Any, training: Any) -> tuple[Any, None, None]:
    text = sys.modules["torch"].tensor(_tokens(data.cutoff_len + 1))
    dataset: Any = sys.modules[f"{PACKAGE}.data.megatron_data.megatron_gpt_dataset"]
    masks = dataset._get_ltor_masks_and_position_ids(
        text[:-1],
        vocabulary.END_TOKEN,
        reset_position_ids=False,
        reset_attention_mask=data.reset_attention_mask,
        eod_mask_loss=False,
        create_attention_mask=data.create_attention_mask_in_dataloader,
    )
    sample = {"input_ids": text[:-1], "labels": text[1:]}
    names = ("attention_mask", "loss_mask", "position_ids", "actual_seq_len")
    sample.update({name: mask for name, mask in zip(names, masks) if mask is not None})
    return [sample] * _count(training), None, None
