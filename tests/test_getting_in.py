"""The three ways into a process, and that the job stays its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from ascend import records
from conftest import COMMAND, LIBRARY, ROOT, agent_lines, cli, environment, execute, export, forked
from scripts import LOOP, MODEL

GPT = [sys.executable, ROOT / "examples/gpt.py", "--hidden-size", "32", "--seq-length", "16"]
GPT_BLOCKS = ["embedding", "layers.0", "layers.1", "layers.2", "layers.3", "final_norm", "output_layer"]


def test_the_example_trains_to_the_same_bits_under_run(tmp_path):
    profiled = cli("run", "-o", tmp_path, "--", *GPT)
    assert profiled.stdout == execute(forked("python"), *GPT[1:]).stdout

    (rank,) = export(tmp_path)["ranks"]
    assert (rank["backend"], rank["complete"], rank["steps"], rank["layout"]["mbs"]) == ("cpu", True, 10, 2)
    assert rank["step_ms"]["n"] == 5
    assert list(rank["modules"]) == GPT_BLOCKS
    for module in rank["modules"].values():
        assert (module["calls"], module["forward_ms"]["n"], module["backward_ms"]["n"]) == (5, 4, 4)
    assert rank["modules"]["output_layer"]["input_shapes"] == [[2, 16, 32]]
    assert rank["modules"]["output_layer"]["output_shapes"] == [[2, 16, 512]]
    assert [step["kind"] for step in rank["step_records"]] == ["module"] * 5 + ["timed"] * 5
    for step in rank["step_records"]:
        assert 0 < step["optimizer_ms"] < step["time_ms"]
        # Weights, gradients, and Adam's two moments, beside which the batch and the counters are small.
        assert step["allocated_bytes"] == pytest.approx(4 * rank["parameter_bytes"], rel=0.005)
        assert step["peak_bytes"] > step["allocated_bytes"]

    written = json.loads((tmp_path / "next.json").read_text())
    assert written == json.loads(cli("next", tmp_path, "--json").stdout)
    (line,) = agent_lines(profiled)
    assert written["next"]["reason"] in line
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_preloading_keeps_the_jobs_output_and_status(job):
    job = job(MODEL, LOOP, "import sys; print('bye', file=sys.stderr); sys.exit(7)", python=sys.executable)
    plain, profiled = job.plain(status=7), job.preloaded(status=7, PROFILE_AGENT_LOG="error")
    assert (profiled.stdout, profiled.stderr) == (plain.stdout, plain.stderr)
    assert job.rank()["complete"]


def test_attach_counts_the_tensors_that_were_alive_before_it(job):
    job = job(MODEL, "import profile_agent; profile_agent.attach(model, output='out', timed_steps=2)", LOOP)
    job.importing()
    attached = job.rank()
    assert (attached["steps"], list(attached["modules"])) == (7, ["embed", "layers.0", "layers.1", "head"])
    # Preloaded, the library serves the package itself, and has counted from the start.
    job.preloaded()
    assert job.rank()["allocated_bytes"] == attached["allocated_bytes"]


def test_explicit_steps_need_no_optimizer_and_leave_out_the_rest(job):
    job = job(
        MODEL,
        """
        import time, profile_agent
        with profile_agent.step():
            pass
        profile_agent.attach(model, output="out", module_steps=3, timed_steps=3)
        for _ in range(7):
            with profile_agent.step():
                for _ in range(2):
                    model(batch()).sum().backward()
            model(batch())
            time.sleep(0.3)
        """,
    )
    job.importing()
    rank = job.rank()
    assert (rank["steps"], rank["step_source"], rank["modules"]["head"]["calls"]) == (6, "explicit", 6)
    assert rank["step_ms"]["min"] < 300
    assert rank["optimizer_ms"] is None


def test_attach_without_the_library_says_so_and_the_job_runs(job):
    job = job(MODEL, "import profile_agent; profile_agent.attach(model, output='out')", LOOP)
    (line,) = agent_lines(job.plain(PYTHONPATH=ROOT / "python", PROFILE_AGENT_LIBRARY="/no/such.so"))
    assert "PROFILE_AGENT_LIBRARY" in line


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "echo $((6 * 7)); exit 3"],
        ["ls", "/no/such/file", "/"],
        [sys.executable, "-c", "import sys; print(sorted(globals())); sys.exit(4)"],
        [sys.executable, "-c", "import no_such_module"],
        [sys.executable, "-c", "import torch; print(torch.ones(2))"],
    ],
)
def test_a_process_that_trains_nothing_is_left_alone(tmp_path, command):
    plain = execute(*command, status=None)
    settings = {"PROFILE_AGENT_OUTPUT": tmp_path / "out", "PROFILE_AGENT_MODULE_STEPS": "bad"}
    preloaded = execute(*command, status=plain.returncode, LD_PRELOAD=LIBRARY, **settings)
    assert (preloaded.stdout, preloaded.stderr) == (plain.stdout, plain.stderr)
    assert not list(tmp_path.iterdir())


def test_the_library_needs_neither_python_nor_torch():
    needed = " ".join(re.findall(r"NEEDED.*", execute("readelf", "--dynamic", LIBRARY).stdout))
    undefined = execute("nm", "--dynamic", "--undefined-only", LIBRARY).stdout
    assert "libc.so" in needed and "malloc" in undefined
    assert not any(word in needed + undefined for word in ("python", "torch", "c10", " Py", " _Py"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"PROFILE_AGENT_OUTPUT": "/proc/no/such"}, "cannot write to /proc/no/such"),
        ({"PROFILE_AGENT_MODULE_STEPS": "five"}, 'PROFILE_AGENT_MODULE_STEPS: "five"'),
        ({"PROFILE_AGENT_LOG": "a=b=c"}, "PROFILE_AGENT_LOG"),
    ],
)
def test_a_bad_setting_costs_one_line(job, settings, words):
    done = job(MODEL, LOOP, "assert not hooks()").preloaded(**settings)
    (line,) = done.stderr.splitlines()
    assert words in line
    assert len(done.stdout.splitlines()) == 12


def test_a_file_size_limit_stops_the_capture_and_not_the_job(job):
    limit = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))
    """
    job = job(MODEL, limit, LOOP)
    (line,) = agent_lines(job.preloaded())
    assert "size limit" in line
    assert 0 < job.rank()["steps"] < 10


