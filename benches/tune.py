"""Sets `tune` against running every layout, on the Megatron example under a memory limit.

It takes about ten minutes, and a quiet machine. The two winners are then timed in turn, since the
fastest of many noisy runs seems faster than it is.
"""

from __future__ import annotations

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
COMMAND = str(ROOT / "target/release/profile-agent")
SCRIPT = str(ROOT / "examples/train.sh")
LIMIT_MIB = 26
PARALLEL = ["--tp 2 --pp 1", "--tp 1 --pp 2", "--tp 1 --pp 1", "--tp 1 --pp 1 --dist-opt 1"]
LAYOUTS = [
    f"{parallel} --micro-batch-size {size} --recompute {recompute}"
    for parallel, size, recompute in itertools.product(PARALLEL, (1, 2, 4), (0, 1))
]
# The same space, but that `tune` may also recompute only some layers.
BOUNDS = ["--sp=0", "--vpp=1", "--selective-recompute=0", "--even-stages", "--micro-batch-size=1,2,4"]
REPEATS = 3


def cli(*words: str) -> str:
    return subprocess.run([COMMAND, *words], capture_output=True, text=True, check=True).stdout


def measure(script: str) -> tuple[float, float]:
    """The step in ms and the peak in MiB."""
    folder = tempfile.mkdtemp(dir=".")
    cli("run", "-o", folder, "--module-steps=1", "--timed-steps=7", "--stop", "--", "bash", script)
    ranks: list[Any] = json.loads(cli("export", folder))["ranks"]
    return max(r["step_ms"]["median"] for r in ranks), max(r["peak_bytes"] for r in ranks) / 2**20


def main() -> None:
    fitting = []
    for number, layout in enumerate(LAYOUTS):
        cli("script", "apply", "train.sh", *layout.split(), "-o", f"{number}.sh")
        step_ms, peak_mib = measure(f"{number}.sh")
        print(f"{layout:66}{step_ms:8.1f} ms{peak_mib:7.1f} MiB", flush=True)
        if peak_mib < LIMIT_MIB:
            fitting.append((step_ms, number))
    budget = [f"--budget={len(LAYOUTS) // 3}", f"--memory-limit={LIMIT_MIB}"]
    tuned = json.loads(cli("tune", "--script=train.sh", "-o", "tuned", "--json", *budget, *BOUNDS))
    best = min(fitting)[1]
    print(f"{len(fitting)} of {len(LAYOUTS)} fit, and the fastest is {LAYOUTS[best]}")
    chosen = {key: tuned["best"].get(key) for key in ("tp", "pp", "mbs", "dist_opt", "recompute")}
    print(f"tune took {len(tuned['trials'])} runs (goal: {len(LAYOUTS) // 3} at most), and chose {chosen}")
    rounds = [(measure(f"{best}.sh"), measure(tuned["script"])) for _ in range(REPEATS)]
    for name, runs in zip(("every layout", "tune"), zip(*rounds)):
        times = [step_ms for step_ms, _ in runs]
        spread = f"{min(times):.1f} to {max(times):.1f}"
        print(f"{name}: {statistics.median(times):.1f} ms ({spread}), {runs[0][1]:.1f} MiB")


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        text = Path(SCRIPT).read_text().replace('$(dirname "$0")', str(ROOT / "examples"))
        Path("train.sh").write_text(text)
        main()
