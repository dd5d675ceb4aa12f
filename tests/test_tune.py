"""`tune` and Tinker's profile modes, driving the real Megatron example from its launch script."""

import json
import os
import shutil

import pytest

from conftest import ROOT, cli, execute, export, forked
from launching import free_port

SHORT = ["--module-steps", 2, "--timed-steps", 2]


class Project:
    """A copy of the example, with a smaller batch."""

    def __init__(self, folder, *replacements):
        self.folder = folder
        for name in ("megatron_gpt.py", "megatron_cpu.py"):
            shutil.copy(ROOT / "examples" / name, folder)
        self.text = (ROOT / "examples/train.sh").read_text()
        for old, new in [("GBS=16", "GBS=4"), *replacements]:
            assert old in self.text
            self.text = self.text.replace(old, new)
        (folder / "train.sh").write_text(self.text)
        path = f"{forked('torchrun').parent}:{os.environ['PATH']}"
        self.options = {"cwd": folder, "PATH": path, "MASTER_PORT": free_port()}

    def tune(self, *flags):
        done = cli("tune", "--script", "train.sh", "-o", "tuned", "--json", *SHORT, *flags, **self.options)
        return json.loads(done.stdout)

    def trial(self, trial):
        return self.folder / "tuned/trials" / trial["name"]


def peak_mib(folder):
    return max(rank["peak_bytes"] for rank in export(folder)["ranks"]) / 2**20


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("调优 1"))
    (project.folder / "out").mkdir()
    (project.folder / "out/train.log").write_text("the real job's log")
    return project, project.tune("--memory-limit", 18, "--budget", 3)


def test_the_returned_script_runs_and_stays_under_the_limit(tuned):
    project, result = tuned
    assert result["confirmed"] and 2 <= len(result["trials"]) <= 3
    assert (project.folder / "out/train.log").read_text() == "the real job's log"
    assert (project.folder / "train.sh").read_text() == project.text
    done = cli("run", "-o", "real", "--", "bash", result["script"], **project.options)
    assert done.stdout.count("loss") == 12
    assert (project.folder / "out/train.log").read_text() == done.stdout
    assert peak_mib(project.folder / "real") == pytest.approx(result["best"]["memory_mib"], rel=0.02)
    assert peak_mib(project.folder / "real") < 18


def test_the_limit_rules_out_plain_data_parallelism(tuned):
    project, _ = tuned
    flags = ["--script", "train.sh", "--memory-limit", 18, "--tp", 1, "--pp", 1, "--json"]
    (plain,) = json.loads(cli("simulate", "tuned", *flags, **project.options).stdout)["results"]
    assert not plain["fits"]


def test_a_second_start_repeats_no_run(tuned):
    project, result = tuned
    captures = sorted(project.folder.glob("tuned/**/*.pacap"))
    again = project.tune("--memory-limit", 18, "--budget", len(result["trials"]))
    assert (again["trials"], again["best"]) == (result["trials"], result["best"])
    assert sorted(project.folder.glob("tuned/**/*.pacap")) == captures
    other = cli("tune", "--script", "train.sh", "-o", "tuned", "--gbs", 8, status=1, **project.options)
    assert "the global batch size was 4 and is now 8" in other.stderr


