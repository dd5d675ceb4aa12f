"""The figures, against what is known by construction and against torch.profiler."""

import json

import pytest

from scripts import LOOP, MODEL, SLOW

MIB = 1 << 20


def slept(summary, ms):
    # A busy machine can only make a sleep longer, so the fastest call is the one to judge.
    return ms <= summary["min"] < ms + 25


def test_known_sleeps_and_allocations(job):
    job = job(
        MODEL,
        SLOW,
        """
        class Known(nn.Module):
            def __init__(self, forward_s, backward_s):
                super().__init__()
                self.times = forward_s, backward_s
                self.unused = nn.Parameter(torch.zeros(250))

            def forward(self, x):
                scratch = torch.empty(5 << 20, dtype=torch.uint8)
                del scratch
                y = Slow.apply(x, *self.times)
                y.grad_fn.kept = torch.empty(1 << 20, dtype=torch.uint8)
                return y

        model.layers = nn.ModuleList([Known(0.03, 0.09), Known(0.06, 0.03)])
        # Work between the blocks belongs to neither.
        Model.apply_layer = lambda self, layer, x: Slow.apply(layer(x), 0.03, 0.03)
        steps = 5
        """,
        LOOP,
    )
    job.preloaded()
    rank = job.rank()
    for path, forward_ms, backward_ms in [("layers.0", 30, 90), ("layers.1", 60, 30)]:
        block = rank["modules"][path]
        assert block["activation_bytes"] == block["max_activation_bytes"] == MIB + 3 * 8 * 16 * 4
        assert (block["peak_bytes"], block["parameter_bytes"]) == (5 * MIB, 1000)
        assert slept(block["forward_ms"], forward_ms) and slept(block["backward_ms"], backward_ms)
    assert slept(rank["modules"]["embed"]["backward_ms"], 0)
    assert slept(rank["modules"]["head"]["backward_ms"], 0)
    assert rank["micro_batch"][0]["backward_ms"]["min"] >= 180
    assert rank["micro_batch"][0]["peak_bytes"] > 6 * MIB


def test_a_transformer_layer_agrees_with_torch_profiler(job):
    job = job(
        MODEL,
        """
        import json
        layers = [nn.TransformerEncoderLayer(16, 2, 64, batch_first=True, norm_first=True) for _ in range(2)]
        model.layers = nn.ModuleList(layers)
        """,
        LOOP,
        """
        x = model.embed(batch())
        with torch.profiler.profile(profile_memory=True) as profiler:
            y = model.layers[1](x)
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        levels = [0]
        for event in sorted(events, key=lambda event: event.start_ns()):
            levels.append(levels[-1] + event.nbytes())
        print(json.dumps([levels[-1], max(levels)]))
        """,
    )
    kept, peak = json.loads(job.preloaded().stdout.splitlines()[-1])
    layer = job.rank()["modules"]["layers.1"]
    assert 0 < kept < peak
    assert (layer["activation_bytes"], layer["peak_bytes"]) == (kept, peak)


def test_an_input_shared_by_all_layers_does_not_stretch_their_backward(job):
    job = job(
        MODEL,
        SLOW,
        """
        class Biased(Layer):
            def forward(self, x, bias):
                return Slow.apply(super().forward(x + bias), 0, 0.04), bias

        def forward(self, tokens):
            x = self.embed(tokens)
            bias = x.mean()
            for layer in self.layers:
                x, bias = layer(x, bias=bias)
            return self.head(x)

        Model.forward, model.layers, steps = forward, nn.ModuleList(Biased() for _ in range(3)), 5
        """,
        LOOP,
    )
    job.preloaded()
    modules = job.rank()["modules"]
    assert all(slept(modules[f"layers.{i}"]["backward_ms"], 40) for i in range(3))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_forwards_are_kept_apart(job, reentrant):
    job = job(
        MODEL,
        SLOW,
        f"""
        from torch.utils.checkpoint import checkpoint
        fast = Layer.forward
        Layer.forward = lambda self, x: fast(self, Slow.apply(x, 0.04, 0.03))
        Model.apply_layer = lambda self, layer, x: checkpoint(layer, x, use_reentrant={reentrant})
        steps = 5
        """,
        LOOP,
    )
    rank = job.unchanged_by_agent()
    assert rank["layout"]["recompute"] == 1
    for layer in (rank["modules"]["layers.0"], rank["modules"]["layers.1"]):
        assert (layer["calls"], layer["recompute_calls"], layer["backward_ms"]["n"]) == (5, 5, 4)
        assert slept(layer["forward_ms"], 40) and slept(layer["recompute_ms"], 40)
        assert slept(layer["backward_ms"], 30)
        assert layer["activation_bytes"] == 3 * 8 * 16 * 4 < layer["recompute_activation_bytes"]


def test_a_forward_that_contains_a_backward_is_marked_and_left_out(job):
    job = job(
        MODEL,
        """
        pending = []

        def overlapping(x, forward=model.layers[1].forward):
            while pending:
                pending.pop().backward()
                time.sleep(0.1)
            return forward(x)

        def compute_loss(step):
            pending.append(model(batch()).sum())
            return model(batch()).sum()

        model.layers[1].forward, steps = overlapping, 5
        """,
        LOOP,
    )
    job.preloaded()
    layer = job.rank()["modules"]["layers.1"]
    assert (layer["calls"], layer["overlapped_calls"], layer["forward_ms"]["n"]) == (10, 5, 4)
    assert layer["forward_ms"]["median"] < 100
