"""Imports the trainer once, and forks a child for each rank. Importing is most of what a rank costs.

It is run as `python -m _rehearsal.server PROGRAM ARGUMENTS...`. Each line of standard input is a JSON
object with a rank's `folder` and its `variables`. When that rank ends, its folder gets a file `status`.
"""

from __future__ import annotations

import ast
import contextlib
import gc
import json
import os
import re
import runpy
import select
import shutil
import signal
import sys
import threading
from typing import Any, Iterator

from . import play, solo

POLL_SECONDS = 0.05
RANK_VARIABLES = {"RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"}
# As they are imported, these read the rank only to label their logs.
READS_FOR_LOGS = re.compile(r"^(torch|torch_npu|transformers|accelerate)(\.|$)|\.log(ger|ging|_config)?$")
GO_BETWEENS = ("os", "collections.abc", "_collections_abc", "torch_npu.utils.patch_getenv")


def main() -> None:
    sys.argv = sys.argv[1:]
    program = sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(program))
    # The job must not find the requests on its own standard input.
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    error = None
    # Importing makes millions of objects and next to no garbage.
    gc.disable()
    with _watching_the_rank() as readers:
        try:
            _run_leading_imports(program)
        except BaseException as raised:
            error = raised
    gc.enable()
    gc.collect()
    is_shareable = not readers and not _has_started_anything() and not _may_have_opened_a_driver()
    if readers:
        print(f"profile-agent: each rank imports for itself; the rank was read by {readers}", file=sys.stderr)

    _serve(requests)
    if error is not None:
        raise error
    if not is_shareable:
        os.execv(sys.executable, [sys.executable, *sys.argv])
    runpy.run_path(program, run_name="__main__")


def _run_leading_imports(program: str) -> None:
    """Only the imports before any other statement, so that everything happens in its usual order."""
    with open(program, "rb") as file:
        tree = ast.parse(file.read(), program)
    statements = tree.body[1:] if ast.get_docstring(tree) is not None else tree.body
    tree.body = []
    for statement in statements:
        if not isinstance(statement, (ast.Import, ast.ImportFrom)):
            break
        tree.body.append(statement)
    exec(compile(tree, program, "exec", dont_inherit=True), {"__name__": "__main__"})


@contextlib.contextmanager
def _watching_the_rank() -> Iterator[set[str]]:
    """Collects the modules that read the rank meanwhile. They would keep rank 0's in every child."""
    readers: set[str] = set()
    copiers: set[str] = set()
    environment: Any = type(os.environ)
    read = environment.__getitem__

    def read_and_note(variables: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            readers.add(_asking_module())
        elif name == play.FOLDER_VARIABLE:
            # No job knows this variable, so whoever reads it goes through all of them.
            copiers.add(_asking_module())
        return read(variables, name)

    environment.__getitem__ = read_and_note
    try:
        yield readers
    finally:
        environment.__getitem__ = read
        readers -= copiers | {module for module in readers if READS_FOR_LOGS.search(module)}


def _asking_module() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in GO_BETWEENS:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _has_started_anything() -> bool:
    """Threads, a device and process groups do not survive a fork."""
    torch = sys.modules.get("torch")
    has_device = torch is not None and hasattr(torch, "npu") and torch.npu.is_initialized()
    has_groups = torch is not None and torch.distributed.is_available() and torch.distributed.is_initialized()
    return bool(has_device or has_groups or threading.active_count() > 1)


def _may_have_opened_a_driver() -> bool:
    """Merely asking whether there is a GPU opens its driver, and a forked child can then never use it."""
    torch = sys.modules.get("torch")
    return solo.IS_SOLO and torch is not None and (hasattr(torch, "npu") or torch.cuda.is_available())


def _serve(requests: Any) -> None:
    """Returns only in a child."""
    folders: dict[int, str] = {}
    while True:
        if select.select([requests], [], [], POLL_SECONDS)[0]:
            line = requests.readline()
            if not line:
                # The command is gone, and nobody else would end the ranks.
                for child in folders:
                    os.kill(child, signal.SIGKILL)
                os._exit(0)
            request = json.loads(line)
            sys.stdout.flush()
            sys.stderr.flush()
            child = os.fork()
            if child == 0:
                requests.close()
                _become_rank(request["variables"])
                return
            folders[child] = request["folder"]
        for child in list(folders):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                _write_status(folders.pop(child), status)


def _become_rank(variables: dict[str, str]) -> None:
    imports_log = play.path("log")
    os.environ.update(variables)
    play.adopt_this_process()
    shutil.copyfile(imports_log, play.path("log"))
    log = os.open(play.path("log"), os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)


def _write_status(folder: str, status: int) -> None:
    with open(os.path.join(folder, "status.part"), "w") as file:
        file.write(str(status))
    os.replace(os.path.join(folder, "status.part"), os.path.join(folder, "status"))


if __name__ == "__main__":
    main()