def test_a_cut_down_trial_has_the_shapes_of_the_whole_job(tmp_path):
    project = Project(tmp_path, ("GPUS_PER_NODE=2", "GPUS_PER_NODE=4"), ("TP=2", "TP=4"))
    parts = {
        "PROFILE_AGENT_MODULES": "linear_qkv,core_attention,linear_proj,linear_fc1,linear_fc2,output_layer"
    }
    project.options.update(parts)
    cli("run", "-o", "whole", *SHORT, "--stop", "--", "bash", "train.sh", **project.options)
    result = project.tune("--profile-devices", 2, "--baseline", "--budget", 1)
    (trial,) = result["trials"]
    assert (trial["stands_for"]["tp"], trial["layout"]["tp"], result["confirmed"]) == (4, 2, False)

    def shapes(folder):
        modules = export(folder)["ranks"][0]["modules"].items()
        keys = ("input_shapes", "output_shapes", "parameter_bytes")
        return {path: [module[key] for key in keys] for path, module in modules}

    small, whole = shapes(project.trial(trial)), shapes(tmp_path / "whole")
    assert len(small) == 2 * 5 + 1 and small == {path: whole[path] for path in small}
    assert "--nproc_per_node $GPUS_PER_NODE" in (tmp_path / result["script"]).read_text()
    asked = ["tuned", "--script", "train.sh", "--profile-devices", 2, "--json"]
    cut = json.loads(cli("next", *asked, **project.options).stdout)["next"]["cut_down"]
    assert cut["devices"] == 2 and "--num-layers 2" in cut["trainer_flags"]


def test_two_nodes_get_their_rank_from_the_launcher_and_record_operators(tmp_path):
    project = Project(
        tmp_path,
        ("GPUS_PER_NODE=2", "GPUS_PER_NODE=1"),
        ("--nnodes 1", "--nnodes 2 --node_rank 0"),
        ("127.0.0.1", "no-such-host.invalid"),
    )
    refused = cli("tune", "--script", "train.sh", "-o", "tuned", status=1, **project.options)
    assert "--launcher" in refused.stderr and not (tmp_path / "tuned").exists()
    nodes = (
        'for i in $(seq "$1" -1 1); do SLURM_NODEID=$((i - 1)) MASTER_ADDR=127.0.0.1 "${@:2}" & done; wait'
    )
    (tmp_path / "each-node.sh").write_text(nodes)
    flags = ["--launcher", "bash each-node.sh {nodes}", "--record-operators", "ops.db"]
    result = project.tune(*flags, "--budget", 1)
    assert result["confirmed"]
    assert [rank["rank"] for rank in export(project.trial(result["trials"][0]))["ranks"]] == [0, 1]
    assert "no-such-host.invalid" in (tmp_path / result["script"]).read_text()
    assert "aten::mm" in cli("ops", "list", "--db", tmp_path / "ops.db").stdout


def test_mindspeeds_list_runs_under_its_folder_names(tmp_path):
    long = [("--seq-length 128", "--seq-length 2112"), ("--hidden-size 128", "--hidden-size 8")]
    project = Project(tmp_path, *long, ("--num-attention-heads 4", "--num-attention-heads 2"))
    (trial,) = project.tune("--method", "mindspeed", "--cp", 1, "--budget", 1)["trials"]
    assert trial["name"] == "auto_settings_profiling_1tp_2dp_1pp_1cp_1mbs_2112seq"
    (modules,) = project.trial(trial).glob("PP1_TP1_DP2_*_MODULE.json")
    assert json.loads(modules.read_text())["0"]["time"] > 0


def test_tinkers_default_mode_profiles_and_searches(tmp_path):
    project = Project(tmp_path)
    flags = ["-name", "gpt", "-size", "1m", "-sh", "train.sh", "-i", "first", "--max_npu", 1, "--max_mbs", 2]
    done = cli("tinker", *flags, "-gbs", 4, "-nodes", 1, "-n", 2, "--json", **project.options)
    results = json.loads(done.stdout)["results"]
    assert {result["mbs"] for result in results} == {1, 2}
    assert all(result["num_layer_list"] == [4] for result in results)
    table = (tmp_path / "profiled_data/profiled-data-gpt-1m-first/profiled_data.csv").read_text()
    assert table.count("gpt_1m_tp1_sp0_ep1_mbs") == 2 * 4
    (best,) = tmp_path.glob("results/*/configs/*rank1_*.sh")
    execute("bash", "-n", best)
    again = cli("tinker", "-m", "profile", *flags, **project.options)
    assert "trial 3" not in again.stderr and "going on from the 2 trials" in again.stderr
