"""The manual against the product. `sh` blocks are run; those that need a cluster are marked `text`."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from conftest import RELEASE, ROOT, cli, execute, forked
from launching import free_port

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FIXTURES = ROOT / "crates/cli/tests"
# As deep as the manual's layer lists, and small enough for a CPU.
SIZES = {
    "layers 4": "layers 32",
    "size 128": "size 16",
    "length 128": "length 8",
    "GBS=16": "GBS=4",
    "MBS=1": "MBS=4",
}
RUN = dict(num_layers=32, hidden_size=4096, ffn_hidden_size=11008, num_attention_heads=32, vocab_size=32000)
RUN.update(seq_length=4096, swiglu=1, untied_embeddings=1, flash_attention=1, devices=8, devices_per_node=8)
RUN.update(global_batch_size=64, tp=2, sp=1, pp=2, dp=2, micro_batch_size=1, dist_opt=1, recompute=0)
TABLE = f"{','.join(RUN)},step_ms\n{','.join(map(str, RUN.values()))},9000\n"


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """Runs commands in a folder that has the files which the manual speaks of."""
    folder = tmp_path_factory.mktemp("manual")
    script = (ROOT / "examples/train.sh").read_text().replace('$(dirname "$0")', str(ROOT / "examples"))
    for old, new in SIZES.items():
        script = script.replace(old, new)
    (folder / "train.sh").write_text(script)
    for name in ("layouts.csv", "known.csv"):
        (folder / name).write_text(TABLE)
    shutil.copytree(FIXTURES / "planning/fixtures/profiles/dense-7b", folder / "profiled_data/llama2-7b")
    (folder / "prof").mkdir()
    for name in ("prof/kernel_details.csv", "wanted.csv"):
        shutil.copy(FIXTURES / "operators/fixtures/kernel_details.csv", folder / name)
    variables = {
        "PATH": f"{RELEASE}:{forked('python').parent}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "MASTER_PORT": free_port(),
    }
    done = set()

    def run(command):
        if command not in done:
            execute("bash", "-c", command, cwd=folder, **variables)
        done.add(command)

    run("profile-agent run -o out --stop -- bash train.sh")
    run("profile-agent bandwidth -o links")
    run("cp -r out before && cp -r out after")
    return run


def commands(page, kinds):
    blocks = re.findall(rf"^```(?:{kinds})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = (re.sub(r"\s*#.*|^\$ ", "", line) for block in blocks for line in block.splitlines())
    return [line for line in lines if line]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page, "sh")], ids=lambda page: page.name)
def test_the_commands_run(page, shell):
    for command in commands(page, "sh"):
        shell(command)


def test_predictions_are_shown_as_they_are_printed():
    """Output that needs no run is the same on every machine. A line `...` stands for lines left out."""
    planning = r"(?:devices|script show|simulate|search|next)\b[^\n]*"
    examples = rf"^```console\n\$ profile-agent ({planning})\n(.*?)^```"
    checked = 0
    for page in PAGES:
        for command, shown in re.findall(examples, page.read_text(), re.MULTILINE | re.DOTALL):
            if command == "devices" or ("examples/train_70b.sh" in command and "--rehearse" not in command):
                done = cli(*command.split(), cwd=ROOT, COLUMNS=1000)
                printed = {"...", *done.stdout.splitlines(), *done.stderr.splitlines()}
                stale = [line for line in shown.splitlines() if line and line not in printed]
                assert stale == [], f"{page.name}: {command}"
                checked += 1
    assert checked > 5


def test_the_other_commands_have_their_options():
    lines = [line for page in PAGES for line in commands(page, "text|console")]
    lines += [code for page in PAGES for code in re.findall(r"`(profile-agent [^`]*)`", page.read_text())]
    found = [
        re.search(r"\bprofile-agent ((?:(?:ops|script) )?[a-z]+)(.*?)( -- |'|$)", line) for line in lines
    ]
    assert sum(map(bool, found)) > 15
    for command, options, _ in (match.groups() for match in found if match):
        described = cli(*command.split(), "--help").stdout
        # What follows an equals sign is a value, such as a flag of the trainer's.
        named = re.findall(r"(?<!\S)--[\w-]+", options)
        assert [option for option in named if option not in described] == []


def test_every_command_is_listed_and_has_an_example():
    listed = re.search(r"Commands:\n(.*?)\n\n", cli("--help").stdout, re.DOTALL).group(1)
    for command in set(re.findall(r"^  (\w+)", listed, re.MULTILINE)) - {"help"}:
        assert f"`{command}" in (ROOT / "docs/commands.md").read_text()
        assert "Example" in cli(command, "--help").stdout


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {target}#{anchor}"
