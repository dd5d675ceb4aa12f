"""The Megatron example for `solo.py`. It takes its steps in turns, and waits where no step's clock runs."""

from __future__ import annotations

import itertools
import os
from typing import Any

import megatron_gpt
from turns import await_turn

import profile_agent

# The first step after a pause is slower on two ranks than a running job's. So it must not decide the median.
STEPS_A_TURN = 3
STEPS = itertools.count()
train_step = megatron_gpt.train_step


def train_step_in_turn(*arguments: Any) -> list[float]:
    # The first step is not timed, and a solo run's later stages start only once its first stage has taken it.
    if next(STEPS) % STEPS_A_TURN == 1:
        await_turn(os.environ["TURNS_JOB"].format(rank=os.environ["RANK"]))
    with profile_agent.step():
        return train_step(*arguments)


if __name__ == "__main__":
    vars(megatron_gpt)["train_step"] = train_step_in_turn
    megatron_gpt.main()
