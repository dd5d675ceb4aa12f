"""Reports of real jobs in headless Chromium, `diff` of real runs, and the output on a real terminal."""

import fcntl
import json
import os
import pty
import shutil
import struct
import subprocess
import termios

import pytest
from playwright.sync_api import expect, sync_playwright

from conftest import COMMAND, ROOT, Job, cli, environment, export
from launching import MEGATRON, WINDOW, torchrun

MARKUP = "</script><img src=x onerror=alert(1)>"
# Sleeping modules take the same time however busy the machine is.
SLEEPER = f"""
    import sys, time, torch

    class Block(torch.nn.Linear):
        pause, copies = 0.05, 1

        def forward(self, x):
            time.sleep(self.pause)
            return super().forward(x.repeat(self.copies, 1)).tanh()[: len(x)]

    model = torch.nn.Sequential()
    model.add_module({MARKUP!r}, Block(64, 64))
    model.add_module("=cmd()", Block(64, 64))
    if "worse" in sys.argv:
        model[1].pause, model[1].copies = 0.25, 3
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        model(torch.ones(32, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("no Chromium on PATH or in CHROMIUM")
    offline = ["--disable-background-networking", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails on any error, dialog or request for anything else."""
    faults = []
    context = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)
    expect.set_options(timeout=60_000)

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        expect(page.locator("#findings li")).to_have_count(3)
        expect(page.locator("svg").first).to_be_visible()
        for nonsense in ("NaN", "undefined", "Infinity", "[object"):
            assert nonsense not in page.locator("main").inner_html()
        return page

    yield open_page
    context.close()
    assert not faults


@pytest.fixture(scope="module")
def sleeper(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("sleeper"), SLEEPER)
    for name in ("first", "again", "worse"):
        cli("run", "-o", name, "--", job.python, job.script, name, cwd=job.folder)
    return job.folder


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    out = tmp_path_factory.mktemp("pipeline")
    cli("run", "-o", out, *WINDOW, "--", *torchrun(2), *MEGATRON, "--pipeline-model-parallel-size", 2)
    return out


def report(captures, tmp_path):
    cli("export", captures, "--format", "html", "-o", tmp_path / "report.html")
    return tmp_path / "report.html"


def test_a_megatron_report_opens_folds_and_accounts_for_its_peak(visit, pipeline, tmp_path):
    page = visit(report(pipeline, tmp_path))
    layers = page.locator("#modules tbody tr", has_text="TransformerLayer")
    expect(layers).to_have_count(4)
    page.get_by_role("button", name="layers").click()
    expect(layers).to_have_count(0)
    page.get_by_placeholder("Find a module").fill("layers.3")
    expect(layers).to_have_count(1)
    expect(page.locator("#ranks tbody tr")).to_have_count(2)
    expect(page.locator("#collectives")).to_contain_text("recv")

    data = json.loads(page.locator("#data").text_content())
    assert page.locator("#modules .legend").inner_text().split() == ["forward", "backward"]
    parts = data["ranks"][0]["parts"]
    computing_ns = parts["forward"] + parts["backward"] + parts["recompute"]
    assert page.evaluate("computing(data.ranks[0])") == pytest.approx(computing_ns)

    details = data["details"]
    for rank in export(pipeline)["ranks"]:
        memory = details[str(rank["rank"])]["memory"]
        peak = rank["step_records"][memory["step"]]["peak_bytes"]
        assert sum(holder["bytes"] for holder in memory["live"]) == memory["peak"][1] == peak
        assert memory["live"][0]["bytes"] == rank["parameter_bytes"]
    page.locator("#memory svg").hover()
    expect(page.locator("#tip")).to_contain_text("iB")

    page.set_viewport_size({"width": 400, "height": 800})
    expect(page.locator("#memory svg")).to_have_attribute("width", "338")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_names_stay_text_in_the_browser(visit, sleeper, tmp_path):
    page = visit(report(sleeper / "first", tmp_path))
    expect(page.locator("#modules .leaf")).to_have_text([MARKUP, "=cmd()"])
    page.locator("#modules .leaf").first.hover()
    expect(page.locator("#tip")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0


UNUSUAL_START = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        for _ in range(7 if step == 0 else 2):
            model(torch.ones(4, 8)).sum().backward()
            dist.all_reduce(torch.ones(16))
        if step == 0:
            dist.broadcast(torch.ones(16), 0)
        optimizer.step()
"""


def test_calls_a_step_leave_out_the_warm_up(visit, tmp_path):
    job = Job(tmp_path, UNUSUAL_START)
    cli("run", "-o", "out", "--", *torchrun(2), job.script, cwd=tmp_path)
    data = json.loads(visit(report(tmp_path / "out", tmp_path)).locator("#data").text_content())
    assert [(row["kind"], row["calls"]) for row in data["collectives"]] == [("all_reduce", 2)]
    assert {row["calls"] for row in data["modules"]} == {2}


def renumbered(capture, rank, ranks):
    """The capture as another rank's. Its header is the first record, with a length of two bytes."""
    end = 15 + (capture[13] & 0x7F | capture[14] << 7)
    header = {**json.loads(capture[15:end]), "rank": rank, "world_size": ranks, "host": f"node{rank // 8}"}
    text = json.dumps(header).encode()
    return capture[:13] + bytes([len(text) & 0x7F | 0x80, len(text) >> 7]) + text + capture[end:]


def test_a_report_of_1024_ranks_stays_small_and_finds_the_slow_one(visit, sleeper, tmp_path):
    usual, slow = (next((sleeper / name).glob("*.pacap")).read_bytes() for name in ("first", "worse"))
    for rank in range(1024):
        (tmp_path / f"{rank}.pacap").write_bytes(renumbered(slow if rank == 777 else usual, rank, 1024))
    path = report(tmp_path, tmp_path)
    page = visit(path)
    assert path.stat().st_size < 1 << 20 and page.locator("*").count() < 1500
    expect(page.locator("#findings li").first).to_contain_text("Rank 777")
    expect(page.locator("#ranks tbody tr").first).to_contain_text("777node97slow")
    page.get_by_placeholder("Find a rank or host").fill("node127")
    expect(page.locator("#ranks tbody tr").last).to_contain_text("node127")


def test_a_plan_shows_the_stages_and_schedule_of_the_chosen_layout(visit, tmp_path):
    script = ROOT / "crates/cli/tests/fixtures/scripts/llama-7b-quoted.sh"
    cli("search", "--script", script, "--pp", 4, "--memory-limit", "48GiB", "--html", tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    expect(page.locator("#layouts svg")).to_contain_text("limit 48 GiB")
    expect(page.locator("#stages tbody tr")).to_have_count(4)
    expect(page.locator("#schedule svg")).to_contain_text("stage 3")
    third = page.locator("#layouts tbody button").nth(2)
    name = third.text_content()
    third.click()
    expect(page.locator(".chosen b")).to_have_text([name] * 3)
    expect(page.locator("#findings li").first).to_contain_text("Nothing has been measured")
    expect(page.locator("#layouts tbody tr").nth(1)).to_contain_text("the script's")
    expect(page.locator("#change .added").first).to_be_visible()
    expect(page.locator("#change")).to_contain_text("+ --pipeline-model-parallel-size 4")
    page.locator("#schedule svg").hover(position={"x": 64, "y": 95})
    expect(page.locator("#tip")).to_contain_text("Bubble")


def test_a_sweep_of_a_configuration_shows_its_sizes_and_flags(visit, tmp_path):
    sizes = dict(num_hidden_layers=8, hidden_size=4096, intermediate_size=11008, num_attention_heads=32)
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="llama", vocab_size=32000, **sizes)))
    job = ["--model", tmp_path, "--device", "910b4", "--gbs", 8, "--nodes", 1, "--cp", 1, "--pp", 1]
    cli("search", *job, "--seq-length", "4k,1m", "--html", tmp_path / "plan.html")
    page = visit(tmp_path / "plan.html")
    expect(page.locator("#sweep tbody tr")).to_contain_text(["yes", "no"])
    expect(page.locator("#findings")).to_contain_text("The longest sequence that fits is 4096 tokens")
    expect(page.locator("#flags")).to_contain_text("--seq-length 4096")


