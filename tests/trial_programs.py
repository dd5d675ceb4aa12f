"""Small programs that stand for a trainer in the tests of `tune`."""

from pathlib import Path

FLAGS = """--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 \
    --micro-batch-size 1 --global-batch-size 8 --load /no/checkpoint"""
# A grandchild that leaves its session, as torchrun's workers do, and lets the script end first.
LINGERING = """
import os, sys, time
if os.fork() == 0:
    os.setsid()
    with open("pids.part", "w") as pids:
        print(os.getpid(), os.getppid(), file=pids)
    os.rename("pids.part", "pids")
time.sleep(600)
"""


TRAINER = """
import sys, torch
model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(4)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    model(torch.randn(int(sys.argv[sys.argv.index("--micro-batch-size") + 1]), 8)).sum().backward()
    optimizer.step()
"""


def alive(folder):
    def runs(pid):
        try:
            return b"pretrain.py" in Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return False

    return [pid for pid in (folder / "pids").read_text().split() if runs(pid)]
