"""`profile-agent doctor` on the CPU, on bare ACL and on the real torch_npu."""

import json
import sys

import pytest

from ascend import NPU_PYTHON, NPU_VERSION, NPU_WHEEL, npu_variables, standin
from conftest import cli


def doctor(python, **options):
    return json.loads(cli("doctor", "--json", "--python", python, **options).stdout)


def results(report):
    return {check["name"]: check["passed"] for check in report["self_test"]}


@pytest.fixture
def without_torch(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    return python


def test_on_the_cpu(tmp_path):
    text = cli(
        "doctor", "--python", sys.executable, PROFILE_AGENT_OUTPUT=tmp_path, PROFILE_AGENT_RANKS=7
    ).stdout
    assert "back end       cpu: the model is on the CPU" in text
    assert "torch_npu      not found" in text
    assert "peak ok: 100663296 bytes asked for, 100663296 seen by the job, 100663296 measured" in text
    assert not list(tmp_path.iterdir())


def test_on_torch_npu():
    report = doctor(NPU_PYTHON, **npu_variables(), TASK_QUEUE_ENABLE=2, STANDIN_COPY_US=2000)
    assert (report["torch_npu"], report["devices"]) == (NPU_VERSION, ["Ascend910B1"] * 2)
    assert (report["backend"], report["settings"]["TASK_QUEUE_ENABLE"]) == ("torch-npu", "2")
    assert "native counters equal Python's" in report["reason"]
    assert results(report) == {"synchronize": True, "allocated": True, "peak": True}


def test_torch_npu_without_cann_is_a_problem():
    npu_variables()
    report = doctor(NPU_PYTHON, PYTHONPATH=NPU_WHEEL, status=1)
    (problem,) = report["problems"]
    assert problem.startswith("torch_npu does not load")
    assert "libhccl.so" in problem


def test_on_bare_acl(without_torch, tmp_path):
    (tmp_path / "runtime").mkdir()
    (tmp_path / "runtime/version.info").write_text("Version=8.1.RC1\r\nversion_dir=x\r\n")
    report = doctor(without_torch, LD_LIBRARY_PATH=standin(), STANDIN_COPY_US=2000, ASCEND_HOME_PATH=tmp_path)
    assert (report["torch"], report["backend"], report["cann"]["version"]) == (None, "acl", "8.1.RC1")
    assert results(report) == {"synchronize": True, "allocated": True}


def test_a_synchronize_that_does_not_wait_fails_the_self_test(without_torch):
    faulty = {"LD_LIBRARY_PATH": standin(), "STANDIN_COPY_US": 20000, "STANDIN_NEVER_WAIT": 1}
    report = doctor(without_torch, **faulty, status=1)
    assert (results(report), report["ok"]) == ({"synchronize": False, "allocated": True}, False)


def test_a_back_end_that_cannot_run_fails_the_self_test():
    (check,) = doctor(sys.executable, PROFILE_AGENT_BACKEND="torch-npu", status=1)["self_test"]
    assert "but the model is on cpu" in check["detail"]


def test_with_nothing_to_test(without_torch):
    report = doctor(without_torch)
    assert (report["backend"], report["self_test"]) == (None, [])
    assert "--python" in report["reason"]


@pytest.mark.parametrize(("python", "cause"), [("/no/such/python", "cannot run"), ("true", "is not Python")])
def test_a_wrong_python_is_named(python, cause):
    done = cli("doctor", "--python", python, status=1)
    assert (done.stdout, cause in done.stderr, python in done.stderr) == ("", True, True)


def test_a_device_that_is_not_there(without_torch):
    done = cli("doctor", "--python", without_torch, "--device", 5, LD_LIBRARY_PATH=standin(), status=1)
    assert "no device 5: found 2" in done.stderr
