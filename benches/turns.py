"""Lets several jobs take turns on the machine, so that a change in its speed touches all of them alike."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import signal
import socket
from pathlib import Path

ADDRESS_VARIABLE = "TURNS_ADDRESS"
PATIENCE_SECONDS = 600
LONGEST_MESSAGE = 256


@functools.lru_cache(maxsize=None)
def _connection() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(os.environ[ADDRESS_VARIABLE])
    return connection


def await_turn(job: str) -> None:
    """Ends this process's turn, and returns when its next begins. The ranks of a job share their turns."""
    _connection().send(f"{os.getpid()} {job}".encode())
    if not _connection().recv(1):
        raise SystemExit("the benchmark has ended")


class Player:
    """A process that calls `await_turn`. Between its turns it is stopped, since gloo's idle threads poll."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        connection.settimeout(PATIENCE_SECONDS)
        process, self.job = connection.recv(LONGEST_MESSAGE).decode().split(maxsplit=1)
        self.process = int(process)
        self.is_stopped = False

    def stop(self) -> None:
        os.kill(self.process, signal.SIGSTOP)
        self.is_stopped = True

    def resume(self) -> None:
        if self.is_stopped:
            os.kill(self.process, signal.SIGCONT)
        self.is_stopped = False

    def begin_turn(self) -> None:
        self.resume()
        self.connection.send(b"!")

    def wants_another_turn(self) -> bool:
        return bool(self.connection.recv(LONGEST_MESSAGE))


def listen(address: Path) -> socket.socket:
    """Call it before the jobs start."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(address))
    listener.listen()
    listener.settimeout(PATIENCE_SECONDS)
    return listener


def give_turns(listener: socket.socket, processes: int) -> None:
    """Until all have ended. The first turn begins when all wait for theirs, so no start-up disturbs it."""
    with contextlib.ExitStack() as afterwards:
        jobs: dict[str, list[Player]] = collections.defaultdict(list)
        for _ in range(processes):
            player = Player(afterwards.enter_context(listener.accept()[0]))
            afterwards.callback(player.resume)
            jobs[player.job].append(player)

        queue = collections.deque(jobs[name] for name in sorted(jobs))
        while queue:
            ranks = queue.popleft()
            for rank in ranks:
                rank.begin_turn()
            waiting = [rank for rank in ranks if rank.wants_another_turn()]
            for rank in waiting:
                rank.stop()
            if waiting:
                queue.append(waiting)
