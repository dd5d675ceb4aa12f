"""export, show and next, on captures of the example."""

import csv
import io
import json
import shutil
import subprocess

import pytest

from conftest import COMMAND, ROOT, cli, export, forked
from scripts import LOOP, MODEL

MIB = 1 << 20


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The output folder of the example at a micro-batch size, made once."""
    folders = tmp_path_factory.mktemp("runs")

    def run(mbs, *flags):
        folder = folders / f"{mbs}{''.join(flags)}"
        if not folder.exists():
            window = ["--module-steps", 3, "--timed-steps", 2, "--stop"]
            cli(
                "run",
                "-o",
                folder,
                *window,
                "--",
                forked("python"),
                ROOT / "examples/gpt.py",
                "--mbs",
                mbs,
                *flags,
            )
        return folder

    return run


def proposal(*arguments):
    return json.loads(cli("next", *arguments, "--json").stdout)


def predicted_over_measured(folders, mbs, recompute, measured):
    candidates = proposal(*folders, "--micro-batch-size", mbs)["candidates"]
    (candidate,) = (c for c in candidates if (c["mbs"], c["recompute"]) == (mbs, recompute))
    assert candidate["basis"] != "measured"
    return candidate["memory_mib"] * MIB / export(measured)["ranks"][0]["peak_bytes"]


@pytest.mark.parametrize(("known", "unseen"), [((1, 2), 8), ((1, 8), 2), ((2, 8), 1), ((2,), 8)])
def test_peak_memory_at_another_size_is_within_5_percent(run, known, unseen):
    assert predicted_over_measured(map(run, known), unseen, 0, run(unseen)) == pytest.approx(1, abs=0.05)


def test_peak_memory_across_recompute_is_within_5_percent(run):
    kept, recomputed = [run(1), run(2)], run(8, "--recompute")
    assert predicted_over_measured(kept, 8, 1, recomputed) == pytest.approx(1, abs=0.05)
    assert predicted_over_measured([recomputed], 8, 0, run(8)) == pytest.approx(1, abs=0.05)


def test_the_proposal_keeps_under_the_limit_and_the_batch(run):
    document = proposal(run(8), "--memory-limit", "30MiB", "--global-batch-size", 12)
    assert document["next"]["memory_mib"] < 30 and document["next"]["global_batch_size"] == 12
    assert all(12 % c["mbs"] == 0 and (c["memory_mib"] < 30 or not c["fits"]) for c in document["candidates"])
    nothing = proposal(run(8), "--memory-limit", 1)
    assert (nothing["next"], nothing["best"]) == (None, None)
    assert "closest is mbs 1" in nothing["summary"]


def test_runs_in_one_folder_stay_apart(run, tmp_path):
    for capture in [*run(1).glob("*.pacap"), *run(2).glob("*.pacap")]:
        shutil.copy(capture, tmp_path)
    done = cli("export", tmp_path)
    assert "local.2, the newest of 2" in done.stderr
    both = [json.loads(done.stdout), export(tmp_path, "--run", "local")]
    assert sorted(rank["layout"]["mbs"] for document in both for rank in document["ranks"]) == [1, 2]
    assert proposal(tmp_path)["runs"] == ["local", "local.2"]
    assert "local, local.2" in cli("show", tmp_path, "--run", "x", status=1).stderr


def test_different_models_are_refused_by_their_difference(run):
    for command in ("next", "export"):
        assert "num_layers is" in cli(command, run(2), run(2, "--layers=2"), status=1).stderr


def test_what_is_not_a_capture_is_named(run, tmp_path):
    assert "no captures" in cli("export", tmp_path, status=1).stderr
    assert "No such file" in cli("export", tmp_path / "gone", status=1).stderr
    (tmp_path / "notes.txt").write_text("hello")
    assert "notes.txt" in cli("export", tmp_path, status=1).stderr
    assert "not a profile-agent capture" in cli("export", tmp_path / "notes.txt", status=1).stderr
    (tmp_path / "x.pacap").write_text("hello")
    assert "x.pacap is not a profile-agent capture" in cli("export", tmp_path, status=1).stderr

    (capture,) = run(2).glob("*.pacap")
    shutil.copy(capture, tmp_path)
    assert "left out" in cli("export", tmp_path).stderr
    content = capture.read_bytes()
    (tmp_path / "x.pacap").write_bytes(content[:8] + b"\x63" + content[9:])
    assert "format version 99, newer" in cli("export", tmp_path, status=1).stderr
    assert "capture's name" in cli("export", capture, "-o", capture, status=1).stderr
    assert capture.read_bytes() == content


def test_a_stored_capture_of_format_1_still_reads_the_same():
    folder = ROOT / "tests/fixtures/capture-v1"
    assert_holds(export(folder), json.loads((folder / "export.json").read_text()))


def assert_holds(new, old):
    if isinstance(old, dict):
        for key in old:
            assert_holds(new[key], old[key])
    elif isinstance(old, list):
        assert len(new) == len(old)
        for pair in zip(new, old):
            assert_holds(*pair)
    else:
        assert new == old


def test_csv_and_show_agree_with_json_and_keep_names_as_text(job):
    job = job(MODEL, "model.add_module('=cmd(), \"x\"\\x1b[2J', model._modules.pop('head'))",
              "Model.head = property(lambda self: list(self.children())[-1])", LOOP)  # fmt: skip
    job.preloaded()
    modules = job.rank()["modules"]
    cli("export", job.out, "--format", "csv", "-o", job.folder / "new/modules.csv")
    rows = list(csv.DictReader(io.StringIO((job.folder / "new/modules.csv").read_text())))
    assert [row["module"] for row in rows] == ["embed", "layers.0", "layers.1", '\'=cmd(), "x"\\u{1b}[2J']
    for row, module in zip(rows, modules.values()):
        assert float(row["forward_ms"]) == module["forward_ms"]["median"]
        assert int(row["activation_bytes"]) == module["activation_bytes"]
    shown = cli("show", job.out).stdout
    assert "\x1b" not in shown and "=cmd()" in shown
    assert f"{modules['layers.1']['activation_bytes'] / 1024:.1f} KiB" in shown


def test_a_closed_pipe_is_no_error(run):
    with subprocess.Popen(
        [COMMAND, "export", run(2)], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert b"pipe" not in process.stderr.read()
        assert process.wait() == 0
