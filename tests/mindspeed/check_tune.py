"""`tune --budget 0` on MindSpeed-LLM's own scripts, confirmed by a rehearsal that shares nothing with it."""

import json
import shutil
import time

import pytest
from check_rehearsal import COMMON

from conftest import cli
from installation import RESULTS, TRAINER, VARIABLES, rehearse, write_script

JOBS = {
    "qwen3-32b": ("qwen3/pretrain_qwen3_32b_4K_ptd", "--device 910b2"),
    "qwen3-32b-one-node": ("qwen3/pretrain_qwen3_32b_4K_ptd", "--device 910b2 --nodes 1 --switches all"),
    "lora": ("qwen3/tune_qwen3_8b_4K_lora_ptd", "--device 910b2"),
    "dpo": ("qwen3_moe/dpo_qwen3_30b_a3b_16K_A3_ptd", "--device a3"),
    "qwen3-next": ("qwen3_next/pretrain_qwen3_next_80b_16K_A3_ptd", "--device a3"),
    "qwen3-235b": ("qwen3_moe/pretrain_qwen3_235b_a22b_4k_A3_ptd", "--device a3"),
    "deepseek-v3": ("deepseek3/pretrain_deepseek3_671b_4k_A3_ptd", "--device a3"),
}


def ask(*words):
    return json.loads(cli(*words, "--json", cwd=TRAINER, timeout=None, **VARIABLES).stdout)


@pytest.mark.parametrize("name", JOBS)
def test_a_tune_with_no_device_returns_a_script_that_starts_and_fits(name):
    example, options = JOBS[name]
    script, folder = TRAINER / "examples/mcore" / f"{example}.sh", RESULTS / "tune" / name
    shutil.rmtree(folder, ignore_errors=True)
    started = time.monotonic()
    tuned = ask("tune", "--script", script, "-o", folder, "--budget", 0, *options.split())
    (folder / "seconds").write_text(f"{time.monotonic() - started:.0f}\n")
    assert tuned["best"]["rehearsed"] and tuned["trials"] == []
    assert tuned["gain"] is None or tuned["gain"]["basis"] == "predicted"

    verdict = rehearse(tuned["script"], "--quick", *options.split()[:2])
    assert (verdict["starts"], verdict["fits"]) == (True, True), verdict["error"]
    assert max(stage["needed_mib"] for stage in verdict["stages"]) == pytest.approx(
        tuned["best"]["needed_mib"]
    )


def test_no_faster_layout_that_fits_is_passed_over(tmp_path):
    larger = "--hidden-size 2048 --ffn-hidden-size 8192 --seq-length 4096 --max-position-embeddings 4096"
    flags = f"{COMMON} {larger} --padded-vocab-size 32768 --use-distributed-optimizer --use-fused-rmsnorm"
    script = write_script(tmp_path / "train.sh", "pretrain_gpt.py", flags.split(), devices=2)
    job = ["--script", script, "--device", "910b2", "--cp", 1, "--vpp", 1, "--dist-opt", 1, "--mbs", "1,2,4"]
    limit = ["--memory-limit", "11GiB"]
    best = ask("tune", *job, *limit, "-o", tmp_path / "tuned", "--budget", 0)["best"]

    # With the memory of a whole device, every layout is a candidate, and none needs to recompute.
    candidates = (
        ask("search", *job, "--top", "all")["results"]
        + ask("search", *job, *limit, "--top", "all")["results"]
    )
    best_ms = min(result["time_ms"] for result in candidates if result["flags"] == best["flags"])
    faster = {result["flags"] for result in candidates if result["time_ms"] < best_ms}
    assert best["rehearsed"] and faster
    for layout in faster:
        assert not rehearse(script, "--quick", *limit, *layout.split())["fits"], layout
