//! The scripts of trials, run under bash.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use profile_agent_core::job::{Cluster, Layout, Workload};
use profile_agent_planner::search::cut_down::cut_down;
use profile_agent_script::{Permission, Script, Trial, TrialScript};

use crate::bash::{Folder, samples};

pub const FLAGS: &str = "--num-layers 8 --hidden-size 64 --num-attention-heads 8 --seq-length 32 --vocab-size 64 \
                     --tensor-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 64";
/// Each launcher prints something for the logs, and records its words.
const STAND_INS: &str = r#"
record() { echo output; printf '%s\n' "$@" >>"$RECORD"; }
torchrun() { record "$@"; }; msrun() { record "$@"; }; deepspeed() { record "$@"; }; python() { record "$@"; }
exec() { if (($#)); then "$@"; exit; fi; }; nohup() { "$@"; }; scontrol() { echo localhost; }
srun() { while [ "$1" != bash ]; do shift; done; "$@"; }
agent() { "${@:3}"; }; export PROFILE_AGENT_COMMAND=agent
export -f agent record torchrun msrun deepspeed python exec nohup scontrol srun
# Descriptor 9 stays open in a job that was put in the background, so `cat` waits for that too.
bash "$0" 9>&1 | cat
"#;

pub fn job(script: &Script) -> Workload {
    let cluster =
        Cluster { devices: script.devices().unwrap(), devices_per_node: script.devices_per_node().unwrap() };
    let global_batch_size = script.global_batch_size().unwrap();
    Workload { model: script.model(), cluster, global_batch_size, arguments: script.arguments() }
}

fn files(folder: &Path) -> BTreeSet<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let within = |path: std::path::PathBuf| match path.is_dir() {
        true => files(&path),
        false => BTreeSet::from([path.file_name().unwrap().to_str().unwrap().to_owned()]),
    };
    entries.flat_map(within).collect()
}

/// Lays out a node's folder as `tune` does.
pub fn supply(trial: &TrialScript, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for name in &trial.supplies.folders {
        fs::create_dir_all(folder.join(name)).unwrap();
    }
    for (name, content) in &trial.supplies.files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700)).unwrap();
    }
}

struct Ran {
    words: Vec<String>,
    own_files: BTreeSet<String>,
    /// Written where the real job would have.
    stray_files: BTreeSet<String>,
}

impl Ran {
    fn value(&self, name: &str) -> Option<&str> {
        let at =
            self.words.iter().rposition(|word| word.replace('_', "-").split('=').next() == Some(name))?;
        self.words[at].split_once('=').map(|(_, value)| value).or(self.words.get(at + 1).map(String::as_str))
    }
}

/// Runs a script's trial as node 3, from a folder whose name needs every kind of quoting.
fn trial_in(name: &str, content: &[u8], room: Option<u32>) -> anyhow::Result<Ran> {
    let (source, output) = (Folder::new(), Folder::new());
    let script = source.read(content)?;
    let (whole, own) = (job(&script), output.path(name));
    fs::create_dir(&own)?;
    let devices = room.unwrap_or(whole.cluster.devices);
    let layout = whole.fill(Layout { sp: false, ..script.layout()? });
    let layout = Layout { sp: whole.model.num_experts.is_some() && layout.tp > 1, ..layout };
    let run = cut_down(&whole, &layout, Cluster { devices, devices_per_node: devices }, |_| true)?;
    let trial = Trial {
        whole: &whole.model,
        job: &run.job,
        layout: &run.layout,
        steps: 8,
        folder: &own,
        is_launched: room.is_none() && !script.starts_its_nodes(),
        dialect: None,
        command_folder: Path::new("/opt"),
        given_variables: &[],
        start_folder: &source.path(""),
        permission: &Permission::Harmless(Vec::new()),
    };
    let trial = script.for_trial(&trial)?;
    supply(&trial, &own);
    let path = output.file("trial.sh", trial.bytes);
    let before = files(&source.path(""));
    let ran = Command::new("bash")
        .args(["-c", STAND_INS])
        .arg(&path)
        .current_dir(source.path(""))
        .env_clear()
        .envs([("PATH", "/usr/bin:/bin"), ("SLURM_NNODES", "8")])
        .envs([
            ("NODE_RANK", "3"),
            ("PROFILE_AGENT_NODE_RANK", "3"),
            ("PROFILE_AGENT_MASTER_ADDR", "first-node"),
        ])
        .envs([("PROFILE_AGENT_TRIAL", &own), ("RECORD", &output.path("record"))])
        .output()?;
    assert_eq!(String::from_utf8_lossy(&ran.stderr), "", "{}", fs::read_to_string(&path)?);
    Ok(Ran {
        words: fs::read_to_string(output.path("record"))?.lines().map(str::to_owned).collect(),
        own_files: files(&own),
        stray_files: &files(&source.path("")) - &before,
    })
}

