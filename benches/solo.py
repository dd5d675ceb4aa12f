"""The step time that solo runs and `bandwidth` predict, beside real two-rank runs of the Megatron example.

    python benches/solo.py [REPEATS [FLAG...]]

A repeat starts `bandwidth`, and each layout's solo run and real run. They then take turns of a few steps,
because a shared machine changes its speed within seconds. The flags go to the example, and can give it other
sizes.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Sequence

import turns

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/profile-agent"
MODEL = "--num-layers 4 --hidden-size 512 --seq-length 256 --vocab-size 1024 --global-batch-size 4"
# The example builds its model so whatever the flags say, and the planner reads the flags.
AS_BUILT = "--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0"
LAYOUTS = {
    "dp": "",
    "tp": "--tensor-model-parallel-size 2",
    "sp": "--tensor-model-parallel-size 2 --sequence-parallel",
    "pp": "--pipeline-model-parallel-size 2",
}
STEPS = ["--module-steps", "3", "--timed-steps", "48"]
# The two ranks of `bandwidth` and of each real run, and one solo rank for each pipeline stage.
PROCESSES = 2 + 2 * len(LAYOUTS) + len(LAYOUTS) + 1
FIRST_PORT = 29519
# A device's allocator keeps the blocks that are freed. glibc hands them back and faults them in again, which
# costs up to a tenth of a step, depending on where each process's heap happens to end.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(4 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
ENVIRONMENT = {
    **KEEP_FREED_MEMORY,
    **os.environ,
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "PYTHONPATH": f"{ROOT / 'examples'}:{ROOT / 'python'}",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Times(NamedTuple):
    predicted_ms: float
    real_ms: float


def run(*words: object, **variables: str) -> str:
    environment = {**ENVIRONMENT, **variables}
    done = subprocess.run(
        [COMMAND, *map(str, words)], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    done.check_returncode()
    return done.stdout


def torchrun(port: int) -> list[str]:
    """It looks after its ranks only seldom, so as not to disturb the other jobs' turns."""
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["torchrun", *address, "--monitor-interval=2", "--nproc_per_node=2"]


def run_in_turns(folder: Path, sizes: str) -> None:
    address = {turns.ADDRESS_VARIABLE: str(folder / "turns")}
    with turns.listen(folder / "turns") as listener, ThreadPoolExecutor(PROCESSES) as pool:
        links = ["-o", folder / "links", "--max-size", 32, "--backend", "gloo", "--crowding-seconds", 40]
        launcher = [*torchrun(FIRST_PORT), ROOT / "benches/solo_links.py"]
        jobs = [pool.submit(run, "bandwidth", *links, "--", *launcher, **address)]
        for port, (layout, flags) in enumerate(LAYOUTS.items(), FIRST_PORT + 1):
            job = f"{ROOT / 'benches/solo_job.py'} --train-iters 100 {MODEL} {AS_BUILT} {sizes} {flags}"
            script = folder / f"{layout}.sh"
            script.write_text(f"torchrun --nnodes 1 --nproc_per_node 2 {job}\n")
            solo = ["-o", folder / f"{layout}-solo", "--on-device", "--jobs", 2, "--script", script, *STEPS]
            jobs.append(pool.submit(run, "rehearse", *solo, TURNS_JOB=f"{layout} solo {{rank}}", **address))
            real = ["-o", folder / f"{layout}-real", "--stop", *STEPS, "--", *torchrun(port), *job.split()]
            jobs.append(pool.submit(run, "run", *real, TURNS_JOB=f"{layout} real", **address))
        turns.give_turns(listener, PROCESSES)
        for started in jobs:
            started.result()


def ask(*words: object) -> Any:
    return json.loads(run(*words))


def times_of(folder: Path, layout: str) -> Times:
    evidence = [folder / f"{layout}-solo", folder / "links"]
    own = ask("search", *evidence, "--script", folder / f"{layout}.sh", "--json")["original"]
    if own["rests_on"]["time"] != "solo":
        sys.exit(f"{layout}: the prediction does not rest on the solo run")
    ranks = ask("export", folder / f"{layout}-real")["ranks"]
    return Times(own["time_ms"], statistics.fmean(rank["step_ms"]["median"] for rank in ranks))


def standard_error(values: Sequence[float]) -> float:
    """That of their mean, as a share of it."""
    if len(values) < 2:
        return math.nan
    return statistics.stdev(values) / math.sqrt(len(values)) / statistics.fmean(values)


def print_table(times: dict[str, list[Times]]) -> None:
    print("layout  predicted ms  real ms  standard error   error  standard error  worst repeat")
    for layout, repeats in times.items():
        predicted, real = zip(*repeats)
        predicted_ms, real_ms = statistics.fmean(predicted), statistics.fmean(real)
        ratios = [repeat.predicted_ms / repeat.real_ms for repeat in repeats]
        worst = max((ratio - 1 for ratio in ratios), key=abs)
        print(
            f"{layout:6}  {predicted_ms:12.0f}  {real_ms:7.0f}  {standard_error(real):14.1%}"
            f"  {predicted_ms / real_ms - 1:+6.1%}  {standard_error(ratios):14.1%}  {worst:+12.1%}"
        )


def main() -> None:
    repeats = int(sys.argv[1]) if len(sys.argv) > 1 else 6
    times: dict[str, list[Times]] = {layout: [] for layout in LAYOUTS}
    with tempfile.TemporaryDirectory() as name:
        ENVIRONMENT["PROFILE_AGENT_CACHE"] = f"{name}/cache"
        for repeat in range(repeats):
            folder = Path(name, str(repeat))
            folder.mkdir()
            run_in_turns(folder, " ".join(sys.argv[2:]))
            for layout in LAYOUTS:
                times[layout].append(times_of(folder, layout))
                print(f"repeat {repeat}, {layout}: {times[layout][-1]}", file=sys.stderr, flush=True)
    print_table(times)


if __name__ == "__main__":
    main()
