"""The `acl` back end, under a C++ trainer on the stand-in CANN."""

import json

import pytest

from ascend import MIB, compile_program, device, records
from conftest import ROOT, agent_lines, execute, export

THROW, THROW_INT = -1, -2


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_program(ROOT / "tests/programs/acl_trainer.cpp", tmp_path_factory.mktemp("acl"))


@pytest.fixture
def train(program, tmp_path):
    def run(*arguments, **variables):
        window = {
            "PROFILE_AGENT_OUTPUT": tmp_path,
            "PROFILE_AGENT_MODULE_STEPS": 4,
            "PROFILE_AGENT_TIMED_STEPS": 0,
        }
        done = execute(program, *arguments, **{**window, **variables})
        run.runtime = json.loads(done.stdout)
        # The trainer's own aclInit and aclrtSetDevice, on its own device.
        assert (run.runtime["lifetime_calls"], run.runtime["devices_set"]) == (2, 0b10)
        return done

    return run


def rank(folder):
    (only,) = export(folder)["ranks"]
    return only


def test_without_counters_memory_is_the_devices_and_has_no_peak(train, tmp_path):
    train()
    slow = rank(tmp_path)["modules"]["slow"]
    assert (slow["activation_bytes"], slow["peak_bytes"], slow["parameter_bytes"]) == (MIB, None, 4096)
    found = device(tmp_path)
    assert (found["backend"], found["name"], found["index"]) == ("acl", "Ascend910B1", 1)
    for step in records(tmp_path)["step"]:
        assert (step["device"]["total_bytes"], step["peak_bytes"]) == (1024 * MIB, None)
    assert records(tmp_path)["module"][-3]["input_shapes"] == [{"shape": [2, 8], "dtype": "bf16"}]


def test_callbacks_give_true_peaks_to_nested_modules(train, tmp_path):
    train("callbacks")
    modules = rank(tmp_path)["modules"]
    assert (modules["slow"]["activation_bytes"], modules["slow"]["peak_bytes"]) == (MIB, 8 * MIB)
    assert (modules["slow.inner"]["activation_bytes"], modules["slow.inner"]["peak_bytes"]) == (0, 2 * MIB)
    assert {step["peak_bytes"] for step in records(tmp_path)["step"]} == {24 * MIB}


@pytest.mark.parametrize("timing", ["sync", "events"])
def test_queued_work_is_charged_to_the_module_that_queued_it(train, tmp_path, timing):
    train(PROFILE_AGENT_TIMING=timing)
    modules = rank(tmp_path)["modules"]
    assert modules["slow"]["forward_ms"]["min"] >= 39.99 > modules["slow"]["backward_ms"]["min"] >= 19.99
    assert modules["idle"]["forward_ms"]["min"] < 10
    assert min(step["optimizer_ns"] for step in records(tmp_path)["step"]) >= 10e6
    assert records(tmp_path)["header"][0]["timing"] == timing
    # Two around each of four steps and their optimizers, and with `sync` around four scopes in each.
    assert train.runtime["waits"] == {"sync": 48, "events": 16}[timing]
    assert train.runtime["events_left"] == 0


def test_the_window_waits_for_a_device(train, tmp_path):
    train("late-device")
    assert [step["index"] for step in records(tmp_path)["step"]] == [1, 2, 3, 4]


def test_without_an_output_folder_the_calls_do_nothing(train, tmp_path):
    done = train(PROFILE_AGENT_OUTPUT="")
    assert (done.stderr, train.runtime["waits"], list(tmp_path.iterdir())) == ("", 0, [])


@pytest.mark.parametrize("code", [507015, THROW, THROW_INT])
@pytest.mark.parametrize(
    ("function", "skip"),
    [
        ("aclrtGetDevice", 0),
        ("aclrtGetCurrentContext", 20),
        ("aclrtSynchronizeDevice", 5),
        ("aclrtGetMemInfo", 0),
        ("aclrtGetMemInfo", 20),
        ("aclrtCreateEventWithFlag", 2),
        ("aclrtRecordEvent", 9),
        ("aclrtEventElapsedTime", 5),
        ("aclrtMallocHost", 20),
    ],
)
def test_a_fault_in_any_call_switches_the_agent_off_with_one_line(train, function, skip, code):
    done = train(function, code, skip, PROFILE_AGENT_TIMING="events")
    (line,) = done.stderr.splitlines()
    assert function.replace("aclrtMallocHost", "the read_memory callback") in line
    assert {507015: "507015", THROW: "exception with a second", THROW_INT: "not a std::exception"}[
        code
    ] in line
    assert line.endswith("profiling is off, and the job goes on")


def test_steps_before_a_fault_are_kept(train, tmp_path):
    train("aclrtSynchronizeDevice", 507053, 26)
    assert (rank(tmp_path)["steps"], rank(tmp_path)["complete"]) == (2, False)


def test_a_runtime_that_is_not_ready_costs_one_sample(train, tmp_path):
    done = train("aclrtSynchronizeDevice", 107002, 13)
    assert not [line for line in agent_lines(done) if "profiling is off" in line]
    assert (rank(tmp_path)["modules"]["slow"]["calls"], rank(tmp_path)["complete"]) == (3, True)


@pytest.mark.parametrize(("backend", "cause"), [("torch", "only Python"), ("torch-npu", "not loaded")])
def test_a_back_end_that_cannot_serve_says_so(train, backend, cause):
    (line,) = train(PROFILE_AGENT_BACKEND=backend).stderr.splitlines()
    assert cause in line
