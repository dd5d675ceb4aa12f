"""A rank of `profile-agent bandwidth` for `solo.py`. It takes each round of its measurements in a turn.

The command appends its own program and that program's arguments.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from typing import Any, Callable

from turns import await_turn


class OwnClock:
    """It stands still between the turns, so that `--crowding-seconds` counts only these."""

    def __init__(self) -> None:
        self.waited = 0.0

    def perf_counter(self) -> float:
        return time.perf_counter() - self.waited

    def in_turn(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def work_in_turn(*arguments: Any) -> Any:
            start = time.perf_counter()
            await_turn("links")
            self.waited += time.perf_counter() - start
            return work(*arguments)

        return work_in_turn


def main() -> None:
    sys.argv = sys.argv[1:]
    sys.path.append(os.path.dirname(sys.argv[0]))
    measure: Any = importlib.import_module("measure")
    measure.time = clock = OwnClock()
    for part in (measure.Curves, measure.Crowding):
        part.one_round = clock.in_turn(part.one_round)
    measure.main()


if __name__ == "__main__":
    main()
