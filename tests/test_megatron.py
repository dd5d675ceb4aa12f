"""Real Megatron-Core, DDP and FSDP on two ranks."""

import json
import shutil
import subprocess

import pytest

from conftest import COMMAND, ROOT, cli, environment, execute, export
from launching import MEGATRON, WINDOW, free_port, torchrun
from scripts import LOOP, MODEL

TP, PP = "--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"
RECOMPUTE = ["--recompute-granularity=full", "--recompute-method=uniform", "--recompute-num-layers=1"]
ONE_DEVICE = dict(tp=1, sp=0, ep=1, cp=1, pp=1, vpp=1, dp=1, mbs=1, dist_opt=0, recompute=0)
LAYERS = [f"decoder.layers.{number}" for number in range(4)]
TAIL = ["decoder.final_layernorm", "output_layer"]


def profiled(folder, flags, **layout):
    """Requires the same losses as without the agent, and this layout. Returns the export."""
    done = cli("run", "-o", folder, *WINDOW, "--", *torchrun(2), *MEGATRON, *flags)
    assert done.stdout.count("loss") == 6
    assert done.stdout == execute(*torchrun(2), *MEGATRON, *flags).stdout
    document = export(folder)
    assert [rank["rank"] for rank in document["ranks"]] == [0, 1]
    expected = {**ONE_DEVICE, **layout}
    for rank in document["ranks"]:
        assert {key: rank["layout"][key] for key in expected} == expected
        assert (rank["complete"], rank["steps"], rank["step_source"]) == (True, 5, "train_step")
        assert [rank["model"][size] for size in ("num_layers", "hidden_size", "seq_length")] == [4, 32, 16]
        assert (rank["global_batch_size"], rank["versions"]["megatron.core"]) == (4, "0.16.1")
        assert rank["micro_batches"] == 4 // expected["dp"] // expected["mbs"]
        for module in [*rank["modules"].values(), *rank["micro_batch"]]:
            assert module["calls"] == 3 * rank["micro_batches"]
            assert module["backward_ms"]["n"] == 2 * rank["micro_batches"]
    assert document["ranks"][1]["loss"]["backward_ms"]["n"] == 2 * document["ranks"][1]["micro_batches"]
    return document


def collectives(rank, module):
    found = [c for c in rank["collectives"] if c["module"] == module]
    assert all(c["transfer_ms"]["median"] <= c["time_ms"]["median"] for c in found)
    return sorted((c["pass"], c["part"], c["kind"], c["bytes"]) for c in found)


def test_tensor_parallel(tmp_path):
    document = profiled(tmp_path, [TP, "--micro-batch-size=2"], tp=2, mbs=2)
    rank = document["ranks"][0]
    assert list(rank["modules"]) == ["embedding", *LAYERS, *TAIL]
    reduced = ("all_reduce", 16 * 2 * 32 * 4)
    expected = [(way, part, *reduced) for way in ("backward", "forward") for part in ("attention", "mlp")]
    assert collectives(rank, "decoder.layers.1") == expected
    groups = [(group["kind"], group["modules"]) for group in document["stages"][0]["groups"]]
    assert groups == [("head", ["embedding"]), ("layer", LAYERS), ("norm", TAIL[:1]), ("tail", TAIL[1:])]


def test_sequence_parallel_with_recompute(tmp_path):
    rank = profiled(tmp_path, [TP, "--sequence-parallel", *RECOMPUTE], tp=2, sp=1, recompute=1)["ranks"][0]
    assert [rank["modules"][layer]["recompute_calls"] for layer in LAYERS] == [12] * 4
    assert {kind for _, _, kind, _ in collectives(rank, LAYERS[0])} == {"all_gather", "reduce_scatter"}


def test_uneven_pipeline(tmp_path):
    flags = [PP, "--decoder-first-pipeline-num-layers=3"]
    first, last = profiled(tmp_path, flags, pp=2, num_layer_list=[3, 1])["ranks"]
    assert (list(first["modules"]), list(last["modules"])) == (["embedding", *LAYERS[:3]], [LAYERS[3], *TAIL])
    sent = [(c["peer"], c["calls"], c["bytes"]) for c in first["collectives"] if c["kind"] == "send"]
    assert sent == [(1, 12, 16 * 32 * 4)]


