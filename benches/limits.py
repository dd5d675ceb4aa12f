"""How the readers' cost grows with their input, and what it costs to refuse input past a limit."""

from __future__ import annotations

import ctypes
import json
import os
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import Callable

ROOT = Path(__file__).resolve().parent.parent
COMMAND = str(ROOT / "target/release/profile-agent")
CAPTURE = min((ROOT / "tests/fixtures/capture-v1").glob("*.pacap")).read_bytes()
SCRIPT = (ROOT / "examples/train.sh").read_text()
LAYOUTS = "num_layers,hidden_size,num_attention_heads,vocab_size,seq_length,devices,devices_per_node,"
LAYOUTS += "global_batch_size,tp,pp,dp,micro_batch_size,ffn_hidden_size,swiglu,untied_embeddings,"
LAYOUTS += "flash_attention,sp,dist_opt,recompute\n"
KERNELS = "Type,Accelerator Core,Input Shapes,Output Shapes,Input Data Types,Duration(us)\n"


def file(name: str, content: str | bytes, size: int | None = None) -> str:
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    if size:
        os.truncate(name, size)
    return name


def capture(calls: int) -> list[str]:
    call = bytes([4, 12, 1, 0, 0, 9, 9, 0, 0, 0, 0, 0, 0, 0])
    return ["export", file("a.pacap", CAPTURE + call * calls)]


def layouts(rows: int) -> list[str]:
    lines = (f"32,4096,32,32000,4096,8,8,{8 * (row + 1)},2,2,2,1,11008,1,1,1,1,1,0\n" for row in range(rows))
    return ["predict", file("a.csv", LAYOUTS + "".join(lines)), "--json"]


def kernels(rows: int) -> list[str]:
    lines = (
        f'Add,AI_VECTOR_CORE,"{n % 999 + 1},8","{n % 999 + 1},8",FLOAT,{n % 7 + 1}\n' for n in range(rows)
    )
    return ["ops", "import", file("kernel_details.csv", KERNELS + "".join(lines)), "--db", f"{rows}.db"]


def kernel_megabytes(megabytes: int) -> list[str]:
    """Rows as wide as the Ascend profiler's, whose further columns hold counters."""
    names, counters = "".join(f",counter {n}" for n in range(40)), ",1883.842" * 40
    rows = [f'Add,AI_VECTOR_CORE,"{n + 1},8","{n + 1},8",FLOAT,{n % 7 + 1}.5{counters}\n' for n in range(200)]
    step = "".join(rows)
    table = KERNELS.replace("\n", f"{names}\n") + step * (megabytes * 10**6 // len(step))
    return ["ops", "import", file("kernel_details.csv", table), "--db", f"wide-{megabytes}.db"]


def shapes(count: int) -> list[str]:
    """So many products are known, and as many others are asked for."""

    def table(first: int) -> str:
        sizes = range(first, first + 16 * count, 16)
        rows = (
            f'MatMulV2,AI_CORE,"{n},512;512,1024","{n},1024",FLOAT;FLOAT,{5 + n / 50:.1f}\n' for n in sizes
        )
        return KERNELS + "".join(rows)

    database = ["--db", f"shapes-{count}.db"]
    measure(["ops", "import", file("known.csv", table(16)), *database], 0)
    return ["ops", "predict", file("asked.csv", table(24)), *database, "--json"]


def blocks(count: int) -> list[str]:
    """A capture of so many layers, written through the C API."""
    agent = ctypes.CDLL(str(ROOT / "target/release/libprofile_agent.so"))
    folder = f"blocks-{count}"
    agent.pa_init(json.dumps({"output": folder, "backend": "cpu", "log": "error", "rank": 1}).encode())
    agent.pa_job_describe(b'{"layout": {"mbs": 2}}')
    layers = [ctypes.c_uint32() for _ in range(count)]
    for place, layer in enumerate(layers):
        agent.pa_module_register(f"layers.{place}".encode(), ctypes.byref(layer))
    for _ in range(10):
        agent.pa_step_begin()
        for layer in layers:
            agent.pa_forward_begin(layer)
            agent.pa_forward_end(layer)
        for layer in reversed(layers):
            agent.pa_backward_begin(layer)
            agent.pa_backward_end(layer)
        agent.pa_step_end()
    agent.pa_shutdown()
    return ["next", folder, "--json"]


def script(lines: int) -> list[str]:
    padding = "".join(f'NAME_{line % 50}="$HOME/{line}"\n' for line in range(lines))
    return ["script", "apply", file("a.sh", padding + SCRIPT), "--tp=1", "--pp=2", "-o", "b.sh"]


def reading(text: str) -> list[str]:
    return ["script", "show", file("a.sh", text + SCRIPT)]


GROWING: list[tuple[str, Callable[[int], list[str]], int]] = [
    ("calls in a capture", capture, 100_000),
    ("rows of layouts", layouts, 1_000),
    ("rows of kernels", kernels, 50_000),
    ("megabytes of kernels", kernel_megabytes, 8),
    ("shapes to predict", shapes, 1_000),
    ("blocks for next", blocks, 1_000),
    ("lines of a script", script, 300),
]
REFUSED: list[tuple[str, Callable[[], list[str]]]] = [
    ("a capture of 2 GiB", lambda: ["export", file("b.pacap", CAPTURE, 2 << 30)]),
    ("a table of 1 GiB", lambda: ["predict", file("b.csv", LAYOUTS, 1 << 30)]),
    ("100,001 rows of layouts", lambda: layouts(100_001)),
    ("kernels of 64 GiB", lambda: ["ops", "import", file("c.csv", KERNELS, 64 << 30), "--db=c.db"]),
    ("JSON nested 100,000 deep", lambda: ["tinker", "-config", file("a.json", '{"a":' * 100_000)]),
    ("a script of 2 MiB", lambda: reading("#" * (2 << 20))),
    ("brackets nested 10,000 deep", lambda: reading("$(" * 10_000)),
    ("commands nested 10,000 deep", lambda: reading("if true; then\n" * 10_000 + ":\n" + "fi\n" * 10_000)),
    ("a script that doubles a text", lambda: reading("A=x\n" + "A=$A$A\n" * 64)),
    ("loops of 10^9 rounds", lambda: reading("for i in $(seq 1000); do\n" * 3 + "A=1\n" + "done\n" * 3)),
    ("2^31 devices", lambda: ["search", "--script", file("a.sh", SCRIPT), f"--nodes={1 << 30}"]),
]


def measure(words: list[str], status: int) -> tuple[float, float]:
    """Processor seconds, and MiB by GNU time: a child of Python would start with Python's memory."""
    timed = ["/usr/bin/time", "--quiet", "--output=cost", "--format=%M", COMMAND, *words]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode != status:
        raise SystemExit(f"profile-agent {' '.join(words)} ended with {done.returncode}: {done.stderr}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, float(Path("cost").read_text()) / 1024


def main() -> None:
    print("Ten times the input (goal: ten times the cost at most)")
    for name, make, usual in GROWING:
        costs = [(size, *measure(make(size), 0)) for size in (usual, 10 * usual)]
        (_, seconds, mib), (_, more_seconds, more_mib) = costs
        ratios = f"{more_seconds / seconds:6.1f} times the time, {more_mib / mib:.1f} times the memory"
        print(f"  {name:30}" + "".join(f"{n:>10,}: {s:6.3f} s {m:4.0f} MiB" for n, s, m in costs) + ratios)
    print("Refusals (goal: under 1 s and 200 MiB)")
    for name, refused in REFUSED:
        print("  {:30}{:6.2f} s {:4.0f} MiB".format(name, *measure(refused(), 1)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