fn trial(content: impl AsRef<str>) -> Ran {
    trial_in("试验 1 $(touch x)'", content.as_ref().as_bytes(), None).unwrap()
}

#[test]
fn every_kind_of_log_goes_to_the_trials_folder() {
    let launch = format!("torchrun --nproc_per_node 2 pretrain.py {FLAGS}");
    for script in [
        format!("{launch} | tee a.log"),
        format!("L=logs; mkdir -p $L\n{launch} 2>&1 | tee -a \"$L\"/a.log"),
        format!("L=a.log\necho start > $L\n{launch} >> ${{L}} 2>&1\necho end | tee -a \"$L\""),
        format!("{launch} &> a.log"),
        format!("{launch} >& a.log"),
        format!("unset -f exec\nexec > >(tee a.log) 2>&1\n{launch}"),
        format!("{{\n{launch}\n}} > a.log"),
        format!("train() {{ {launch}; }}\ntrain > a.log"),
        format!("L=a.log\nrun=\"{launch} | tee $L\"\neval $run"),
        format!("bash -c '{launch} > a.log'"),
    ] {
        let ran = trial(&script);
        assert_eq!((ran.own_files, ran.stray_files), (["a.log".into()].into(), [].into()), "{script}");
    }
    let dated = trial(format!("{launch} | tee run-$(date +%s).txt"));
    assert_eq!((dated.own_files.len(), dated.stray_files.len()), (1, 0));
}

#[test]
fn a_file_that_the_job_reads_follows_it_into_the_trials_folder() {
    let ran = trial(format!(
        "echo localhost | tee hosts\necho '{{}}' > ds.json\ntorchrun --nproc_per_node 2 pretrain.py {FLAGS} --hosts hosts"
    ));
    assert!(ran.value("--hosts").unwrap().ends_with("(touch x)'/hosts"));
    assert_eq!((ran.own_files, ran.stray_files), (["hosts".into(), "ds.json".into()].into(), [].into()));
}

#[test]
fn no_checkpoint_is_loaded_converted_or_saved() {
    let ran = trial(format!(
        "ARGS=\"--save /ckpt --save-interval 1 --enable-hf2mg-convert\"
if [ -d /ckpt/latest ]; then ARGS=\"$ARGS --load /ckpt\"; fi
python convert_ckpt.py --load-dir /hf
torchrun --nproc_per_node 2 pretrain.py {FLAGS} $ARGS --load \"$(pwd)\" --train-iters 2"
    ));
    let is_left = |word: &&String| ["--save", "--load"].contains(&word.as_str()) || word.contains("convert");
    assert_eq!(ran.words.iter().find(is_left), None);
    assert_eq!(ran.value("--train-iters"), Some("8"));
}

