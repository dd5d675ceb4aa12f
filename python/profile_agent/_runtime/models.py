"""The models that have been found, and the hooks that measure them."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType
from typing import Any, Callable, Iterator

from torch import nn

from . import _do_nothing, _native, blocks, calls, holdings, megatron, regions, signals, tree
from .facts import Facts
from .hooks import Hooks
from .patches import Patches
from .weak import WeakMap

LOSS = "<loss>"
REFERENCE = "<reference>"


class Root:
    """A module that the job calls from outside any other: a model, one of its chunks, or a loss."""

    def __init__(self, module: nn.Module, path: str, prefix: str = "", chunk: int = 0) -> None:
        self.module = weakref.ref(module)
        self.path = path
        self.prefix = prefix
        self.chunk = chunk
        self.is_model = path not in (LOSS, REFERENCE)
        self.is_trained = self.is_model and any(p.requires_grad for p in tree.parameters(module))


def looks_like_loss(module: nn.Module) -> bool:
    return any(re.search("Loss|Criterion", base.__name__) for base in type(module).__mro__)


def outermost_owner(module: nn.Module) -> nn.Module:
    """The model that `module` is part of, where the job has called its `forward` or another method."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _is_module_method(frame):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and tree.contains(owner, module):
                module = owner
        frame = frame.f_back
    return module


def _is_module_method(frame: FrameType) -> bool:
    """Asked first, since reading a frame's locals keeps them alive until it returns."""
    name = frame.f_code.co_name
    classes = (value for value in frame.f_globals.values() if issubclass(type(value), type))
    return name == "forward" or any(issubclass(cls, nn.Module) and name in vars(cls) for cls in classes)


def _count_tokens(inputs: Any) -> None:
    """Token ids are a model's first input, as batch and sequence."""
    for described in calls.shapes(next(calls.tensors(inputs), None)):
        if len(described["shape"]) == 2 and described["dtype"].startswith("int"):
            batch, length = described["shape"]
            _native.tokens(batch * length, length)


