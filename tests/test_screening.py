"""`search --rehearse` and `tune` on the real torch_npu, with a trainer whose needs the test decides."""

import json

import pytest

from ascend import rehearsal_variables, solo_variables
from conftest import cli

# It refuses a micro-batch of 8, and otherwise needs 9,000 MiB for each sequence.
TRAINER = """
import sys, torch, torch_npu
size = int(sys.argv[sys.argv.index("--micro-batch-size") + 1])
assert size != 8, "this trainer has no kernel for 8"
torch.npu.set_device(0)
held = torch.empty(size * 9000 << 20, dtype=torch.uint8, device="npu")
model = torch.nn.Linear(4, 4).npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
while True:
    hidden = torch.ones(1024, 1024, dtype=torch.bfloat16, device="npu")
    hidden @ hidden
    model(torch.ones(size, 4, device="npu")).sum().backward()
    optimizer.step()
"""
SCRIPT = """torchrun --nnodes 2 --nproc_per_node 8 train.py --num-layers 2 --hidden-size 512 \\
    --num-attention-heads 4 \\
    --seq-length 128 --vocab-size 1024 --bf16 --micro-batch-size 1 --global-batch-size 128
"""
# Only the micro-batch is left open, and by the formulas the largest is the fastest.
BOUNDS = "--tp 1 --pp 1 --cp 1 --dist-opt 0 --recompute 0 --selective-recompute 0 --micro-batch-size 1,2,8"


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(TRAINER)
    (folder / "train.sh").write_text(SCRIPT)
    variables = {
        **rehearsal_variables(),
        "PROFILE_AGENT_CACHE": tmp_path_factory.mktemp("cache"),
        "PYTEST_CURRENT_TEST": "",
    }

    def ask(command, *options, **changed):
        words = [command, "--script", "train.sh", "--device", "910b2", *BOUNDS.split(), *options]
        done = cli(*words, cwd=folder, **{**variables, **changed})
        return json.loads(done.stdout) if "--json" in options else done

    ask.folder = folder
    return ask


@pytest.fixture(scope="module")
def searched(ask):
    return ask("search", "--rehearse", 1, "--json")


def outcomes(document):
    return [(run["mbs"], run["outcome"], run["cached"]) for run in document["rehearsals"]]


def test_a_layout_that_does_not_start_is_dropped_and_the_search_goes_round_again(ask, searched):
    assert ask("search", "--json")["results"][0]["mbs"] == 8
    assert outcomes(searched) == [(1, "fits", False), (8, "does_not_start", False), (2, "fits", False)]
    assert "this trainer has no kernel for 8" in searched["rehearsals"][1]["cause"]
    best, _ = searched["results"]
    assert (best["mbs"], best["rehearsed"]) == (2, True) and 18_000 < best["needed_mib"] < 19_500
    assert best["rests_on"] == {"starts": "rehearsal", "memory": "rehearsal", "time": "formulas"}


def test_a_tune_with_no_runs_returns_a_rehearsed_script_from_the_cache(ask, searched):
    tuned = ask("tune", "-o", "tuned", "--budget", 0, "--json")
    assert outcomes(tuned) == [(mbs, outcome, True) for mbs, outcome, _ in outcomes(searched)]
    assert (tuned["best"]["rehearsed"], tuned["confirmed"], tuned["trials"]) == (True, False, [])
    assert tuned["gain"]["basis"] == "predicted"
    assert "--micro-batch-size 2" in (ask.folder / "tuned/best.sh").read_text()
    printed = ask("tune", "-o", "tuned", "--budget", 0).stdout
    assert "memory: rehearsal; step time: formulas" in printed
    # What stands beside the limit is all that must fit within it, and not the allocator's peak alone.
    assert f"{tuned['best']['needed_mib'] / 1024:.2f} GiB of 60.96 GiB" in printed
    assert "memory: rehearsal; step time: formulas" in (ask.folder / "tuned/report.html").read_text()
    assert not ask("tune", "-o", "plain", "--budget", 0, "--no-rehearse", "--json")["best"]["rehearsed"]


def test_without_torch_npu_one_line_says_why_and_the_candidates_stay(ask):
    done = ask("search", "--rehearse", 2, PYTHONPATH="")
    assert done.stderr.count("going on without rehearsals") == 1 and "has no torch_npu" in done.stderr
    assert done.stdout == ask("search").stdout


