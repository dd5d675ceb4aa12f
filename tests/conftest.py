"""Runs real jobs in processes of their own, under the release build."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from forks import fork_servers

ROOT = Path(__file__).resolve().parent.parent
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
COMMAND = RELEASE / "profile-agent"
LIBRARY = Path(os.environ.get("TEST_LIBRARY", RELEASE / "libprofile_agent.so"))
# It panics where PROFILE_AGENT_PANIC says.
DEBUG_LIBRARY = RELEASE.parent / "debug" / LIBRARY.name
# It has PyTorch 2.6, and a Megatron with its own training loop.
OTHER_PYTHON = Path(os.environ.get("TEST_OTHER_PYTHON", ROOT / ".env/torch-2.6.0/bin/python"))


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PROFILE_AGENT_")}
    # One thread keeps results bit-identical, and leaves a core for the next test.
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables = {"PYTHONHASHSEED": 0, "TORCHINDUCTOR_COMPILE_THREADS": 1, **variables}
    return {**inherited, **quiet, **{name: str(value) for name, value in variables.items()}}


def pytest_configure(config):
    # The workers of pytest-xdist inherit the variable, and so share the servers.
    if "TEST_FORKS" not in os.environ:
        servers = contextlib.ExitStack()
        config.add_cleanup(servers.close)
        folder = servers.enter_context(fork_servers(sys.executable, LIBRARY, environment()))
        os.environ["TEST_FORKS"] = str(folder)


def forked(program):
    """The stand-in for `python` or `torchrun` that spares a script its imports."""
    return Path(os.environ["TEST_FORKS"]) / "bin" / program


def execute(*command, status=0, cwd=None, timeout=400, **variables):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert status is None or done.returncode == status, f"{words}\n{done.stdout}\n{done.stderr}"
    return done


def cli(*arguments, **options):
    return execute(COMMAND, *arguments, **options)


def export(*arguments):
    return json.loads(cli("export", *arguments).stdout)


def agent_lines(done):
    return [line for line in done.stderr.splitlines() if line.startswith("profile-agent:")]


class Job:
    """A Python script, and the folder that its captures go to.

    It runs as a fork of a process that has imported torch. A test of how a process starts names a `python`.
    """

    def __init__(self, folder, *sources, python=None):
        self.python = python or forked("python")
        self.folder = folder
        self.out = folder / "out"
        self.script = folder / "train.py"
        self.script.write_text("\n".join(textwrap.dedent(source) for source in sources))

    def plain(self, *arguments, **options):
        return execute(self.python, self.script, *arguments, cwd=self.folder, **options)

    def preloaded(self, *arguments, **options):
        return self.plain(*arguments, **{"LD_PRELOAD": LIBRARY, "PROFILE_AGENT_OUTPUT": self.out, **options})

    def importing(self, *arguments, **options):
        """For a script that attaches the agent itself."""
        return self.plain(*arguments, PYTHONPATH=ROOT / "python", PROFILE_AGENT_LIBRARY=LIBRARY, **options)

    def unchanged_by_agent(self, *arguments, status=0, **options):
        """Runs it both ways, requires the same output, and returns the exported rank."""
        plain, profiled = (
            self.plain(*arguments, status=status),
            self.preloaded(*arguments, status=status, **options),
        )
        assert plain.stdout and profiled.stdout == plain.stdout
        assert "profiling is off" not in profiled.stderr, profiled.stderr
        return self.rank()

    def rank(self):
        (rank,) = export(self.out)["ranks"]
        return rank


@pytest.fixture
def job(tmp_path):
    return lambda *sources, **options: Job(tmp_path, *sources, **options)
