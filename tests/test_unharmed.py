"""Each job runs with and without the agent. It must not notice, and its training must be profiled.

The jobs run on this Python, and on the older PyTorch that `scripts/setup-megatron` installs.
`scripts/test-versions` names others in `TEST_PYTHON`.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from conftest import LIBRARY, OTHER_PYTHON, environment, execute, export, forked
from forks import fork_servers
from unharmed import JOBS, PRELUDE

PYTHONS = {"usual": sys.executable, "older": OTHER_PYTHON}
if "TEST_PYTHON" in os.environ:
    PYTHONS = {"named": os.environ["TEST_PYTHON"]}
WITHOUT_TORCHSCRIPT = (2, 16)
PRELOADED = {"LD_PRELOAD": LIBRARY, "PROFILE_AGENT_OUTPUT": "out"}


@pytest.fixture(scope="module", params=PYTHONS.values(), ids=PYTHONS)
def python(request):
    if not Path(request.param).exists():
        pytest.skip("run scripts/setup-megatron")
    return request.param


@pytest.fixture(scope="module")
def forked_python(python):
    if python == sys.executable:
        yield forked("python")
    else:
        with fork_servers(python, LIBRARY, environment()) as folder:
            yield folder / "bin/python"


@pytest.fixture(scope="module")
def torch_version(python):
    version = execute(python, "-c", "from importlib.metadata import version; print(version('torch'))").stdout
    return tuple(int(number) for number in version.split(".")[:2])


@pytest.mark.parametrize("name", JOBS)
def test_the_job_is_unchanged_and_profiled(job, forked_python, torch_version, name):
    case = JOBS[name]
    if torch_version < case.since:
        pytest.skip(f"needs PyTorch {case.since}")
    if torch_version >= WITHOUT_TORCHSCRIPT and re.search(r"torch\.jit\.(trace|script)\(", case.source):
        pytest.skip("needs TorchScript")
    job = job(PRELUDE, case.source, case.ending, python=forked_python)
    plain, profiled = job.plain(), job.preloaded()

    assert plain.stdout and profiled.stdout == plain.stdout
    errors = profiled.stderr.splitlines()
    said = [line for line in errors if line.startswith("profile-agent:")]
    # PyTorch's own log lines hold a time, so they are only counted.
    assert len(errors) - len(said) == len(plain.stderr.splitlines()), profiled.stderr
    warnings = [line for line in said if "next.json" not in line]
    assert [case.warning in line for line in warnings] == [True] if case.warning else not warnings, warnings

    rank = job.rank()
    calls = {path: module["calls"] for path, module in rank["modules"].items() if module["calls"]}
    assert case.measured is None or calls == dict.fromkeys(case.measured, 5)
    assert (rank["complete"], rank["steps"]) == (True, 10)
    assert case.mbs is None or rank["layout"]["mbs"] == case.mbs


@pytest.mark.parametrize(
    ("flags", "allocator"),
    [(["-X", "dev"], ""), (["-X", "tracemalloc"], "debug"), ([], "malloc_debug"), ([], "malloc")],
)
def test_python_may_choose_its_allocator(python, tmp_path, flags, allocator):
    source = "import sys; print('_profile_agent' in sys.modules)"
    done = execute(python, *flags, "-c", source, cwd=tmp_path, PYTHONMALLOC=allocator, **PRELOADED)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_training_in_development_mode(python, tmp_path):
    # The debug allocator makes importing slow, so this one run stands alone. Any warning that the
    # agent's Python causes is an error in it, which would switch the agent off.
    strict = "warnings.filterwarnings('error', module='_profile_agent')"
    steps = "for _ in range(10):\n with profile_agent.step(): compute_loss().backward()"
    source = "\n".join([PRELUDE, strict, "import profile_agent", steps])
    done = execute(python, "-X", "dev", "-c", source, cwd=tmp_path, **PRELOADED)
    assert "_profile_agent" not in done.stderr
    (rank,) = export(tmp_path / "out")["ranks"]
    assert (rank["complete"], rank["modules"]["head"]["calls"]) == (True, 5)
