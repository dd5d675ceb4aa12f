"""Rehearsals against the memory that real NPUs logged after the first step."""

import functools
import json
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import pytest

from installation import rehearse_and_keep, write_script

SLACK_MIB = 64
# Its unfused attention needs workspaces, which a rehearsal only allows for in its margin.
KNOWN_TO_BE_LOW = "deepseek4"
# It needs peft 0.7.1.
KNOWN_TO_BE_REFUSED = "lu_lora"


def newest_jobs():
    table = os.environ["TEST_MINDSPEED_JOBS"]
    rows = [json.loads(line) for line in Path(table).read_text().splitlines()] if table else []
    usable = [row for row in rows if row["date"] >= "2026" and row["ranks"] and "suspect" not in row]
    return {row["name"].split("@")[0]: row for row in sorted(usable, key=lambda row: row["date"])}


JOBS = newest_jobs()
pytestmark = pytest.mark.skipif(not JOBS, reason="no table of measured jobs was given")


def follows_its_samples(job):
    return bool({"--variable-seq-lengths", "--no-pad-to-seq-lengths"} & set(job["argv"]))


def rehearse_job(name, job, *more_arguments):
    options = ["--vocab-size", job["vocab_size"]] if "vocab_size" in job else []
    with tempfile.TemporaryDirectory() as folder:
        arguments, sizes = [*job["argv"], *more_arguments], (job["devices"], job["devices_per_node"])
        script = write_script(Path(folder, "train.sh"), job["entry"], arguments, *sizes, job["env"])
        return rehearse_and_keep(f"measured/{name}", script, "--device", job["device"], "--quick", *options)


@functools.lru_cache(maxsize=None)
def verdict_of(name):
    job = JOBS[name]
    verdict = rehearse_job(name, job)
    if verdict["starts"] is False and "--transformer-impl" not in job["argv"]:
        # When these jobs were measured, that was the default.
        warnings.warn(f"{name} is refused without --transformer-impl local: {verdict['error']}", stacklevel=1)
        return rehearse_job(f"{name}+local", job, "--transformer-impl", "local")
    return verdict


def logged_stages(name):
    """Each rehearsed stage that has a logged rank, with the highest peak that was logged on it."""
    stages, job = verdict_of(name)["stages"], JOBS[name]
    peaks = {}
    for rank in job["ranks"]:
        stage = rank["rank"] * len(stages) // job["devices"]
        peaks[stage] = max(peaks.get(stage, 0), rank["max_allocated_mib"])
    return [(stage, peaks[stage["stage"]]) for stage in stages if stage["stage"] in peaks]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_that_ran_on_npus(name):
    verdict = verdict_of(name)
    if verdict["starts"] is False and KNOWN_TO_BE_REFUSED in name:
        pytest.skip(f"the trainer refuses it: {verdict['error']}")
    assert verdict["starts"], verdict["error"]
    assert verdict["fits"] or follows_its_samples(JOBS[name])
    assert logged_stages(name)
    for stage, real in logged_stages(name):
        peak = stage["first_step"]["peak_mib"]
        assert real <= stage["needed_mib"] <= 1.25 * stage["peak_mib"] + 6144
        if follows_its_samples(JOBS[name]):
            assert peak >= real - SLACK_MIB
        elif KNOWN_TO_BE_LOW not in name:
            assert abs(peak - real) <= max(0.02 * real, SLACK_MIB)


def test_the_median_error():
    names = [name for name, job in JOBS.items() if not follows_its_samples(job)]
    stages = [pair for name in names for pair in logged_stages(name)]
    errors = [abs(stage["first_step"]["peak_mib"] / real - 1) for stage, real in stages]
    assert statistics.median(errors) < 0.005
