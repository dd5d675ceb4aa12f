"""The agent reaches every rank of a trial, or `tune` says why not before it runs anything.

The launchers are stand-ins on this machine, which start their command as the real ones do on another node.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from conftest import LIBRARY, cli
from trial_programs import FLAGS, LINGERING, TRAINER, alive

# It stands for a rank, and says whether the agent would measure and stop it. It needs no torch.
PROBE = """
import json, os, sys
maps = open("/proc/self/maps").read()
seen = {"maps": maps, "environment": dict(os.environ), "arguments": sys.argv[1:]}
json.dump(seen, open(os.path.join(os.path.dirname(os.path.abspath(__file__)), "seen.json"), "w"))
"""
# Each takes its options as `-x VALUE` or `--name=value`, and passes nothing of its environment on.
FORGETFUL = """#!/bin/bash
while [[ $1 == -* ]]; do [[ $1 == *=* ]] || shift; shift; done
exec env -i PATH="$PATH" "$@"
"""
DEEPSPEED = """#!/bin/bash
while [[ $1 == -* ]]; do shift; done
exec env -i PATH="$PATH" python -u "$1" --local_rank=0 "${@:2}"
"""


class Project:
    def __init__(self, folder, script, program=PROBE):
        self.folder = folder
        (folder / "pretrain.py").write_text(program)
        (folder / "train.sh").write_text(script.replace("TRAIN", f"pretrain.py {FLAGS}") + "\n")
        self.tools = folder / "bin"
        self.tools.mkdir()
        for name in ("mpirun", "srun", "sudo", "docker", "ssh", "sbatch"):
            self.tool(name, FORGETFUL)
        self.tool("deepspeed", DEEPSPEED)
        self.tool("python", f'#!/bin/bash\nexec "{sys.executable}" "$@"\n')

    def tool(self, name, text):
        (self.tools / name).write_text(text)
        (self.tools / name).chmod(0o755)

    def tune(self, *flags, output="out", nodes=1, status=1):
        flags = ["--nodes", nodes, "--devices-per-node", 1, "--budget", 1, *flags]
        path = f"{self.tools}:{os.environ['PATH']}"
        return cli(
            "tune", "--script", "train.sh", "-o", output, *flags, cwd=self.folder, status=status, PATH=path
        )

    def seen_with_agent(self):
        seen = json.loads((self.folder / "seen.json").read_text())
        assert LIBRARY.name in seen["maps"] and seen["environment"]["PROFILE_AGENT_STOP"] == "1"
        assert Path(seen["environment"]["PROFILE_AGENT_OUTPUT"]).parent.name == "trials"
        return seen


@pytest.mark.parametrize(
    "script",
    [
        "mpirun -np 1 python TRAIN",
        'LAUNCH="mpirun -np 1 python"\n$LAUNCH TRAIN',
        'run="srun --export=NONE python TRAIN"\neval $run',
        "srun --export=NONE bash -c 'python TRAIN > train.log'",
        'env -i PATH="$PATH" python TRAIN',
        "env -u LD_PRELOAD python TRAIN",
        "unset LD_PRELOAD\npython TRAIN",
        "export PROFILE_AGENT_OUTPUT=mine PROFILE_AGENT_STOP=0\npython TRAIN",
        pytest.param("sudo python TRAIN", marks=pytest.mark.skipif(os.geteuid() != 0, reason="needs root")),
    ],
)
def test_the_agent_is_passed_through_a_launcher_that_forgets_it(tmp_path, script):
    project = Project(tmp_path, script)
    assert "the agent's settings are passed on" in project.tune().stderr
    project.seen_with_agent()
    assert not (tmp_path / "train.log").exists()


@pytest.mark.parametrize(
    "script",
    [
        "export LD_PRELOAD=libm.so.6\npython TRAIN",
        "LD_PRELOAD=libm.so.6 python TRAIN",
        "source venv/bin/activate\npython TRAIN",
    ],
)
def test_the_scripts_own_preload_stays_first(tmp_path, script):
    project = Project(tmp_path, script)
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/activate").write_text("export LD_PRELOAD=libm.so.6\n")
    project.tune()
    assert project.seen_with_agent()["environment"]["LD_PRELOAD"].startswith("libm.so.6:")


def test_outside_an_allocation_a_batch_script_gets_what_slurm_would_set(tmp_path):
    project = Project(tmp_path, "#!/bin/bash\n#SBATCH --nodes=1\npython TRAIN --hosts $SLURM_NNODES")
    project.tune()
    assert project.seen_with_agent()["arguments"][-2:] == ["--hosts", "1"]


def test_deepspeeds_ranks_get_the_agent_and_their_own_arguments(tmp_path):
    project = Project(tmp_path, "deepspeed --hostfile=hosts TRAIN")
    project.tune()
    assert project.seen_with_agent()["arguments"][:3] == ["--local_rank=0", "--num-layers", "4"]
    (tmp_path / "train.sh").write_text(f"deepspeed --no_python ./pretrain.py {FLAGS}\n")
    assert "with --no-python, DeepSpeed cannot" in project.tune(nodes=2).stderr


def test_a_rank_on_another_node_is_measured_and_the_returned_script_is_the_users(tmp_path):
    project = Project(tmp_path, "mpirun -np 1 python TRAIN", TRAINER)
    assert json.loads(project.tune("--json", status=0).stdout)["confirmed"]
    assert (tmp_path / "out/best.sh").read_text().startswith("mpirun -np 1 python pretrain.py")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("docker run image python TRAIN", "runs in a container (docker)"),
        ("apptainer exec image.sif bash -c 'python TRAIN'", "runs in a container (apptainer)"),
        ("srun --container-image=a/b python TRAIN", "runs in a container (--container-image)"),
        ("podman exec trainer bash /workspace/run.sh", "follows podman into its container"),
        ('for host in a b; do ssh $host "python TRAIN" & done', "follows ssh to other nodes"),
        ("timeout 9 pdsh -w a,b python TRAIN", "follows pdsh to other nodes"),
        ("sudo -u trainer python TRAIN", "as another user"),
        ("sbatch <<END\npython TRAIN\nEND", "sbatch would queue each trial"),
    ],
)
def test_what_the_agent_cannot_follow_is_named_before_anything_runs(tmp_path, script, cause):
    done = Project(tmp_path, script).tune()
    assert cause in done.stderr and "train.sh:1: " in done.stderr
    assert not list(tmp_path.glob("out/trials/*/")) and not (tmp_path / "seen.json").exists()


def test_no_line_may_start_the_real_training_on_another_node(tmp_path):
    project = Project(tmp_path, "ssh worker bash train.sh &\npython TRAIN")
    assert "ssh would start the real training" in project.tune("--run-line", 1).stderr
    assert "left out: ssh worker" in project.tune().stderr


def test_a_container_that_sees_the_files_is_entered(tmp_path):
    project = Project(tmp_path, "docker run image python TRAIN")
    project.tool("docker", '#!/bin/bash\nexec env -i PATH="$PATH" "${@:3}"\n')
    project.tune("--into-container")
    project.seen_with_agent()


def test_ranks_that_get_no_signal_end_with_their_trial(tmp_path):
    """The test plays the other node, so what it starts is no descendant of `tune`."""
    project = Project(tmp_path, "mpirun python TRAIN", LINGERING)
    os.mkfifo(tmp_path / "request")
    os.mkfifo(tmp_path / "reply")
    project.tool("mpirun", "#!/bin/bash\nprintf '%s\\n' \"$@\" > request; cat reply\n")

    def serve():
        words = (tmp_path / "request").read_text().splitlines()
        with open(tmp_path / "reply", "w"):
            subprocess.run(words, cwd=tmp_path, env={"PATH": f"{project.tools}:/usr/bin:/bin"}, timeout=120)

    other_node = threading.Thread(target=serve, daemon=True)
    other_node.start()
    assert "stopped at 4 s" in project.tune("--trial-minutes", "4s").stderr
    assert not alive(tmp_path)


def test_a_string_of_flags_can_name_files_in_a_folder_with_a_space(tmp_path):
    script = 'echo "{}" > ds.json\nARGS="--config ds.json --ckpt-dir ckpt"\npython TRAIN $ARGS'
    project = Project(
        tmp_path, script, PROBE + "open(sys.argv[-1] + '/model', 'w').write(open(sys.argv[-3]).read())"
    )
    project.tune(output="my trials")
    (model,) = tmp_path.glob("my trials/trials/*/node-0/**/model")
    assert model.read_text() == "{}\n" and not (tmp_path / "ds.json").exists()
    assert not Path(project.seen_with_agent()["arguments"][-1]).exists()
