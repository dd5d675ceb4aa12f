"""The real torch_npu wheel under the agent, on the stand-in CANN. See also `scripts/test-npu`."""

import json

import pytest

from ascend import MIB, NPU_PYTHON, NPU_WHEEL, compile_program, device, npu_variables, null_cann, records
from conftest import LIBRARY, ROOT, agent_lines, cli, execute, export

PRELUDE = """
    import ctypes, json, sys, threading
    import torch, torch_npu
    from torch import nn
    import profile_agent

    cann = ctypes.CDLL("libascendcl.so")
    MIB = 1 << 20

    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device="npu:1")

    def counters(read=torch_npu._C._npu_memoryStats):
        # The allocator's own, bound before the agent can put back the peaks that it has erased.
        stats = read(1)
        pools, fields = ("allocated_bytes", "reserved_bytes"), ("current", "peak")
        return [stats[pool]["all"][field] for pool in pools for field in fields]

    def model_of(*functions):
        model = nn.Sequential()
        for function in functions:
            block = nn.Module()
            block.forward = function
            model.add_module(function.__name__, block)
        model.weight = nn.Parameter(torch.empty(8, device="npu:1"))
        return model

    def measure(model, output, steps=3, before_step=lambda step: None, **settings):
        profile_agent.attach(model, output=output, module_steps=steps, timed_steps=0, **settings)
        for step in range(steps):
            before_step(step)
            with profile_agent.step():
                model(allocate(8))
        profile_agent.detach()

    def idle(x):
        return x
"""


@pytest.fixture
def npu(job):
    variables = npu_variables()

    def run(source, set_up="torch.npu.set_device(1)", **options):
        script = job(PRELUDE, set_up, source)
        found = {
            "PYTHONPATH": f"{variables['PYTHONPATH']}:{ROOT / 'python'}",
            "PROFILE_AGENT_LIBRARY": LIBRARY,
        }
        # From this version on torch_npu itself leaves device 0 alone, so a stray call shows.
        settings = {"STANDIN_CANN_VERSION": "8.3.RC1", **variables, **found, **options}
        done = execute(NPU_PYTHON, script.script, cwd=script.folder, **settings)
        run.warnings = [line for line in agent_lines(done) if "next.json" not in line]
        run.stderr = done.stderr
        return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None

    return run


def modules(folder):
    (rank,) = export(folder)["ranks"]
    return rank["modules"]


