"""Sets a rehearsal's processor time beside that of importing the trainer.

Start it from MindSpeed-LLM's folder, in the environment that the job has, with the extensions built by an
earlier rehearsal: `python benches/rehearsal.py SCRIPT...`.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

COMMAND = os.environ.get(
    "PROFILE_AGENT", str(Path(__file__).resolve().parent.parent / "target/release/profile-agent")
)
# It ends before its first step, which leaves what any process of the job pays to start.
IMPORT_ONLY = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0])"


def rehearse(*words: str) -> tuple[dict[str, Any], float, float]:
    """The verdict, the processor seconds of all processes, and the seconds on the clock."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([COMMAND, "rehearse", "-o", folder, "--json", *words], capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    processor = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return json.loads(done.stdout), processor, time.monotonic() - started


def import_seconds(script: str) -> float:
    """MindSpeed patches Megatron by the job's flags as it is imported, so it gets them all."""
    shown = json.loads(subprocess.check_output([COMMAND, "script", "show", script, "--json"]))
    flags = [word for flag, value in shown["flags"].items() for word in [flag, *words_of(value)]]
    command = ["python", "-c", IMPORT_ONLY, shown["program"], *flags]
    verdict, seconds, _ = rehearse("--rank", "0", "--world-size", "1", "--", *command)
    if "after 0 of the two" not in verdict["error"]:
        sys.exit(f"the trainer was not imported: {verdict['error']}")
    return seconds


def words_of(value: str | bool) -> list[str]:
    return value.split() if isinstance(value, str) else []


def main() -> None:
    for script in sys.argv[1:]:
        importing = import_seconds(script)
        verdict, processor, clock = rehearse("--script", script)
        if not verdict["starts"]:
            sys.exit(f"{script}: {verdict['error']}")
        largest_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(
            f"{Path(script).name}: {len(verdict['stages'])} stages in {processor:.0f} s of processor time, "
            f"{processor / importing:.1f} times an import ({importing:.0f} s); {clock:.0f} s on the clock; "
            f"the largest process so far had {largest_mib:.0f} MiB"
        )


if __name__ == "__main__":
    main()
