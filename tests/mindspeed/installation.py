"""The MindSpeed-LLM that `scripts/test-mindspeed` was given."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from conftest import COMMAND, environment

PYTHON = Path(os.environ["TEST_MINDSPEED_PYTHON"])
FOLDERS = os.environ["TEST_MINDSPEED_FOLDERS"]
TRAINER = Path(FOLDERS.split(":")[0])
VARIABLES = {"PATH": f"{PYTHON.parent}:{os.environ['PATH']}", "PYTHONPATH": FOLDERS}


def rehearse(script, *options, output=None):
    """The verdict. It is also added to the file of figures."""
    with tempfile.TemporaryDirectory() as folder:
        words = [COMMAND, "rehearse", "--script", script, "-o", output or folder, "--json", *options]
        done = subprocess.run(
            list(map(str, words)), cwd=TRAINER, env=environment(**VARIABLES), capture_output=True, text=True
        )
    assert done.stdout, done.stderr
    verdict = json.loads(done.stdout)
    assert done.returncode == (0 if verdict["starts"] else 1), done.stderr
    with open(os.environ["TEST_MINDSPEED_FIGURES"], "a") as figures:
        print(json.dumps({"script": Path(script).stem, **verdict}), file=figures)
    return verdict


def write_script(path, program, arguments, devices=8, devices_per_node=8, variables=None):
    variables = variables or {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    width = min(devices, devices_per_node)
    launcher = f"torchrun --nproc_per_node {width} --nnodes {devices // width}"
    path.write_text(f"{exports}{launcher} {program} {shlex.join(arguments)}\n")
    return path
