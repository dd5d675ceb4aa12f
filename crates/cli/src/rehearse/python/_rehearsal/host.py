"""Work on the host whose result no rehearsal reads."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

# The driver does not copy a tensor of this size to the device.
LARGE_ELEMENTS = 1 << 20


def skip_random_weights() -> None:
    """Some models draw their weights on the host. That takes most of the time, and touches every page."""
    tensor = sys.modules["torch"].Tensor
    for name in ("normal_", "uniform_"):
        setattr(tensor, name, _unless_large_on_host(getattr(tensor, name)))


def _unless_large_on_host(fill: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fill)
    def fill_if_needed(tensor: Any, *arguments: Any, **named: Any) -> Any:
        if tensor.device.type == "cpu" and tensor.numel() >= LARGE_ELEMENTS:
            return tensor
        return fill(tensor, *arguments, **named)

    return fill_if_needed
