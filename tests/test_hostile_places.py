"""Disks that fill, folders that go, signals, and company in the process. The job stays its own."""

import ctypes.util
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import LIBRARY, agent_lines, cli, environment, execute, export
from launching import torchrun
from scripts import FORKING, LOOP, MODEL


def test_a_full_disk(job):
    filling = """
        def after_step(step):
            if step == 1:
                os.system("cat /dev/zero >out/filler 2>/dev/null")
            if step == steps - 1:
                os.system("cp out/*.pacap kept")
        steps = 40
    """
    job = job(MODEL, filling, LOOP)
    job.out.mkdir()
    (job.folder / "kept").mkdir()
    small_disk = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none out && "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or execute(*small_disk, "true", cwd=job.folder, status=None).returncode:
        pytest.skip("a small file system cannot be mounted here")
    (job.folder / "plain.py").write_text(job.script.read_text().replace("os.system", "str"))
    plain = execute(job.python, job.folder / "plain.py")
    variables = {"LD_PRELOAD": LIBRARY, "PROFILE_AGENT_OUTPUT": job.out, "PROFILE_AGENT_MODULE_STEPS": 35}
    done = execute(*small_disk, sys.executable, job.script, cwd=job.folder, **variables)
    (line,) = agent_lines(done)
    assert done.stdout == plain.stdout and "No space left" in line
    (rank,) = export(job.folder / "kept")["ranks"]
    assert 2 <= rank["steps"] < 35 and not rank["complete"]


def test_a_folder_that_is_removed(job):
    job = job(MODEL, "after_step = lambda step: step == 2 and os.system('rm -rf out')", LOOP)
    done = job.preloaded()
    (line,) = agent_lines(done)
    assert done.stdout == job.plain().stdout and "it was removed" in line and not job.out.exists()


def test_a_folder_that_becomes_read_only(job):
    locking = """
        def after_step(step):
            if step == 2 and os.path.exists("out"):
                os.chmod("out", 0o555)
                if os.geteuid() == 0:
                    os.seteuid(65534)
    """
    job = job(MODEL, locking, LOOP)
    plain, done = job.plain(), job.preloaded()
    job.out.chmod(0o755)
    (line,) = agent_lines(done)
    assert done.stdout == plain.stdout and "no proposal" in line and job.rank()["complete"]


def test_200_seeded_moments_of_death(job):
    killing = """
        import random, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        moments = random.Random(9)
        for case in range(200):
            number = moments.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGABRT])
            step, delay = moments.randrange(9), moments.random() / 250
            reading, writing = os.pipe()

            def job():
                profile_agent.attach(output=f"out/{case}", module_steps=4, timed_steps=4, log="error")
                os.write(writing, b".")
                train(lambda step: os.write(writing, b"."), steps=10**6)

            child = fork(job)
            os.close(writing)
            with open(reading, "rb") as progress:
                progress.read(step + 1)
                time.sleep(delay)
                os.kill(child, number)
                finished = step + len(progress.read())
            print(json.dumps([number, os.waitpid(child, 0)[1] & 127, finished]), flush=True)
    """
    # Looking for the tensors that are alive takes most of an attach, and there are none to find.
    job = job(MODEL, FORKING, "import gc; gc.freeze()", killing)
    done = job.importing()
    cases = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(cases) == 200 and not agent_lines(done)
    for case, (sent, ended_by, finished) in enumerate(cases):
        assert ended_by == sent
        if finished:
            (rank,) = export(job.out / str(case))["ranks"]
            assert min(finished, 8) <= rank["steps"] <= finished + 1
        for proposal in (job.out / str(case)).glob("next.json"):
            assert json.loads(proposal.read_text())["runs"]
    assert {sent for sent, *_ in cases} == {signal.SIGKILL, signal.SIGTERM, signal.SIGABRT}


def test_children_started_inside_a_measured_module(job):
    starting = """
        import multiprocessing, sys

        def forward(self, x, inner=Layer.forward):
            if step == 1:
                if os.fork() == 0:
                    inner(self, x).sum().item()
                    sys.exit(3)
                print(os.wait()[1] >> 8, flush=True)
                child = multiprocessing.get_context("spawn").Process(target=os.getpid)
                del sys.modules["__main__"].__file__
                child.start(), child.join()
                sys.modules["__main__"].__file__ = sys.argv[0]
                print(child.exitcode, flush=True)
            return inner(self, x)

        Layer.forward = forward
    """
    job = job(MODEL, starting, LOOP)
    rank = job.unchanged_by_agent()
    assert rank["complete"] and rank["modules"]["layers.0"]["calls"] == 5


