"""Made-up samples, as ordinary files that the trainer's own loaders read."""

from __future__ import annotations

import glob
import importlib
import os
import random
import struct
from array import array
from typing import Any

from . import play, solo, vocabulary

# The head of Megatron's index: magic, version, the tokens' type, and the counts of entries and documents.
INDEX_HEAD = struct.Struct("<9sQBQQ")
INDEX_MAGIC = b"MMIDIDX\0\0"
INT32_CODE = 4
# A label that the loss passes over. Pairs are cut into prompt and answer where these end.
PROMPT_LABEL = -100
OTHER_SOURCES = (
    "train_data_path",
    "valid_data_path",
    "test_data_path",
    "data_args_path",
    "per_split_data_args_path",
    "data_cache_path",
)


def provide(arguments: Any, end_token: int, evaluates: bool) -> None:
    length = _sample_length(arguments)
    prefix = os.path.join(play.samples_folder(), "samples")
    # Rank 0 is played first, because only it builds the loaders' index files.
    if not os.path.exists(f"{prefix}.idx"):
        _write_dataset(prefix, arguments, length, end_token)
    for name in OTHER_SOURCES:
        setattr(arguments, name, None)
    arguments.data_path = [prefix]
    arguments.split = "50,50,0" if evaluates else "100,0,0"


def _sample_length(arguments: Any) -> int:
    full, given = int(arguments.seq_length), play.instructions()["sample_length"]
    is_fine_tuning = getattr(arguments, "is_instruction_dataset", False) or _has_pairs(arguments)
    is_padded = not (getattr(arguments, "no_pad_to_seq_lengths", False) or arguments.variable_seq_lengths)
    if is_padded or not is_fine_tuning:
        if given:
            play.note(f"--sample-length has no effect, since every sample has {full:,} tokens")
        return full
    return unpadded_length(full, arguments.data_path)


def unpadded_length(full: int, data_paths: list[str] | None = None) -> int:
    """The length to rehearse where samples keep their own. The verdict names it."""
    given = play.instructions()["sample_length"]
    longest = given or _longest_sample(data_paths)
    source = "given" if given else "dataset" if longest else "seq_length"
    length = min(longest or full, full)
    play.tell(sample_length={"tokens": length, "source": source})
    return length


def _has_pairs(arguments: Any) -> bool:
    return bool(getattr(arguments, "is_pairwise_dataset", False))


def _longest_sample(data_paths: list[str] | None) -> int:
    """From the indices of the job's own dataset, or 0 where that is not here."""
    longest = 0
    for prefix in data_paths or []:
        for path in glob.glob(f"{glob.escape(prefix)}_packed_*input_ids_document.idx"):
            with open(path, "rb") as file:
                try:
                    magic, _, _, count, _ = INDEX_HEAD.unpack(file.read(INDEX_HEAD.size))
                    if magic != INDEX_MAGIC or count * 4 > os.path.getsize(path) - INDEX_HEAD.size:
                        raise ValueError
                except (struct.error, ValueError):
                    play.give_up(f"{path} is not a whole dataset index: mend it, or give --sample-length")
                lengths = array("i", file.read(count * 4))
            longest = max(longest, max(lengths, default=0))
    return longest


def made_up_tokens(length: int, vocabulary_size: int, end_token: int) -> list[int]:
    """One document of the whole length, which is the most that packed attention can need."""
    words = [
        word for word in range(2, min(vocabulary.SMALL_VOCABULARY, vocabulary_size)) if word != end_token
    ]
    # A real router would send equal tokens to the same experts.
    body = random.Random(0).choices(words, k=length - 1) if solo.IS_SOLO else words[:1] * (length - 1)
    return [*body, end_token]


def _write_dataset(prefix: str, arguments: Any, length: int, end_token: int) -> None:
    tokens = made_up_tokens(length, arguments.padded_vocab_size, end_token)
    labels = [PROMPT_LABEL, *tokens[1:]]
    if _has_pairs(arguments):
        fields = {"chosen_input_ids": tokens, "chosen_labels": labels}
        fields.update({"rejected_input_ids": tokens, "rejected_labels": labels})
    else:
        fields = {"input_ids": tokens, "labels": labels, "attention_mask": [1] * length}
    # Half may go to evaluation, and each half needs a whole batch.
    count = 2 * arguments.global_batch_size
    _write_indexed(prefix, tokens, count)
    for field, values in fields.items():
        _write_indexed(f"{prefix}_packed_{field}_document", values, count)


def _write_indexed(prefix: str, sample: list[int], count: int) -> None:
    """Megatron's indexed format, with every entry pointing at the one stored sample."""
    with open(f"{prefix}.bin", "wb") as file:
        file.write(array("i", sample))
    with open(f"{prefix}.idx", "wb") as file:
        file.write(INDEX_HEAD.pack(INDEX_MAGIC, 1, INT32_CODE, count, count + 1))
        file.write(array("i", [len(sample)] * count))
        file.write(array("q", [0] * count))
        file.write(array("q", range(count + 1)))


def sample_starts(
    sizes: Any, documents: Any, length: int, epochs: int, epoch_tokens: int, drops_last: bool, extra: int
) -> Any:
    """The document and the offset in it at which each sample starts, as Megatron's C++ helper gives them."""
    numpy = importlib.import_module("numpy")
    usable = int(epochs * epoch_tokens - extra)
    count = usable // length if drops_last else (usable + length - 1) // length
    starts = numpy.minimum(numpy.arange(count + 1, dtype=numpy.int64) * length, usable)
    ends = numpy.cumsum(sizes[documents], dtype=numpy.int64)
    # Without the extra token, a sample that ends with its document leaves the next one at that end.
    places = numpy.searchsorted(ends, starts + extra, side="left")
    offsets = starts - (ends[places] - sizes[documents[places]])
    return numpy.stack([places, offsets], axis=1).astype(numpy.int32)
