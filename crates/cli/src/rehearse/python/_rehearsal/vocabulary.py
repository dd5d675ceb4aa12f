"""The vocabulary's size, and a tokenizer of that size where the job's own is absent."""

from __future__ import annotations

import copy
import glob
import json
import os
from typing import Any, Callable

from . import play

SPECIAL_TOKENS = ("<pad>", "<eos>")
END_TOKEN = SPECIAL_TOKENS.index("<eos>")
# Enough where the embedding's size is stated apart, and quick to load.
SMALL_VOCABULARY = 256
TOKENIZER_FILES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")


def choose(arguments: Any, build_tokenizer: Callable[[Any], Any]) -> None:
    given = play.instructions()["vocab_size"]
    padded = getattr(arguments, "padded_vocab_size", None)
    if padded:
        source, size = "the script's --padded-vocab-size", padded
        _make_up(arguments, SMALL_VOCABULARY, build_tokenizer)
        if given and given != padded:
            play.note("--vocab-size has no effect, since the trainer takes --padded-vocab-size first")
    elif given:
        source, size = "--vocab-size", given
        _make_up(arguments, size, build_tokenizer)
    elif str(arguments.tokenizer_type).startswith("Null"):
        source, size = "the script's --vocab-size", arguments.vocab_size
    elif _has_tokenizer(arguments):
        source, size = "the tokenizer's files", None
    elif arguments.vocab_size:
        source, size = "the script's --vocab-size, as the tokenizer is not here", arguments.vocab_size
        _make_up(arguments, size, build_tokenizer)
    else:
        play.give_up(
            "the script leaves the vocabulary to its tokenizer, whose files are not here: give --vocab-size"
        )
    play.note(f"the vocabulary{f' of {size:,}' if size else ''} comes from {source}")


def _has_tokenizer(arguments: Any) -> bool:
    for name in ("tokenizer_name_or_path", "tokenizer_model", "vocab_file"):
        path = getattr(arguments, name, None)
        if not path:
            continue
        patterns = (os.path.join(glob.escape(path), pattern) for pattern in TOKENIZER_FILES)
        if os.path.isfile(path) or any(glob.glob(pattern) for pattern in patterns):
            return True
    return False


def _make_up(arguments: Any, size: int, build_tokenizer: Callable[[Any], Any]) -> None:
    if hasattr(arguments, "tokenizer_name_or_path"):
        # MindSpeed's fine-tuning pads through a Hugging Face tokenizer, and takes no other kind.
        arguments.tokenizer_type = "PretrainedFromHF"
        arguments.tokenizer_name_or_path = write_word_tokenizer(size)
        return
    arguments.tokenizer_type = "NullTokenizer"
    arguments.vocab_size = size
    # Some versions add an end-of-document token to the size that they are given.
    arguments.vocab_size -= build_tokenizer(copy.copy(arguments)).vocab_size - size


def write_word_tokenizer(size: int) -> str:
    pad, end = SPECIAL_TOKENS
    words = [*SPECIAL_TOKENS, *(f"word{number}" for number in range(len(SPECIAL_TOKENS), size))]
    model = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(words)}, "unk_token": pad}
    files = {
        "tokenizer.json": {"version": "1.0", "added_tokens": [], "model": model},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "pad_token": pad,
            "eos_token": end,
        },
    }
    # Megatron names its index files after the tokenizer's path, so all ranks must have the same one.
    folder = os.path.join(play.samples_folder(), "tokenizer")
    if not os.path.isdir(folder):
        os.makedirs(folder)
        for name, content in files.items():
            with open(os.path.join(folder, name), "w", encoding="utf-8") as file:
                json.dump(content, file)
    return folder
