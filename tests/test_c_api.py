"""The headers, the exports, the packages that find them, and the example trainer."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from ascend import WARNINGS, compile_program, records
from conftest import LIBRARY, RELEASE, ROOT, cli, execute, export


@pytest.mark.parametrize(
    ("compiler", "language", "standard", "header"),
    [("cc", "c", "c99", "h"), ("c++", "c++", "c++11", "h"), ("c++", "c++", "c++11", "hpp")],
)
def test_the_headers_compile_strictly(compiler, language, standard, header):
    header = ROOT / f"include/profile_agent.{header}"
    execute(compiler, f"-std={standard}", "-pedantic", *WARNINGS, "-fsyntax-only", "-x", language, header)


def test_only_the_api_is_exported():
    exported = set(execute("nm", "-D", "--defined-only", "-j", LIBRARY).stdout.split())
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", (ROOT / "include/profile_agent.h").read_text())
    assert exported == {*re.findall(r"\b(pa_\w+)\(", code), "pa_python_install"}


def test_no_runtime_is_linked_and_libstdcxx_is_dynamic():
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", execute("readelf", "-d", LIBRARY).stdout))
    assert "libstdc++" in needed
    assert not re.search("python|torch|c10|ascend", needed)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("install")
    execute(ROOT / "scripts/install", folder / "first", RELEASE)
    return (folder / "first").rename(folder / "moved")


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="there is no pkg-config")
def test_pkg_config_finds_the_library(prefix, tmp_path):
    def ask(*question):
        return execute(
            "pkg-config", *question, "profile-agent", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
        ).stdout

    execute("cc", ROOT / "tests/programs/minimal.c", "-o", tmp_path / "a", *ask("--cflags", "--libs").split())
    said = json.loads(execute(tmp_path / "a", LD_LIBRARY_PATH=prefix / "lib").stdout)
    assert said == {"version": ask("--modversion").strip(), "steps": 20, "next": None}


@pytest.fixture(scope="module")
def minimal(tmp_path_factory):
    return compile_program(ROOT / "tests/programs/minimal.c", tmp_path_factory.mktemp("minimal"), acl=False)


def test_a_trainer_that_says_nothing_gets_times_and_no_made_up_bytes(minimal, tmp_path):
    said = json.loads(execute(minimal, PROFILE_AGENT_OUTPUT=tmp_path, PROFILE_AGENT_STOP=1).stdout)
    assert (said["steps"], said["next"]) == (10, json.loads((tmp_path / "next.json").read_text()))
    assert (said["next"]["next"], "pa_job_describe" in said["next"]["summary"]) == (None, True)
    (rank,) = export(tmp_path)["ranks"]
    layer = rank["modules"]["layers.0"]
    assert (rank["backend"], rank["complete"], layer["calls"]) == ("cpu", True, 5)
    assert (layer["activation_bytes"], layer["peak_bytes"], layer["parameter_bytes"]) == (None, None, None)
    assert [step["index"] for step in records(tmp_path)["step"] if step["skipped"]] == [1]


def test_running_out_of_memory_is_recorded(minimal, tmp_path):
    execute(minimal, "needed 3 GiB", PROFILE_AGENT_OUTPUT=tmp_path)
    (failure,) = records(tmp_path)["out_of_memory"]
    assert (failure["step"], failure["module"], failure["message"]) == (2, "layers.0", "needed 3 GiB")


@pytest.fixture(scope="module")
def trainer(prefix, tmp_path_factory):
    """The example, built through the CMake package."""
    build = tmp_path_factory.mktemp("example")
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    execute(cmake, "-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    execute(cmake, "--build", build)
    return build / "train"


def losses(done):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", done.stdout, re.MULTILINE)]


def test_the_example_learns_alike_in_every_layout_and_under_the_agent(trainer, tmp_path):
    plain = execute(trainer)
    # Without attention the stride is a guess among three, which leaves a loss of ln 3.
    assert losses(plain)[0] > 2.5
    assert losses(plain)[-1] < 0.5
    profiled = execute(trainer, "--pp", 2, "--recompute", 1, PROFILE_AGENT_OUTPUT=tmp_path)
    assert losses(profiled) == losses(plain)
    assert json.loads(profiled.stdout.split("next: ", 1)[1]) == json.loads(
        (tmp_path / "next.json").read_text()
    )


def test_the_examples_pipeline_says_all_that_the_planner_needs(trainer, tmp_path):
    for mbs in (1, 2):
        execute(trainer, "--pp", 2, "--micro-batch-size", mbs, "--steps", 10, PROFILE_AGENT_OUTPUT=tmp_path)
    first, last = export(tmp_path)["ranks"]
    assert list(first["modules"]) == ["embedding", "layers.0", "layers.1"]
    assert list(last["modules"]) == ["layers.2", "layers.3", "output_layer"]
    assert (last["layout"]["pp"], last["layout"]["mbs"]) == (2, 2)
    layer = last["modules"]["layers.2"]
    # For each of 32 tokens: qkv, probabilities, context, attended, the MLP's inside, and the output.
    assert layer["activation_bytes"] == 32 * (96 + 32 + 32 + 32 + 128 + 32) * 4
    assert (layer["parameter_bytes"], layer["calls"]) == (12 * 32 * 32 * 4, 5 * 4)

    cluster = ["--nodes", 1, "--devices-per-node", 2]
    results = json.loads(cli("search", tmp_path, *cluster, "--top", "all", "--json").stdout)["results"]
    assert {1, 2} <= {result["pp"] for result in results}
    assert all(sum(result["num_layer_list"]) == 4 and result["fits"] for result in results)


def test_collectives_carry_their_peer_and_size(trainer, tmp_path):
    execute(trainer, "--pp", 2, "--steps", 1, PROFILE_AGENT_OUTPUT=tmp_path, PROFILE_AGENT_RANKS=0)
    transfers = records(tmp_path)["collective"]
    assert sorted(transfer["kind"] for transfer in transfers) == ["recv"] * 4 + ["send"] * 4
    assert {(t["peer"], t["bytes"], t["group"]) for t in transfers} == {(1, 32 * 32 * 4, "pipeline")}
    assert all(transfer["duration_ns"] > 0 for transfer in transfers)
