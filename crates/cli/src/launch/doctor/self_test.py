"""An ordinary training job with a known allocation and queued work, to be run under the agent."""

from __future__ import annotations

import importlib
import json
import sys
import time
from typing import Any

REPORT, KIND, INDEX, KEPT_BYTES, PEAK_BYTES = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:6])
STEPS = 4
COPIES = 16

torch: Any = importlib.import_module("torch")
if KIND == "npu":
    importlib.import_module("torch_npu")
accelerator = None if KIND == "cpu" else getattr(torch, KIND)
device = torch.device("cpu") if accelerator is None else torch.device(KIND, INDEX)
if accelerator is not None:
    accelerator.set_device(device)


def allocate(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8, device=device)


class Seen:
    """What the job sees for itself, to hold the capture against."""

    kept: Any = None
    kept_bytes = KEPT_BYTES
    peak_bytes = PEAK_BYTES
    event: Any = None
    waited = True


def allocated() -> int:
    return 0 if accelerator is None else int(accelerator.memory_allocated(device))


def allocate_known(x: Any) -> Any:
    before = allocated()
    Seen.kept = allocate(KEPT_BYTES)
    temporary = allocate(PEAK_BYTES - KEPT_BYTES)
    highest = allocated()
    del temporary
    if accelerator is not None:
        Seen.kept_bytes, Seen.peak_bytes = allocated() - before, highest - before
    return x


def queue_work(x: Any) -> Any:
    if accelerator is None:
        time.sleep(0.01)
        return x
    target = allocate(KEPT_BYTES)
    for _ in range(COPIES):
        target.copy_(Seen.kept, non_blocking=True)
    Seen.event = accelerator.Event()
    Seen.event.record()
    return x


def look_back(x: Any) -> Any:
    if accelerator is not None:
        Seen.waited &= bool(Seen.event.query())
    Seen.kept = None
    return x


def main() -> None:
    model = torch.nn.Sequential()
    for forward in (allocate_known, queue_work, look_back):
        block = torch.nn.Module()
        block.forward = forward
        model.add_module(forward.__name__, block)
    # It gets no gradient, so no kernel has to be compiled for the test.
    model.weight = torch.nn.Parameter(torch.empty(8, device=device))
    optimizer = torch.optim.SGD([model.weight], lr=0.1)
    for _ in range(STEPS):
        model(allocate(8))
        optimizer.step()
    seen = {"kept_bytes": Seen.kept_bytes, "peak_bytes": Seen.peak_bytes, "waited": Seen.waited}
    with open(REPORT, "w", encoding="utf-8") as file:
        print(json.dumps(seen), file=file)


main()