def test_virtual_stages(tmp_path):
    first, last = profiled(tmp_path, [PP, "--num-layers-per-virtual-pipeline-stage=1"], pp=2, vpp=2)["ranks"]
    assert list(first["modules"]) == ["embedding", LAYERS[0], LAYERS[2]]
    assert [last["modules"][layer]["chunk"] for layer in (LAYERS[1], LAYERS[3])] == [0, 1]


def test_data_parallel_with_the_distributed_optimizer(tmp_path):
    rank = profiled(tmp_path, ["--use-distributed-optimizer"], dp=2, dist_opt=1)["ranks"][0]
    assert {"reduce_scatter", "all_gather"} <= {c["kind"] for c in rank["collectives"] if c["module"] is None}


def test_experts_keep_their_worst_call(tmp_path):
    document = profiled(tmp_path, ["--num-experts=4", "--expert-model-parallel-size=2"], dp=2, ep=2)
    (experts,) = (group for group in document["stages"][0]["groups"] if group["kind"] == "moe_layer")
    calls = [rank["modules"][layer] for rank in document["ranks"] for layer in LAYERS]
    assert experts["max_peak_bytes"] == max(call["max_peak_bytes"] for call in calls) > experts["peak_bytes"]
    assert document["ranks"][0]["model"]["num_experts"] == 4


def test_two_nodes_merge_and_a_missing_one_is_reported(tmp_path):
    port, folders = free_port(), [tmp_path / "node0", tmp_path / "node1"]

    def node(number):
        launcher = torchrun(1, "--nnodes", 2, "--node-rank", number, port=port)
        command = [COMMAND, "run", "-o", folders[number], *WINDOW, "--", *launcher, *MEGATRON, PP]
        return subprocess.Popen(
            [str(word) for word in command], env=environment(), stdout=subprocess.PIPE, text=True
        )

    nodes = [node(0), node(1)]
    printed = "".join(process.communicate(timeout=400)[0] for process in nodes)
    assert [process.returncode for process in nodes] == [0, 0]
    assert printed == execute(*torchrun(2), *MEGATRON, PP).stdout
    merged = export(*folders)
    assert [(rank["rank"], rank["stage"], rank["layout"]["pp"]) for rank in merged["ranks"]] == [
        (0, 0, 2),
        (1, 1, 2),
    ]
    assert json.loads((folders[0] / "next.json").read_text())["partial"]
    assert not json.loads(cli("next", *folders, "--json").stdout)["partial"]
    assert not (folders[1] / "next.json").exists()
    assert "no capture of rank 1" in cli("show", folders[0]).stdout


def megatron_job(job, source):
    for name in ("megatron_gpt.py", "megatron_cpu.py"):
        shutil.copy(ROOT / "examples" / name, job("").folder)
    return job("import os, time, torch, megatron_gpt", source, "megatron_gpt.main()")


def test_a_killed_rank_leaves_every_capture_readable(job):
    job = megatron_job(
        job,
        """
        forward_step, calls = megatron_gpt.forward_step, iter(range(9, -1, -1))
        def dying(*arguments):
            if not next(calls, 1) and os.environ["RANK"] == "1":
                os.kill(os.getpid(), 9)
            return forward_step(*arguments)
        megatron_gpt.forward_step = dying
        """,
    )
    cli("run", "-o", job.out, *WINDOW, "--", *torchrun(2), job.script, *MEGATRON[1:], TP, status=1)
    assert [(rank["steps"], rank["complete"]) for rank in export(job.out)["ranks"]] == [(2, False)] * 2


def test_a_train_step_that_is_replaced_late_or_skips_its_update_counts_once(job):
    job = megatron_job(
        job,
        """
        # As MindSpeed does: its own function around one that it imported by name.
        from megatron_gpt import train_step
        count = iter(range(100))

        def replacement(options, chunks, data, optimizer):
            step = next(count)
            if step == 1:
                megatron_gpt.train_step = lambda *arguments: replacement(*arguments)
            time.sleep(0.2)
            skipping = type("Overflowed", (), dict(zero_grad=optimizer.zero_grad, step=lambda self: None))()
            return train_step(options, chunks, data, skipping if step == 3 else optimizer)

        megatron_gpt.train_step = replacement
        """,
    )
    window = ["--module-steps", 5, "--timed-steps", 2, "--stop"]
    done = cli(
        "run", "-o", job.out, *window, "--", *torchrun(1), job.script, *MEGATRON[1:], "--train-iters=50"
    )
    rank = job.rank()
    assert done.stdout.count("loss") == 6
    assert (rank["step_source"], rank["steps"], rank["modules"]["embedding"]["calls"]) == (
        "train_step",
        7,
        20,
    )
    assert [step["step"] for step in rank["step_records"] if step["skipped"]] == [3]
    assert rank["step_ms"]["min"] > 200


