"""The null driver, from C and under the real torch_npu.

`scripts/test-release` runs the tests of entry points for AArch64 too.
"""

import json
import re
import shutil

import pytest

from ascend import (
    CC,
    MIB,
    NPU_PYTHON,
    NPU_WHEEL,
    NULL_DRIVER,
    RUNNER,
    compile_program,
    npu_variables,
    null_cann,
    standin,
)
from conftest import LIBRARY, RELEASE, ROOT, execute

PROGRAMS = ROOT / "tests/programs"
GIB = 1 << 30


def run_program(name, folder, *libraries, status=0, **variables):
    # The programs find the libraries by their own search path, which another glibc's loader honours too.
    paths = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    linking = ["-Wl,--no-as-needed,--allow-shlib-undefined", *libraries, *paths]
    program = compile_program(PROGRAMS / name, folder, *linking, link=False, acl=False)
    return execute(
        *RUNNER, program, status=status, PROFILE_AGENT_NULL_REPORT=folder / "report.json", **variables
    )


def calls_in_order(report, label=""):
    (section,) = (section for section in report["sections"] if section["label"] == label)
    return [report["calls"][index] for index in section["calls"]]


def shapes(call):
    tensors = [argument["tensor"] for argument in call["arguments"] if "tensor" in argument]
    return [(tensor["dtype"], *tensor["shape"]) for tensor in tensors]


def test_entry_points_find_their_arguments_on_any_thread(tmp_path):
    null_cann(tmp_path / "空 cann", "--sources", PROGRAMS)
    run_program("null_operators.c", tmp_path, tmp_path / "空 cann/lib64/libascendcl.so")
    report = json.loads((tmp_path / "report.json").read_text())
    operators = [call for call in calls_in_order(report) if call["kind"] == "operator"]
    names = ["aclnnAdd", "aclnnSort", "aclnnInplaceZero", "aclnnMadeUpLong"]
    assert [call["name"] for call in operators] == names * 2
    assert shapes(operators[3]) == [("float32", 1), ("float32", 2), ("int64", 3)]
    assert operators[3]["arguments"][1] == {"integers": [2, 9, 4]} and len(operators[3]["arguments"]) == 4
    read = {"operator": "aclnnMadeUpLong", "cause": "no_kernel", "dtype": "int64", "count": 2}
    assert report["unknown_reads"] == [read] and report["failure"] is None


def test_entry_points_of_hccl_load_alone_beside_another_cann(tmp_path):
    variables = null_cann(tmp_path / "cann", "--peers-only")
    assert list(variables) == ["LD_LIBRARY_PATH"]
    (hccl,) = (tmp_path / "cann/lib64").iterdir()
    run_program("null_peers.c", tmp_path, hccl, standin() / "libascendcl.so")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["communicators"] == [{"ranks": 3, "rank": 1, "buffer_bytes": 200 * MIB}]
    assert report["failure"] == "HcclAllGather: aclrtMemcpyAsync returned 507053"


def test_a_bad_setting_is_named(tmp_path):
    null_cann(tmp_path / "cann", "--sources", PROGRAMS)
    library = tmp_path / "cann/lib64/libascendcl.so"
    done = run_program("null_operators.c", tmp_path, library, status=2, PROFILE_AGENT_NULL_CAPACITY="64G")
    assert 'PROFILE_AGENT_NULL_CAPACITY is "64G", but must be a number of bytes' in done.stderr


