"""Whether the trainer still holds what the planner's memory formulas are tested against."""

import json
from pathlib import Path

import pytest

from installation import rehearse, write_script

FIXTURES = Path(__file__).parents[2] / "crates/cli/tests/planning/fixtures"
FIXTURE = json.loads((FIXTURES / "rehearsed_memory.json").read_text())
HCCL = json.loads((FIXTURES / "rehearsed_hccl.json").read_text())


@pytest.mark.parametrize("case", FIXTURE["cases"], ids=lambda case: case["name"])
def test_a_rehearsal_gives_the_recorded_memory(case, tmp_path):
    flags = f"{FIXTURE['flags']} {case['flags']}".split()
    script = write_script(tmp_path / "train.sh", case["program"], flags, variables=FIXTURE["variables"])
    verdict = rehearse(script, "--quick", *case.get("options", "").split())
    assert verdict["starts"], verdict["error"]
    for stage, recorded in zip(verdict["stages"], case["stages"], strict=True):
        assert {key: stage[key] for key in recorded} == pytest.approx(recorded, rel=0.01)


@pytest.mark.parametrize("case", HCCL["cases"], ids=lambda case: case["name"])
def test_a_rehearsal_gives_the_recorded_buffers_of_hccl(case, tmp_path):
    flags = f"{HCCL['flags']} {case['flags']}".split()
    verdict = rehearse(
        write_script(tmp_path / "train.sh", "pretrain_gpt.py", flags, case["devices"], 4), "--quick"
    )
    assert verdict["starts"], verdict["error"]
    assert max(stage["need"]["hccl_mib"] for stage in verdict["stages"]) == case["hccl_mib"]
