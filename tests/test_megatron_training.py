"""Megatron's own parser, argument checks and `pretrain` loop, which every real job goes through."""

import re

import pytest

from conftest import LIBRARY, OTHER_PYTHON, ROOT, agent_lines, cli, environment, execute, export
from forks import fork_servers
from launching import WINDOW, free_port

PRETRAIN = ROOT / "tests/programs/megatron_pretrain.py"
FLAGS = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 8 --train-iters 6 --lr 0.01 --log-interval 1
    --eval-interval 2 --eval-iters 1 --attention-dropout 0 --hidden-dropout 0
    --tokenizer-type NullTokenizer --vocab-size 255 --mock-data --num-workers 0
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization
    --no-persist-layer-norm --no-masked-softmax-fusion --no-gradient-accumulation-fusion
    --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion
""".split()  # noqa: SIM905
TP, PP = "--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"
LAYERS = [f"decoder.layers.{number}" for number in range(4)]


@pytest.fixture(scope="module")
def pretrain():
    """Gives the command that trains on two ranks, with further flags."""
    if not list(OTHER_PYTHON.parent.parent.glob(".megatron-*")):
        pytest.skip("run scripts/setup-megatron")
    with fork_servers(OTHER_PYTHON, LIBRARY, environment(), {"megatron": ["megatron_pretrain"]}) as folder:

        def command(*flags, program=PRETRAIN):
            launcher = [folder / "bin/torchrun", "--nproc-per-node", 2, "--master-port", free_port()]
            return ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1", *launcher, program, *FLAGS, *flags]

        yield command


def losses(done):
    # The ranks' lines come in any order.
    return sorted(re.findall(r"loss (0x\S+);", done.stdout))


@pytest.mark.parametrize(
    ("flags", "layout", "first_ranks_layers"),
    [
        ([TP], {"tp": 2, "dp": 1}, LAYERS),
        (["--use-distributed-optimizer"], {"tp": 1, "dp": 2, "dist_opt": 1}, LAYERS),
        ([PP, "--num-layers-per-virtual-pipeline-stage=1"], {"pp": 2, "vpp": 2, "dp": 1}, LAYERS[::2]),
    ],
    ids=["tp", "dp", "vpp"],
)
def test_it_trains_to_the_same_bits_and_is_understood(pretrain, tmp_path, flags, layout, first_ranks_layers):
    done = cli("run", "-o", "out", *WINDOW, "--", *pretrain(*flags), cwd=tmp_path)
    assert losses(done) and losses(done) == losses(execute(*pretrain(*flags), cwd=tmp_path))
    assert ["next.json" in line for line in agent_lines(done)] == [True]
    first, last = export(tmp_path / "out")["ranks"]
    assert [path for path in first["modules"] if path in LAYERS] == first_ranks_layers
    for rank in (first, last):
        assert {key: rank["layout"][key] for key in layout} == layout
        assert (rank["complete"], rank["steps"], rank["step_source"]) == (True, 5, "train_step")
        assert (rank["layout"]["mbs"], rank["global_batch_size"]) == (2, 8)
        sizes = [rank["model"][size] for size in ("num_layers", "hidden_size", "seq_length")]
        assert sizes == [4, 32, 16] and rank["versions"]["megatron.core"].startswith("0.19")
        assert all(0 < step["optimizer_ms"] < step["time_ms"] for step in rank["step_records"])
        # Evaluation, after every second step, adds no call.
        calls = {module["calls"] for module in rank["modules"].values()}
        assert calls == {3 * 4 // layout["dp"]}


def test_stop_ends_every_rank_after_the_window(pretrain, tmp_path):
    command = pretrain(PP, "--train-iters=1000", "--eval-interval=100")
    done = cli("run", "-o", "out", *WINDOW, "--stop", "--", *command, cwd=tmp_path)
    assert len(losses(done)) == 5 * 4
    assert [rank["complete"] for rank in export(tmp_path / "out")["ranks"]] == [True, True]


def test_flags_that_megatron_refuses_fail_in_its_own_words(pretrain, tmp_path):
    done = cli("run", "-o", "out", "--", *pretrain("--tensor-model-parallel-size=4"), cwd=tmp_path, status=1)
    assert "is not divisible by total_model_size" in done.stderr
    assert not agent_lines(done) and not (tmp_path / "out").exists()


def test_out_of_memory_while_the_optimizer_is_built_keeps_the_job(pretrain, job):
    job = job(
        f"""
        import signal, sys, torch
        sys.path.append({str(PRETRAIN.parent)!r})
        import megatron_pretrain

        def failing(*arguments, **options):
            torch.distributed.barrier()
            torch.empty(1 << 60, dtype=torch.uint8)

        # The launcher would end the slower rank as soon as the other has failed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        megatron_pretrain.training.get_megatron_optimizer = failing
        megatron_pretrain.main()
        """
    )
    cli("run", "-o", job.out, "--", *pretrain(TP, program=job.script), cwd=job.folder, status=1)
    for rank in export(job.out)["ranks"]:
        assert "can't allocate memory" in rank["out_of_memory"]["message"]
        assert [rank["layout"][key] for key in ("tp", "dp", "mbs")] == [2, 1, 2]
        assert (rank["model"]["num_layers"], rank["global_batch_size"]) == (4, 8)
