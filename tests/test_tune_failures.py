"""Trials that fail, hang or are interrupted."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from conftest import COMMAND, cli, environment
from trial_programs import FLAGS, LINGERING, TRAINER, alive


def tune(folder, program, ending="| tee train.log"):
    (folder / "pretrain.py").write_text(program)
    (folder / "train.sh").write_text(f"'{sys.executable}' pretrain.py {FLAGS} {ending}\n")
    return ["tune", "--script", "train.sh", "-o", "out", "--nodes", "1", "--devices-per-node", "1"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_dry_run_shows_the_script_and_touches_nothing(tmp_path):
    done = cli(*tune(tmp_path, "open('ran', 'w')"), "--dry-run", cwd=tmp_path)
    assert 'tee "${PROFILE_AGENT_TRIAL}/train.log"' in done.stdout and "--load" not in done.stdout
    assert "trial 1 would be --tp 1 --pp 1" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["pretrain.py", "train.sh"]


def test_a_failure_behind_tee_shows_the_log_and_is_tried_again_once_mended(tmp_path):
    command = tune(tmp_path, "import no_such_trainer", "> train.log 2>&1")
    done = cli(*command, cwd=tmp_path, status=1)
    assert "No module named 'no_such_trainer'" in done.stderr and "no trial has run" in done.stderr
    assert not (tmp_path / "out/best.sh").exists() and not (tmp_path / "train.log").exists()
    (tmp_path / "pretrain.py").write_text("raise ValueError('another cause')")
    again = cli(*command, "--budget", 1, cwd=tmp_path, status=1)
    assert "trial 1, after" in again.stderr and "another cause" in again.stderr


def test_tune_in_the_users_own_folder_changes_none_of_their_files(tmp_path):
    command = tune(tmp_path, TRAINER, "--ckpt-dir ckpt > notes.txt\nrm -r ckpt")
    command[command.index("out")] = "."
    script = tmp_path / "train.sh"
    script.write_text("rm -rf ckpt; mkdir -p ckpt\nsource lib.sh\n" + script.read_text())
    (tmp_path / "lib.sh").write_text("date >> notes.txt\n")
    (tmp_path / "ckpt").mkdir()
    for name in ("ckpt/model.pt", "notes.txt", "best.sh", "tune.json", "report.html"):
        (tmp_path / name).write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    done = cli(*command, "--budget", 1, "--json", cwd=tmp_path)
    assert done.stderr.index("train.sh:1: left out: rm -rf ckpt") < done.stderr.index("trial 1")
    result = json.loads(done.stdout)
    assert result["confirmed"] and "rm -rf ckpt; mkdir" in (tmp_path / result["script"]).read_text()
    again = json.loads(cli(*command, "--budget", 1, "--json", cwd=tmp_path).stdout)
    assert again["script"] == result["script"] == "./best-2.sh"
    assert {path: path.read_bytes() for path in before} == before


def test_an_output_folder_in_the_users_environment_is_redirected(tmp_path):
    command = tune(tmp_path, "import os\nopen(os.environ['OUTPUT_DIR'] + '/model', 'w')")
    cli(*command, "--budget", 1, cwd=tmp_path, status=1, OUTPUT_DIR=tmp_path)
    (model,) = tmp_path.rglob("model")
    assert model.is_relative_to(tmp_path / "out/trials")


def test_a_failed_trial_lists_again_what_it_left_out(tmp_path):
    command = tune(tmp_path, "open('data')")
    script = tmp_path / "train.sh"
    script.write_text("cp pretrain.py data\n" + script.read_text())
    done = cli(*command, "--budget", 1, cwd=tmp_path, status=1)
    assert "train.sh:1: left out: cp pretrain.py data" in done.stderr.split("No such file")[-1]
    done = cli(*command, "--budget", 1, "--run-line", 1, cwd=tmp_path, status=1)
    assert "No such file" not in done.stderr and (tmp_path / "data").exists()


def test_out_of_memory_before_the_first_step_is_evidence(tmp_path):
    command = tune(tmp_path, "import torch\ntorch.empty(1 << 60, dtype=torch.uint8)")
    result = json.loads(cli(*command, "--budget", 2, "--json", cwd=tmp_path).stdout)
    first, second = result["trials"]
    assert first["outcome"]["kind"] == second["outcome"]["kind"] == "out_of_memory"
    assert first["layout"] != second["layout"] and not result["confirmed"]
    assert result["best"] is None or all(
        {key: result["best"].get(key) for key in trial["layout"]} != trial["layout"]
        for trial in result["trials"]
    )


def test_the_devices_memory_is_read_from_its_error(tmp_path):
    error = (
        "NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 29.50 GiB total capacity; 28 GiB allocated)"
    )
    command = tune(tmp_path, f"raise RuntimeError({error!r})")
    result = json.loads(cli(*command, "--budget", 1, "--json", cwd=tmp_path).stdout)
    assert result["memory_limit_mib"] == 29.5 * 1024


@pytest.mark.parametrize(
    "before",
    [
        "set -x; grep -q 'NPU out of memory' old.log",
        "cat old.log",
        "date >> old.log; grep -c Error old.log",
    ],
)
def test_words_in_a_log_are_not_the_trainers_own_error(tmp_path, before):
    command = tune(tmp_path, "import no_such_trainer")
    script = tmp_path / "train.sh"
    script.write_text(f"{before}\n{script.read_text()}")
    (tmp_path / "old.log").write_text(
        "Traceback (most recent call last):\nRuntimeError: NPU out of memory.\n"
    )
    done = cli(*command, "--budget", 1, cwd=tmp_path, status=1)
    assert "failed: " in done.stderr and "No module named 'no_such_trainer'" in done.stderr


def test_a_baseline_that_cannot_be_run_is_explained(tmp_path):
    command = tune(tmp_path, "", "--tensor-model-parallel-size 3")
    done = cli(*command, "--baseline", "--dry-run", cwd=tmp_path)
    assert "no baseline, since the script's own layout cannot be tried: " in done.stderr


def test_a_trial_is_stopped_at_its_time_limit(tmp_path):
    done = cli(
        *tune(tmp_path, LINGERING, "&"), "--budget", 1, "--trial-minutes", "5s", cwd=tmp_path, status=1
    )
    assert "stopped at 5 s" in done.stderr and not alive(tmp_path)


def test_a_trial_that_outlasts_the_budget_is_not_held_against_its_layout(tmp_path):
    result = json.loads(cli(*tune(tmp_path, LINGERING), "--minutes", "5s", "--json", cwd=tmp_path).stdout)
    assert (result["stopped"], result["trials"], result["confirmed"]) == ("minutes", [], False)
    assert not alive(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_tune_leaves_no_process(tmp_path, number):
    command = tune(tmp_path, LINGERING, "&")
    process = subprocess.Popen([COMMAND, *command], cwd=tmp_path, env=environment(), start_new_session=True)
    wait_for((tmp_path / "pids").exists)
    assert "another tune is at work" in cli(*command, cwd=tmp_path, status=1).stderr
    assert alive(tmp_path)
    os.killpg(process.pid, number)
    status = process.wait(60)
    if number == signal.SIGKILL:
        wait_for(lambda: not alive(tmp_path))
    else:
        assert status == 128 + number and not alive(tmp_path)


def test_trials_and_the_returned_script_have_the_switches_and_a_second_start_knows_them(tmp_path):
    program = f"import sys\nprint(*sys.argv, file=open('argv', 'a'), flush=True)\n{TRAINER}"
    command = tune(tmp_path, program, "--recompute-norm")
    command += ["--switches", "all", "--add-flag=--swap-attention", "--drop-flag=--recompute-norm"]
    command += ["--micro-batch-size", 1, "--recompute", 0, "--budget", 1, "--json"]
    first, second = (json.loads(cli(*command, cwd=tmp_path).stdout) for _ in range(2))
    assert first["confirmed"] and second["best"]["flags"] == first["best"]["flags"]
    assert "--swap-attention" in second["trials"][0]["layout"]["switches"]["add"]
    [ran] = (tmp_path / "argv").read_text().splitlines()
    for words in (ran, (tmp_path / "out/best.sh").read_text()):
        assert "--swap-attention" in words and "--recompute-norm" not in words