@pytest.mark.parametrize(
    "variables",
    [
        {"STANDIN_CANN_VERSION": "8.2.RC1"},
        {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"},
        {"TASK_QUEUE_ENABLE": "2"},
        {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "TASK_QUEUE_ENABLE": "2"},
    ],
    ids=["plain", "expandable", "queue-2", "both"],
)
def test_counters_are_exact_and_queued_work_is_charged_to_its_module(npu, tmp_path, variables):
    source = """
        source, target = allocate(1024), allocate(1024)
        outside = ctypes.c_void_p()
        assert cann.aclrtMalloc(ctypes.byref(outside), ctypes.c_size_t(7 * MIB), 0) == 0
        seen, devices_before = {}, cann.standin_devices_set()

        def freeing(x):
            seen.pop("kept", None)
            return x

        def known(x):
            before = counters()
            temporary = allocate(24 * MIB)
            seen["kept"] = allocate(4 * MIB + 1)
            del temporary
            after = counters()
            seen["module"] = [after[0] - before[0], after[1] - before[0]]
            return x

        def queueing(x):
            for _ in range(10):
                target.copy_(source, non_blocking=True)
            return x

        def last(x):
            # Above any earlier peak, so that the step's counters are those seen here.
            seen["pointer"] = allocate(64 * MIB).data_ptr()
            seen["step"] = counters()
            return x

        model, results = model_of(freeing, known, queueing, idle, last), {}
        # Each copy waits 3 ms in the task queue, and then runs for 4 ms.
        cann.standin_set_copy_time(3000, 4000)
        for backend in ("auto", "torch"):
            for timing in ("sync", "events"):
                waits = cann.standin_calls(b"aclrtSynchronizeDevice")
                measure(model, f"{backend}-{timing}", backend=backend, timing=timing)
                waits = cann.standin_calls(b"aclrtSynchronizeDevice") - waits
                free = torch.npu.mem_get_info(1)[0]
                results[f"{backend}-{timing}"] = dict(seen, kept=None, waits=waits, free=free)
        physical = cann.standin_calls(b"aclrtMallocPhysical")
        print(json.dumps([results, cann.standin_devices_set() - devices_before, physical]))
    """
    results, new_devices, physical_blocks = npu(source, **variables)
    assert (npu.warnings, new_devices) == ([], 0)
    assert (physical_blocks > 0) == ("PYTORCH_NPU_ALLOC_CONF" in variables)
    for name, seen in results.items():
        found, measured = device(tmp_path / name), modules(tmp_path / name)
        assert found["backend"] == ("torch-npu" if name.startswith("auto") else "torch"), found["reason"]
        assert (found["name"], found["index"], found["total_bytes"]) == ("Ascend910B1", 1, 1024 * MIB)
        settings = {key: value for key, value in variables.items() if not key.startswith("STANDIN")}
        assert found["settings"] == {"counters": "allocator", **settings}

        assert [measured["known"]["activation_bytes"], measured["known"]["peak_bytes"]] == seen["module"]
        assert 4 * MIB < seen["module"][0] < 28 * MIB < seen["module"][1]
        step = records(tmp_path / name)["step"][-1]
        # The step's input is freed after the last module has looked.
        assert step["allocated_bytes"] == seen["step"][0] - 512
        assert [step["peak_bytes"], step["reserved_bytes"], step["peak_reserved_bytes"]] == seen["step"][1:]
        assert step["device"]["used_bytes"] == 1024 * MIB - seen["free"] == step["reserved_bytes"] + 7 * MIB

        assert measured["queueing"]["forward_ms"]["min"] >= 40
        assert measured["idle"]["forward_ms"]["min"] < 15
        assert seen["waits"] <= 6 if name.endswith("events") else seen["waits"] >= 30


def test_an_unedited_job_that_says_cuda_trains_on_the_native_back_end(npu, tmp_path):
    source = """
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for _ in range(11):
            model(torch.ones(4, 64).cuda()).sum().backward()
            optimizer.step()
        print(json.dumps([cann.standin_devices_set(), model[0].weight.is_cuda]))
    """
    set_up = "from torch_npu.contrib import transfer_to_npu\ntorch.cuda.set_device(1)"
    assert npu(source, set_up, LD_PRELOAD=LIBRARY, PROFILE_AGENT_OUTPUT="out") == [0b10, True]
    (rank,) = export(tmp_path / "out")["ranks"]
    assert (rank["backend"], rank["complete"], npu.warnings) == ("torch-npu", True, [])
    assert rank["modules"]["2"]["backward_ms"]["n"] == 4
    assert rank["modules"]["1"]["activation_bytes"] == 4 * 64 * 4 + 512


def test_the_job_reads_the_peak_that_it_would_have_read_without_a_window(npu, tmp_path):
    source = """
        def large(x):
            allocate(48 * MIB)
            return x

        def reading(x):
            seen.append([torch.npu.max_memory_allocated(), torch.npu.max_memory_reserved()])
            return x

        def resetting(x):
            allocate(16 * MIB)
            torch.npu.reset_peak_memory_stats()
            return x

        model, results = model_of(large, idle, reading, resetting), {}
        for way in ("unmeasured", "auto", "torch"):
            torch.npu.empty_cache()
            torch.npu.reset_peak_memory_stats()
            # The first reading must show this, from before the window, and the second must not.
            allocate(100 * MIB)
            torch.npu.empty_cache()
            seen = results[way] = []
            if way == "unmeasured":
                for _ in range(2):
                    model(allocate(8))
            else:
                measure(model, way, steps=2, backend=way)
            reading(None)
        print(json.dumps(results))
    """
    results = npu(source)
    assert [allocated // MIB for allocated, _ in results["unmeasured"]] == [100, 48, 0]
    for backend in ("auto", "torch"):
        assert results[backend] == results["unmeasured"]
        peaks = {path: module["peak_bytes"] // MIB for path, module in modules(tmp_path / backend).items()}
        assert peaks == {"large": 48, "idle": 0, "reading": 0, "resetting": 16}


def test_batched_transfers_are_seen(npu, tmp_path):
    source = """
        import torch.distributed as dist
        dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=4)
        group = dist.new_group([0, 2, 3])

        def exchanging(x):
            operations = [
                dist.P2POp(dist.isend, allocate(4096), 2, group),
                dist.P2POp(dist.irecv, allocate(1024), 3, group),
            ]
            for request in dist.batch_isend_irecv(operations):
                request.wait()
            return x

        measure(model_of(exchanging), "out")
        print(0)
    """
    npu(source, **null_cann(tmp_path / "cann", "--torch-npu", NPU_WHEEL / "torch_npu"))
    (rank,) = export(tmp_path / "out")["ranks"]
    seen = [(c["module"], c["kind"], c["peer"], c["bytes"], c["calls"]) for c in rank["collectives"]]
    assert sorted(seen) == [("exchanging", "recv", 3, 1024, 3), ("exchanging", "send", 2, 4096, 3)]


def test_auto_goes_by_the_parameters_and_starts_no_device(npu, tmp_path):
    source = """
        model = nn.Sequential(nn.Linear(4, 4))
        profile_agent.attach(model, output="out", module_steps=1, timed_steps=0)
        with profile_agent.step():
            model(torch.ones(4))
        print(json.dumps([cann.standin_calls(b"aclInit"), cann.standin_devices_set()]))
    """
    assert npu(source, set_up="") == [0, 0]
    assert device(tmp_path / "out")["backend"] == "cpu"


def test_a_thread_without_a_device_does_not_start_device_0(npu, tmp_path):
    source = """
        model, x, seen = model_of(idle), allocate(8), []

        def train(backend, timing):
            window = dict(module_steps=2, timed_steps=0, backend=backend, timing=timing)
            profile_agent.attach(model, output=backend + timing, **window)
            for _ in range(2):
                with profile_agent.step():
                    model(x)
            seen.append([cann.standin_devices_set(), torch.npu.current_device()])

        for backend in ("auto", "torch"):
            for timing in ("sync", "events"):
                thread = threading.Thread(target=train, args=(backend, timing))
                thread.start()
                thread.join()
        print(json.dumps(seen))
    """
    assert npu(source) == [[0b10, 0]] * 4
    assert npu.warnings == []
    assert [modules(path.parent)["idle"]["calls"] for path in tmp_path.glob("*/*.pacap")] == [2] * 4


def test_doubts_fall_back_to_python(npu, tmp_path):
    source = """
        def keep(x):
            return allocate(MIB)

        model, version, stats = model_of(keep), torch_npu.__version__, torch_npu._C._npu_memoryStats
        torch_npu.__version__ = "2.99.0"
        measure(model, "unknown")
        torch_npu.__version__ = version

        def shifted(index):
            found = stats(index)
            found["reserved_bytes"]["all"]["current"] += 1
            return found

        torch_npu._C._npu_memoryStats = shifted
        measure(model, "different")
        print(0)
    """
    npu(source)
    for name, cause, warning in zip(
        ["unknown", "different"], ["2.99.0 is not", "Python's are"], npu.warnings
    ):
        assert device(tmp_path / name)["backend"] == "torch"
        assert cause in device(tmp_path / name)["reason"]
        assert cause in warning
        assert modules(tmp_path / name)["keep"]["activation_bytes"] == MIB + 512
    assert len(npu.warnings) == 2


def test_a_replaced_allocator_is_never_asked_for_statistics(npu, tmp_path):
    library = compile_program(
        ROOT / "tests/programs/npu_allocator.c", tmp_path, "-shared", "-fPIC", link=False
    )
    set_up = f"""
        allocator = torch.npu.memory.NPUPluggableAllocator({str(library)!r}, "allocate", "release")
        torch.npu.memory.change_current_allocator(allocator)
        torch.npu.set_device(1)
    """
    source = """
        def keep(x):
            return allocate(MIB)

        for backend in ("auto", "torch"):
            measure(model_of(keep), backend, backend=backend)
        print(0)
    """
    npu(source, set_up)
    assert ["own NPU allocator" in warning for warning in npu.warnings] == [True, True]
    for backend in ("auto", "torch"):
        kept = modules(tmp_path / backend)["keep"]
        assert (kept["activation_bytes"], kept["peak_bytes"]) == (MIB, None)


def test_a_fault_switches_the_agent_off_with_one_line_and_the_job_goes_on(npu, tmp_path):
    source = """
        model, finished = model_of(idle), []
        for backend in ("auto", "torch"):
            for function in (b"aclrtSynchronizeDevice", b"aclrtGetMemInfo", b"aclrtEventElapsedTime"):
                # Python itself does not survive an exception that is not a std::exception.
                for code in (507015, -1, -2)[: 3 if backend == "auto" else 2]:
                    inject = lambda step: step == 2 and cann.standin_fail(function, code, ctypes.c_long(0))
                    measure(model, str(len(finished)), 4, inject, backend=backend, timing="events")
                    finished.append(len(model._forward_hooks) + len(model.idle._forward_hooks))
        print(json.dumps(finished))
    """
    hooks_left = npu(source)
    assert hooks_left == [0] * 15
    assert [line.endswith("profiling is off, and the job goes on") for line in npu.warnings] == [True] * 15
    assert all("507015" in line for line in npu.warnings[0:9:3] + npu.warnings[9::2])
    for run in range(15):
        assert len(records(tmp_path / str(run))["step"]) == 2


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_operator_that_fails_in_the_queue_still_fails_the_job(npu, backend):
    source = f"""
        source, target = allocate(1024), allocate(1024)

        def failing(x):
            cann.standin_fail(b"aclrtMemcpyAsync", 107000, ctypes.c_long(0))
            target.copy_(source, non_blocking=True)
            return x

        try:
            measure(model_of(failing), "out", steps=1, backend={backend!r})
            torch.npu.synchronize()
            print(json.dumps("the job saw no error"))
        except RuntimeError as error:
            print(json.dumps(str(error)))
    """
    assert "The Inner error is reported as above" in npu(source)


def test_nothing_waits_inside_a_graph_capture(npu, tmp_path):
    source = """
        def start_capture(x):
            cann.standin_set_capturing(1)
            return x

        def end_capture(x):
            cann.standin_set_capturing(0)
            return x

        def after(x):
            return x

        for backend in ("auto", "torch"):
            measure(model_of(start_capture, idle, end_capture, after), backend, backend=backend)
        print(0)
    """
    npu(source)
    assert npu.warnings == []
    for backend in ("auto", "torch"):
        assert [path for path, module in modules(tmp_path / backend).items() if module["calls"]][
            -1
        ] == "after"
        assert not modules(tmp_path / backend).get("idle", {}).get("calls")


def test_a_million_native_reads_leak_nothing(npu, tmp_path):
    source = """
        class Heap(ctypes.Structure):
            _fields_ = [("counts", ctypes.c_size_t * 10)]

        heap = ctypes.CDLL(None).mallinfo2
        heap.restype = Heap
        model, x, in_use = model_of(idle), allocate(8), []
        profile_agent.attach(model, output="out", module_steps=100, timed_steps=0)
        for calls in (20_000, 500_000):
            with profile_agent.step(), torch.no_grad():
                for _ in range(calls):
                    model.idle(x)
            in_use.append(heap().counts[4] + heap().counts[7])
        print(in_use[1] - in_use[0])
    """
    # A leak of the smallest block that malloc has would come to 32 MB.
    assert npu(source) < MIB
    (rank,) = export(tmp_path / "out")["ranks"]
    assert (rank["backend"], rank["modules"]["idle"]["calls"]) == ("torch-npu", 520_000)


def test_a_native_trainer_on_libtorch_npu_drains_the_task_queue(npu, tmp_path):
    source = f"""
        agent, module = ctypes.CDLL({str(LIBRARY)!r}), ctypes.c_uint32()
        source, target = allocate(1024), allocate(1024)
        cann.standin_set_copy_time(5000, 0)
        statuses = [agent.pa_init(b'{{"output": "out"}}')]
        statuses += [agent.pa_module_register(b"a", ctypes.byref(module))]
        statuses += [agent.pa_step_begin(), agent.pa_forward_begin(module)]
        for _ in range(8):
            target.copy_(source, non_blocking=True)
        statuses += [agent.pa_forward_end(module), agent.pa_step_end(), agent.pa_shutdown()]
        print(json.dumps(statuses))
    """
    assert npu(source) == [0] * 7
    assert (device(tmp_path / "out")["backend"], device(tmp_path / "out")["index"]) == ("torch-npu", 1)
    assert modules(tmp_path / "out")["a"]["forward_ms"]["min"] >= 40


@pytest.mark.parametrize(("host_ms", "device_ms"), [(40, 0), (0, 40)])
def test_the_devices_wait_for_the_host_is_told_from_its_work(npu, tmp_path, host_ms, device_ms):
    source = f"""
        import time

        def block(x):
            time.sleep({host_ms} / 1000)
            cann.standin_launch(None, ctypes.c_long({device_ms} * 1000))
            return x

        model = model_of(block, idle)
        profile_agent.attach(model, output="out", module_steps=4, timed_steps=3)
        for step in range(7):
            with profile_agent.step():
                model(allocate(8))
        print(0)
    """
    npu(source, CPU_AFFINITY_CONF=1)
    (rank,) = export(tmp_path / "out")["ranks"]
    share = rank["host_wait_ms"] / rank["step_ms"]["median"]
    assert share == pytest.approx(host_ms / 40, abs=0.4)
    lead = cli("show", tmp_path / "out").stdout.split("\n\n")[1]
    assert ("TASK_QUEUE_ENABLE=2" in lead) == (host_ms > 0) and "CPU_AFFINITY_CONF" not in lead
