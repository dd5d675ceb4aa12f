"""Stands in for `python` or `torchrun`, and has a `fork_server.py` run the job with this process's streams.

Usage: forked.py SERVERS python|torchrun ARGUMENTS...
What a fork cannot reproduce goes to the real program.
"""

import argparse
import os
import signal
import sys
from multiprocessing.connection import Client
from multiprocessing.reduction import send_handle

# These take effect as a process starts, or as it imports torch.
READ_AT_START = ("LD_LIBRARY_PATH", "PYTHONMALLOC", "PYTHONWARNINGS", "PYTHONHASHSEED", "OMP_NUM_THREADS")


def torchrun_ranks(arguments):
    """The script with its arguments and each rank's variables, or None for a flag that is not known here."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    numbers = {"nproc-per-node": 1, "nnodes": 1, "node-rank": 0, "master-port": 29500}
    for name, default in {**numbers, "master-addr": "127.0.0.1"}.items():
        parser.add_argument(f"--{name}", "--" + name.replace("-", "_"), default=str(default))
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options, unknown = parser.parse_known_args(arguments)
    if unknown or options.nnodes != "1" or not options.nproc_per_node.isdigit():
        return None
    shared = {
        "WORLD_SIZE": options.nproc_per_node,
        "LOCAL_WORLD_SIZE": options.nproc_per_node,
        "GROUP_RANK": "0",
        "MASTER_ADDR": options.master_addr,
        "MASTER_PORT": options.master_port,
    }
    ranks = map(str, range(int(options.nproc_per_node)))
    return options.script, [{**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank} for rank in ranks]


def find_server(folder, script):
    """The socket of a server that was started as this job would be, if there is one."""
    if not os.path.isfile(script):
        return None
    with open(script, "rb") as source:
        kind = "megatron" if b"megatron" in source.read() else "torch"
    preloaded = os.environ.get("LD_PRELOAD")
    library = os.path.realpath(os.path.join(folder, "library"))
    if preloaded and not (os.path.realpath(preloaded) == library and os.environ.get("PROFILE_AGENT_OUTPUT")):
        return None
    with open(os.path.join(folder, "environment")) as listed:
        theirs = dict(entry.split("=", 1) for entry in listed.read().split("\0"))
    if any(os.environ.get(name) != theirs.get(name) for name in READ_AT_START):
        return None
    return os.path.join(folder, kind + ("-preloaded" if preloaded else "-plain"))


def main(folder, program, *arguments):
    job = (list(arguments), [dict(os.environ)]) if program == "python" else torchrun_ranks(arguments)
    address = job and job[0] and find_server(folder, job[0][0])
    if not address:
        launcher = ["-m", "torch.distributed.run"] if program == "torchrun" else []
        os.execv(sys.executable, [sys.executable, *launcher, *arguments])
    server = Client(address)
    server.send({"folder": os.getcwd(), "arguments": job[0], "environments": job[1]})
    for stream in range(3):
        send_handle(server, stream, None)
    status = server.recv()
    if program == "torchrun":
        sys.exit(1 if status else 0)
    if os.WIFSIGNALED(status):
        if os.WTERMSIG(status) != signal.SIGKILL:
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        signal.raise_signal(os.WTERMSIG(status))
    sys.exit(os.WEXITSTATUS(status))


main(*sys.argv[1:])
