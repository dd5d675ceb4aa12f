"""What `rehearse` makes of small jobs on MindSpeed-LLM's own trainer."""

import json
import struct

from conftest import export
from installation import TRAINER, rehearse, write_script

COMMON = """
    --use-mcore-models --transformer-impl local --ckpt-format torch --bf16 --use-flash-attn --swiglu
    --num-layers 4 --hidden-size 512 --ffn-hidden-size 1024 --num-attention-heads 8 --normalization RMSNorm
    --seq-length 1024 --max-position-embeddings 1024 --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --attention-dropout 0 --hidden-dropout 0 --lr 1e-5 --train-iters 100 --eval-iters 0 --split 100,0,0
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path nowhere --data-path nowhere
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --sequence-parallel
    --micro-batch-size 1 --global-batch-size 64
"""
EXPERTS = """
    --num-experts 8 --moe-router-topk 2 --expert-model-parallel-size 2 --expert-tensor-parallel-size 1
    --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-permutation-async-comm
"""
TUNING = "--finetune --is-instruction-dataset --prompt-type qwen3 --tokenizer-not-use-fast"


def script_of(folder, flags):
    program = "posttrain_gpt.py" if "--stage" in flags else "pretrain_gpt.py"
    return write_script(folder / "train.sh", program, f"{COMMON} {flags}".split())


def test_a_refusal_has_the_trainers_words(tmp_path):
    verdict = rehearse(script_of(tmp_path, "--global-batch-size 63"), "--vocab-size", 4096)
    assert (verdict["starts"], verdict["fits"]) == (False, None)
    assert "global batch size (63) is not divisible" in verdict["error"]


def test_the_vocabulary_is_never_guessed(tmp_path):
    verdict = rehearse(script_of(tmp_path, ""))
    assert verdict["starts"] is None and "--vocab-size" in verdict["error"]


def test_the_jobs_own_files_give_the_vocabulary_and_the_longest_sample(tmp_path):
    words = {f"w{number}": number for number in range(2500)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": model})
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "w0", "eos_token": "w1"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ3i", 1, 4, 3, 4, 17, 300, 120)
    (tmp_path / "chat_packed_input_ids_document.idx").write_bytes(index)
    own = f"--tokenizer-name-or-path {tmp_path} --data-path {tmp_path}/chat --save {tmp_path}/ckpt"
    script = script_of(tmp_path, f"{TUNING} --stage sft --no-pad-to-seq-lengths --save-interval 1 {own}")
    before = {path: path.stat().st_mtime_ns for folder in (tmp_path, TRAINER) for path in folder.iterdir()}

    # MindSpeed would read these characters of a dataset's path as a pattern.
    output = tmp_path / "out [a+b], 2"
    verdict = rehearse(script, output=output)
    assert (verdict["sample_length"], verdict["sample_length_source"]) == (300, "dataset"), verdict["error"]
    after = {path: path.stat().st_mtime_ns for folder in (tmp_path, TRAINER) for path in folder.iterdir()}
    assert {path for path in after if after[path] != before.get(path)} == {output}
    first, last = export(output)["ranks"]
    assert first["model"]["vocab_size"] in (2500, 2560)
    # It is padded to a multiple of 8 and split in two, and the last stage learns that from the first.
    assert last["modules"]["decoder.layers.2"]["input_shapes"][0] == [152, 1, 512]


def test_samples_that_are_too_long_get_a_length_that_fits(tmp_path):
    long = "--seq-length 16384 --max-position-embeddings 16384 --micro-batch-size 4"
    script = script_of(tmp_path, f"{TUNING} --stage sft --no-pad-to-seq-lengths {long}")
    options = ["--vocab-size", 65536, "--memory-limit", 9000]
    verdict = rehearse(script, *options)
    assert (verdict["fits"], verdict["sample_length"]) == (False, 16384), verdict["error"]
    length = verdict["fits_up_to_sample_length"]
    assert rehearse(script, *options, "--sample-length", length)["fits"]
    assert not rehearse(script, *options, "--sample-length", length * 5 // 4, "--quick")["fits"]


def test_the_worst_routing_adds_what_the_peers_tokens_hold(tmp_path):
    script = script_of(tmp_path, f"{EXPERTS} --seq-length 8192 --max-position-embeddings 8192")
    verdict = rehearse(script, "--vocab-size", 4096, "--stages", 0)
    assert verdict["fits"], verdict["error"]
    (stage,) = verdict["stages"]
    # This rank's two experts also get every token of its one peer, which has half of a sequence.
    rows = 2 * 8192 // 2
    # Two layers each keep a row's input, both projections and their product, for two micro-batches.
    kept_mib = 2 * 2 * rows * (512 + 3 * 1024) * 2 / 2**20
    assert kept_mib <= stage["worst_case_mib"] - stage["needed_mib"] <= 2 * kept_mib
