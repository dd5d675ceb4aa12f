"""What the Ascend and C tests share: the stand-in CANN, the null driver, a compiler, and torch_npu."""

import functools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import LIBRARY, RELEASE, ROOT, environment, execute

MIB = 1 << 20
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# Goes before a C program that was built for another processor or glibc.
RUNNER = shlex.split(os.environ.get("TEST_RUNNER", ""))
NULL_DRIVER = LIBRARY.with_name("libprofile_agent_null.so")
NPU_VERSION = os.environ.get("TORCH_NPU_VERSION", "2.13.0")
NPU_WHEEL = ROOT / ".env" / f"torch_npu-{NPU_VERSION}"
_OWN_PYTHON = ROOT / ".env" / f"npu-{NPU_VERSION}" / "bin" / "python"
NPU_PYTHON = _OWN_PYTHON if _OWN_PYTHON.exists() else Path(sys.executable)


@functools.lru_cache(maxsize=None)
def standin(wheel=None):
    """The folder of the stand-in CANN, with stubs for a wheel's other imports."""
    folder = LIBRARY.parent.parent / "cann" / (wheel.name if wheel else "bare")
    execute(ROOT / "tests/cann/build", folder, *([wheel / "torch_npu"] if wheel else []))
    return folder


def null_cann(folder, *arguments, **variables):
    """Lays the null driver out in a folder, and gives the variables under which a program uses it."""
    done = execute(RELEASE / "lay-out-null-cann", NULL_DRIVER, folder, *arguments, **variables)
    return dict(line.split("=", 1) for line in done.stdout.splitlines())


def compile_program(source, folder, *flags, link=True, acl=True):
    program = folder / source.stem
    compiler = [CC, "-std=gnu99"] if source.suffix == ".c" else [CXX, "-std=c++11"]
    libraries = [LIBRARY] * link + ([standin() / "libascendcl.so"] if acl else [])
    paths = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    includes = [f"-I{ROOT / 'include'}", f"-I{ROOT / 'tests/cann'}"]
    linking = ["-Wl,--no-as-needed", *libraries, *paths, "-pthread", "-ldl", *["-lstdc++"] * bool(RUNNER)]
    execute(*compiler, "-g", *WARNINGS, *flags, *includes, source, "-o", program, *linking)
    return program


@functools.lru_cache(maxsize=None)
def _npu_or_excuse():
    if not NPU_WHEEL.exists():
        return f"torch_npu {NPU_VERSION} is not installed: run scripts/setup-npu"
    variables = {"PYTHONPATH": NPU_WHEEL, "LD_LIBRARY_PATH": standin(NPU_WHEEL)}
    # The wheel is known to load on conda's torch, so there a failure is the tests' to report.
    if (NPU_PYTHON.parent.parent / "conda-meta").exists():
        return variables
    attempt = [NPU_PYTHON, "-c", "import torch, torch_npu; torch.npu.set_device(1)"]
    done = subprocess.run(attempt, env=environment(**variables), capture_output=True, text=True, check=False)
    causes = [line for line in done.stderr.splitlines() if "Error" in line] or [f"status {done.returncode}"]
    return f"torch_npu does not load on this torch from pip: {causes[0]}" if done.returncode else variables


def npu_variables():
    """The variables under which `NPU_PYTHON` has torch_npu. Skips the test where it cannot."""
    found = _npu_or_excuse()
    if isinstance(found, str):
        # A run that was asked for one version must not pass by skipping it.
        assert "TORCH_NPU_VERSION" not in os.environ, found
        pytest.skip(found)
    return found


def rehearsal_variables():
    """Those under which a job's `python` has torch_npu, and no CANN."""
    return {"PYTHONPATH": npu_variables()["PYTHONPATH"], "PATH": f"{NPU_PYTHON.parent}:{os.environ['PATH']}"}


def solo_variables(folder):
    """Those of a rehearsal, with the null driver laid out in a folder to stand for an installed CANN."""
    variables = rehearsal_variables()
    return {**null_cann(folder, "--torch-npu", NPU_WHEEL / "torch_npu"), **variables}


def records(folder):
    """The JSON records of the one capture in a folder, by kind."""
    (capture,) = folder.glob("*.pacap")
    names = {1: "header", 2: "job", 3: "module", 5: "step", 6: "collective", 7: "out_of_memory"}
    found = {name: [] for name in names.values()}
    data, at = capture.read_bytes(), 12
    while at < len(data):
        kind, length, shift, more = data[at], 0, 0, True
        while more:
            at += 1
            length, shift, more = length | (data[at] & 127) << shift, shift + 7, data[at] > 127
        if kind in names:
            found[names[kind]].append(json.loads(data[at + 1 : at + 1 + length]))
        at += 1 + length
    return found


def device(folder):
    return records(folder)["header"][0]["device"]
