"""Whether the sum of a rehearsal's operators predicts a real step better than the formulas do.

The database is one step's kernels, from `ascend-kernel-details.csv` beside the table of jobs. The planner
takes its step times from formulas for as long as they win here.
"""

import json
import os
import statistics
from pathlib import Path

import pytest
from check_measured import JOBS, follows_its_samples, verdict_of

from conftest import cli, export
from installation import RESULTS

KERNELS = Path(os.environ["TEST_MINDSPEED_JOBS"]).with_name("ascend-kernel-details.csv")
# One link of an Atlas A2's mesh, in bytes a microsecond, and the share of it that a collective reaches.
LINK_RATE = 0.77 * 28e3


def collectives_us(rank):
    total = 0
    for call in rank["operators"]:
        if call["group_size"] and call["group_size"] > 1:
            (buffer,) = call["tensors"]
            size = buffer["shape"][0] * (2 if "16" in buffer["dtype"] else 4)
            passes = 2 if call["name"] == "HcclAllReduce" else 1
            is_transfer = "Send" in call["name"] or "Recv" in call["name"]
            total += call["calls"] * passes * size / (1 if is_transfer else call["group_size"]) / LINK_RATE
    return total


def step_ms(folder, database):
    """The fullest stage's operators and collectives, for all micro-batches and the pipeline's bubble."""
    listed = json.loads(cli("ops", "predict", folder, "--db", database, "--json").stdout)["results"]
    steps = []
    for rank in export(folder)["ranks"]:
        own = [row["calls"] * (row["duration_us"] or 0) for row in listed if row["stage"] == rank["stage"]]
        layout = rank["layout"]
        whole = rank["global_batch_size"] // (layout["dp"] * layout["mbs"])
        rounds = whole + (layout["pp"] - 1) / layout["vpp"]
        steps.append((sum(own) + collectives_us(rank)) / rank["micro_batches"] * rounds / 1e3)
    return max(steps)


@pytest.mark.skipif(not KERNELS.exists(), reason="no kernels lie beside the table of jobs")
def test_the_formulas_predict_real_steps_better_than_the_sum_of_the_operators(tmp_path):
    cli("ops", "import", KERNELS, "--db", tmp_path / "ops.db")
    errors = {}
    for name, job in JOBS.items():
        if job["step_ms"] and not follows_its_samples(job) and verdict_of(name)["starts"]:
            folder = max((RESULTS / "measured").glob(f"{name}+local"), default=RESULTS / "measured" / name)
            errors[name] = {
                "operators": step_ms(folder, tmp_path / "ops.db") / job["step_ms"] - 1,
                "formulas": verdict_of(name)["time_ms"] / job["step_ms"] - 1,
            }
    medians = {
        way: statistics.median(abs(row[way]) for row in errors.values()) for way in ("operators", "formulas")
    }
    (RESULTS / "operator-times.json").write_text(json.dumps({"medians": medians, "jobs": errors}, indent=1))
    assert medians["formulas"] < medians["operators"], medians
