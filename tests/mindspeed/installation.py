"""The MindSpeed-LLM that `scripts/test-mindspeed` was given."""

import json
import os
import resource
import shlex
import subprocess
import tempfile
from pathlib import Path

from conftest import COMMAND, environment

PYTHON = Path(os.environ["TEST_MINDSPEED_PYTHON"])
FOLDERS = os.environ["TEST_MINDSPEED_FOLDERS"]
TRAINER = Path(FOLDERS.split(":")[0])
RESULTS = Path(os.environ["TEST_MINDSPEED_RESULTS"])
VARIABLES = {"PATH": f"{PYTHON.parent}:{os.environ['PATH']}", "PYTHONPATH": FOLDERS}
# The caller's cache has the trainer's extensions, which take minutes to compile.
VARIABLES.update(
    {
        name: os.environ[name]
        for name in ("PROFILE_AGENT_CACHE", "PROFILE_AGENT_LIBRARY")
        if name in os.environ
    }
)


def rehearse(script, *options, output=None):
    """The verdict."""
    with tempfile.TemporaryDirectory() as folder:
        words = [COMMAND, "rehearse", "--script", script, "-o", output or folder, "--json", *options]
        done = subprocess.run(
            list(map(str, words)), cwd=TRAINER, env=environment(**VARIABLES), capture_output=True, text=True
        )
    assert done.stdout, done.stderr
    verdict = json.loads(done.stdout)
    assert done.returncode == (0 if verdict["starts"] else 1), done.stderr
    return verdict


def rehearse_and_keep(name, script, *options):
    """The verdict, which stays among the results with the ranks' logs. `--resume` takes it from there."""
    folder = RESULTS / name
    kept = folder / "verdict.json"
    if os.environ.get("TEST_MINDSPEED_RESUME") and kept.exists():
        verdict = json.loads(kept.read_text())
        if verdict["starts"]:
            return verdict
    before = _processor_seconds()
    verdict = rehearse(script, *options, output=folder)
    folder.mkdir(parents=True, exist_ok=True)
    kept.write_text(json.dumps({**verdict, "processor_seconds": _processor_seconds() - before}, indent=1))
    return verdict


def _processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_script(path, program, arguments, devices=8, devices_per_node=8, variables=None):
    variables = variables or {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    width = min(devices, devices_per_node)
    launcher = f"torchrun --nproc_per_node {width} --nnodes {devices // width}"
    path.write_text(f"{exports}{launcher} {program} {shlex.join(arguments)}\n")
    return path
