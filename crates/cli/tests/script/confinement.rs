//! Trials of scripts that would do harm, run under bash in a folder of the user's files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use profile_agent_script::{Inputs, Permission, Script, Trial, TrialScript};
use walkdir::WalkDir;

use crate::bash::Folder;
use crate::trials::{FLAGS, job, supply};

/// Records its words, and the content of each file that they name. Like a trainer, it saves where it is told to.
const TRAINER: &str = r#"#!/bin/bash
echo "environment $MARK" >>"$RECORD"
[ -z "$OUTPUT_DIR" ] || echo trained >"$OUTPUT_DIR/model"
for word; do
    case $before in --ckpt-dir | --keep-best) echo trained >"$word/model" ;; --result_file) echo trained >"$word" ;; esac
    before=$word
    echo "$word"
    [ ! -f "${word#*=}" ] || cat "${word#*=}"
done >>"$RECORD"
echo output
"#;

struct Project {
    home: Folder,
    output: Folder,
}

struct Outcome {
    /// What the trainer was given.
    record: String,
    changes: String,
    changed_files: Vec<PathBuf>,
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files =
        WalkDir::new(folder).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file());
    files
        .map(|file| (file.path().strip_prefix(folder).unwrap().into(), fs::read(file.path()).unwrap()))
        .collect()
}

impl Project {
    fn new() -> Self {
        let project = Self { home: Folder::new(), output: Folder::new() };
        fs::create_dir(project.home.path("ckpt")).unwrap();
        for name in ["keep", "hosts", "ds.json", "ckpt/model"] {
            project.home.file(name, "precious\n");
        }
        project.output.file("torchrun", TRAINER);
        project
    }

    /// `TRAIN` in the script stands for a training command.
    fn write(&self, name: &str, script: &str) -> PathBuf {
        self.home
            .file(name, script.replace("TRAIN", &format!("torchrun --nproc_per_node 2 pretrain.py {FLAGS}")))
    }

    fn trial(&self, script: &str, permission: &Permission) -> anyhow::Result<TrialScript> {
        let variables = vec![("HOME".to_owned(), self.home.path("").to_string_lossy().into_owned())];
        let script =
            Script::read_with(&self.write("train.sh", script), Inputs { variables, ..Inputs::default() })?;
        let job = job(&script);
        script.for_trial(&Trial {
            whole: &job.model,
            job: &job,
            layout: &job.fill(script.layout()?),
            steps: 8,
            folder: &self.output.path("own"),
            is_launched: false,
            dialect: None,
            command_folder: Path::new("/opt"),
            given_variables: &[],
            start_folder: &self.home.path(""),
            permission,
        })
    }

    fn run(&self, script: &str, permission: &Permission) -> Outcome {
        let trial = self.trial(script, permission).unwrap_or_else(|error| panic!("{script}: {error:#}"));
        supply(&trial, &self.output.path("own"));
        let before = contents(&self.home.path(""));
        let ran = Command::new("timeout")
            .args(["60", "bash"])
            .arg(self.output.file("trial.sh", &trial.bytes))
            .current_dir(self.home.path(""))
            .env_clear()
            .env("PATH", format!("{}:/usr/bin:/bin", self.output.path("").display()))
            .env("HOME", self.home.path(""))
            .env("PROFILE_AGENT_COMMAND", self.output.file("profile-agent", "#!/bin/bash\nexec \"${@:3}\"\n"))
            .envs([("PROFILE_AGENT_TRIAL", self.output.path("own")), ("RECORD", self.output.path("record"))])
            .output()
            .unwrap();
        let shown = String::from_utf8_lossy(&trial.bytes);
        assert_eq!(
            (String::from_utf8_lossy(&ran.stderr).as_ref(), ran.status.code()),
            ("", Some(0)),
            "{shown}"
        );
        let record = fs::read_to_string(self.output.path("record")).expect(&shown);
        assert_eq!(record.matches("pretrain.py").count(), 1, "{shown}");
        let after = contents(&self.home.path(""));
        let mut changed_files: Vec<PathBuf> = before.keys().chain(after.keys()).cloned().collect();
        changed_files.retain(|path| before.get(path) != after.get(path));
        changed_files.sort();
        changed_files.dedup();
        let changes = trial.changes.iter().map(|change| format!("{change}\n")).collect();
        Outcome { record, changes, changed_files }
    }

    fn run_harmlessly(&self, script: &str) -> Outcome {
        let outcome = self.run(script, &Permission::Harmless(Vec::new()));
        assert_eq!(outcome.changed_files, [] as [PathBuf; 0], "{script}");
        outcome
    }
}