def test_trials_are_set_against_their_predictions(visit, tmp_path):
    path = tmp_path / "plan.html"
    cli("search", "--script", ROOT / "examples/train.sh", "--html", path)
    results = [{"kind": "measured", "time_ms": 100, "memory_mib": 20}, {"kind": "out_of_memory"}]
    predicted = {"predicted_time_ms": 110, "predicted_memory_mib": 19}
    trials = [{"name": "dp 2", "trial": {**predicted, "result": result}} for result in results]
    path.write_text(path.read_text().replace('"trials":[]', f'"trials":{json.dumps(trials)}'))
    page = visit(path)
    rows = ["1dp 2110 ms100 ms+10%19 MiB20 MiB-5.0%", "out of memory"]
    expect(page.locator("#trials tbody tr")).to_contain_text(rows)
    expect(page.locator("#trials circle")).to_have_count(2)


def test_diff_passes_a_second_run_and_names_what_was_planted(sleeper):
    cli("diff", "first", "again", "--threshold", 50, "--memory-threshold", 0, cwd=sleeper)
    results = json.loads(cli("diff", "first", "worse", "--json", status=1, cwd=sleeper).stdout)["results"]
    verdicts = {(result["module"], result["metric"]): result["verdict"] for result in results}
    assert (verdicts["=cmd()", "forward"], verdicts["=cmd()", "activations"]) == ("slower", "larger")
    assert verdicts[MARKUP, "activations"] == "same"


def on_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    settings = environment(**{"TERM": "xterm", "COLUMNS": "", "NO_COLOR": "", **variables})
    # A build service's terminal is taken to show colour, whatever TERM says.
    settings.pop("CI", None)
    shown = b""
    with subprocess.Popen([COMMAND, *arguments], stdout=theirs, env=settings), open(ours, "rb", 0) as screen:
        os.close(theirs)
        try:
            while chunk := screen.read(4096):
                shown += chunk
        except OSError:
            # How a terminal says that the other end has closed.
            pass
    return shown.decode()


def test_a_terminal_gets_colour_unless_told_otherwise_and_tables_of_its_width(sleeper):
    command = ["diff", sleeper / "first", sleeper / "worse"]
    assert "\x1b[31m" in on_terminal(*command)
    assert "\x1b" not in on_terminal(*command, TERM="dumb")
    plain = on_terminal(*command, NO_COLOR=1)
    assert "\x1b" not in plain
    assert 30 < max(len(line) for line in plain.splitlines() if "  " in line) <= 50
