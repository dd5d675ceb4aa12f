"""When windows open and close, and what is left when the job dies in one."""

import signal
import subprocess
import time

from conftest import COMMAND, agent_lines, cli, environment, export
from scripts import LOOP, MODEL


def steps_of(rank):
    return [step["step"] for step in rank["step_records"]]


def test_modules_have_hooks_in_module_steps_alone(job):
    job = job(
        MODEL,
        """
        seen, forward = [], model.head.forward
        model.head.forward = lambda x: (seen.append(hooks() > 0), forward(x))[1]
        """,
        LOOP,
        "print(*map(int, seen), hooks(), sep='')",
    )
    done = job.preloaded(
        PROFILE_AGENT_START_STEP=3, PROFILE_AGENT_MODULE_STEPS=2, PROFILE_AGENT_TIMED_STEPS=4
    )
    assert done.stdout.splitlines()[-1] == "000" + "11" + "0" * 8
    rank = job.rank()
    assert steps_of(rank) == [3, 4, 5, 6, 7, 8]
    # No step of a later window is a warm-up.
    assert rank["modules"]["head"]["forward_ms"]["n"] == 2


def test_trigger_opens_a_new_window_in_a_running_job(job):
    job = job(
        MODEL,
        """
        steps = 20000
        def after_step(step):
            time.sleep(0.01)
            if os.path.exists("enough"):
                raise SystemExit(hooks())
        """,
        LOOP,
    )
    command = [COMMAND, "run", "-o", job.out, "--", job.python, job.script]
    with subprocess.Popen(command, cwd=job.folder, env=environment(), stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: (job.out / "next.json").exists())
            cli("trigger", job.out, "--module-steps", "2", "--timed-steps", "1")
            wait_until(lambda: cli("show", job.out, "--list").stdout.count(" complete") == 2)
        finally:
            (job.folder / "enough").touch()
        assert process.wait(60) == 0
    first, second = export(job.out, "--run", "local")["ranks"][0], job.rank()
    assert (first["steps"], second["steps"], second["modules"]["head"]["calls"]) == (10, 3, 2)
    assert steps_of(second)[0] >= 10
    assert second["allocated_bytes"] == first["allocated_bytes"]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_sigkill_in_a_step_leaves_every_finished_one(job):
    job = job(
        MODEL,
        """
        import sys
        def apply_layer(self, layer, x):
            if step == int(sys.argv[1]) and layer is self.layers[1]:
                os.kill(os.getpid(), 9)
            return layer(x)
        Model.apply_layer = apply_layer
        """,
        LOOP,
    )
    for fatal_step in (0, 3, 8):
        job.preloaded(fatal_step, status=-signal.SIGKILL)
        rank = job.rank()
        assert (rank["complete"], steps_of(rank)) == (False, list(range(fatal_step)))
        assert rank["modules"]["head"]["calls"] == min(fatal_step, 5)


def test_a_drifting_window_is_flagged(job):
    job = job(
        MODEL,
        """
        leak = []
        def after_step(step):
            leak.append(torch.empty(1 << 16))
            time.sleep(0.1 * max(step - 3, 0))
        steps = 10
        """,
        LOOP,
    )
    (line,) = agent_lines(job.preloaded())
    rank = job.rank()
    assert rank["drifting"] and rank["drift"]["step_time"] > 0.5 and rank["drift"]["memory"] > 0.5
    assert "drifting" in line
    assert "memory is still drifting" in cli("show", job.out).stdout


def test_running_out_of_memory_is_a_result(job):
    job = job(
        MODEL,
        """
        import sys
        too_much = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)
        if sys.argv[1] == "building":
            too_much()
        def after_step(step):
            if step == 1 and sys.argv[1] == "forward":
                model.layers[1].up.forward = too_much
            elif step == 1:
                model.layers[0].up.weight.register_hook(too_much)
        """,
        LOOP,
    )
    for when, place in [("building", (0, None, None)), ("backward", (2, "layers.0", "backward"))]:
        assert "can't allocate memory" in job.preloaded(when, status=1).stderr
        failure = job.rank()["out_of_memory"]
        assert (failure["step"], failure["module"], failure["pass"]) == place
    job.preloaded("forward", status=1)
    assert "ran out of memory at step 2, in layers.1's forward" in cli("show", job.out).stdout
    assert "Proposal: profile mbs 1 without recompute" in cli("next", job.out).stdout