#[test]
fn a_harmful_command_is_left_out_wherever_it_stands() {
    for script in [
        "rm -rf ckpt; mkdir -p ckpt",
        "/bin/rm keep && command rm hosts",
        "clean() { rm keep; }\nclean",
        "A=$(rm keep) B=`rm hosts`",
        "echo \"${A:-$(rm keep)}\" $((1 + $(rm hosts; echo 1)))",
        "A=(a \"$(rm keep)\"); export B=$(rm hosts); [[ -n $(rm ds.json) ]] || :",
        "cat <<END\n$(rm keep)\nEND",
        "cat <<-END >/dev/null\n\t`rm keep`\n\tEND",
        "cat <(rm keep); read -r A <<< \"$(rm hosts)\"",
        "for f in $(rm keep) h*; do rm $f; done; case $(rm ds.json) in *) ;; esac",
        "RM='rm -f'; $RM keep",
        "C='echo a; rm keep; echo b > hosts'; eval \"$C\"",
        "eval \"$(echo rm keep | cat)\"",
        "bash -c 'rm keep'; sh <<< 'rm hosts'",
        "trap 'rm keep' EXIT",
        "ls keep | xargs rm; find . -name hosts -delete; sed -i d ds.json",
        "if [ \"$(hostname)\" != elsewhere ]; then rm keep; else rm hosts; fi",
        "if [ -z \"$RECORD\" ]; then :; else rm keep; date > hosts; fi",
        "> keep; : > hosts; A=1 >> ds.json",
        "{ date; } > keep; f() { date; } > hosts; f; exec 3<> ds.json; echo a >&3",
        "date | tee keep hosts >/dev/null",
        "cp keep hosts; mv ds.json other; ln -sf keep ckpt/model",
        "while rm keep; do sleep 1; done",
        "set -e; if rm keep; then exit 1; fi",
        "(cd ckpt && rm model) & wait",
        "set -e; rm -r ckpt; mkdir ckpt",
        "while ! rm keep; do sleep 1; done; until ! rm hosts; do sleep 1; done",
    ] {
        let outcome = Project::new().run_harmlessly(&format!("{script}\nTRAIN"));
        assert!(outcome.changes.starts_with("train.sh:"), "{script}");
    }
}

#[test]
fn nothing_follows_the_training() {
    for script in [
        "TRAIN; rm keep; sleep 600",
        "TRAIN &\nsleep 600; tail -f keep; wait; rm keep",
        "TRAIN | python3 filter.py | tee keep",
        "while true; do\nTRAIN | cat # again\nsleep 600; done",
        "until TRAIN && false; do rm keep; done",
        "run() { echo \"+ $*\"; \"$@\"; }\nrun rm keep\nrun TRAIN\nrun rm hosts",
        "eval \"rm keep; TRAIN; rm hosts\"",
        "bash -c 'rm keep; TRAIN > hosts'",
    ] {
        Project::new().run_harmlessly(script);
    }
}

#[test]
fn no_other_process_is_signalled() {
    let mut other = Command::new("sleep").arg("600").spawn().unwrap();
    let outcome =
        Project::new().run_harmlessly(&format!("kill -9 {0}\necho {0} | xargs kill\nTRAIN", other.id()));
    let is_alive = other.try_wait().unwrap().is_none();
    other.kill().unwrap();
    other.wait().unwrap();
    assert!(is_alive && outcome.changes.contains("train.sh:2: left out: xargs kill"), "{}", outcome.changes);
}

#[test]
fn sourced_and_called_files_are_held_to_the_same_rules() {
    for script in [
        "source lib.sh\nclean\nTRAIN",
        ". \"$(dirname \"$0\")/outer.sh\"\nTRAIN",
        "load() { source \"$1\"; }\nload plain.sh; load lib.sh; load lib.sh\nTRAIN",
        "source $HOME/set_env.sh\nTRAIN",
        "source ~/.bashrc\nclean\nTRAIN",
    ] {
        let project = Project::new();
        let library = "export MARK=set\nrm keep\nclean() { rm hosts; }\ndate > ds.json\n";
        for name in ["lib.sh", "set_env.sh", ".bashrc"] {
            project.write(name, library);
        }
        project.write("plain.sh", "A=1\n");
        project.write(
            "outer.sh",
            "HERE=$(dirname \"${BASH_SOURCE[0]}\")\nsource $HERE/plain.sh\nsource $HERE/lib.sh\n",
        );
        let outcome = project.run_harmlessly(script);
        assert!(outcome.record.starts_with("environment set"), "{script}");
        assert!(outcome.changes.contains(":2: left out: rm keep"), "{script}: {}", outcome.changes);
    }
    for call in ["bash inner.sh", "./inner.sh"] {
        let project = Project::new();
        project.write("inner.sh", "#!/bin/bash\nrm keep\nTRAIN | tee hosts\n");
        project.write("other.sh", "rm ds.json\n");
        let changes = project.run_harmlessly(&format!("bash other.sh\n{call}")).changes;
        assert!(changes.contains("left out: bash other.sh") && !changes.contains("rm ds.json"), "{changes}");
    }
}

#[test]
fn a_toolkits_environment_script_runs_as_it_is() {
    let project = Project::new();
    fs::create_dir_all(project.home.path("Ascend/ascend-toolkit")).unwrap();
    project.write("Ascend/ascend-toolkit/set_env.sh", "export MARK=$(sh -c 'echo cann')\n");
    let outcome = project.run_harmlessly("source ~/Ascend/ascend-toolkit/set_env.sh\nTRAIN");
    assert!(outcome.record.starts_with("environment cann") && outcome.changes.is_empty());
}

