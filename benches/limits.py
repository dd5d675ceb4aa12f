"""How the readers' cost grows with their input, and what it costs to refuse input past a limit."""

from __future__ import annotations

import os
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


def script(lines: int) -> list[str]:
    padding = "".join(f'NAME_{line % 50}="$HOME/{line}"\n' for line in range(lines))
    return ["script", "apply", file("a.sh", padding + SCRIPT), "--tp=1", "--pp=2", "-o", "b.sh"]


def reading(text: str) -> list[str]:
    return ["script", "show", file("a.sh", text + SCRIPT)]


GROWING: list[tuple[str, Callable[[int], list[str]], int]] = [
    ("calls in a capture", capture, 100_000),
    ("rows of layouts", layouts, 1_000),
    ("rows of kernels", kernels, 50_000),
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
    """Processor seconds and MiB, by GNU time: a child of Python would start with Python's memory."""
    timed = ["/usr/bin/time", "--quiet", "--output=cost", "--format=%U %S %M", COMMAND, *words]
    done = subprocess.run(timed, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode != status:
        raise SystemExit(f"profile-agent {' '.join(words)} ended with {done.returncode}: {done.stderr}")
    user, system, kib = map(float, Path("cost").read_text().split())
    return user + system, kib / 1024


def main() -> None:
    print("Ten times the input (goal: ten times the cost at most)")
    for name, make, usual in GROWING:
        costs = [(size, *measure(make(size), 0)) for size in (usual, 10 * usual)]
        print(f"  {name:30}" + "".join(f"{n:>10,}: {s:5.2f} s {mib:4.0f} MiB" for n, s, mib in costs))
    print("Refusals (goal: under 1 s and 200 MiB)")
    for name, refused in REFUSED:
        print("  {:30}{:6.2f} s {:4.0f} MiB".format(name, *measure(refused(), 1)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