def test_next_asks_for_the_rehearsed_operators_that_the_database_lacks_and_that_matter(ask, searched):
    folder = ask.folder
    verdicts = next(folder.parent.glob("cache*/verdicts"))
    rehearsal = next(verdicts.glob("*/*.pacap")).parent
    table = (
        "Type,Accelerator Core,Input Shapes,Input Data Types,Output Shapes,Output Data Types,Duration(us)\n"
    )
    product = 'MatMulV2,AI_CORE,"{0},{0};{0},{0}",DT_BF16;DT_BF16,"{0},{0}",DT_BF16,{1}\n'

    def missing_after(row):
        (folder / "kernel_details.csv").write_text(table + row)
        cli("ops", "import", "kernel_details.csv", "--db", "ops.db", cwd=folder)
        proposal = json.loads(
            cli("next", rehearsal, "--script", "train.sh", "--db", "ops.db", "--json", cwd=folder).stdout
        )
        return [
            (operator["name"], operator["shapes"].split()[0]) for operator in proposal["missing_operators"]
        ]

    square = "bfloat16[1024,1024]"
    assert missing_after(product.format(2048, 100)) == [("aclnnMatmul", square), ("aclnnInplaceOne", square)]
    assert missing_after(product.format(1024, 15)) == [("aclnnInplaceOne", square)]
    listed = json.loads(cli("ops", "predict", rehearsal, "--db", "ops.db", "--json", cwd=folder).stdout)[
        "results"
    ]
    assert [row["duration_us"] for row in listed if row["source"] == "measured"] == [15]


def test_an_edited_trainer_is_rehearsed_anew_and_a_layout_that_is_too_large_is_dropped(ask, searched):
    (ask.folder / "train.py").write_text(TRAINER.replace("9000", "40000"))
    document = ask("search", "--rehearse", 1, "--json")
    assert outcomes(document)[0] == (1, "fits", False)
    assert [(result["mbs"], result["rehearsed"]) for result in document["results"]] == [(1, True)]


# CANN's profiler needs a device, so this one reports the trainer's product in its place, in a solo run alone.
PROFILER = """
import os

class Profiler:
    def __init__(self, on_trace_ready, **unused):
        self.folder = on_trace_ready

    def start(self):
        pass

    def stop(self):
        if os.environ.get("PROFILE_AGENT_EVIDENCE") == "solo":
            with open(f"{self.folder}/kernel_details.csv", "w") as table:
                print("Type,Input Shapes,Input Data Types,Output Shapes,Duration(us)", file=table)
                print('MatMulV2,"1024,1024;1024,1024",DT_BF16;DT_BF16,"1024,1024",15', file=table)

torch_npu.profiler.profile, torch_npu.profiler.tensorboard_trace_handler = Profiler, str
"""


def job_on_one_npu(folder, trainer):
    """Writes the job, and returns the variables under which the null driver stands for an installed CANN."""
    (folder / "train.py").write_text(trainer)
    (folder / "train.sh").write_text(SCRIPT)
    return {**solo_variables(folder / "cann"), "PROFILE_AGENT_CACHE": folder / "cache"}


def test_tune_measures_the_operators_that_a_rehearsal_lists_and_the_database_lacks(tmp_path):
    variables = job_on_one_npu(tmp_path, TRAINER.replace("while True:", f"{PROFILER}\nwhile True:"))
    words = f"--script train.sh -o tuned --device 910b2 {BOUNDS.replace('1,2,8', '1')} --profile-devices 1"
    done = cli("tune", *words.split(), "--budget=1", "--record-operators=ops.db", cwd=tmp_path, **variables)
    assert "the database lacks 2 operators that matter" in done.stderr
    stored = json.loads(cli("ops", "list", "--db", "ops.db", "--json", cwd=tmp_path).stdout)["results"]
    assert [row["duration_us"] for row in stored] == [15]


# The device that a solo run meets has this many bytes, and refuses to give more.
DEVICE = """
import os
if os.environ.get("PROFILE_AGENT_EVIDENCE") == "solo":
    os.environ.update(PROFILE_AGENT_NULL_CAPACITY="{}", PROFILE_AGENT_NULL_OVERCOMMIT="0")
"""


@pytest.mark.parametrize(
    ("device_mib", "stated", "limit_mib", "fitting"),
    [
        (30_000, [], 30_000, [1]),
        (90_000, [], 90_000, [1, 4]),
        (90_000, ["--memory-limit", 30_000], 30_000, [1]),
    ],
)
def test_solo_runs_tell_the_limit_unless_it_is_stated(tmp_path, device_mib, stated, limit_mib, fitting):
    variables = job_on_one_npu(tmp_path, DEVICE.format(device_mib << 20) + TRAINER.replace("9000", "16000"))
    words = f"--script train.sh -o tuned {BOUNDS.replace('1,2,8', '1,4')} --profile-devices 1 --method solo"
    tuned = json.loads(cli("tune", *words.split(), *stated, "--json", cwd=tmp_path, **variables).stdout)
    assert tuned["memory_limit_mib"] == limit_mib
    solo_runs = [run for run in tuned["rehearsals"] if run["kind"] == "solo"]
    assert sorted(run["mbs"] for run in solo_runs if run["outcome"] == "fits") == fitting
