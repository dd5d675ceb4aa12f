"""Jobs that a profiler's hooks could harm, for `test_unharmed.py`. They must run on Python 3.8."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

PRELUDE = """
import copy, io, os, pickle, signal, sys, time, torch, warnings
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.up(x).tanh()

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

def show(tensor):
    print(tensor.detach().numpy().tobytes().hex())

def backend(graph, inputs):
    print("compiled", len(graph.graph.nodes))
    return lambda *arguments: (print("ran"), graph(*arguments))[1]

def compute_loss():
    return model(x).square().mean()

def backward(loss):
    loss.backward()

def aside():
    pass

def train(parameters=None):
    optimizer = torch.optim.SGD(parameters or [p for p in model.parameters() if p.requires_grad], lr=0.01)
    # Once before the agent has seen a model, and once while that has hooks.
    aside()
    for step in range(11):
        loss = compute_loss()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        show(loss)
        if step == 1:
            aside()

torch.manual_seed(0)
# `other` has another size, so that a capture shows it if a call with it is taken for training.
model, x, other = Model(), torch.randn(4, 8), torch.randn(64, 8)
"""
BLOCKS = ("layers.0", "layers.1", "head")


class Job(NamedTuple):
    source: str
    # The modules that have one call in each module step. No other has any.
    measured: tuple[str, ...] | None = BLOCKS
    # The oldest PyTorch that can run it.
    since: tuple[int, int] = (2, 1)
    mbs: int | None = 4
    warning: str | None = None
    ending: str = "train()"


def aside(source, **expected):
    """A job that does this beside its training."""
    return Job("def aside():\n" + textwrap.indent(textwrap.dedent(source), "    "), **expected)


def compiled_step(compiled, before, **expected):
    source = f"""
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.cuda.amp.GradScaler(enabled=False)
        update = torch.compile(lambda: ({compiled}), backend=backend)
        for _ in range(11):
            {before}
            update()
            show(model.head.bias)
    """
    return Job(source, ending="", **expected)


TRACERS = {
    "jit_trace": aside("print(torch.jit.trace(model, other).code)"),
    "jit_trace_function": aside(
        """
        weights = copy.deepcopy(model).requires_grad_(False)
        print(torch.jit.trace(lambda x: weights(x), other).code)
        """
    ),
    # What the older ONNX exporter and `torch.jit.verify` call.
    "onnx_trace": aside("print(len(list(torch.jit._get_trace_graph(model, other)[0].nodes())))"),
    # As TensorBoard's `add_graph` calls it.
    "jit_trace_in_evaluation_mode": aside(
        """
        traced = torch.jit.trace(model.eval(), other, strict=True)
        model.train()
        show(torch.jit.freeze(traced.eval())(other))
        """
    ),
    "jit_script": aside("print(torch.jit.script(model).code)"),
    "fx": aside("print(torch.fx.symbolic_trace(model).code)"),
    "make_fx": aside(
        """
        from torch.fx.experimental.proxy_tensor import make_fx
        print(make_fx(model)(other).code)
        weights = dict(model.named_parameters())
        call = lambda weights, x: torch.func.functional_call(model, weights, (x,))
        print(make_fx(call, tracing_mode="symbolic")(weights, other).code)
        """
    ),
    "export": aside("print(torch.export.export(model, (other,)).graph)"),
    "export_strict": aside("print(torch.export.export(model, (other,), strict=True).graph)", since=(2, 2)),
    "export_dynamic": aside(
        """
        shapes = ({0: torch.export.Dim("batch")},)
        print(torch.export.export(model, (other,), dynamic_shapes=shapes, strict=False).range_constraints)
        """,
        since=(2, 3),
    ),
    "dynamo_export": aside("print(torch._dynamo.export(model)(other)[0].code)"),
    "aot_autograd": aside(
        """
        from torch._functorch.aot_autograd import aot_export_module
        outer = nn.Sequential(model)
        outer.forward = lambda x: (model(x),)
        print(aot_export_module(outer, (other,), trace_joint=False)[0].code)
        """
    ),
    "make_fx_of_a_whole_step": aside(
        """
        from torch.fx.experimental.proxy_tensor import make_fx
        trial = copy.deepcopy(model)
        optimizer = torch.optim.SGD(trial.parameters(), lr=0.1, foreach=False)
        def step(x):
            trial(x).sum().backward()
            optimizer.step()
        print(len(make_fx(step)(other).graph.nodes))
        """
    ),
    "fake_step": aside(
        """
        with torch._subclasses.FakeTensorMode():
            trial = Model()
            trial(torch.empty(64, 8)).sum().backward()
            torch.optim.SGD(trial.parameters(), lr=0.1, foreach=False).step()
        """
    ),
    "fake_input": aside(
        """
        mode = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
        print(model(mode.from_tensor(other)).shape)
        """
    ),
    "meta_step": aside(
        """
        trial = copy.deepcopy(model).to("meta")
        trial(x=other.to("meta")).sum().backward()
        torch.optim.SGD(trial.parameters(), lr=0.1).step()
        """
    ),
    "meta_weights_lent_to_the_model": aside(
        """
        weights = {name: weight.to("meta") for name, weight in model.named_parameters()}
        with torch.device("meta"):
            print(torch.func.functional_call(model, weights, (torch.empty(64, 8),)).shape)
        """
    ),
    "meta_warmup": Job(
        """
        model.to("meta")(other.to("meta"))
        for parameter in model.to_empty(device="cpu").parameters():
            nn.init.normal_(parameter)
        """
    ),
    "vmap": aside("show(torch.vmap(model)(other))"),
    "per_sample_gradients": aside(
        """
        loss = lambda weights, x: torch.func.functional_call(model, weights, (x,)).sum()
        gradients = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), other)
        show(gradients["head.bias"])
        """
    ),
    "trace_inside_forward": Job(
        """
        def forward(x):
            show(torch.vmap(model.head)(x))
            print(torch.jit.trace(model.layers[0], other, check_trace=False).code)
            return Model.forward(model, x)
        model.forward = forward
        """
    ),
    "flop_counter": Job(
        """
        from torch.utils.flop_counter import FlopCounterMode
        def compute_loss():
            with FlopCounterMode(display=False) as counter:
                loss = model(x).sum()
            print(counter.get_total_flops())
            return loss
        """
    ),
}

COMPILERS = {
    "compile_model": Job(
        """
        model = torch.compile(model, backend=backend, fullgraph=True)
        warnings.simplefilter("error", UserWarning)
        """,
        measured=(),
    ),
    "compile_in_place": Job(
        "model.compile(backend=backend, fullgraph=True)", measured=(), mbs=None, since=(2, 2)
    ),
    "compile_through_aot_autograd": Job(
        """
        from torch.utils.checkpoint import checkpoint
        Model.forward = lambda self, x: self.head(checkpoint(self.layers[0], x, use_reentrant=False))
        model = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
        """,
        measured=(),
    ),
    "compile_in_mid_window": aside(
        """
        with torch.no_grad():
            show(torch.compile(lambda x: model(x) + 1, backend=backend, fullgraph=True)(other))
        """
    ),
    "compile_function": Job(
        "compute_loss = torch.compile(compute_loss, backend=backend, fullgraph=True)", measured=(), mbs=None
    ),
    "compile_sequential": Job(
        """
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        compute_loss = torch.compile(compute_loss, backend=backend)
        """,
        measured=(),
        mbs=None,
    ),
    "compile_before_attach": Job(
        """
        compute_loss = torch.compile(compute_loss, backend=backend, fullgraph=True)
        if "_profile_agent" in sys.modules:
            import profile_agent
            profile_agent.attach(model)
        """,
        # The graphs of PyTorch 2.1 call the modules themselves.
        measured=None,
        mbs=None,
    ),
    "compile_layers": Job(
        """
        model.layers[0] = torch.compile(model.layers[0], backend=backend, fullgraph=True)
        model.layers[1].forward = torch.compile(model.layers[1].forward, backend=backend, fullgraph=True)
        """
    ),
    "compile_with_graph_break": Job(
        """
        Layer.forward = lambda self, x: (print("break"), self.up(x).tanh())[1]
        model = torch.compile(model, backend=backend)
        """,
        measured=(),
    ),
    "compiled_autograd": Job(
        """
        from torch._dynamo import compiled_autograd
        enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
        def backward(loss):
            with enable(lambda graph: torch.compile(graph, backend=backend, fullgraph=True)):
                loss.backward()
        """,
        since=(2, 4),
    ),
    "compile_optimizer": compiled_step("optimizer.step()", "compute_loss().backward()"),
    "compile_scaled_optimizer": compiled_step("scaler.step(optimizer)", "compute_loss().backward()"),
    "compile_whole_step": compiled_step(
        "compute_loss().backward(), optimizer.step(), optimizer.zero_grad()", "pass", measured=(), mbs=None
    ),
}

ENCODER = """
layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True, norm_first={norm_first})
encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not {norm_first}).eval().requires_grad_(False)
tokens = torch.randn(4, 33, 32)
mask = nn.Transformer.generate_square_subsequent_mask(33)
padding = torch.arange(33) >= torch.tensor([[33], [20], [9], [30]])
# Counts the calls of the fused kernel, whose bits may happen to equal the slow path's.
fused = torch._transformer_encoder_layer_fwd
torch._transformer_encoder_layer_fwd = lambda *arguments: (print("fused"), fused(*arguments))[1]
"""
FROZEN = ("encoder.layers.0", "encoder.layers.1")

FAST_PATHS = {
    "frozen_encoder": Job(
        ENCODER.format(norm_first=True)
        + "model.encoder = encoder\n"
        + "model.forward = lambda x: Model.forward(model, x + encoder(tokens, mask)[:, 0, :8])",
        measured=BLOCKS + FROZEN,
    ),
    "frozen_encoder_on_nested_tensors": Job(
        ENCODER.format(norm_first=False)
        + "model.encoder = encoder\n"
        + "model.forward = lambda x: Model.forward(model, x + encoder(tokens, None, padding)[:, 0, :8])",
        measured=BLOCKS + FROZEN,
    ),
    "parts_of_a_frozen_encoder": Job(
        ENCODER.format(norm_first=True)
        + "os.environ['PROFILE_AGENT_MODULES'] = 'linear1,self_attn,head'\n"
        + "model.encoder = encoder\n"
        + "model.forward = lambda x: Model.forward(model, x + encoder(tokens, mask)[:, 0, :8])",
        measured=("head",),
    ),
    "jobs_own_hook_on_a_frozen_encoder": Job(
        ENCODER.format(norm_first=True)
        + textwrap.dedent(
            """
            model.encoder = encoder
            def forward(x):
                handle = encoder.layers[0].register_forward_hook(lambda *_: print("hooked"))
                encoded = encoder(tokens, mask)[:, 0, :8]
                handle.remove()
                print(len(copy.deepcopy(encoder).layers[1]._forward_hooks.keys()))
                return Model.forward(model, x + encoded)
            model.forward = forward
            """
        ),
        measured=BLOCKS + FROZEN,
    ),
}

COPIES = {
    "copies": aside(
        """
        print(b"profile_agent" in pickle.dumps(model))
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            print([len(part._forward_hooks) + len(part._forward_pre_hooks) for part in clone.modules()])
        """
    ),
    "modules_that_inherit_hooks": aside(
        """
        from torch.ao.nn import qat
        from torch.ao.quantization import get_default_qat_qconfig, swap_module
        model.head.qconfig = get_default_qat_qconfig()
        swapped = swap_module(model.head, {nn.Linear: qat.Linear}, {})
        del model.head.qconfig
        print(type(swapped), len(swapped._forward_hooks), len(swapped._forward_pre_hooks))
        """
    ),
}

ODD_MODULES = {
    "scripted_child": Job("model.layers[0] = torch.jit.script(model.layers[0])"),
    "traced_child": Job("model.head = torch.jit.trace(model.head, x)"),
    "scripted_model": Job("model = torch.jit.script(model)", measured=()),
    "unhashable": Job(
        """
        parameters = list(model.parameters())
        Layer.__eq__ = Model.__eq__ = lambda self, other: True
        Layer.__hash__ = Model.__hash__ = None
        """,
        ending="train(parameters)",
    ),
    "attributes_that_raise": Job(
        """
        class Config(dict):
            __getattr__ = dict.__getitem__
        model.config = Config(hidden_size=8)
        Layer.__getattr__ = lambda self, name: self._modules[name]
        Model.__bool__ = Layer.__bool__ = Layer.__len__ = lambda self: 1 / 0
        forward = Layer.forward
        model.forward = lambda x: model.head(model.layers[1](model.layers[0](x, Config()), Settings()))
        class Settings:
            __getattr__ = lambda self, name: {}[name]
        Layer.forward = lambda self, x, config: forward(self, x)
        """
    ),
    "plain_tables_of_hooks": Job(
        "model.layers[0]._forward_hooks = {}", measured=BLOCKS[1:], warning="layers.0 cannot be hooked"
    ),
    "tensor_that_does_not_answer": Job(
        """
        class Opaque(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **keywords):
                raise NotImplementedError
        opaque, forward = torch.ones(1).as_subclass(Opaque), model.head.forward
        model.head.forward = lambda x, extra: forward(x)
        model.forward = lambda x: model.head(model.layers[1](model.layers[0](x)), opaque)
        """
    ),
    "module_that_refuses_attributes": Job(
        """
        def refuse(self, name, value):
            raise RuntimeError("frozen")
        Layer.__setattr__ = Layer.register_forward_hook = Layer.__repr__ = refuse
        """
    ),
    "config_that_raises": Job("Model.config = property(lambda self: 1 / 0)"),
    "lazy_module": Job("model.head = nn.LazyLinear(8)"),
}

# Sends a real signal while the agent's own Python runs, in each step at a later line.
SIGNAL = """
class Preempted(Exception): pass
{handler}
os.environ.update(PROFILE_AGENT_MODULE_STEPS="100000", PROFILE_AGENT_LOG="error")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
scaler = torch.cuda.amp.GradScaler(enabled=False)
sent = caught = 0