def test_backward_on_other_threads_and_one_still_running_at_exit(job):
    threaded = """
        import threading

        def elsewhere(loss, backward=torch.Tensor.backward):
            thread = threading.Thread(target=backward, args=(loss,))
            thread.start(), thread.join()

        torch.Tensor.backward = elsewhere
        steps = 3
    """
    lingering = """
        inside = threading.Event()
        Layer.forward = lambda self, x: (inside.set(), time.sleep(600))
        threading.Thread(target=compute_loss, args=(0,), daemon=True).start()
        inside.wait()
        raise SystemExit(5)
    """
    rank = job(MODEL, threaded, LOOP, lingering).unchanged_by_agent(status=5)
    assert rank["steps"] == 3 and rank["modules"]["layers.1"]["backward_ms"]["n"] == 2


def test_two_copies_of_the_library_make_one_capture(job):
    job = job(MODEL, LOOP)
    copy = shutil.copy(LIBRARY, job.folder / "second.so")
    rank = job.unchanged_by_agent(LD_PRELOAD=f"{LIBRARY}:{copy}")
    assert rank["modules"]["layers.0"]["calls"] == 5 and len(list(job.out.glob("*.pacap"))) == 1


def test_jemalloc_changes_no_byte_count(job):
    own = Path(sys.prefix) / "lib/libjemalloc.so.2"
    jemalloc = own if own.exists() else ctypes.util.find_library("jemalloc")
    if not jemalloc:
        pytest.skip("jemalloc is not installed")
    job = job(MODEL, LOOP, "assert ('jemalloc' in open('/proc/self/maps').read()) == ('WITH' in os.environ)")
    usual = job.unchanged_by_agent()
    done = cli("run", "-o", job.out, "--", sys.executable, job.script, LD_PRELOAD=jemalloc, WITH=1)
    assert done.stdout == job.plain().stdout and job.rank()["peak_bytes"] == usual["peak_bytes"] > 0


def test_the_jobs_own_profiler_sees_the_same_operators(job):
    after = "own.stop()\nprint(sorted((e.key, e.count) for e in own.key_averages() if 'aten::' in e.key))"
    job = job(MODEL, "own = torch.profiler.profile(profile_memory=True); own.start()", LOOP, after)
    assert job.unchanged_by_agent(PROFILE_AGENT_OPERATORS=1)["complete"]


def test_a_rank_that_torchrun_restarts_starts_a_new_run(job):
    failing = """
        def after_step(step):
            if step == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os._exit(1)
    """
    job = job(MODEL, failing, LOOP)
    cli("run", "-o", job.out, "--", *torchrun(1, "--max-restarts", 1), job.script)
    newest = export(job.out)
    (first,) = export(job.out, "--run", newest["run"].rpartition(".")[0])["ranks"]
    assert (first["steps"], first["complete"], newest["ranks"][0]["complete"]) == (4, False, True)


def test_two_jobs_in_one_folder_and_the_files_that_they_leave(job):
    secret = "hunter2-0123456789"
    job = job(MODEL, "import sys; batch = lambda: torch.randint(32, (int(sys.argv[1]), 8))", LOOP)
    job.out.mkdir()
    (job.folder / "theirs").write_text("untouched")
    (job.out / "next.json").symlink_to(job.folder / "theirs")
    variables = environment(
        LD_PRELOAD=LIBRARY, PROFILE_AGENT_OUTPUT=job.out, HF_TOKEN=secret, WANDB_API_KEY=secret
    )
    commands = [[sys.executable, job.script, str(size), f"--password={secret}"] for size in (2, 4)]
    jobs = [
        subprocess.Popen(c, env=variables, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.umask(0))
        for c in commands
    ]
    assert [each.wait() for each in jobs] == [0, 0]
    ranks = [export(job.out, "--run", run)["ranks"] for run in ("local", "local.2")]
    assert sorted((rank["layout"]["mbs"], rank["steps"]) for (rank,) in ranks) == [(2, 10), (4, 10)]
    assert (job.folder / "theirs").read_text() == "untouched" and len(os.listdir(job.out)) == 3
    for path in job.out.iterdir():
        assert stat.S_IMODE(path.lstat().st_mode) == 0o640 and secret.encode() not in path.read_bytes()


def test_a_window_left_open_stays_flat_and_stops_at_its_size(job):
    soaking = """
        import profile_agent
        small = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        x = torch.ones(1, 1)
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
        for step in range(100_000):
            with profile_agent.step():
                small(x).backward()
            if step in (5_000, 60_000, 99_999):
                print(resident(), sum(os.path.getsize(f"out/{name}") for name in os.listdir("out")))
    """
    # A fork's resident size also grows by each page of a library that it touches for the first time.
    job = job(MODEL, soaking, python=sys.executable)
    done = job.preloaded(PROFILE_AGENT_MODULE_STEPS=10**9, PROFILE_AGENT_MAX_SIZE=32)
    (early, _), (later, growing), (last, final) = [
        map(int, line.split()) for line in done.stdout.splitlines()
    ]
    (line,) = agent_lines(done)
    assert "size limit" in line and growing < final <= 32 << 20
    assert max(later, last) - early < 1 << 20
    assert 60_000 < job.rank()["steps"] < 100_000
