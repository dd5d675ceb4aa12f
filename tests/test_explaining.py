"""Why a job is slow or out of memory, and whether the advice works."""

import json

import pytest

from conftest import cli, export

SHORT = {"PROFILE_AGENT_MODULE_STEPS": 3, "PROFILE_AGENT_TIMED_STEPS": 2}
MODEL = """
    import os, resource, time, torch
    from torch import nn
    from torch.nn import functional as F
    from torch.utils.checkpoint import checkpoint

    def number(name, usual):
        return int(os.environ.get(name, usual))

    BATCH, LENGTH, WORDS = number("BATCH", 2), number("LENGTH", 64), number("WORDS", 512)
    WIDTH, INNER, DEPTH = number("WIDTH", 64), number("INNER", 512), number("DEPTH", 4)
    HOW = os.environ.get("RECOMPUTE")

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)

        def whole(self, x):
            if HOW == "part":
                return x + self.down(checkpoint(lambda y: F.gelu(y).tanh(), self.up(x), use_reentrant=False))
            return x + self.down(F.gelu(self.up(x)).tanh())

        def forward(self, x):
            if HOW in ("inside", "reentrant"):
                return checkpoint(self.whole, x, use_reentrant=HOW == "reentrant")
            return self.whole(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(WORDS, WIDTH)
            self.layers = nn.ModuleList(Layer() for _ in range(DEPTH))
            self.output = nn.Linear(WIDTH, WORDS, bias=False)

        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x)
            return F.cross_entropy(self.output(x).flatten(0, 1), ids.flatten())

    torch.manual_seed(0)
    model = Model()

    def train(batches):
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        for ids in batches:
            loss = model(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item().hex())

    def samples(steps):
        return (torch.randint(WORDS, (BATCH, LENGTH)) for _ in range(steps))
"""


@pytest.mark.parametrize(("how", "is_whole"), [("inside", 1), ("reentrant", 1), ("part", 0)])
def test_recompute_inside_a_forward_is_seen(job, how, is_whole):
    training = job(MODEL, "train(samples(6))")
    profiled = training.preloaded(RECOMPUTE=how, **SHORT)
    assert profiled.stdout == training.plain(RECOMPUTE=how).stdout
    rank = training.rank()
    layer = rank["modules"]["layers.1"]
    assert layer["recompute_calls"] == layer["calls"] == 3 and layer["recompute_ms"]["median"] > 0
    assert rank["layout"]["recompute"] == is_whole and rank["step_parts_ms"]["recompute"] > 0


SLOW_LOADER = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            time.sleep(0.3)
            return torch.randint(WORDS, (BATCH, 8 * (index + 1)))

    if os.environ["LOADER"] == "DataLoader":
        train(torch.utils.data.DataLoader(Slow(), batch_size=None))
    else:
        train(Slow()[index] for index in range(6))
"""


@pytest.mark.parametrize("loader", ["DataLoader", "generator"])
def test_a_slow_loader_is_named_first(job, loader):
    training = job(MODEL, SLOW_LOADER)
    training.preloaded(LOADER=loader, **SHORT)
    rank = training.rank()
    assert rank["data_wait_ms"]["median"] >= 300 and rank["step_parts_ms"]["data"] >= 300
    steps = [step["time_ms"] for step in rank["step_records"]]
    assert any(sum(rank["step_parts_ms"].values()) == pytest.approx(time) for time in steps)
    shown = cli("show", training.out).stdout
    assert shown.split("\n\n")[1].startswith("Waiting for data takes")
    assert "1 micro-batch a step" in shown and "Sequences vary from 16 to 24 tokens" in shown
    assert "is waiting for data" in cli("export", training.out, "--format", "html").stdout


def test_the_holders_add_up_and_a_loss_in_the_forward_has_a_row(job):
    training = job(MODEL, "model.embed.requires_grad_(False)\ntrain(samples(6))")
    training.preloaded(WORDS=8192, **SHORT)
    rank = training.rank()
    logits, table = 4 * 2 * 64 * 8192, 4 * 64 * 8192
    assert rank["loss"]["calls"] == 3 and rank["loss"]["peak_bytes"] >= logits
    held = {holder["kind"]: holder["bytes"] for holder in rank["memory"]["holders"]}
    assert sum(held.values()) == rank["memory"]["allocated_bytes"] == rank["peak_bytes"]
    assert held["frozen_weights"] == table and held["trained_weights"] == rank["parameter_bytes"] - table
    assert held["optimizer_state"] == pytest.approx(2 * held["trained_weights"], rel=0.001)
    assert held["logits_and_loss"] == pytest.approx(3 * logits, rel=0.01)


# The limit is on addresses, so threads get no arenas of their own, and a freed tensor is unmapped.
# A job that is forked from a server would not read these settings from its environment.
FRUGAL_MALLOC = """
    import ctypes
    M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)
"""
LIMITED = """
    torch.optim.AdamW(model.parameters())
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (400 << 20),) * 2)
    train(samples(2))
"""
FAILURES = {
    "the logits": dict(BATCH=32, LENGTH=256, WORDS=16384, WIDTH=16, INNER=16),
    "the loss": dict(BATCH=16, LENGTH=256, WORDS=16384, WIDTH=16, INNER=16),
    "its gradient": dict(BATCH=10, LENGTH=256, WORDS=16384, WIDTH=16, INNER=16),
    "a middle layer": dict(BATCH=16, LENGTH=256, WIDTH=16, INNER=4096, DEPTH=8),
    "the only sample": dict(BATCH=1, LENGTH=1024, WIDTH=16, INNER=8192, DEPTH=12),
}


@pytest.mark.parametrize("place", FAILURES)
def test_the_advice_after_a_failure_works_at_the_first_try(job, place):
    training, sizes = job(FRUGAL_MALLOC, MODEL, LIMITED), FAILURES[place]
    training.preloaded(status=1, **sizes)
    document = export(training.out)
    failure = document["ranks"][0]["out_of_memory"]
    assert failure["requested_bytes"] >= 32 << 20
    assert failure["capacity_bytes"] == pytest.approx(400 << 20, rel=0.1)
    advised = json.loads(cli("next", training.out, "--json").stdout)["next"]
    assert advised["recompute"] == (place == "the only sample")
    assert document["remedy"].startswith(f"mbs {advised['mbs']} with")
    shown = cli("show", training.out).stdout
    assert "It asked for" in shown and document["remedy"] in shown
    training.plain(**{**sizes, "BATCH": advised["mbs"], "RECOMPUTE": "inside" * advised["recompute"]})