class Models:
    def __init__(self, facts: Facts, on_leave: Callable[[], None]) -> None:
        self.globs: list[str] = []
        self.hooks = Hooks()
        self.roots: WeakMap[Root] = WeakMap()
        # The root that each known module is part of.
        self.members: WeakMap[Root] = WeakMap()
        self.found: list[Root] = []
        self._facts = facts
        self._on_leave = on_leave
        self._records: dict[int, dict[str, Any]] = {}
        # The native pre-hook of each measured module. A root's is in no table: the watcher calls it.
        self.pre_hooks: WeakMap[Callable[..., None]] = WeakMap()
        self._patches = Patches()
        self._prepared = False

    def add_model(self, module: nn.Module, chunk: int | None = None) -> Root:
        model = blocks.unwrap(module)
        same = next((root for root in self.found if self._model_of(root) is model), None)
        chunk = megatron.chunk(model) if chunk is None else chunk
        if same is not None:
            root = Root(module, same.path, same.prefix, same.chunk)
        elif not self.found:
            root = Root(module, "<model>" if chunk is None else f"<chunk {chunk}>", chunk=chunk or 0)
        elif chunk is not None:
            root = Root(
                module, f"<chunk {chunk}>", "" if megatron.is_model(model) else f"chunk{chunk}.", chunk
            )
        else:
            name = type(model).__name__
            taken = {root.prefix for root in self.found}
            name = next(
                n for n in (name, *(f"{name}{i}" for i in range(2, len(taken) + 3))) if n + "." not in taken
            )
            root = Root(module, f"<{name}>", name + ".")
        self.found.append(root)
        if len(self.found) == 1:
            layers = sum(block.kind.endswith("layer") for block in blocks.select(model, []))
            self._facts.learn_model(module, model, layers)
            self._facts.update(sharding=holdings.sharding(module))
        self._facts.update(**holdings.of_weights(list(self.parameters())))
        return self._add(module, root)

    def add_loss(self, module: nn.Module) -> Root:
        return self._add(module, Root(module, LOSS))

    def add_reference(self, module: nn.Module) -> Root:
        """A model that is only consulted, as in DPO. It is part of the step's time, and has no rows."""
        return self._add(module, Root(module, REFERENCE))

    def parameters(self) -> Iterator[Any]:
        modules = [root.module() for root in self.found]
        return tree.parameters(*(module for module in modules if module is not None))

    def prepare(self) -> None:
        """Makes the hooks for a window, from the models as they are now."""
        self.release()
        self._prepared = True
        regions.watch(self._patches, self.hooks)
        for _, root in self.roots.items():
            self._instrument(root)

    def release(self) -> None:
        self._prepared = False
        self.hooks.clear()
        self.pre_hooks.clear()
        self._patches.undo()

    def layers(self) -> list[nn.Module]:
        return [module for module, _ in self.pre_hooks.items() if "mlp" in dict(tree.named_children(module))]

    def on_first_call(self, module: int, inputs: Any, output: Any) -> None:
        record = self._records.get(module)
        if record is not None:
            record.update(input_shapes=calls.shapes(inputs), output_shapes=calls.shapes(output))
            _native.describe_module(calls.encode(record))
            if record["kind"] != "root" or record["path"] == self.found[0].path:
                self._facts.learn_batch(record["kind"], inputs)

    @staticmethod
    def _model_of(root: Root) -> nn.Module | None:
        module = root.module()
        return None if module is None else blocks.unwrap(module)

    def _add(self, module: nn.Module, root: Root) -> Root:
        self.roots[module] = root
        for part in tree.modules(module):
            if part not in self.members:
                self.members[part] = root
        if self._prepared:
            self._instrument(root)
        return root

    def _register(self, path: str, kind: str, module: nn.Module | None, chunk: int) -> tuple[Any, Any]:
        record: dict[str, Any] = {"path": path, "kind": kind, "chunk": chunk}
        if module is not None:
            name = type(blocks.unwrap(module)).__name__
            record.update({"class": name, "parameter_bytes": holdings.held_bytes(tree.parameters(module))})
        identifier = _native.describe_module(calls.encode(record))
        self._records[identifier] = record
        hooks: tuple[Any, Any] = _native.hooks(identifier)
        return hooks

    def _instrument(self, root: Root) -> None:
        module = root.module()
        if module is None:
            return
        self.hooks.keep_fast_paths(module)
        if self.hooks.can_hook(module):
            self._instrument_root(root, module)
        if not root.is_model:
            return
        model = blocks.unwrap(module)
        selected = blocks.select(model, self.globs)
        if self.globs and not selected and root is self.found[0]:
            examples = ", ".join(block.path for block in blocks.select(model, [])[:3])
            _native.warn(f"no module matches {','.join(self.globs)}; this model has paths such as {examples}")
        compiled = blocks.compiled_parts(module)
        for block in selected:
            if block.module not in self.pre_hooks:
                self._instrument_block(root, block, is_compiled=id(block.module) in compiled)
        owner = megatron.loss_owner(model)
        if owner is not None and getattr(model, "post_process", True):
            self._measure_loss_method(owner, *self._register(LOSS, "loss", None, root.chunk))

    def _instrument_root(self, root: Root, module: nn.Module) -> None:
        leave = _do_nothing
        if root.path != REFERENCE:
            kind = "root" if root.is_model else "loss"
            self.pre_hooks[module], leave = self._register(root.path, kind, module, root.chunk)

        def after_root(*arguments: Any) -> None:
            leave(*arguments)
            if root is self.found[0]:
                _count_tokens(arguments[1:-1])
            self._on_leave()

        self.hooks.after(module, _native.guarded_after(after_root))

    def _instrument_block(self, root: Root, block: blocks.Block, is_compiled: bool) -> None:
        path = root.prefix + block.path
        try:
            before, after = self._register(path, block.kind, block.module, root.chunk)
            if not is_compiled:
                self.hooks.after(block.module, after)
                self.hooks.before(block.module, before)
                self.pre_hooks[block.module] = before
        except Exception as error:
            signals.reraise_if_from_handler(error)
            _native.warn(f"{path} cannot be hooked, and is not measured: {error!r}")

    def _measure_loss_method(self, owner: type, before: Any, after: Any) -> None:
        def enter(arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if not self.hooks.are_inserted:
                return None
            before(arguments[0], arguments[1:])
            return arguments

        def leave(arguments: tuple[Any, ...] | None, result: Any, error: BaseException | None) -> None:
            if arguments is not None:
                after(arguments[0], arguments[1:], result)

        self._patches.around(owner, "compute_language_model_loss", enter, leave)