def test_a_torch_look_alike_is_refused(job, tmp_path):
    (tmp_path / "torch.py").write_text("class nn:\n    class Module: ...\n")
    (tmp_path / "msadapter.py").write_text("import sys, torch\n")
    job = job("import msadapter, torch; print('trained')", python=sys.executable)
    done = job.preloaded()
    (line,) = done.stderr.splitlines()
    assert "MSAdapter" in line and done.stdout == "trained\n"
    assert not job.out.exists()


def test_run_is_the_command_as_far_as_signals_go(tmp_path):
    script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done"
    command = [COMMAND, "run", "-o", tmp_path, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 42


def test_the_two_files_alone_work_from_a_folder_with_spaces(job, tmp_path):
    installed = tmp_path / "my tools 工具"
    installed.mkdir()
    for file in (COMMAND, LIBRARY):
        shutil.copy(file, installed)
    job = job(MODEL, "import os; os.chdir('/')", LOOP)
    arguments = ["run", "-o", "out", "--stop", "--timed-steps", "1", "--", sys.executable, job.script]
    done = execute(installed / COMMAND.name, *arguments, cwd=tmp_path)
    assert len(done.stdout.splitlines()) == 6
    assert job.rank()["complete"]
    os.remove(installed / LIBRARY.name)
    assert LIBRARY.name in execute(installed / COMMAND.name, *arguments, status=1).stderr


def test_run_names_a_bad_flag_or_command(tmp_path):
    assert '"tpu"' in cli("run", "-o", tmp_path, "--backend", "tpu", "--", "true", status=2).stderr
    assert "no-such-program" in cli("run", "-o", tmp_path, "--", "no-such-program", status=1).stderr


def test_attaching_again_starts_a_new_run_and_a_wrong_model_costs_one_line(job):
    job = job(
        MODEL,
        "import profile_agent; profile_agent.attach('model', output='out')",
        "profile_agent.attach(model, output='out', module_steps=20, log='error')",
        LOOP,
        "profile_agent.attach(model, output='out', module_steps=0, log='error')",
        LOOP,
    )
    (line,) = agent_lines(job.importing())
    assert "not a str" in line
    (first,), second = export(job.out, "--run", "local")["ranks"], job.rank()
    assert (first["steps"], first["complete"], first["modules"]["head"]["calls"]) == (12, False, 12)
    assert (second["steps"], second["modules"], second["layout"]["mbs"]) == (5, {}, 3)


def test_deepspeeds_launcher_says_where_a_rank_is(job):
    job = job(MODEL, LOOP)
    job.preloaded(RANK=5, WORLD_SIZE=8, LOCAL_RANK=1, LOCAL_SIZE=4, CROSS_RANK=1, CROSS_SIZE=2)
    (header,) = records(job.out)["header"]
    assert [header[key] for key in ("rank", "local_rank", "local_world_size", "node_rank")] == [5, 1, 4, 1]


def test_tasks_of_one_slurm_job_form_one_run(job):
    job = job(MODEL, LOOP)
    for task in (1, 0):
        job.preloaded(SLURM_JOB_ID=77, SLURM_PROCID=task, SLURM_STEP_NUM_TASKS=3)
    document = export(job.out)
    assert (document["run"], document["missing_ranks"]) == ("job77", [[2, 2]])
    assert [rank["rank"] for rank in document["ranks"]] == [0, 1]
