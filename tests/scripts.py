"""Pieces of training scripts that the tests put together."""

MODEL = """
import copy, os, time, torch
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(16, 32)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = self.apply_layer(layer, x)
        return self.head(x)

    def apply_layer(self, layer, x):
        return layer(x)

def batch():
    return torch.randint(32, (3, 8))

def hooks():
    tables = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    return module_hooks() + sum(map(len, tables))

def module_hooks(of=None):
    return sum(len(v) for m in (of or model).modules() for k, v in vars(m).items() if "hooks" in k)

def compute_loss(step):
    return model(batch()).square().mean()

def after_step(step):
    pass

torch.manual_seed(0)
model = Model()
steps = 12
"""

LOOP = """
optimizer = torch.optim.Adam(model.parameters())
for step in range(steps):
    loss = compute_loss(step)
    loss.backward()
    print(loss.item().hex(), flush=True)
    optimizer.step()
    optimizer.zero_grad()
    after_step(step)
"""

# Sleeps for a known time in forward and in backward.
SLOW = """
class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        ctx.backward_s = backward_s
        time.sleep(forward_s)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.backward_s)
        return gradient, None, None
"""

# Many jobs for the price of one `import torch`: each is a fork, and attaches the agent itself.
FORKING = """
import json, signal, sys, profile_agent

torch.optim.Adam(model.parameters())

def train(after_step=lambda step: None, steps=6):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        loss = compute_loss(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)
    return loss.item().hex()

def fork(work):
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return child
"""
