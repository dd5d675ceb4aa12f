"""Where steps begin and end: as the job says, else around `train_step`, else at the optimizer."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as torch_optimizer

from . import _native, megatron, memory, phase, tracers
from .hooks import Hooks
from .patches import Patches
from .weak import WeakMap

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
        self.hooks = Hooks()
        self._patches = Patches()
        self.source = "optimizer"
        self.thread = threading.get_ident()
        # How deep the job is in `train_step` or `step()`, and in wrappers around optimizers.
        self.depth = 0
        self._optimizer_depth = 0
        self._updated = False
        # Optimizers whose step is compiled, and how often their parameters had been written to.
        self._compiled: WeakMap[int] = WeakMap()
        self.hooks.add(torch_optimizer._global_optimizer_pre_hooks, _native.guarded(self._before_update))
        self.hooks.add(torch_optimizer._global_optimizer_post_hooks, _native.guarded(self._after_update))
        self.hooks.switch(True)
        # The scaler skips the optimizer after an overflow, and that is still a step.
        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        self._patches.around(scaler, "step", self._enter_optimizer, self._leave_optimizer)

    def close(self) -> None:
        self.hooks.clear()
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
        newly_wrapped = [
            self._patches.around(owner, "train_step", self._enter_train_step, self._leave_train_step)
            for owner in megatron.train_step_owners()
        ]
        # A loop that has bound the function to a name of its own, as Megatron-Bridge's has, never calls
        # the wrapper. Its steps end at the optimizer.
        self.source = "train_step" if any(newly_wrapped) or self.depth else "optimizer"

    def follow_unhooked_optimizers(self) -> None:
        """In PyTorch 2.1, the first `torch.compile` takes the hooks off torch's own optimizers."""
        if _has_lost_hooks(torch.optim.SGD):
            for optimizer in vars(torch.optim).values():
                if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
                    self._patches.around(optimizer, "step", self._enter_optimizer, self._leave_unhooked)

    def follow_compiled(self, optimizer: Any) -> None:
        self.thread = threading.get_ident()
        if optimizer not in self._compiled:
            self._compiled[optimizer] = _count_writes(optimizer)

    def look_for_compiled_updates(self) -> None:
        """A compiled step calls no hook, so only its parameters show that it has run."""
        if not self.hooks.are_inserted or threading.get_ident() != self.thread:
            return
        for optimizer, writes in self._compiled.items():
            if _count_writes(optimizer) != writes:
                self._updated = True
                if not self._optimizer_depth:
                    self._optimizer_done(optimizer, has_changed=True)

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
        if not self.depth:
            return
        self.depth -= 1
        memory.report_if_exhausted(error)
        if self.depth == 0 and error is None:
            self._agent.end_step(skipped=self.source == "train_step" and not self._updated, begin_next=False)
        elif self.depth == 0:
            self._agent.pause()

    def _enter_train_step(self, arguments: tuple[Any, ...]) -> None:
        if self.source != "explicit":
            self.enter("train_step")

    def _leave_train_step(self, state: None, result: Any, error: BaseException | None) -> None:
        if self.source != "explicit":
            self.leave(error)

    def _enter_optimizer(self, arguments: tuple[Any, ...]) -> Any:
        self._optimizer_depth += 1
        if self._optimizer_depth == 1:
            self._updated = False
            _native.optimizer_begin()
        return next((value for value in arguments if isinstance(value, torch.optim.Optimizer)), arguments[0])

    def _leave_optimizer(self, optimizer: Any, result: Any, error: BaseException | None) -> None:
        if not self._optimizer_depth:
            return
        self._optimizer_depth -= 1
        if self._optimizer_depth == 0 and error is None:
            self._optimizer_done(optimizer)

    def _leave_unhooked(self, optimizer: Any, result: Any, error: BaseException | None) -> None:
        self._updated = error is None
        self._leave_optimizer(optimizer, result, error)

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        is_measured = _native.phase() >= phase.MODULE and not self._optimizer_depth
        if is_measured and not _is_nested() and not _is_dry_step(optimizer):
            _native.optimizer_begin()

    def _after_update(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._updated = True
        if _native.phase() == phase.MODULE and not _is_dry_step(optimizer):
            self._agent.learn_optimizer(optimizer)
        if not self._optimizer_depth and not _is_nested():
            self._optimizer_done(optimizer)

    def _optimizer_done(self, optimizer: Any, has_changed: bool = False) -> None:
        _native.optimizer_end()
        self.thread = threading.get_ident()
        if optimizer in self._compiled:
            self._compiled[optimizer] = _count_writes(optimizer)
        if self.depth or self.source == "explicit" or _is_dry_step(optimizer):
            return
        parameter = _first_parameter(optimizer)
        if not self._agent.is_training(parameter, has_changed):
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
        try:
            _native.guarded(self._steps.enter)("explicit")
        except BaseException as error:
            # A signal's handler has raised, and Python will not call `__exit__`.
            _native.guarded(self._steps.leave)(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _native.guarded(self._steps.leave)(error)


def _first_parameter(optimizer: Any) -> Any:
    groups = vars(optimizer).get("param_groups", ())
    return next((parameter for group in groups for parameter in group["params"]), None)


def _count_writes(optimizer: Any) -> int:
    return sum(parameter._version for group in optimizer.param_groups for parameter in group["params"])


def _has_lost_hooks(optimizer: Any) -> bool:
    """Whether its `step` is marked as calling the hooks, and yet lacks the wrapper that does."""
    step = optimizer.step
    is_marked = getattr(step, "hooked", False)
    while step is not None:
        if "_global_optimizer_pre_hooks" in getattr(getattr(step, "__code__", None), "co_names", ()):
            return False
        step = getattr(step, "__wrapped__", None)
    return is_marked


def _is_dry_step(optimizer: Any) -> bool:
    return tracers.is_tracing() or tracers.has_no_data(_first_parameter(optimizer))


def _is_nested() -> bool:
    """Whether this hook's `step` was called by another's. A count would go wrong after an exception."""
    caller = sys._getframe(2)
    frame: FrameType | None = caller.f_back
    while frame is not None and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is not None
