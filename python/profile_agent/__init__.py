"""Profile a PyTorch training loop from inside it.

    import profile_agent

    profile_agent.attach(model, output="out")
    for batch in batches:
        with profile_agent.step():
            ...

Neither call is needed under `profile-agent run`, and neither raises when profiling fails.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, ContextManager

from . import _library

__all__ = ["attach", "detach", "step"]


def attach(model: Any = None, output: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Starts profiling in this process, in place of any earlier start.

    `model` is a module, a list of model chunks, or `None` to take the first that trains. Each
    `PROFILE_AGENT_*` variable has a keyword, such as `module_steps=3` or `modules=["layers.*"]`, and
    is the default for it. With no output folder from either, nothing happens.
    """
    if output is None and not os.environ.get("PROFILE_AGENT_OUTPUT"):
        return
    try:
        runtime = _library.load()
    except OSError as error:
        print(f"profile-agent: {error}; profiling is off, and the job goes on", file=sys.stderr)
        return
    runtime.attach(model, dict(settings, output=output))


def detach() -> None:
    """Stops profiling now, and writes out what was captured. It also happens at exit."""
    runtime = _library.loaded()
    if runtime is not None:
        runtime.detach()


def step() -> ContextManager[None]:
    """Marks one training step. From its first use on, nothing outside such a block is measured."""
    runtime = _library.loaded()
    scope: ContextManager[None] | None = runtime and runtime.step()
    return scope or contextlib.nullcontext()