def test_an_installed_cann_says_which_operators_exist(tmp_path):
    for library, name in [
        ("real/lib64/libopapi_math.so", "aclnnInstalled"),
        ("real/opp/vendors/one/op_api/lib/libcust_opapi.so", "aclnnOfVendor"),
        ("custom/op_api/lib/libcust_opapi.so", "aclnnCustom"),
    ]:
        (tmp_path / library).parent.mkdir(parents=True)
        (tmp_path / "library.c").write_text(f"void {name}GetWorkspaceSize(void) {{}}")
        execute(CC, "-shared", "-fPIC", tmp_path / "library.c", "-o", tmp_path / library)
    places = ["--sources", PROGRAMS, "--cann", tmp_path / "real", "--custom-operators", tmp_path / "custom"]
    null_cann(tmp_path / "cann", *places)
    runtime = tmp_path / "cann/lib64/libascendcl.so"
    exported = execute("nm", "--dynamic", "--defined-only", runtime).stdout
    assert re.findall(r"aclnn(\w+)GetWorkspaceSize", exported) == ["Custom", "Installed", "OfVendor"]

    # Extensions that were built against the folder stay built.
    written = runtime.stat().st_ino
    null_cann(tmp_path / "cann", *places)
    assert runtime.stat().st_ino == written


