"""Follows the job's models and steps, and moves the hooks as the window opens and closes."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import traceback
from typing import Any

import torch
from torch import nn

from . import _native, blocks, calls, holdings, megatron, memory, models, phase, step_listeners, tracers, tree
from .collectives import Collectives
from .facts import Facts, rank_settings
from .hooks import Hooks
from .loaders import Loaders
from .operators import Operators
from .steps import Steps
from .weak import WeakMap


class Agent:
    _tracers: tracers.Tracers

    def __init__(self, given: list[nn.Module], settings: dict[str, Any] | None) -> None:
        self._settings = settings or {}
        self._given = given
        self._started = False
        self._closed = False
        self._phase = phase.IDLE
        self._device: torch.device | None = None
        self._facts = Facts()
        self._models = models.Models(self._facts, self._left_root)
        self._collectives = Collectives()
        self._loaders = Loaders()
        self._optimizer_bytes: WeakMap[int] = WeakMap()
        self._operators: Operators | None = None
        # One global pre-hook finds roots. It is off while one runs, so that no inner module pays for it.
        self._watcher = Hooks()
        self._watcher.add(
            nn.modules.module._global_forward_pre_hooks, _native.guarded(self._on_outermost_call)
        )
        self.has_run_forward = False
        # Evaluating or tracing is no part of a step, so the clock restarts at the next training forward.
        self._has_done_other_work = False
        self._micro_batches = 0
        self.steps = Steps(self)
        if not hasattr(Agent, "_tracers"):
            calls.bind(lambda: tracers.is_tracing() or tracers.is_transforming())
            Agent._tracers = tracers.Tracers()
            self._tracers.watch()
        self._tracers.listener = self
        calls.on_first_call = self._models.on_first_call
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._in_forked_child)
        if settings is None:
            # Torch has only just been imported, as a rule, so there are no live tensors to look for.
            _native.start_counting()
        else:
            memory.count_from_now()
        self._watcher.switch(True)

    def close(self) -> None:
        self._stop_operators()
        self._withdraw()
        self.steps.close()
        self._tracers.listener = None
        atexit.unregister(self._at_exit)
        _native.shutdown()

    def global_hooks(self) -> list[Hooks]:
        # The training thread may be walking the optimizers' table, which must not change meanwhile.
        is_training_thread = threading.get_ident() == self.steps.thread
        return [self._watcher, self.steps.hooks] if is_training_thread else [self._watcher]

    def on_trace(self, optimizer: Any) -> None:
        self._note_other_work()
        self.steps.follow_unhooked_optimizers()
        if optimizer is not None:
            self.steps.follow_compiled(optimizer)

    def before_compiled_call(self) -> None:
        # The graphs of an older PyTorch call the modules themselves, where the watcher cannot see them.
        if not self.has_run_forward and not self.steps.depth and _is_evaluating():
            self._models.hooks.switch(False)

    def after_compiled_call(self) -> None:
        self.steps.look_for_compiled_updates()

    def is_training(self, parameter: Any, has_changed: bool) -> bool:
        """Whether an optimizer's step ends a training step, and does not just set up its state."""
        # A model that runs inside a compiled function shows only its steps.
        may_be_compiled = self._tracers.have_run or self._given
        is_update = has_changed or tree.attribute(parameter, "grad") is not None
        if not self._started and may_be_compiled and is_update:
            self._start(parameter.device)
        return self._started and not self._closed

    def learn_optimizer(self, optimizer: Any) -> None:
        """Weighs it once a window, after an update has made its state."""
        if self._phase == phase.MODULE and optimizer not in self._optimizer_bytes:
            parameters = list(self._models.parameters())
            self._optimizer_bytes[optimizer] = holdings.of_optimizer(optimizer, parameters, self._placement())
            self._facts.update(optimizer_bytes=sum(size for _, size in self._optimizer_bytes.items()))

    def begin_step(self) -> None:
        if self._given:
            self._start()
        if not self._started:
            self._watcher.switch(not self._closed)
            return
        self.has_run_forward = self._has_done_other_work = False
        self._micro_batches = 0
        self._follow_phase()
        if self._phase >= phase.MODULE:
            self._facts.update(step_source=self.steps.source)
            self._models.hooks.switch(self._phase == phase.MODULE)
            # In a timed step it only notices evaluation, and goes at the first training forward.
            self._watcher.switch(self._phase == phase.MODULE or not self.steps.depth)
            _native.step_begin()

    def end_step(self, skipped: bool, begin_next: bool) -> None:
        if not self._started:
            return
        if self._phase == phase.MODULE:
            self._facts.learn_step(self._micro_batches)
            self._collectives.write()
        _native.step_end(skipped)
        self._stop_operators()
        self.has_run_forward = False
        for listener in step_listeners:
            listener()
        if _native.should_stop():
            self._withdraw()
            raise SystemExit(0)
        if begin_next:
            self.begin_step()
            return
        self.pause()
        if _native.phase() != phase.DUE:
            self._follow_phase()

    def extend_step(self) -> None:
        self._collectives.write()
        _native.step_extend()
        self.begin_step()

    def pause(self) -> None:
        """Nothing is measured until the next step begins."""
        self._models.hooks.switch(False)
        # Should the job replace `train_step`, its next forward tells us.
        self._watcher.switch(self.steps.source == "train_step" and self._phase >= phase.MODULE)

    def _start(self, device: torch.device | None = None) -> None:
        """Waits for the first model, so that a launcher or a data loader says and writes nothing."""
        if self._started or self._closed:
            return
        self._device = device
        settings = calls.encode({**rank_settings(), **self._settings})
        self._models.globs = json.loads(_native.start(settings))
        self._started = True
        given, self._given = self._given, []
        for chunk, model in enumerate(given):
            self._models.add_model(model, chunk if len(given) > 1 else None)

    def _follow_phase(self) -> None:
        opens = _native.phase() == phase.DUE
        if opens:
            self._facts.new_window()
            self._optimizer_bytes.clear()
            self._loaders.start()
            device = self._placement()
            if _native.open_window(device.type, -1 if device.index is None else device.index) == "cpu":
                memory.count_from_now()
            else:
                _native.stop_counting()
        previous, current = self._phase, _native.phase()
        if current == phase.MODULE and (opens or previous != phase.MODULE):
            self._models.prepare()
            self._collectives.start(self._models.hooks, self._placement().type == "cpu")
        elif current != phase.MODULE and previous == phase.MODULE:
            self._models.release()
            self._collectives.stop()
        # Only now, so that the next step repeats what a signal's handler has cut short.
        self._phase = current
        if self._phase == phase.OFF:
            self._withdraw()
        elif self._phase == phase.IDLE:
            self._watcher.switch(False)
            if previous != phase.IDLE:
                self._loaders.stop()
                _native.stop_counting()
                self._start_operators()

    def _start_operators(self) -> None:
        folder = _native.operators_folder()
        if folder:
            self._operators = Operators(folder)
            self._operators.start(self._placement())

    def _stop_operators(self) -> None:
        operators, self._operators = self._operators, None
        if operators is not None:
            operators.stop()

    def _placement(self) -> torch.device:
        devices = (parameter.device for parameter in self._models.parameters())
        accelerators = (device for device in devices if device.type not in ("cpu", "meta"))
        return next(accelerators, self._device or torch.device("cpu"))

    def _on_outermost_call(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        root = self._models.roots.get(module)
        owner = root or self._models.members.get(module)
        if owner is not None and root is None and self.has_run_forward:
            return
        if torch._C._current_graph_task_id() != -1 or self.steps.is_between_explicit_steps:
            return
        if tracers.is_dry_call(module, args):
            self._models.hooks.switch(False)
            self._note_other_work()
            return
        if tracers.is_transforming():
            self._tracers.have_run = True
            return
        if not self.steps.depth and _is_evaluating():
            if root is not None and root.is_trained:
                self._models.hooks.switch(False)
                self._note_other_work()
            return
        if root is None and self._has_done_other_work and _is_inside_another_call():
            # Megatron's layers switch gradients on around some of their parts, even in evaluation.
            return
        is_first, had_hooks = not self._started, self._models.hooks.is_on
        if owner is None:
            owner = self._discover(module, args)
            if owner is None:
                return
            root = self._models.roots.get(module)
        if not self.has_run_forward:
            self.steps.follow_megatron()
            self.steps.follow_unhooked_optimizers()
            if is_first and self._placement().type != "cpu":
                _native.stop_counting()
            if is_first or (
                not self.steps.depth and (self._has_done_other_work or self.steps.source == "train_step")
            ):
                self.begin_step()
            self.has_run_forward = True
            if root is self._models.found[0]:
                self._facts.learn_batch("root", args)
        self._watcher.switch(self._phase == phase.MODULE and root is None)
        if self._phase == phase.MODULE:
            self._models.hooks.switch(True)
            self._collectives.watch_parts(self._models.layers)
            self._micro_batches += root is self._models.found[0]
            # torch has already listed this call's pre-hooks, so one that is new would miss it.
            pre_hook = self._models.pre_hooks.get(module)
            if pre_hook is not None and (root is not None or not had_hooks):
                pre_hook(module, args)

    def _note_other_work(self) -> None:
        self._has_done_other_work = True

    def _discover(self, module: nn.Module, args: tuple[Any, ...]) -> models.Root | None:
        if self._given:
            if not any(tree.contains(model, module) or tree.contains(module, model) for model in self._given):
                return None
            self._start()
            if module in self._models.members:
                return self._models.members.get(module)
        if self._models.found and _is_evaluating() and megatron.is_model(blocks.unwrap(module)):
            return self._models.add_reference(module)
        parameters = list(tree.parameters(module))
        if not self._models.found and not any(parameter.requires_grad for parameter in parameters):
            return None
        wraps_a_model = any(part in self._models.roots for part in tree.modules(module))
        if self._models.found and not wraps_a_model and (not parameters or models.looks_like_loss(module)):
            takes_a_result = any(tree.attribute(tensor, "requires_grad") for tensor in calls.tensors(args))
            return self._models.add_loss(module) if takes_a_result or models.looks_like_loss(module) else None
        self._start()
        return self._models.add_model(models.outermost_owner(module))

    def _left_root(self) -> None:
        self._watcher.switch(self._phase == phase.MODULE)

    def _withdraw(self) -> None:
        """Leaves the optimizer's hooks: this may run from one, while torch walks their table."""
        self._closed = True
        self._phase = phase.OFF
        self._watcher.clear()
        self._models.release()
        self._collectives.stop()
        self._loaders.stop()
        _native.stop_counting()

    def _in_forked_child(self) -> None:
        if self._started and not self._closed:
            self._withdraw()

    def _at_exit(self) -> None:
        if not self._closed:
            _native.guarded(self._stop_operators)()
            _native.guarded(self._report_fatal_error)()
        if self._started:
            _native.shutdown()

    def _report_fatal_error(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is None or not memory.is_exhausted(error):
            return
        if not self._started:
            # The model did not even fit. The runtime may be gone by now, so no device is asked.
            self._start()
            self._facts.learn_from_failure(error)
            _native.open_window("", -1)
        memory.report_if_exhausted(error)


def _is_inside_another_call() -> bool:
    """Whether the module whose hook is running was called by another module."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
    return names.count("_call_impl") > 1


def _is_evaluating() -> bool:
    # A checkpointed forward has gradients off too, but then forward-mode gradients are off as well.
    return not torch.is_grad_enabled() and (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
