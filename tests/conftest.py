"""Runs real jobs in processes of their own, under the release build."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
COMMAND = RELEASE / "profile-agent"
LIBRARY = Path(os.environ.get("TEST_LIBRARY", RELEASE / "libprofile_agent.so"))
# It panics where PROFILE_AGENT_PANIC says.
DEBUG_LIBRARY = RELEASE.parent / "debug" / LIBRARY.name


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PROFILE_AGENT_")}
    # One thread keeps results bit-identical, and leaves a core for the next test.
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return {**inherited, **quiet, **{name: str(value) for name, value in variables.items()}}


def execute(*command, status=0, cwd=None, **variables):
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=400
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
    """A Python script, and the folder that its captures go to."""

    def __init__(self, folder, *sources):
        self.folder = folder
        self.out = folder / "out"
        self.script = folder / "train.py"
        self.script.write_text("\n".join(textwrap.dedent(source) for source in sources))

    def plain(self, *arguments, **options):
        return execute(sys.executable, self.script, *arguments, cwd=self.folder, **options)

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
    return lambda *sources: Job(tmp_path, *sources)