def test_what_cannot_be_laid_out_is_named(tmp_path):
    for arguments, cause in [
        ([LIBRARY, tmp_path / "a"], "libprofile_agent.so: this is not the null driver"),
        ([tmp_path / "absent.so", tmp_path / "a"], "absent.so: No such file"),
        ([NULL_DRIVER, tmp_path / "a:b"], "a:b: a path with a colon"),
        ([NULL_DRIVER, tmp_path / "a", "--torch-npu", tmp_path], "holds none of torch_npu's libraries"),
    ]:
        assert cause in execute(RELEASE / "lay-out-null-cann", *arguments, status=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_the_driver_can_neither_hide_a_real_cann_nor_reach_out():
    symbols = [line.split()[-2:] for line in execute("nm", "--dynamic", NULL_DRIVER).stdout.splitlines()]
    exported = [name for kind, name in symbols if kind == "T"]
    assert len(exported) > 90 and all(name.startswith("null_") for name in exported)
    assert not {name.split("@")[0] for _, name in symbols} & {"socket", "connect", "bind", "ioctl"}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives a scenario's result and report. The stand-in plays a CANN that is installed too."""
    installed = npu_variables()
    folder = tmp_path_factory.mktemp("null")
    variables = null_cann(folder / "cann", "--torch-npu", NPU_WHEEL / "torch_npu", **installed)
    assert variables["LD_LIBRARY_PATH"].endswith(f":{installed['LD_LIBRARY_PATH']}")
    for name in ("null_scenarios.py", "null_kernels.py"):
        shutil.copy(PROGRAMS / name, folder)
    done = execute(NPU_PYTHON, "null_scenarios.py", folder, cwd=folder, **{**installed, **variables})

    def read(name):
        assert (folder / f"{name}.report").exists(), done.stderr
        result, report = (json.loads((folder / f"{name}.{kind}").read_text()) for kind in ("json", "report"))
        assert report["failure"] is None
        return result, report

    return read


@pytest.mark.parametrize("scenario", ["kernels", "kernels_queued"])
def test_small_tensors_have_the_cpus_values(ran, scenario):
    (differences, tried), report = ran(scenario)
    assert differences == {} and tried > 150
    assert report["unknown_reads"] == []


@pytest.mark.parametrize("scenario", ["training", "training_expandable"])
def test_forty_gib_train_in_no_memory(ran, scenario):
    result, report = ran(scenario)
    assert 40 * GIB <= result["allocated"] < 40 * GIB + MIB
    assert report["peak_device_bytes"] == result["reserved"]
    assert result["grown_kib"] < 100 * 1024 and result["loss"] == 0
    assert {read["cause"] for read in report["unknown_reads"]} == {"model_values"}

    step = calls_in_order(report, "step 1")
    products = [shapes(call) for call in step if call.get("name") in ("aclnnMatmul", "aclnnMm")]
    assert len(products) == 10 + 19
    assert products[0] == [("float32", 1024, 16384), ("float32", 16384, 16384), ("float32", 1024, 16384)]
    assert {"kind": "note", "text": "a stubbed kernel"} in step


def test_two_runs_agree_to_the_byte(ran):
    (one, report), (other, other_report) = ran("training"), ran("training_again")
    assert one["reserved"] == other["reserved"] and report == other_report


def test_it_wins_over_an_installed_cann_and_opens_no_device(ran):
    result, _ = ran("training")
    assert str(NULL_DRIVER.resolve()) in result["libraries"]
    assert [path for path in result["libraries"] if path.startswith(str(standin(NPU_WHEEL)))] == []
    # The first three are the test's own.
    assert [path for path in result["files"][3:] if "socket:" in path or path.startswith("/dev/")] == []


@pytest.mark.parametrize("scenario", ["filling", "filling_expandable"])
def test_past_the_capacity_is_torch_npus_own_error(ran, scenario):
    result, report = ran(scenario)
    assert result["held"] == 10 and result["free_and_total"][1] == GIB
    assert report["refused_bytes"] and 1000 * MIB < report["peak_device_bytes"] <= GIB


def test_an_overcommitted_device_refuses_nothing(ran):
    result, report = ran("overcommitted")
    assert result == {"held": 20, "free_and_total": [0, GIB]}
    assert report["refused_bytes"] is None and report["peak_device_bytes"] > 2000 * MIB


def test_routing_is_balanced_or_at_its_worst(ran):
    (balanced, worst), report = ran("routing")
    assert balanced == {"counts": [16384 * 8 // 256] * 256, "selected": 16384 * 8}
    assert worst == {"counts": [16384] * 8 + [0] * 248, "selected": 16384 * 8}
    assert report["unknown_reads"] == []


def test_a_value_that_was_needed_names_the_operator_that_lost_it(ran):
    total, report = ran("missing")
    assert total == 15
    assert report["unknown_reads"] == [
        {"operator": "aclnnRandperm", "cause": "no_kernel", "dtype": "int64", "count": 1},
        {"operator": "aclnnInplaceOne", "cause": "too_large", "dtype": "int64", "count": 1},
    ]


def test_a_workspace_is_estimated_and_taken_only_if_asked(ran):
    ((unclaimed, _), report), ((claimed, _), _) = ran("workspace"), ran("workspace_claimed")
    (call,) = (call for call in report["calls"] if call.get("name") == "aclnnExp")
    assert call["workspace_bytes"] == (64 + 16) * MIB
    assert unclaimed == 0 and 64 * MIB <= claimed < 65 * MIB


def test_a_product_takes_a_workspace_where_an_axis_is_too_long_or_ragged(ran):
    assert ran("products")[0] == {
        "logits": 0,
        # Both factors and the result, in tiles.
        "weight gradient": 1024 + 8 + 256,
        "ragged": 2 + 128,
        # The kernel's own 20 MiB, the sums in 32 bits, and the factor that is too long.
        "input gradient": 20 + 16 + 1024,
        "small input gradient": 20 + 24 * 2 * 2,
        "32 bits": 0,
    }


def test_peers_mirror_this_rank(ran):
    got, report = ran("collectives")
    assert got == {
        "sum": [4, 8],
        "max": [1, 2],
        "pair": [2, 4],
        "scattered": [8, 12],
        "gathered": [1, 2] * 4,
        "exchanged": [2, 3] * 4,
        "uneven": [1, 2, 3, 1, 2, 3, 1, 1],
        "broadcast": [1, 2],
        "flags": [1, 1, 0],
        "shape": [4096, 1, 512],
        "received": [0, 0],
    }
    world, pair = report["communicators"][:2]
    assert world == {"ranks": 4, "rank": 1, "buffer_bytes": 120 * MIB}
    assert pair == {"ranks": 2, "rank": 1, "buffer_bytes": 30 * MIB}
    large = {"name": "HcclAllReduce", "communicator": 0, "dtype": "bfloat16", "elements": GIB, "peer": None}
    assert {"kind": "collective", **large} in report["calls"]
    assert [(read["operator"], read["cause"]) for read in report["unknown_reads"]] == [("HcclRecv", "peer")]
