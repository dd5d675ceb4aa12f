"""Where steps begin and end: as the job says, else around `train_step`, else at the optimizer."""

from __future__ import annotations

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as torch_optimizer

from . import _native, megatron, memory, phase
from .hooks import Hooks
from .patches import Patches

if TYPE_CHECKING:
    from .agent import Agent


class Cycle:
    """Learns which of a loop's optimizers ends its step. The first round shows them all."""

    ENDS, CONTINUES, EXTENDS = range(3)

    def __init__(self) -> None:
        self._known: set[int] = set()
        self._in_this_step: set[int] = set()
        self._last: int | None = None
        self._first_round = True

    def stepped(self, optimizer: int) -> int:
        if optimizer in self._known:
            self._first_round = False
        elif self._first_round:
            self._known.add(optimizer)
            ended_too_soon, self._last = self._last is not None, optimizer
            return self.EXTENDS if ended_too_soon else self.ENDS
        # One that comes round again has outlived the one that used to be last.
        if optimizer == self._last or optimizer in self._in_this_step:
            self._last = optimizer
            self._in_this_step.clear()
            return self.ENDS
        self._in_this_step.add(optimizer)
        return self.CONTINUES


class Steps:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._cycle = Cycle()
        self._hooks = Hooks()
        self._patches = Patches()
        self.source = "optimizer"
        # How deep the job is in `train_step` or `step()`, and in wrappers around optimizers.
        self.depth = 0
        self._optimizer_depth = 0
        self._updated = False
        self._hooks.add(torch_optimizer._global_optimizer_pre_hooks, _native.guarded(self._before_update))
        self._hooks.add(torch_optimizer._global_optimizer_post_hooks, _native.guarded(self._after_update))
        self._hooks.switch(True)
        # The scaler skips the optimizer after an overflow, and that is still a step.
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        self._patches.around(scaler, "step", self._enter_optimizer, self._leave_optimizer)

    def close(self) -> None:
        self._hooks.clear()
        self._patches.undo()

    @property
    def is_between_explicit_steps(self) -> bool:
        return self.source == "explicit" and not self.depth

    def follow_megatron(self) -> None:
        """Called from a model's forward, where the stack shows whether a `train_step` is running."""
        if self.source == "explicit":
            return
        for optimizer in megatron.optimizer_classes():
            self._patches.around(optimizer, "step", self._enter_optimizer, self._leave_optimizer)
        owners = megatron.train_step_owners()
        for owner in owners:
            self._patches.around(owner, "train_step", self._enter_train_step, self._leave_train_step)
        self.source = "train_step" if owners or self.depth else "optimizer"

    def explicit(self) -> _ExplicitStep:
        return _ExplicitStep(self)

    def enter(self, source: str) -> None:
        self.depth += 1
        if self.depth == 1:
            if self.source == source == "train_step" and self._agent.has_run_forward:
                # The call that showed us `train_step` was not wrapped, and no optimizer has ended it.
                self._agent.end_step(skipped=not self._updated, begin_next=False)
            self.source = source
            self._updated = False
            self._agent.begin_step()

    def leave(self, error: BaseException | None) -> None:
        self.depth -= 1
        memory.report_if_exhausted(error)
        if self.depth == 0 and error is None:
            self._agent.end_step(skipped=self.source == "train_step" and not self._updated, begin_next=False)
        elif self.depth == 0:
            self._agent.pause()

    def _enter_train_step(self, arguments: tuple[Any, ...]) -> bool:
        if self.source != "explicit":
            self.enter("train_step")
        return self.source != "explicit"

    def _leave_train_step(self, entered: bool, result: Any, error: BaseException | None) -> None:
        if entered:
            self.leave(error)

    def _enter_optimizer(self, arguments: tuple[Any, ...]) -> Any:
        self._optimizer_depth += 1
        if self._optimizer_depth == 1:
            self._updated = False
            _native.optimizer_begin()
        return next((value for value in arguments if isinstance(value, torch.optim.Optimizer)), arguments[0])

    def _leave_optimizer(self, optimizer: Any, result: Any, error: BaseException | None) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth == 0 and error is None:
            self._optimizer_done(optimizer)

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if _native.phase() >= phase.MODULE and not self._optimizer_depth and not _is_nested():
            _native.optimizer_begin()

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._updated = True
        if not self._optimizer_depth and not _is_nested():
            self._optimizer_done(optimizer)

    def _optimizer_done(self, optimizer: Any) -> None:
        _native.optimizer_end()
        if self.depth or self.source == "explicit":
            return
        parameter = _first_parameter(optimizer)
        if not self._agent.is_training(parameter):
            return
        # By its parameters, so that an optimizer that is made anew stays the same one.
        outcome = self._cycle.stepped(id(optimizer if parameter is None else parameter))
        if outcome == Cycle.ENDS:
            self._agent.end_step(skipped=not self._updated, begin_next=True)
        elif outcome == Cycle.EXTENDS:
            self._agent.extend_step()


class _ExplicitStep:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def __enter__(self) -> None:
        _native.guarded(self._steps.enter)("explicit")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _native.guarded(self._steps.leave)(error)


def _first_parameter(optimizer: Any) -> Any:
    groups = vars(optimizer).get("param_groups", ())
    return next((parameter for group in groups for parameter in group["params"]), None)


def _is_nested() -> bool:
    """Whether this hook's `step` was called by another's. A count would go wrong after an exception."""
    caller = sys._getframe(2)
    frame: FrameType | None = caller.f_back
    while frame is not None and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is not None