def on_line(frame, event, argument):
    global lines
    if not frame.f_globals.get("__name__", "").startswith("_profile_agent"):
        return None
    lines -= event == "line"
    if lines == 0:
        send()
    return on_line

def send():
    global sent, lines
    sent, lines = sent + 1, -1
    signal.signal(signal.{name}, handler)
    signal.raise_signal(signal.{name})

def step(interrupted_at):
    global lines, caught
    lines = interrupted_at
    try:
        sys.settrace(on_line)
        compute_loss().backward()
        scaler.step(optimizer)
        sys.settrace(None)
    except Preempted:
        caught += 1

# First while the agent finds the model and opens its window, then in the steps of that window.
for line in [*range(1, 2000, 97), 0, 0, *range(1, 900, {stride}), 0, 0]:
    step(line or -1)
model.zero_grad()
print("lost", sent - caught)
if "_profile_agent" in sys.modules:
    import profile_agent
    assert sent > 20
    # Still profiling, and from here on with a window that the test can judge.
    assert sys.modules["_profile_agent._native"].phase() == 3
    del os.environ["PROFILE_AGENT_MODULE_STEPS"]
    profile_agent.attach()
"""


def signalled(name, handler, before="", stride=41):
    source = SIGNAL.format(name=name, handler=textwrap.dedent(handler), stride=stride)
    return Job(textwrap.dedent(before) + source)


RAISING = "def handler(number, frame): raise Preempted"

# Here the signal comes from a timer, and so also while native code runs.
TIMER = """
import random
class Preempted(Exception): pass
def handler(*_): raise Preempted
signal.signal(signal.SIGALRM, handler)
os.environ.update(PROFILE_AGENT_MODULE_STEPS="100000", PROFILE_AGENT_LOG="error")
optimizer, delays, lost = torch.optim.SGD(model.parameters(), lr=0), random.Random(0), 0
optimizer.step()
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 2e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            compute_loss().backward()
            optimizer.step()
        compute_loss().backward()
        lost += 1
    except Preempted:
        torch.set_grad_enabled(True)
model.zero_grad()
print("lost", lost)
if "_profile_agent" in sys.modules:
    import profile_agent
    del os.environ["PROFILE_AGENT_MODULE_STEPS"]
    profile_agent.attach()
"""

SIGNALS = {
    "timer": Job(TIMER),
    "sigterm_at_every_line": signalled("SIGTERM", RAISING, stride=1),
    "handler_that_removes_itself": signalled(
        "SIGALRM",
        """
        def handler(number, frame):
            del frame
            signal.signal(number, signal.SIG_IGN)
            raise Preempted
        """,
    ),
    "handler_that_is_an_object": signalled(
        "SIGUSR1",
        """
        class Handler:
            def __call__(self, *arguments):
                self.leave()
            def leave(self):
                raise Preempted
        handler = Handler()
        """,
    ),
    "signal_while_a_recomputation_is_cut_short": signalled(
        "SIGTERM",
        RAISING,
        """
        from torch.utils.checkpoint import checkpoint
        model.forward = lambda x: checkpoint(Model.forward, model, x, use_reentrant=False)
        """,
        stride=2,
    ),
}

JOBS = {**TRACERS, **COMPILERS, **FAST_PATHS, **COPIES, **ODD_MODULES, **SIGNALS}
