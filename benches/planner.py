"""Times whole `search` and `predict` processes, and sets the searches against Tinker's.

Tinker's times are kept as multiples of a Python loop that is timed in the same run, so the ratios
hold on any machine. Run it with Python 3.11, which timed that loop, after `cargo build --release`:

    python benches/planner.py
"""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMAND = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release/profile-agent"
PROFILES = ROOT / "crates/cli/tests/planning/fixtures/profiles"
# Profile, nodes, global batch, limit, and Tinker 1.3.0's processor time in yardsticks.
TINKER = [
    ("dense-7b", 1, 64, 57000, 17.5),
    ("dense-7b", 4, 256, 30000, 54),
    ("dense-70b", 8, 512, 57000, 139),
    ("dense-405b", 128, 2048, 57000, 115),
]
HEADER = (
    "num_layers,hidden_size,ffn_hidden_size,num_attention_heads,vocab_size,seq_length,swiglu,"
    "untied_embeddings,flash_attention,devices_per_node,global_batch_size,sp,recompute,"
    "devices,tp,pp,dp,micro_batch_size,dist_opt,step_ms,first_stage_reserved_mib"
)


def yardstick() -> float:
    start, x = time.process_time(), 0
    for i in range(3_000_000):
        x += i * i % 7
    return time.process_time() - start


def measure(words: list[str], repeats: int) -> tuple[float, float]:
    """The median processor time in seconds, and the peak memory in MiB.

    The kernel counts the child's memory from before its exec, so this script's size is a floor.
    """
    times, peak = [], 0
    for _ in range(repeats):
        child = subprocess.Popen([str(COMMAND), *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            sys.exit(f"failed: profile-agent {' '.join(words)}")
        times.append(usage.ru_utime + usage.ru_stime)
        peak = max(peak, usage.ru_maxrss)
    return statistics.median(times), peak / 1024


def search(profile: str, nodes: int, batch: int, *more: str) -> list[str]:
    return [
        "search",
        str(PROFILES / profile),
        f"--nodes={nodes}",
        "--devices-per-node=8",
        f"--gbs={batch}",
        *more,
    ]


def write_tables(folder: Path) -> list[str]:
    """A thousand layouts of a 7B model, and eight of them with invented measurements."""
    layouts, known = [], []
    sizes = itertools.product((1, 2, 4, 8), (1, 2, 4, 8, 16), (1, 2, 4, 8, 16, 32, 64), (1, 2, 4, 8), (0, 1))
    for index, (tp, pp, dp, mbs, dist_opt) in zip(range(1000), sizes):
        row = f"32,4096,11008,32,32000,4096,1,1,1,8,512,1,0,{tp * pp * dp},{tp},{pp},{dp},{mbs},{dist_opt}"
        layouts.append(f"{row},,")
        if index % 131 == 0:
            step_ms = 900 * mbs * (512 / dp / mbs + pp - 1) / pp / tp**0.85
            known.append(f"{row},{step_ms},{120000 / tp / pp + 17000 * mbs / tp}")
    for name, rows in (("layouts.csv", layouts), ("known.csv", known)):
        (folder / name).write_text("\n".join([HEADER, *rows]))
    return ["predict", str(folder / "layouts.csv"), "--runs", str(folder / "known.csv"), "--json"]


def main() -> None:
    for profile, nodes, batch, limit, yardsticks in TINKER:
        unit = statistics.median(yardstick() for _ in range(3))
        seconds, mib = measure(
            search(profile, nodes, batch, f"--memory-limit={limit}", "--cost-model=tinker"), 41
        )
        ratio = yardsticks * unit / seconds
        figures = f"{1e3 * seconds:.2f} ms, {mib:.0f} MiB, {ratio:,.0f} times Tinker"
        print(f"{profile} on {8 * nodes} devices: {figures}")
    deep = search("dense-7b", 2048, 32768, "--num-layers=256")
    with tempfile.TemporaryDirectory() as folder:
        for title, words in (
            ("tinker model, 256 layers on 16,384 devices", [*deep, "--cost-model=tinker"]),
            ("full model, 256 layers on 16,384 devices", deep),
            ("full model, 405B on 1,024 devices", search("dense-405b", 128, 2048)),
            ("the same with every result", search("dense-405b", 128, 2048, "--top=all", "--json")),
            ("a fit to 8 runs and 1,000 predictions", write_tables(Path(folder))),
        ):
            seconds, mib = measure(words, 5)
            print(f"{title}: {1e3 * seconds:.0f} ms, {mib:.0f} MiB")


if __name__ == "__main__":
    main()
