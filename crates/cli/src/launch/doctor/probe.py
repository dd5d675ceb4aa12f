"""Says what a Python has. It adds a line of JSON to a file for each finding, so a crash loses none."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import platform
import sys
from typing import Any


def tell(**facts: object) -> None:
    with open(sys.argv[1], "a", encoding="utf-8") as file:
        print(json.dumps(facts), file=file)


def load(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        return None
    module = importlib.import_module(name)
    tell(**{name: str(module.__version__)})
    return module


def tell_devices(torch: Any) -> None:
    for kind in ("npu", "cuda", "xpu"):
        module = getattr(torch, kind, None)
        if module is not None and module.is_available():
            names = [str(module.get_device_name(index)) for index in range(module.device_count())]
            tell(device_type=kind, devices=names)
            return


def main() -> None:
    tell(python=platform.python_version(), executable=sys.executable)
    # Left to load torch_npu by itself, torch would take the blame for its faults.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    torch = load("torch")
    if torch is not None:
        load("torch_npu")
        tell_devices(torch)


main()
