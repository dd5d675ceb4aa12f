"""Each way to install, into a clean place outside the checkout.

They share the release build. `scripts/test-release` has each compile for itself.
"""

import json
import os
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from conftest import COMMAND, RELEASE, ROOT, execute

FROM_SOURCE = "TEST_FROM_SOURCE" in os.environ
BUILD = {"CARGO_TARGET_DIR": RELEASE.parent / "install"} if FROM_SOURCE else {"PROFILE_AGENT_BUILD": RELEASE}
PIP = [sys.executable, "-m", "pip", "--quiet"]


def profiles_the_example(prefix, tmp_path):
    command, example = prefix / "bin/profile-agent", shutil.copy(ROOT / "examples/gpt.py", tmp_path)
    execute(command, "run", "-o", "out", "--stop", "--", sys.executable, example, cwd=tmp_path)
    (rank,) = json.loads(execute(command, "export", tmp_path / "out").stdout)["ranks"]
    assert rank["complete"] and rank["modules"]
    paths = json.loads(execute(command, "paths", "--json").stdout)
    assert paths == {"library": str(prefix / "lib/libprofile_agent.so"), "include": str(prefix / "include")}
    # This fails unless the file is there and is the null driver.
    execute(RELEASE / "lay-out-null-cann", prefix / "lib/libprofile_agent_null.so", tmp_path / "cann")


def clean_python(tmp_path, requirement):
    prefix = tmp_path / "环境 1"
    execute(sys.executable, "-m", "venv", "--without-pip", prefix)
    execute(*PIP, "--python", prefix / "bin/python", "install", requirement, **BUILD)
    return prefix


def test_the_wheel(tmp_path):
    if "TEST_WHEEL" not in os.environ:
        execute(*PIP, "wheel", "--wheel-dir", tmp_path, ROOT, **BUILD)
    (wheel,) = tmp_path.glob("*.whl") if "TEST_WHEEL" not in os.environ else [Path(os.environ["TEST_WHEEL"])]
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (
            archive.read(name).decode() for name in archive.namelist() if name.endswith("METADATA")
        )
        assert "-py3-none-" in wheel.name and "profile_agent/py.typed" in archive.namelist()
    assert "Requires-Python: >=3.8" in metadata and "Requires-Dist" not in metadata
    prefix = clean_python(tmp_path, wheel)
    profiles_the_example(prefix, tmp_path)

    attaching = """
import site, sys
site.addsitedir(sys.argv[1])
import profile_agent, torch
model = torch.nn.Linear(2, 2)
profile_agent.attach(model, output="attached", module_steps=1, timed_steps=0)
with profile_agent.step():
    model(torch.ones(1, 2)).sum().backward()
"""
    execute(prefix / "bin/python", "-c", attaching, sysconfig.get_path("purelib"), cwd=tmp_path, PATH="")
    assert list(tmp_path.glob("attached/*.pacap"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_pip_from_git(tmp_path):
    profiles_the_example(clean_python(tmp_path, f"git+{ROOT.as_uri()}"), tmp_path)


def test_the_install_script_and_its_completions(tmp_path):
    prefix = tmp_path / "安装 1"
    execute(ROOT / "scripts/install", prefix, *([] if FROM_SOURCE else [RELEASE]))
    profiles_the_example(prefix, tmp_path)
    completing = """source "$1"; COMP_WORDS=(profile-agent tune --bud) COMP_CWORD=2
        $(complete -p profile-agent | grep -o '_profile[^ ]*') profile-agent --bud tune
        echo "${COMPREPLY[@]}" """
    done = execute(
        "bash", "-c", completing, "bash", prefix / "share/bash-completion/completions/profile-agent"
    )
    assert done.stdout == "--budget\n"


def test_the_command_alone_plans_and_says_where_the_library_is(tmp_path):
    if FROM_SOURCE:
        execute("cargo", "install", "--locked", "--path", ROOT / "crates/cli", "--root", tmp_path, **BUILD)
    else:
        (tmp_path / "bin").mkdir()
        shutil.copy(COMMAND, tmp_path / "bin")
    command = tmp_path / "bin/profile-agent"
    assert "Best: " in execute(command, "search", "--script", ROOT / "examples/train.sh").stdout
    assert "scripts/install" in execute(command, "run", "-o", tmp_path, "--", "true", status=1).stderr
