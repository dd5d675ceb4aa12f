"""A panic at each entry point costs one line, and nothing else."""

import json
import re
import sys

from ascend import compile_program
from conftest import DEBUG_LIBRARY, ROOT, agent_lines, cli, execute
from scripts import FORKING, LOOP, MODEL


def test_every_c_call(tmp_path):
    source = ROOT / "tests/programs/everything.c"
    header = (ROOT / "include/profile_agent.h").read_text()
    uncalled = set(re.findall(r"\bpa_\w+(?=\()", header)) - set(re.findall(r"pa_\w+", source.read_text()))
    assert uncalled == {"pa_version", "pa_last_error"}
    program = compile_program(source, tmp_path, acl=False)

    def run(panic):
        out = tmp_path / panic
        variables = {"LD_PRELOAD": DEBUG_LIBRARY, "PROFILE_AGENT_OUTPUT": out, "PROFILE_AGENT_PANIC": panic}
        done = execute(program, status=7, **variables)
        if list(out.glob("*.pacap")):
            cli("export", out)
        return [int(count) for count in done.stdout.split()], done.stderr.splitlines()

    (calls, failed), said = run("never:1")
    assert (failed, said) == (0, [])
    for panic in [*(f"c:{call}" for call in range(1, calls + 1)), "session:1", "session:9"]:
        (made, _), said = run(panic)
        assert made == calls and len(said) == 1 and "injected" in said[0], panic
    assert run("proposal:1")[0][0] == calls


def test_every_python_entry(job):
    sources = "".join(path.read_text() for path in (ROOT / "src/python").glob("*.rs"))
    sites = sorted({*re.findall(r'callable!\(\s*c"(\w+)"', sources), "session", "proposal"})
    panicking = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        class Failing(nn.Module):
            def forward(self, x):
                dist.all_reduce(torch.ones(1))
                return torch.empty(1 << 60) if fail else x

        model.layers.append(Failing())

        def job(panic):
            global fail
            os.dup2(os.open(f"{panic}.log", os.O_CREAT | os.O_WRONLY), 2)
            os.environ["PROFILE_AGENT_PANIC"] = panic
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
            if panic != "plain":
                profile_agent.attach(model, output=panic, module_steps=3, timed_steps=1, log="error")
            fail, second = False, torch.optim.SGD(model.head.parameters(), lr=0.1)
            train(lambda step: second.step(), steps=1)
            for step in range(5):
                fail = step == 0
                try:
                    with profile_agent.step():
                        loss = train(steps=1)
                except RuntimeError as error:
                    assert "allocate" in str(error)
            if panic != "plain":
                # Only an accelerator and compiled autograd lead to these.
                native = sys.modules["_profile_agent._native"]
                native.erased_peaks(), native.job_resets_peaks(), native.hook_backward(True)
                # Only a loader and a checkpoint lead to these.
                native.data_wait(0), native.region_begin(), native.region_end()
            if panic == "job_of_trainer:1":
                # Only Megatron leads to this, and the panic comes before the argument is read.
                native.job_of_trainer("")
            profile_agent.detach()
            print(json.dumps([panic, loss, hooks()]), flush=True)

        for panic in sys.argv[1:]:
            assert os.waitpid(fork(lambda: job(panic)), 0)[1] == 0, open(f"{panic}.log").read()
    """
    job = job(MODEL, FORKING, panicking)
    panics = [f"{site}:{count}" for site in sites for count in (1, 2)]
    done = job.plain("plain", *panics, PYTHONPATH=ROOT / "python", PROFILE_AGENT_LIBRARY=DEBUG_LIBRARY)
    (_, *expected), *results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result[1:] for result in results] == [expected] * len(panics)
    said = {panic: (job.folder / f"{panic}.log").read_text().splitlines() for panic in panics}
    assert all(len(lines) <= 1 and all("injected" in line for line in lines) for lines in said.values()), said
    # These two only report, and the proposal's failure is a warning.
    assert {site for site in sites if not said[f"{site}:1"]} == {"warn", "switch_off", "proposal"}


def test_loading_into_a_python(job):
    job = job(MODEL, LOOP, python=sys.executable)
    plain = job.plain()
    for site in ("load", "install"):
        done = job.preloaded(LD_PRELOAD=DEBUG_LIBRARY, PROFILE_AGENT_PANIC=f"{site}:1")
        (line,) = agent_lines(done)
        assert done.stdout == plain.stdout and f"injected at {site}" in line
