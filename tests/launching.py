"""Starts several ranks on loopback."""

import socket
import sys

from conftest import ROOT

MEGATRON = [ROOT / "examples/megatron_gpt.py", "--hidden-size", 32, "--seq-length", 16, "--train-iters", 6]
WINDOW = ["--module-steps", 3, "--timed-steps", 2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *flags, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *flags]
