//! Scripts that are written to another folder, and still have to find the original's files.

use std::fs;
use std::path::Path;
use std::process::Command;

use profile_agent_core::job::{Cluster, Workload};
use profile_agent_script::{ApplyOptions, Script};

use crate::bash::{Folder, layout};

const HOME: &str = "模型 脚本";
const LAUNCH: &str = "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers $LAYERS --hidden-size 1024 \
    --num-attention-heads 16 --seq-length 1024 --vocab-size 32000 --micro-batch-size 1 --global-batch-size 8 \
    --tensor-model-parallel-size 1";

/// A folder whose `HOME` holds the script and the files that set `LAYERS`.
fn project(script: &[u8]) -> Folder {
    let folder = Folder::new();
    for subfolder in [HOME, "elsewhere"] {
        fs::create_dir(folder.path(subfolder)).unwrap();
    }
    folder.file(&format!("{HOME}/train.sh"), script);
    folder.file(&format!("{HOME}/train.env"), "LAYERS=12\n");
    folder.file(&format!("{HOME}/asks.sh"), "source \"$(dirname \"$0\")/train.env\"\n");
    folder
}

/// What the launcher is given, and what else the script prints.
fn printed_by_bash(script: &Path) -> String {
    let stand_ins = "torchrun() { echo \"$@\"; }; sbatch() { echo submits \"$1\"; }; export -f torchrun sbatch; bash \"$0\"";
    let done = Command::new("bash").args(["-c", stand_ins]).arg(script).current_dir("/").output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&done.stderr),
        "",
        "{}",
        String::from_utf8_lossy(&fs::read(script).unwrap())
    );
    String::from_utf8_lossy(&done.stdout).into_owned()
}

fn moved(folder: &Folder, name: &str) -> std::path::PathBuf {
    let script = Script::read(&folder.path(&format!("{HOME}/train.sh"))).unwrap();
    let rewrite = script.apply(&layout(2, 1), &ApplyOptions::default()).unwrap();
    script.write(&script.relocated_to(rewrite, &folder.path(name)).unwrap(), &folder.path(name)).unwrap();
    folder.path(name)
}

#[test]
fn every_way_of_naming_the_scripts_folder_survives_a_move() {
    for finding in [
        r#"source "$(dirname "$0")/train.env""#,
        r#"cd "`dirname "$0"`"; . ./train.env"#,
        r#"source "${0%/*}/train.env""#,
        r#"source "${0%.sh}.env""#,
        r#"source "${BASH_SOURCE%/*}/train.env""#,
        r#"HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; source "$HERE/train.env""#,
        r#"source "$(dirname "$(readlink -f "${BASH_SOURCE[0]:-$0}")")/train.env""#,
        "SELF=$(realpath \"$0\")\nHERE=$(dirname \"$SELF\")\nsource \"$HERE/train.env\"",
        "SELF=$0\nsource \"${SELF%/*}/train.env\"",
        "folder_of() { dirname \"$1\"; }\nsource \"$(folder_of \"$0\")/train.env\"",
        r#"source "$(dirname "$0")/asks.sh""#,
        r#"cd "$(dirname "$0")"; echo a | awk '{print $0}'; source train.env"#,
    ] {
        let folder = project(format!("#!/bin/bash\n#SBATCH -N 1\n{finding}\n{LAUNCH}\n").as_bytes());
        let copy = moved(&folder, "elsewhere/best.sh");
        let printed = printed_by_bash(&copy);
        assert!(
            printed.contains("--num-layers 12") && printed.contains("parallel-size 2"),
            "{finding}: {printed}"
        );
        assert!(fs::read_to_string(&copy).unwrap().starts_with("#!/bin/bash\n#SBATCH -N 1\n"));
        assert_eq!(Script::read(&copy).unwrap().model().num_layers, Some(12), "{finding}");
    }
}

#[test]
fn a_script_that_submits_itself_submits_the_copy() {
    for finding in [
        r#"cd "$(dirname "$0")" && sbatch "$0"; source train.env"#,
        "SELF=$(realpath \"$0\")\nsbatch \"$SELF\"\nsource \"$(dirname \"$SELF\")/train.env\"",
    ] {
        let folder = project(format!("{finding}\n{LAUNCH}\n").as_bytes());
        let printed = printed_by_bash(&moved(&folder, "elsewhere/best.sh"));
        assert!(printed.contains("elsewhere/best.sh\n") && printed.contains("--num-layers 12"), "{printed}");
    }
}

#[test]
fn nothing_is_added_where_nothing_can_go_missing() {
    for (finding, name) in [
        ("echo \"usage: $0\"; LOG=$(basename $0).log; LAYERS=12", "elsewhere/best.sh".to_owned()),
        (r#"source "$(dirname "$0")/train.env""#, format!("{HOME}/best.sh")),
    ] {
        let text = format!("{finding}\n{LAUNCH}\n");
        let copy = fs::read_to_string(moved(&project(text.as_bytes()), &name)).unwrap();
        assert_eq!(copy, text.replace("parallel-size 1", "parallel-size 2"));
    }
}

#[test]
fn a_gbk_script_in_a_chinese_folder_works_from_search_and_from_tune() {
    let text = format!(
        "# 加载模型的配置文件\nsource \"$(dirname \"$0\")/train.env\"\n{LAUNCH} --data-path /训练数据\n"
    );
    let folder = project(&encoding_rs::GBK.encode(&text).0);
    let script = Script::read(&folder.path(&format!("{HOME}/train.sh"))).unwrap();
    assert_eq!(script.report().flags["--data-path"], "/训练数据");

    let job = Workload {
        model: script.model(),
        cluster: Cluster { devices: 8, devices_per_node: 8 },
        global_batch_size: 8,
        arguments: script.arguments(),
    };
    let returned =
        folder.file("elsewhere/best.sh", script.for_training(&job, &layout(2, 1), None).unwrap().bytes);
    let mut search = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
    search.args("search --pp 1 --tp 2 --cp 1 --json -o results --script".split(' ')).arg(script.path());
    let found: serde_json::Value =
        serde_json::from_slice(&search.current_dir(folder.path("")).output().unwrap().stdout).unwrap();
    let configs = folder.path(found["folder"].as_str().unwrap()).join("configs");
    let searched = fs::read_dir(configs).unwrap().next().unwrap().unwrap().path();

    for copy in [returned, searched] {
        assert!(printed_by_bash(&copy).contains("--num-layers 12"));
        assert!(fs::read(&copy).unwrap().starts_with(&encoding_rs::GBK.encode("# 加载模型的配置文件\n").0));
    }
}
