"""Starts the tests' jobs as forks, since importing torch and Megatron takes far longer than most jobs."""

import contextlib
import shlex
import subprocess
import tempfile
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "programs"
# A job's first optimizer imports half of the compiler, and its first `torch.compile` the rest.
IMPORTS = {
    "torch": ["torch", "torch._dynamo", "torch.export", "torch._inductor.compile_fx"],
    "megatron": ["torch", "megatron.core.models.gpt", "megatron.core.optimizer"],
}


@contextlib.contextmanager
def fork_servers(python, library, variables, imports=IMPORTS):
    """Gives a folder whose `bin/python` and `bin/torchrun` run a script as the real ones would.

    A job under the preloaded library is forked from a process that has had it from the start.
    """
    with tempfile.TemporaryDirectory(prefix="forks-") as name, contextlib.ExitStack() as servers:
        folder = Path(name)
        (folder / "library").symlink_to(library)
        (folder / "environment").write_text("\0".join(f"{key}={value}" for key, value in variables.items()))
        (folder / "bin").mkdir()
        for program in ("python", "torchrun"):
            client = shlex.join([str(python), "-I", "-S", str(PROGRAMS / "forked.py"), name, program])
            (folder / "bin" / program).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
            (folder / "bin" / program).chmod(0o755)
        preloaded = {**variables, "LD_PRELOAD": str(library), "PROFILE_AGENT_OUTPUT": str(folder / "unused")}
        for kind, modules in imports.items():
            for way, environment in (("plain", variables), ("preloaded", preloaded)):
                command = [python, "-u", PROGRAMS / "fork_server.py", folder / f"{kind}-{way}", *modules]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                server = servers.enter_context(subprocess.Popen(command, env=environment, **pipes))
                assert server.stdout.readline() == b"listening\n"
        yield folder
