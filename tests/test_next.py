"""The proposal for a real Megatron job ranges over whole layouts."""

import json

from conftest import cli
from launching import MEGATRON, WINDOW, torchrun


def test_the_library_and_the_command_propose_another_layout_alike(tmp_path):
    cli("run", "-o", tmp_path, *WINDOW, "--", *torchrun(2), *MEGATRON, "--tensor-model-parallel-size=2")
    written = json.loads((tmp_path / "next.json").read_text())
    offline = json.loads(cli("next", tmp_path, "--json").stdout)
    for document in (written, offline):
        (measured,) = (c for c in document["candidates"] if c["basis"] == "measured")
        assert measured["flags"] == "--tp 2 --pp 1"
        assert {(c["tp"], c["pp"]) for c in document["candidates"]} >= {(1, 1), (1, 2), (2, 1)}
        assert document["next"]["flags"] in document["summary"]
        assert document["next"]["basis"] != "measured"
    assert written.keys() == offline.keys()
    pinned = json.loads(cli("next", tmp_path, "--nodes=2", "--pp=4", "--json").stdout)["next"]
    assert (pinned["pp"], pinned["dp"]) == (4, 1)
