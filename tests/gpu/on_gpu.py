"""What the checks on a GPU share."""

import json
import os
import sys
from pathlib import Path

from conftest import ROOT, cli

MIB = 1 << 20
GPT = ROOT / "examples/gpt.py"
MEGATRON = ROOT / "examples/megatron_gpt.py"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
SHORT = ["--module-steps", 3, "--timed-steps", 3]


def ask(*words, **options):
    own = words.index("--") if "--" in words else len(words)
    return json.loads(cli(*words[:own], "--json", *words[own:], PATH=PATH, **options).stdout)


def run_gpt(folder, flags, *options, status=0):
    """Profiles the small GPT on the GPU."""
    command = [sys.executable, GPT, "--device", "cuda", *flags.split()]
    return cli("run", "-o", folder, "--stop", *options, "--", *command, status=status)


def solo(folder, *options):
    """Plays ranks alone, with their captures in `solo`."""
    words = ["rehearse", "--on-device", "-o", folder / "solo", *SHORT, *options]
    return ask(*words, cwd=folder, PROFILE_AGENT_CACHE=folder / "cache")
