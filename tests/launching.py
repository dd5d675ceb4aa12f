"""Starts several ranks on loopback."""

import socket

from conftest import ROOT, forked

MEGATRON = [ROOT / "examples/megatron_gpt.py", "--hidden-size", 32, "--seq-length", 16, "--train-iters", 6]
WINDOW = ["--module-steps", 3, "--timed-steps", 2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *flags, port=None):
    """The ranks are forks. With several nodes or any other flag, the real launcher starts them."""
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [forked("torchrun"), "--nproc-per-node", ranks, *address, *flags]
