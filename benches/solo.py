"""The step time that solo runs and `bandwidth` predict, beside real two-rank runs of the Megatron example.

    python benches/solo.py [REPEATS [FLAG...]]

In each repeat, a layout has its solo run and its real run in turn, so that a drift touches both. The flags
go to the example, and can give it other sizes.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Sequence

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/profile-agent"
MODEL = "--num-layers 4 --hidden-size 512 --seq-length 256 --vocab-size 1024 --global-batch-size 4"
LAYOUTS = {
    "dp": "",
    "tp": "--tensor-model-parallel-size 2",
    "sp": "--tensor-model-parallel-size 2 --sequence-parallel",
    "pp": "--pipeline-model-parallel-size 2",
}
STEPS = ["--module-steps", "2", "--timed-steps", "6"]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# A device's allocator keeps the blocks that are freed. glibc hands them back and faults them in again, which
# costs up to a tenth of a step, depending on where each process's heap happens to end.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(4 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
ENVIRONMENT = {
    **KEEP_FREED_MEMORY,
    **os.environ,
    "PATH": PATH,
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def run(*words: object) -> str:
    done = subprocess.run(
        [COMMAND, *map(str, words)], env=ENVIRONMENT, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def ask(*words: object) -> Any:
    return json.loads(run(*words))


def one_repeat(folder: Path, flags: str, links: Path) -> tuple[float, float]:
    """The predicted step and the real one, in milliseconds."""
    job = f"--nnodes 1 --nproc_per_node 2 {ROOT / 'examples/megatron_gpt.py'} {MODEL} {flags}"
    folder.mkdir()
    (folder / "train.sh").write_text(f"torchrun {job}\n")
    solo = ["--on-device", "--script", folder / "train.sh", "--bandwidth", links, *STEPS]
    predicted = ask("rehearse", "-o", folder / "solo", *solo, "--json")["time_ms"]
    launcher = ["torchrun", "--master-addr=127.0.0.1", "--master-port=29519"]
    run("run", "-o", folder / "real", "--stop", *STEPS, "--", *launcher, *job.split())
    return predicted, statistics.fmean(
        rank["step_ms"]["median"] for rank in ask("export", folder / "real")["ranks"]
    )


def standard_error(times: Sequence[float]) -> float:
    """That of their mean, as a share of it."""
    if len(times) < 2:
        return math.nan
    return statistics.stdev(times) / math.sqrt(len(times)) / statistics.fmean(times)


def main() -> None:
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    sizes = " ".join(sys.argv[2:])
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in LAYOUTS}
    with tempfile.TemporaryDirectory() as name:
        ENVIRONMENT["PROFILE_AGENT_CACHE"] = f"{name}/cache"
        for repeat in range(repeats):
            links = Path(name, f"links-{repeat}")
            crowding = ask("bandwidth", "-o", links, "--max-size", 32, "--backend", "gloo", "--json")[
                "crowding"
            ]
            print(f"repeat {repeat}: {json.dumps(crowding)}", file=sys.stderr)
            for layout, flags in LAYOUTS.items():
                folder = Path(name, f"{layout}-{repeat}")
                times[layout].append(one_repeat(folder, f"{sizes} {flags}", links))
                print(f"  {layout}: predicted, real: {times[layout][-1]}", file=sys.stderr, flush=True)

    print("layout  predicted ms  real ms   error  standard errors: predicted   real  error of the medians")
    for layout, pairs in times.items():
        predicted, real = zip(*pairs)
        predicted_ms, real_ms = statistics.fmean(predicted), statistics.fmean(real)
        # Other work on a shared machine only ever lengthens a run, which moves a median less.
        median_error = statistics.median(predicted) / statistics.median(real) - 1
        print(
            f"{layout:6}  {predicted_ms:12.0f}  {real_ms:7.0f}  {predicted_ms / real_ms - 1:+6.1%}"
            f"  {standard_error(predicted):26.1%}  {standard_error(real):5.1%}  {median_error:+20.1%}"
        )


if __name__ == "__main__":
    main()
