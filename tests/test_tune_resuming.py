"""A folder of trials is taken up again only for the same job, also one that the first release wrote."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from conftest import ROOT, cli

RELEASED = ROOT / "tests/fixtures/tune-v1"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def tune(folder, *flags, **options):
    cluster = ["--nodes", 1, "--devices-per-node", 1]
    return cli(
        "tune", "--script", "train.sh", "-o", "tuned", *cluster, *flags, cwd=folder, PATH=PATH, **options
    )


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new") / "project"
    shutil.copytree(RELEASED, folder, ignore=shutil.ignore_patterns("tuned"))
    tune(folder, "--budget", 1)
    return folder


@pytest.fixture(params=["released", "new"])
def project(request, tmp_path):
    source = RELEASED if request.param == "released" else request.getfixturevalue("new_folder")
    return shutil.copytree(source, tmp_path / "moved")


def edit(folder, old, new):
    text = (RELEASED / "train.sh").read_text()
    assert old in text
    (folder / "train.sh").write_text(text.replace(old, new))


def test_a_change_that_bears_on_cost_is_named(project):
    for old, new, named in [
        ("--swiglu", "--swiglu --use-flash-attn", "--use-flash-attn is new"),
        ("--house-kernel v1", "", "--house-kernel is gone"),
        ("--swiglu", "--swiglu --use-fused-rmsnorm", "--use-fused-rmsnorm is new"),
        ("--hidden-size 64", "--hidden-size 128", "was 64 and is now 128"),
        ("--house-kernel v1", "--house-kernel v2", "--house-kernel has changed"),
        ("TASK_QUEUE_ENABLE=1", "TASK_QUEUE_ENABLE=2", "TASK_QUEUE_ENABLE was 1 and is now 2"),
        ("export MASTER_PORT", "export HOUSE_FUSION=on\nexport MASTER_PORT", "HOUSE_FUSION is new"),
        ('"stage": 1', '"stage": 2', "written-settings has changed"),
        ("\npython", "\ntaskset -c 0 python", "launcher-prefix is new"),
        ("\npython", "\nconda activate other\npython", "environment-set-up is new"),
    ]:
        edit(project, old, new)
        assert named in tune(project, "--dry-run", status=1).stderr, new


def test_other_changes_are_not(project):
    for old, new in [
        ("MBS=1", "MBS=2"),
        ("--lr 0.01", "--lr 0.02 --train-iters 5000 --seed 7"),
        ("--save ckpt", "--save elsewhere --load elsewhere"),
        ("MASTER_PORT=29511", "MASTER_PORT=29512"),
        ("tee train.log", "tee other.log # A comment."),
    ]:
        edit(project, old, new)
        tune(project, "--dry-run")


def test_the_environment_and_files_of_settings_count_too(new_folder, tmp_path):
    project = shutil.copytree(new_folder, tmp_path / "moved")
    assert "HCCL_BUFFSIZE is new" in tune(project, status=1, HCCL_BUFFSIZE=400).stderr
    assert "HOUSE_FUSION is new" in tune(project, "--set", "HOUSE_FUSION=on", status=1).stderr
    (project / "house.yaml").write_text("fused: false\n")
    assert "--ignore-change=house.yaml" in tune(project, status=1).stderr
    again = tune(project, "--ignore-change", "house.yaml", "--budget", 1, SLURM_JOB_ID=7)
    assert "going on from the 1 trials" in again.stderr
    (kept,) = project.glob("tuned/trials/*/conditions.json")
    assert "v1" not in kept.read_text()


def test_a_folder_of_the_first_release_goes_on(tmp_path):
    project = shutil.copytree(RELEASED, tmp_path / "moved")
    earlier = json.loads((project / "tuned/tune.json").read_text())["trials"]
    result = json.loads(tune(project, "--budget", len(earlier) + 2, "--json").stdout)
    assert result["trials"][: len(earlier)] == earlier
    assert [trial["outcome"]["kind"] for trial in result["trials"][len(earlier) :]] == ["measured"] * 2
    assert result["confirmed"] and result["script"] == "tuned/best.sh"
