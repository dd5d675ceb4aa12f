"""Runs jobs as forks of this process, so that they share one `import torch`.

Usage: fork_server.py SOCKET MODULE...
It imports the modules when the first job comes from `forked.py`, and ends with its standard input.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import types
import warnings
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle


def serve(listener, modules):
    """Returns only in a fork, with the connection to its client."""
    while listener in wait([listener, sys.stdin]):
        client = Connection(listener.accept()[0].detach())
        if modules[-1] not in sys.modules:
            for name in modules:
                with warnings.catch_warnings(record=True):
                    importlib.import_module(name)
            # Otherwise each job would walk and copy all of these objects.
            gc.freeze()
        # The middle process ends at once, so that this one has no children to collect later.
        child = os.fork()
        if child == 0:
            if os.fork() != 0:
                os._exit(0)
            listener.close()
            return client
        os.waitpid(child, 0)
        client.close()
    os._exit(0)


def start_ranks(client):
    """Returns only in a rank, with its command line."""
    request = client.recv()
    for stream in range(3):
        received = recv_handle(client)
        os.dup2(received, stream)
        os.close(received)
    os.setsid()
    os.chdir(request["folder"])
    ranks = []
    for variables in request["environments"]:
        rank = os.fork()
        if rank == 0:
            client.close()
            os.environ.clear()
            os.environ.update(variables)
            return request["arguments"]
        ranks.append(rank)
    supervise(client, ranks)


def supervise(client, ranks):
    """Reports the first failure and ends the other ranks, as torchrun does. All go when the client goes."""
    try:
        failure = 0
        while ranks and not client.poll(0.01):
            rank, status = os.waitpid(-1, os.WNOHANG)
            if rank:
                ranks.remove(rank)
            if status and not failure:
                failure = status
                for other in ranks:
                    os.kill(other, signal.SIGTERM)
        client.send(failure)
    finally:
        os.killpg(0, signal.SIGKILL)


def run(arguments):
    sys.argv = arguments
    path = os.path.abspath(arguments[0])
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:1] = [os.path.dirname(path), *filter(None, search_path)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec")
    exec(code, vars(main))


listener = socket.socket(socket.AF_UNIX)
listener.bind(sys.argv[1])
listener.listen()
print("listening", flush=True)
# The job ends as any Python does, with its exception, its threads and its exit handlers.
run(start_ranks(serve(listener, sys.argv[2:])))
