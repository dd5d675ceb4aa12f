"""`bandwidth` with real gloo, on loopback."""

import csv
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conftest import cli

COLLECTIVES = ["all_reduce", "all_gather", "all_to_all", "reduce_scatter"]


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def forms(document):
    return [(curve["operation"], curve["ranks"], curve["ranks_per_node"]) for curve in document["curves"]]


def check_tinker_file(path, curve):
    sizes, speeds = csv.reader(path.read_text().splitlines())
    points = [point for point in curve["points"] if point["bytes"] >= 2**20]
    assert [int(size) * 2**20 for size in sizes] == [point["bytes"] for point in points]
    assert [float(speed) for speed in speeds] == pytest.approx(
        [p["bytes"] / p["seconds"] / 1e9 for p in points]
    )


def test_one_node_needs_no_launcher(tmp_path):
    short = ["--max-size", 2, "--crowding-seconds", 1]
    done = cli("bandwidth", "-o", tmp_path, *short, "--python", sys.executable, "--backend=gloo", "--json")
    document = json.loads(done.stdout)
    assert document == json.loads((tmp_path / "bandwidth.json").read_text())
    assert forms(document) == [(operation, 2, 2) for operation in ["p2p", *COLLECTIVES]]
    for curve in document["curves"]:
        assert [point["bytes"] >> 10 for point in curve["points"]] == [1, 4, 16, 64, 256, 1024, 2048]
        # No loopback moves a terabyte a second, as an operation that did nothing would seem to.
        assert 0 < curve["points"][-1]["gb_per_s"] < 1000
    stretches = [wait["compute_seconds"] for wait in document["crowding"]["waits"]]
    assert stretches == pytest.approx([stretches[0] * blocks for blocks in (1, 4, 16, 64, 256)])
    assert stretches[0] > 0
    check_tinker_file(tmp_path / "p2p_intra_node.csv", document["curves"][0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bandwidth.json", "p2p_intra_node.csv"]


def test_two_launchers_are_two_nodes_even_of_unequal_size(tmp_path):
    launcher = [*torchrun(), "--nnodes=2"]

    def node(rank):
        ranks = [f"--node-rank={rank}", f"--nproc-per-node={2 - rank}"]
        cli(
            "bandwidth",
            "-o",
            tmp_path / str(rank),
            "--max-size",
            1,
            "--crowding-seconds=0",
            "--backend=gloo",
            "--",
            *launcher,
            *ranks,
        )
        return json.loads((tmp_path / str(rank) / "bandwidth.json").read_text())

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, range(2))
    assert first == second and first["nodes"] == 2 and "crowding" not in first
    assert forms(first) == [(operation, 2, 1) for operation in ["p2p", *COLLECTIVES]]
    check_tinker_file(tmp_path / "1" / "p2p_inter_node.csv", first["curves"][0])


@pytest.mark.parametrize(
    ("launcher", "message"),
    [
        ([sys.executable], "two or more ranks"),
        (["true"], "left no result"),
        (["no-such-launcher"], "cannot run no-such-launcher"),
    ],
)
def test_a_failed_launch_writes_nothing(tmp_path, launcher, message):
    assert message in cli("bandwidth", "-o", tmp_path, "--", *launcher, status=1).stderr
    assert not list(tmp_path.iterdir())