#[test]
fn trackers_log_to_the_trials_folder_or_not_at_all() {
    let script = format!(
        "D=runs\nTRACK=\"--wandb-save-dir $D/w\"
torchrun --nproc_per_node 2 --log_dir $D pretrain.py {FLAGS} --tensorboard-dir \"$D\"/tb $TRACK"
    );
    let plain = trial_in("own", script.as_bytes(), None).unwrap();
    for flag in ["--log-dir", "--tensorboard-dir", "--wandb-save-dir"] {
        assert!(plain.value(flag).unwrap().contains("/own/"), "{flag}");
    }
    let spaced = trial(&script);
    assert!(spaced.value("--tensorboard-dir").unwrap().ends_with("(touch x)'/tensorboard"));
    assert_eq!(spaced.value("--wandb-save-dir"), None);
    let tracked =
        trial(format!("torchrun --nproc_per_node 2 pretrain.py {FLAGS} --wandb-project p --save /ckpt"));
    assert!(tracked.value("--wandb-save-dir").unwrap().ends_with("(touch x)'/wandb"));
}

#[test]
fn the_launcher_says_which_node_it_is_and_where_they_meet() {
    for options in [
        "--nnodes 4 --node_rank 0 --master_addr 10.0.0.1",
        "--nnodes=4 --node-rank=$UNSET --master-addr=$(hostname)",
        "--nnodes 4 --node_rank $UNSET --rdzv_endpoint old:6000",
    ] {
        let ran = trial(format!("D=\"--nproc_per_node 2 {options}\"\ntorchrun $D pretrain.py {FLAGS}"));
        assert_eq!((ran.value("--node-rank"), ran.value("--master-addr")), (Some("3"), Some("first-node")));
        assert_eq!(ran.value("--rdzv-endpoint").unwrap_or("first-node:6000"), "first-node:6000");
    }
}

#[test]
fn a_log_in_a_sourced_file_goes_to_the_trials_folder_too() {
    let folder = Folder::new();
    let other = folder.file("logging.sh", "\nexec > all.log\n");
    let script = format!("source {}\ntorchrun --nproc_per_node 2 pretrain.py {FLAGS}", other.display());
    let ran = trial_in("own", format!("unset -f exec\n{script}").as_bytes(), None).unwrap();
    assert!(ran.own_files.contains("all.log") && ran.stray_files.is_empty());
}

#[test]
fn every_sample_has_a_whole_and_a_cut_down_trial() {
    for entry in fs::read_dir(samples()).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "sh") {
            continue;
        }
        for room in [None, Some(2)] {
            let name = path.display();
            let ran =
                trial_in("own", &fs::read(&path).unwrap(), room).unwrap_or_else(|e| panic!("{name}: {e}"));
            assert_eq!((ran.value("--load"), ran.value("--save")), (None, None), "{name}");
            assert_eq!(ran.stray_files, [].into(), "{name}");
            if room.is_some() {
                let width =
                    ["--nproc-per-node", "--local-worker-num", "--num-gpus"].map(|name| ran.value(name));
                assert!(width.contains(&Some("2")) || width.contains(&Some("1")), "{name}: {:?}", ran.words);
                assert_eq!(ran.value("--num-layers"), Some("2"), "{name}");
            }
        }
    }
}

#[test]
fn a_flag_that_only_some_nodes_pass_is_held_to_the_same_rules() {
    let launch = format!("torchrun --nproc_per_node 2 --nnodes 4 pretrain.py {FLAGS}");
    for condition in ["\"${NODE_RANK:-0}\" = 3", "\"${NODE_RANK:-0}\" != 0"] {
        let script = format!("if [ {condition} ]; then A='--save /ckpt --ckpt-dir /ckpt'; fi\n{launch} $A");
        let ran = trial_in("own", script.as_bytes(), None).unwrap();
        assert_eq!(ran.value("--save"), None);
        assert!(ran.value("--ckpt-dir").unwrap().contains("/own/"));
    }
    let two = format!("if [ \"$NODE_RANK\" = 0 ]; then {launch} | tee log; else {launch}; fi");
    let refusal = trial_in("own", two.as_bytes(), None).err().unwrap().to_string();
    assert!(refusal.contains("not every node starts the training with this command"), "{refusal}");
}
