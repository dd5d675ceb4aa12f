"""One C program for each hazard, under valgrind, or under AddressSanitizer where there is none."""

import json
import shutil

import pytest

from ascend import RUNNER, compile_program
from conftest import LIBRARY, ROOT, execute, export

VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--fair-sched=try"]
LEAKS = ["--leak-check=full", "--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]


@pytest.fixture
def hazard(tmp_path):
    def run(name, *arguments, link=True, checked=True, leaks=True):
        checked = checked and not RUNNER
        checker = [*VALGRIND, *LEAKS * leaks] if checked and shutil.which("valgrind") else RUNNER
        flags = ["-fsanitize=address"] if checked and not checker else []
        program = compile_program(ROOT / f"tests/hazards/{name}.c", tmp_path, *flags, link=link)
        variables = {"PROFILE_AGENT_OUTPUT": tmp_path / "out", "ASAN_OPTIONS": f"detect_leaks={leaks:d}"}
        done = execute(*checker, program, *arguments, **variables)
        assert len(list((tmp_path / "out").glob("*.pacap"))) == 1
        (run.rank,) = export(tmp_path / "out")["ranks"]
        run.calls = {path: module["calls"] for path, module in run.rank["modules"].items() if module["calls"]}
        return done

    return run


def test_calls_out_of_order(hazard):
    hazard("out_of_order")
    assert (hazard.calls, hazard.rank["steps"], hazard.rank["complete"]) == ({"a": 2}, 3, True)


def test_null_pointers(hazard):
    hazard("null_pointers")
    assert hazard.calls == {"a": 1}


def test_invalid_text(hazard):
    hazard("invalid_text")
    assert hazard.calls == {"层.0": 1}


def test_a_short_buffer(hazard, tmp_path):
    done = hazard("short_buffer")
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/next.json").read_text())


@pytest.mark.parametrize("checked", [True, False], ids=["checked", "in parallel"])
def test_eight_threads(hazard, checked):
    hazard("threads", checked=checked)
    hazard.calls.pop("racer", None)
    assert hazard.calls == {"shared": 800, **{f"thread.{number}": 100 for number in range(8)}}


def test_fork(hazard):
    # A forked child has lost the other threads, and with them all that points at their memory.
    hazard("fork", leaks=False)
    assert (hazard.calls["a"], hazard.rank["steps"], hazard.rank["complete"]) == (2, 2, True)


def test_dlclose(hazard):
    hazard("dlclose", LIBRARY, link=False)
    assert hazard.calls == {"a": 1}


def test_closed_descriptors_and_a_closed_pipe(hazard, tmp_path):
    # Valgrind keeps descriptors of its own.
    hazard("descriptors", tmp_path / "the job's", checked=False)
    assert (hazard.calls, hazard.rank["steps"]) == ({"a": 2}, 2)


def test_exit_without_shutdown(hazard):
    hazard("exit_without_shutdown")
    assert (hazard.calls, hazard.rank["steps"], hazard.rank["complete"]) == ({"a": 2}, 2, False)


def test_a_callback_that_calls_the_agent(hazard):
    hazard("reentry")
    assert hazard.calls == {"a": 2}


def test_a_million_reads_leak_nothing(hazard):
    hazard("million_reads", checked=False)
    assert hazard.calls == {"a": 510_000}
