"""Planning a job under FSDP2. A rank that plays alone shows what any number of ranks would hold."""

import json
import os
import sys
from pathlib import Path

import pytest
from test_explaining import FRUGAL_MALLOC, LIMITED, MODEL, SHORT

from conftest import Job, cli, export
from launching import torchrun

SHARDED = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("gloo")
    ranks = torch.distributed.get_world_size()
    size = number("SHARD_SIZE", ranks)
    mesh = init_device_mesh("cpu", (ranks // size, size), mesh_dim_names=("replicas", "shards"))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if number("MIXED", 0) else None)
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=bool(number("RESHARDS", 1)))
    fully_shard(model, mesh=mesh, mp_policy=policy)
"""
TRAINING = "train(samples(6))\ntorch.distributed.destroy_process_group()"
SIZES = dict(WIDTH=128, INNER=2048, WORDS=2048, DEPTH=8)


def ask_next(*words):
    return json.loads(cli("next", *words, "--json").stdout)


def play(folder, ranks=4, **settings):
    """One rank's peak in MiB. Its capture is in `out`."""
    training = Job(folder, MODEL, SHARDED, TRAINING)
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **SIZES, **settings}
    words = ["--on-device", "-o", training.out, "--timed-steps", 1, "--rank", 0, "--world-size", ranks]
    cli(
        "rehearse", *words, "--", "python", training.script, PROFILE_AGENT_CACHE=folder / "cache", **variables
    )
    return training.rank()["peak_bytes"] / 2**20


def predicted_mib(proposal, mbs, recompute, shard_size, reshards):
    (found,) = [
        one["memory_mib"]
        for one in proposal["candidates"] + proposal["other_shardings"]
        if (one["mbs"], one["recompute"]) == (mbs, recompute)
        and (one["sharding"]["shard_size"], one["sharding"]["reshards"]) == (shard_size, reshards)
    ]
    return found


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    play(folder)
    return folder / "out"


@pytest.mark.parametrize(
    ("ranks", "mbs", "recompute", "shard_size", "reshards"),
    [(4, 8, 0, 4, True), (4, 8, 1, 4, True), (16, 2, 0, 16, True), (4, 2, 0, 2, True), (8, 4, 0, 8, False)],
)
def test_the_peak_of_another_setting_is_predicted(
    captured, tmp_path, ranks, mbs, recompute, shard_size, reshards
):
    settings = dict(BATCH=mbs, RECOMPUTE="inside" * recompute, SHARD_SIZE=shard_size, RESHARDS=int(reshards))
    proposal = ask_next(captured, "--devices-per-node", ranks)
    assert {one["dp"] for one in proposal["candidates"]} == {ranks}
    predicted = predicted_mib(proposal, mbs, recompute, shard_size, reshards)
    assert predicted == pytest.approx(play(tmp_path, ranks, **settings), rel=0.05)


def test_a_peak_that_the_weights_gradients_make_does_not_grow_with_the_batch(tmp_path):
    narrow = dict(WIDTH=512, INNER=1024, DEPTH=4, WORDS=512)
    play(tmp_path, **narrow)
    predicted = predicted_mib(ask_next(tmp_path / "out"), 8, 0, 4, True)
    assert predicted == pytest.approx(play(tmp_path, BATCH=8, **narrow), rel=0.05)


def test_weights_that_are_gathered_in_half_precision_count_half(captured, tmp_path):
    play(tmp_path, MIXED=1)
    assert export(tmp_path / "out")["ranks"][0]["sharding"]["gathered_width"] == 0.5
    predicted = predicted_mib(ask_next(tmp_path / "out"), 2, 0, 4, False)
    assert predicted == pytest.approx(play(tmp_path, MIXED=1, RESHARDS=0), rel=0.05)


def test_a_job_is_sharded_further_where_nothing_else_fits(tmp_path):
    peak_mib = play(tmp_path, 8, BATCH=1, SHARD_SIZE=2, RESHARDS=0)
    proposal = ask_next(tmp_path / "out", "--memory-limit", round(0.6 * peak_mib))
    assert not any(one["fits"] for one in proposal["candidates"])
    advised, sharding = proposal["next"], proposal["next"]["sharding"]
    assert f"sharded over {sharding['shard_size']} ranks" in proposal["summary"]
    assert "The best of each sharding" in cli("next", tmp_path / "out").stdout
    settings = dict(BATCH=advised["mbs"], RECOMPUTE="inside" * advised["recompute"])
    settings.update(SHARD_SIZE=sharding["shard_size"], RESHARDS=int(sharding["reshards"]))
    assert play(tmp_path, 8, **settings) < 0.6 * peak_mib


def test_two_real_ranks_propose_what_next_does_and_slow_links_end_resharding(job):
    training = job(MODEL, SHARDED, TRAINING)
    cli("run", "-o", training.out, "--", *torchrun(2), training.script, **SIZES, **SHORT)
    assert export(training.out)["ranks"][0]["sharding"] == {
        "kind": "fsdp2",
        "shard_size": 2,
        "reshards": True,
    }
    within_job = json.loads((training.out / "next.json").read_text())["next"]
    for key in ("mbs", "recompute", "sharding", "time_ms"):
        assert within_job[key] == ask_next(training.out)["next"][key]

    links = training.folder / "links"
    links.mkdir()
    (links / "p2p_intra_node.csv").write_text("1,2\n0.01,0.01\n")
    assert ask_next(training.out, links)["best"]["sharding"]["reshards"] is False
    simulated = cli("simulate", training.out, "--tp", 1, "--pp", 1, "--global-batch-size", 4, status=None)
    assert "runs under FSDP" in simulated.stderr


def test_after_running_out_of_memory_the_advice_works(job):
    training = job(FRUGAL_MALLOC, MODEL, SHARDED, LIMITED)
    sizes = dict(BATCH=16, LENGTH=256, WIDTH=64, INNER=4096, DEPTH=8)
    launch = [*torchrun(2), training.script]
    assert cli("run", "-o", training.out, "--", *launch, status=None, **sizes).returncode
    advised = ask_next(training.out)["next"]
    assert advised["fits"] and advised["sharding"]["shard_size"] == 2
    sizes.update(BATCH=advised["mbs"], RECOMPUTE="inside" * advised["recompute"])
    cli("run", "-o", training.out, "--", *torchrun(2), training.script, **sizes)
