"""What the agent costs a job outside module steps: start-up time, memory, and instructions a step.

Each figure comes from the same command with and without the library. Counting instructions takes
valgrind and over ten minutes.
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIBRARY = ROOT / "target/release/libprofile_agent.so"
EXAMPLE = str(ROOT / "examples/gpt.py")
# Runs the example, and calls `at_step` where that prints a step's loss.
DRIVER = """
import builtins, runpy, sys
{setup}
steps = iter(range(100))
builtins.print = lambda *_, **__: at_step(next(steps))
sys.argv = [{example!r}, "--steps=13"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
RESIDENT = """
def at_step(step):
    fields = dict(line.split(":") for line in open("/proc/self/status"))
    own = [part for part in open("/proc/self/smaps").read().split("libprofile_agent.so\\n")[1:]]
    mapped = sum(int(part.split("Rss:")[1].split()[0]) for part in own)
    sys.stdout.write(f"{int(fields['RssAnon'].split()[0]) + mapped}\\n")
"""
COUNTING = """
import ctypes
counter = ctypes.CDLL({shim!r})
at_step = lambda step: step >= 5 and counter.next_step()
"""
SHIM = """#include <valgrind/callgrind.h>
void next_step(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_DUMP_STATS; }
"""


def environment(folder: Path, with_agent: bool) -> dict[str, str]:
    # Large blocks go back to the system at once, so that freed tensors are not resident.
    steady = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "MALLOC_MMAP_THRESHOLD_": "65536"}
    agent = {"LD_PRELOAD": str(LIBRARY), "PROFILE_AGENT_OUTPUT": str(folder), "PROFILE_AGENT_LOG": "error"}
    return {**os.environ, **steady, **(agent if with_agent else {})}


def start_up(folder: Path) -> None:
    for name, command in (("sh", ["sh", "-c", ":"]), ("Python", [sys.executable, "-c", "pass"])):
        times: dict[bool, list[float]] = {False: [], True: []}
        for with_agent in (False, True) * 101:
            variables, start = environment(folder, with_agent), time.perf_counter()
            subprocess.run(command, env=variables, check=True)
            times[with_agent].append(1e3 * (time.perf_counter() - start))
        plain, loaded = (statistics.median(times[with_agent]) for with_agent in (False, True))
        print(f"starting {name}: {plain:.2f} ms, and {loaded - plain:.2f} ms more (goal: under 3)")


def memory(folder: Path) -> None:
    command = [sys.executable, "-c", DRIVER.format(setup=RESIDENT, example=EXAMPLE)]
    plain, loaded = (
        [int(kib) for kib in subprocess.check_output(command, env=environment(folder, with_agent)).split()]
        for with_agent in (False, True)
    )
    most = max(with_agent - without for with_agent, without in zip(loaded, plain))
    print(f"the agent's memory, at the step where it is most: {most / 1024:.1f} MiB (goal: under 16)")
    print(f"the library: {LIBRARY.stat().st_size / 2**20:.2f} MiB (goal: under 4)")


def instructions(folder: Path) -> None:
    shim = str(folder / "shim.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", shim], input=SHIM.encode(), check=True)
    driver = DRIVER.format(setup=COUNTING.format(shim=shim), example=EXAMPLE)
    children = [
        subprocess.Popen(
            [
                *("valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no"),
                *(f"--callgrind-out-file={folder}/{with_agent}", sys.executable, "-c", driver),
            ],
            env=environment(folder, with_agent),
        )
        for with_agent in (False, True)
    ]
    if any([child.wait() for child in children]):
        sys.exit("valgrind failed")

    def count(with_agent: bool, steps: range) -> float:
        # The first dump is the one that starts the count, at the end of step 5.
        dumps = ((folder / f"{with_agent}.{step - 4}").read_text() for step in steps)
        return statistics.mean(int(re.findall(r"^totals: (\d+)", dump, re.MULTILINE)[0]) for dump in dumps)

    for name, steps in (("a timed step", range(6, 9)), ("a step after the window", range(11, 13))):
        plain, loaded = count(False, steps), count(True, steps)
        added = f"{loaded - plain:+,.0f}, or {loaded / plain - 1:+.3%}"
        print(f"{name}: {plain:,.0f} instructions, and {added} (goal: within 0.5%)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (start_up, memory, instructions):
            if len(sys.argv) == 1 or part.__name__ in sys.argv:
                part(Path(scratch))
