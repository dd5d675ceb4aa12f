"""What `search` says of the pretraining scripts that come with MindSpeed-LLM, which people tuned by hand."""

import json
import subprocess

import pytest

from conftest import COMMAND
from installation import RESULTS, TRAINER

RECIPES = sorted((TRAINER / "examples/mcore").glob("*/pretrain*.sh"))
A3_NODE = 16
# The goal is two at most. docs/cost-model.md explains each.
SAID_NOT_TO_FIT = {"pretrain_llama2_13b_pack_ptd", "pretrain_llama2_13b_pack_ptd_o2"}


def ask(*words):
    done = subprocess.run([COMMAND, *map(str, words), "--json"], cwd=TRAINER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def plan_of(script, *options):
    device = "a3" if ask("script", "show", script)["devices_per_node"] == A3_NODE else "910b2"
    return ask("search", "--script", script, "--device", device, "--top", 1, "--detail", *options)


@pytest.fixture(scope="module")
def plans():
    by_name = {script.stem: plan_of(script) for script in RECIPES}
    assert by_name
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / "plans.json").write_text(json.dumps(by_name))
    return by_name


def test_no_further_recipe_is_said_not_to_fit(plans):
    too_large = {
        name: plan["original"]["needed_mib"] for name, plan in plans.items() if not plan["original"]["fits"]
    }
    assert set(too_large) <= SAID_NOT_TO_FIT, too_large


def test_at_most_three_recipes_are_said_to_be_beaten_by_over_half(plans):
    gains = {
        name: plan["original"]["time_ms"] / plan["results"][0]["time_ms"]
        for name, plan in plans.items()
        if plan["results"]
    }
    beaten = {name: gain for name, gain in gains.items() if gain > 1.5}
    assert len(gains) > len(plans) / 2 and len(beaten) <= 3, beaten


def test_a_climb_finds_the_best_layout_of_every_recipe(plans):
    missed = {}
    for script in RECIPES:
        climbed, best = plans[script.stem]["results"], plan_of(script, "--exhaustive")["results"]
        assert len(climbed) == len(best), script
        if best and climbed[0]["time_ms"] > best[0]["time_ms"]:
            missed[script.stem] = climbed[0]["time_ms"] / best[0]["time_ms"]
    assert not missed
