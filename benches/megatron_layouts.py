"""Captures the Megatron example in many layouts, and predicts most of them from the first few.

Each cost model's peak memory and step time stand beside those of the real run. It takes some minutes:

    python benches/megatron_layouts.py [FOLDER]

Captures already in FOLDER are used again.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/profile-agent"
MODEL = "--num-layers 8 --hidden-size 128 --seq-length 128 --vocab-size 1024 --global-batch-size 8"
FULL = "--recompute-granularity full --recompute-method"
# Each layout as `simulate` takes it, and as Megatron does.
PROFILED = {
    "--tp 1 --pp 1": "",
    "--tp 2 --pp 1": "--tensor-model-parallel-size 2",
}
UNSEEN = {
    "--tp 1 --pp 2": "--pipeline-model-parallel-size 2",
    "--tp 1 --pp 1 --dist-opt 1": "--use-distributed-optimizer",
    "--tp 1 --pp 1 --recompute 1": f"{FULL} uniform --recompute-num-layers 1",
    "--tp 1 --pp 2 --num-layer-list 3,5": (
        "--pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 3"
    ),
    "--tp 1 --pp 1 --mbs 4": "--micro-batch-size 4",
    "--tp 2 --pp 1 --sp 1 --mbs 2": "--tensor-model-parallel-size 2 --sequence-parallel --micro-batch-size 2",
    "--tp 1 --pp 2 --vpp 2 --mbs 2": (
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --micro-batch-size 2"
    ),
    "--tp 2 --pp 1 --mbs 4 --recompute-layers 3": (
        f"--tensor-model-parallel-size 2 --micro-batch-size 4 {FULL} block --recompute-num-layers 3"
    ),
    "--tp 1 --pp 1 --mbs 2 --selective-recompute 1": "--micro-batch-size 2 --recompute-granularity selective",
}


def capture(parent: Path, layout: str, flags: str) -> Path:
    folder = parent / layout.replace("--", "").replace(" ", "_")
    if not folder.exists():
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        job = [*launcher, str(ROOT / "examples/megatron_gpt.py"), *MODEL.split(), *flags.split()]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [str(COMMAND), "run", "-o", str(folder), "--", *job],
            env=environment,
            stdout=sys.stderr,
            check=True,
        )
    return folder


def simulate(folders: list[Path], layout: str, model: str) -> dict[str, Any] | None:
    """None where the model cannot price the layout."""
    words = [str(COMMAND), "simulate", *map(str, folders), *layout.split(), f"--cost-model={model}", "--json"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    result: dict[str, Any] | None = None if done.returncode else json.loads(done.stdout)["results"][0]
    return result


def compare(parent: Path) -> None:
    known = [capture(parent, layout, flags) for layout, flags in PROFILED.items()]
    # Tinker's model prices no pipeline without a bandwidth; this is gloo's over loopback, roughly.
    links = parent / "links"
    links.mkdir(exist_ok=True)
    (links / "p2p_intra_node.csv").write_text("1,2\n1.0,1.0\n")
    errors: dict[str, list[float]] = {}
    for layout, flags in UNSEEN.items():
        # For a layout that was captured, `simulate` reports the measurements.
        real = simulate([capture(parent, layout, flags)], layout, "full")
        if real is None or real["basis"] != "measured":
            sys.exit(f"the capture of {layout} is not of that layout")
        cells = []
        for model, folders in (("full", known), ("tinker", [*known, links])):
            result = simulate(folders, layout, model)
            for name, key in (("memory", "memory_mib"), ("time", "time_ms")):
                error = result[key] / real[key] - 1 if result else None
                cells.append(f"{model} {name} " + ("     -" if error is None else f"{error:+6.1%}"))
                errors.setdefault(f"{model} {name}", []).extend([] if error is None else [abs(error)])
        print(f"{layout:46} {real['memory_mib']:5.1f} MiB {real['time_ms']:6.0f} ms  " + "  ".join(cells))
    for name, values in errors.items():
        mean = statistics.fmean(values)
        print(f"{name}: mean {mean:.1%}, worst {max(values):.1%}, on {len(values)} layouts")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
