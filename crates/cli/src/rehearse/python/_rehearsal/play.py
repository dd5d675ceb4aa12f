"""Takes one rank through its steps, and keeps the command informed. `play.rs` reads what it writes.

The order is two steps, or more in a solo run; one evaluation if the job has any; and for a mixture of experts
one more step with the worst routing. Then the process ends, wherever the job's own loop is.
"""

from __future__ import annotations

import atexit
import fcntl
import functools
import json
import os
import shutil
import sys
from types import ModuleType
from typing import Any, Callable, NoReturn

from . import driver, faults, peaks, solo

FOLDER_VARIABLE = "PROFILE_AGENT_REHEARSAL"
# Adam's moments appear as the first step ends, so the second is the first with the steady peak.
LEAST_STEPS = 2
# The steps' worth of samples that a rehearsal may take beyond its measured steps.
SPARE_STEPS = 2
# More optimizers than any job steps in one step.
MOST_UPDATES_IN_A_STEP = 32
# It is far above those in use, so every rank gets the same. Megatron names index files after their paths.
SAMPLES_DESCRIPTOR = 512

_state: dict[str, Any] = {"steps": 0, "notes": []}
_process = os.getpid()
_awaits_evaluation = False
_routes_worst = False
_updates = 0


def path(name: str) -> str:
    return os.path.join(os.environ[FOLDER_VARIABLE], name)


@functools.lru_cache(maxsize=None)
def instructions() -> dict[str, Any]:
    with open(path("instructions.json"), encoding="utf-8") as file:
        return dict(json.load(file))


def measured_steps() -> int:
    return int(instructions()["steps"])


def planned_steps() -> int:
    return measured_steps() + SPARE_STEPS


@functools.lru_cache(maxsize=None)
def samples_folder() -> str:
    """A plain name for it. MindSpeed puts a dataset's path into patterns, where a `+` or a `[` breaks it."""
    opened = os.open(instructions()["samples_folder"], os.O_RDONLY | os.O_DIRECTORY)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD, SAMPLES_DESCRIPTOR)
    os.close(opened)
    return f"/proc/self/fd/{descriptor}"


def tell(**facts: Any) -> None:
    _state.update(facts)
    # An error may quote an argument that is not UTF-8, and the command could not read its escapes.
    with open(path("state.part"), "w", encoding="utf-8", errors="replace") as file:
        json.dump(_state, file, ensure_ascii=False)
    os.replace(path("state.part"), path("state.json"))


def tell_once(fact: str) -> None:
    if not _state.get(fact):
        tell(**{fact: True})


def note(text: str) -> None:
    """Adds a note to the verdict. It goes out with the next change of state."""
    if text not in _state["notes"]:
        _state["notes"].append(text)


def give_up(cause: str) -> NoReturn:
    """Ends the process at once, since the job could catch an exception and carry on."""
    tell(failure={"fault": "rehearsal", "words": cause})
    _end(1)


def adopt_this_process() -> None:
    """A forked child is the rank from here on. Other children, such as data loaders, never speak."""
    global _process
    _process = os.getpid()
    instructions.cache_clear()


def watch_exit() -> None:
    # Being the first to register, it runs after the agent has closed its capture.
    atexit.register(_at_exit)


def watch_optimizers() -> None:
    """The agent tells when a step ends. Had it switched itself off, the job would train to its end."""

    def count_update(*unused: Any) -> None:
        global _updates
        _updates += 1
        if _updates > MOST_UPDATES_IN_A_STEP:
            give_up("the agent counts none of the job's steps; the rank's log says why")

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count_update)


def model_built(stage: int, describe_layers: Callable[[], Any], sends_shapes: bool) -> None:
    """A Megatron job is about to run its first micro-batch."""
    if "stage" in _state:
        return
    if instructions()["describes_layers"]:
        with open(path("layers.json"), "w", encoding="utf-8") as file:
            json.dump(describe_layers(), file)
    last_part = instructions()["last_part"]
    tell(stage=stage, has_supplied=last_part == "build" or not sends_shapes)
    if last_part == "build" or (last_part == "supplies" and not sends_shapes):
        _finish()


def expect_evaluation() -> None:
    global _awaits_evaluation
    _awaits_evaluation = True


def step_ended() -> None:
    global _updates
    _updates = 0
    if not solo.IS_SOLO and not (driver.is_loaded() and sys.modules["torch"].npu.is_initialized()):
        give_up("the job took a step without using an NPU, and only torch_npu can run with no device")
    steps = _state["steps"] + 1
    driver.mark(f"after step {steps}")
    tell(steps=steps)
    if _routes_worst:
        tell(worst_case=peaks.read())
        _end(0)
    elif steps == 1:
        tell(first_step=peaks.read(), has_supplied=True)
        if instructions()["last_part"] in ("supplies", "build"):
            _finish()
    elif steps < measured_steps():
        tell(second_step=peaks.read())
    elif steps == measured_steps() and _awaits_evaluation:
        tell(second_step=peaks.read())
        peaks.restart()
    elif steps == measured_steps():
        tell(second_step=peaks.read())
        _end_measuring()
    else:
        note("the job has an evaluation, but did not run it when asked to")
        _end_measuring()


def evaluation_ended() -> None:
    if _state["steps"] == measured_steps() and not _routes_worst:
        tell(evaluation=peaks.read())
        _end_measuring()


def _end_measuring() -> None:
    global _routes_worst
    _keep_report()
    tell(has_finished=True)
    if instructions()["last_part"] != "worst_routing" or not _has_routed():
        _end(0)
    _routes_worst = True
    tell(routes=True)
    driver.route_to_own_experts()
    peaks.restart()


def _finish() -> NoReturn:
    tell(has_finished=True)
    _end(0)


def _keep_report() -> None:
    """The driver's own file is written again at exit, and would then include the worst routing."""
    if driver.is_loaded():
        driver.write_report()
    if os.path.exists(path("driver-live.json")):
        shutil.copyfile(path("driver-live.json"), path("driver.json"))


def _has_routed() -> bool:
    with open(path("driver.json"), encoding="utf-8") as file:
        return any("topk" in call.get("name", "").lower() for call in json.load(file)["calls"])


def _list_sources() -> None:
    """A result that is kept holds for as long as none of these files changes."""
    names = (
        vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType
    )
    with open(path("sources"), "wb") as file:
        file.write(b"\0".join(os.fsencode(os.path.abspath(name)) for name in names if isinstance(name, str)))


def _end(status: int) -> NoReturn:
    _list_sources()
    # An orderly exit would only spend seconds taking down process groups that have no peers.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _at_exit() -> None:
    if os.getpid() != _process or FOLDER_VARIABLE not in os.environ:
        return
    if not _state.get("has_finished"):
        _keep_report()
    _list_sources()
    error = getattr(sys, "last_value", None)
    if error is not None:
        tell(failure=faults.describe(error))
        _end(1)
    if _state["steps"] >= LEAST_STEPS:
        # A short loop has ended by itself, and its steps are all that there is to measure.
        tell(has_finished=True)