def test_a_loop_that_binds_train_step_first_has_its_steps_at_the_optimizer(job):
    job = megatron_job(
        job,
        """
        # As Megatron-Bridge does, so that a replacement in the module is never called.
        import inspect
        source = inspect.getsource(megatron_gpt.main).replace("train_step(", "bound(")
        exec(source.replace("main()", "main(bound=train_step)"), vars(megatron_gpt))
        """,
    )
    cli("run", "-o", job.out, *WINDOW, "--", *torchrun(1), job.script, *MEGATRON[1:])
    rank = job.rank()
    assert (rank["step_source"], rank["complete"], rank["steps"]) == ("optimizer", True, 5)
    assert (rank["micro_batches"], rank["modules"]["embedding"]["calls"]) == (4, 12)


def test_out_of_memory_while_the_optimizer_is_built_keeps_the_layout(job):
    job = megatron_job(
        job,
        """
        import signal
        # The launcher would end the slower rank as soon as the other has failed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        def failing(*arguments):
            torch.distributed.barrier()
            torch.empty(1 << 60, dtype=torch.uint8)
        megatron_gpt.get_megatron_optimizer = failing
        """,
    )
    cli("run", "-o", job.out, "--", *torchrun(2), job.script, *MEGATRON[1:], PP, status=1)
    ranks = export(job.out)["ranks"]
    assert [(rank["layout"]["pp"], rank["layout"]["dp"], rank["stage"]) for rank in ranks] == [
        (2, 1, 0),
        (2, 1, 1),
    ]
    assert all(rank["out_of_memory"] and rank["model"]["num_layers"] == 4 for rank in ranks)


def test_a_slow_rank_is_named_and_waiting_for_it_is_not_transfer_time(job):
    job = megatron_job(
        job,
        """
        from megatron.core.transformer.mlp import MLP
        forward = MLP.forward
        if os.environ["RANK"] == "1":
            MLP.forward = lambda *args, **kwargs: (time.sleep(0.1), forward(*args, **kwargs))[1]
        """,
    )
    flags = [TP, "--num-layers=2", "--global-batch-size=2"]
    cli("run", "-o", job.out, *WINDOW, "--", *torchrun(2), job.script, *MEGATRON[1:], *flags)
    document = export(job.out)
    assert [peer["rank"] for peer in document["slow"]] == [1]
    assert "rank 1 is" in cli("show", job.out).stdout
    waits = [c for c in document["ranks"][0]["collectives"] if (c["pass"], c["part"]) == ("forward", "mlp")]
    assert len(waits) == 2
    assert all(c["transfer_ms"]["min"] < 50 < c["time_ms"]["median"] for c in waits)


WRAPPERS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp": """
        from torch.distributed.fsdp import fully_shard
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh)
    """,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_torchs_own_data_parallelism(job, wrapper):
    start = "torch.distributed.init_process_group('gloo'); torch.manual_seed(torch.distributed.get_rank())"
    quiet = "print = print if torch.distributed.get_rank() == 0 else lambda *_, **__: None"
    job = job(MODEL, start, quiet, WRAPPERS[wrapper], LOOP, "torch.distributed.destroy_process_group()")
    done = cli("run", "-o", job.out, "--ranks", 1, "--", *torchrun(2), job.script)
    assert done.stdout and done.stdout == execute(*torchrun(2), job.script).stdout
    rank = job.rank()
    assert (rank["rank"], rank["steps"], rank["layout"]["dp"], rank["layout"]["mbs"]) == (1, 10, 2, 3)
    assert {path: m["backward_ms"]["n"] for path, m in rank["modules"].items()} == dict.fromkeys(
        ["embed", "layers.0", "layers.1", "head"], 4
    )
    whole = (2 * 16 * 64 + 64 + 16) * 4
    assert rank["modules"]["layers.0"]["parameter_bytes"] == (whole // 2 if wrapper == "fsdp" else whole)