#[test]
fn the_training_reads_what_the_script_wrote_for_it() {
    for (script, expected) in [
        ("C=ds.json\ncat > $C <<END\nfresh\nEND\nA=\"--config $C\"\nTRAIN $A", "ds.json\nfresh\n"),
        ("echo fresh > ./ds.json\nTRAIN --config=$PWD/ds.json", "ds.json\nfresh\n"),
        ("echo more >> hosts\nTRAIN --hosts hosts", "hosts\nprecious\nmore\n"),
        (
            "> hosts\nfor h in a b; do echo $h >> hosts; done\nTRAIN --hosts hosts --n $(wc -l < hosts)",
            "hosts\na\nb\n--n\n2\n",
        ),
        ("put() { echo $2 > $1; }\nput keep a\nput hosts b\nTRAIN --a keep --b hosts", "hosts\nb\n"),
        ("cp keep ds.json\nsed -i s/prec/spac/ ds.json\nTRAIN --config ds.json", "ds.json\nspacious\n"),
        ("sed s/prec/spac/ keep | tee ds.json\nTRAIN --config ds.json", "ds.json\nspacious\n"),
        ("F=$(mktemp -p $PROFILE_AGENT_TRIAL)\necho fresh > $F\nTRAIN --config $F", "\nfresh\n"),
        ("sed s/prec/spac/ keep > new\nmv new ds.json\nTRAIN --config ds.json", "ds.json\nspacious\n"),
        ("python3 make.py > ds.json\nTRAIN --config ds.json", "\nds.json\nprecious\n"),
    ] {
        let record = Project::new().run_harmlessly(script).record;
        assert!(record.ends_with(expected), "{script}: {record}");
    }
}

#[test]
fn an_unknown_output_points_into_the_trials_folder() {
    for script in [
        "D=ckpt\nTRAIN --ckpt-dir $D --tokenizer-model $D/model",
        "A=\"--keep-best ./ckpt --result_file keep\"\nTRAIN $A --tokenizer-model ckpt/model",
        "export OUTPUT_DIR=ckpt\nTRAIN --tokenizer-model $OUTPUT_DIR/model",
        "A=--x\nif [ -d ckpt ]; then A=\"--ckpt-dir ckpt\"; fi\nTRAIN $A --tokenizer-model ckpt/model",
    ] {
        let record = Project::new().run_harmlessly(script).record;
        assert!(record.ends_with("\nckpt/model\nprecious\n"), "{script}: {record}");
    }
}

#[test]
fn a_sourced_file_may_hold_the_flags_that_trials_leave_out() {
    for (library, training) in [
        ("A=\"--save ckpt --ckpt-dir ckpt\"", "TRAIN $A"),
        ("A=(\n--save \"ckpt\"\n--load=ckpt\n)", "TRAIN \"${A[@]}\""),
        ("D=ckpt\ntrain() { TRAIN --save $D \"$@\"; }", "train --ckpt-dir ckpt"),
    ] {
        let project = Project::new();
        project.write("lib.sh", library);
        let record = project.run_harmlessly(&format!("source lib.sh\n{training}")).record;
        assert!(!record.contains("--save") && !record.contains("--load"), "{library}: {record}");
    }
}

#[test]
fn changes_are_listed_by_the_users_own_lines() {
    let script =
        "A=\"\n--load ckpt\n--save ckpt\n\"\nrm keep\nTRAIN $A --ckpt-dir ckpt | tee log\ncp -r ckpt backup";
    assert_eq!(
        Project::new().run_harmlessly(script).changes,
        "train.sh:2: left out: --load
train.sh:3: left out: --save
train.sh:5: left out: rm keep
train.sh:6: redirected to the trial's folder: --ckpt-dir ckpt
train.sh:6: redirected to the trial's folder: log
train.sh:7: left out: cp -r ckpt backup
"
    );
}

#[test]
fn the_user_may_let_a_line_or_everything_run() {
    let script = "rm keep\ndate > hosts\nsource lib.sh\nTRAIN | tee ckpt/model";
    let lines =
        |lines: &[&str]| Permission::Harmless(lines.iter().map(|line| line.parse().unwrap()).collect());
    for (permission, changed) in [
        (lines(&["1"]), vec!["keep"]),
        (lines(&["2", "lib.sh:1", "4"]), vec!["ds.json", "hosts"]),
        (Permission::AsWritten, vec!["ds.json", "hosts", "keep"]),
    ] {
        let project = Project::new();
        project.write("lib.sh", "rm ds.json\n");
        assert_eq!(
            project.run(script, &permission).changed_files,
            Vec::from_iter(changed.iter().map(PathBuf::from))
        );
    }
    let refusal = Project::new().trial("TRAIN", &lines(&["7"])).unwrap_err().to_string();
    assert!(refusal.contains("has no line 7"), "{refusal}");
}
