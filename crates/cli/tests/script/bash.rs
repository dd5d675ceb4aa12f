//! Runs the tests' own scripts under bash, with launchers that only record their arguments.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use profile_agent_core::job::Layout;
use profile_agent_script::{ApplyOptions, Script};
use tempfile::TempDir;

pub type Flags = BTreeMap<String, String>;

/// Exported functions, so that `bash -c` sees them too. Descriptor 9 carries the record.
const STAND_INS: &str = r#"
record() { case " $* " in *train*.py\ *) printf '%s\0' "$@" >&9 ;; esac; }
torchrun() { record "$@"; }; msrun() { record "$@"; }; deepspeed() { record "$@"; }; python() { record "$@"; }
exec() { "$@"; exit; }; nohup() { "$@"; }; scontrol() { echo localhost; }
srun() { while [ "$1" != bash ]; do shift; done; "$@"; }
export -f record torchrun msrun deepspeed python exec nohup scontrol srun
bash "$0" 9>&1 >/dev/null
"#;

pub fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/scripts")
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.file("llama-70b.env", fs::read(samples().join("llama-70b.env")).unwrap());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), content).unwrap();
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o750)).unwrap();
        self.path(name)
    }

    pub fn read(&self, content: impl AsRef<[u8]>) -> anyhow::Result<Script> {
        Script::read(&self.file("train.sh", content))
    }

    /// The new script and its notes. Checks that a second application changes nothing.
    pub fn apply(&self, content: impl AsRef<[u8]>, layout: &Layout) -> anyhow::Result<(String, String)> {
        let rewrite = self.read(content)?.apply(layout, &ApplyOptions::default())?;
        let again = self.read(&rewrite.bytes).unwrap().apply(layout, &ApplyOptions::default()).unwrap();
        let text = String::from_utf8(rewrite.bytes).unwrap();
        assert_eq!(String::from_utf8(again.bytes).unwrap(), text);
        Ok((text, rewrite.notes.join("\n")))
    }

    /// The flags that the training program receives, as spelled. A switch has the value `true`.
    pub fn run(&self, script: &str) -> Flags {
        self.file("run.sh", script.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        let output = Command::new("bash")
            .args(["-c", STAND_INS, "./run.sh"])
            .current_dir(self.0.path())
            .env_clear()
            .envs([("PATH", "/usr/bin:/bin"), ("SLURM_NNODES", "8")])
            .stdin(Stdio::null())
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "", "{script}");
        let words = String::from_utf8(output.stdout).unwrap();
        let (mut flags, mut name) = (BTreeMap::<&str, Vec<&str>>::new(), "");
        for word in words.split_terminator('\0').skip_while(|word| !word.ends_with(".py")).skip(1) {
            if word.starts_with("--") {
                let mut parts = word.splitn(2, '=');
                name = parts.next().unwrap();
                flags.insert(name, parts.collect());
            } else {
                flags.entry(name).or_default().push(word);
            }
        }
        assert!(!flags.is_empty(), "no training in {script}");
        let value = |words: Vec<&str>| if words.is_empty() { "true".into() } else { words.join(" ") };
        flags.into_iter().map(|(name, words)| (name.to_owned(), value(words))).collect()
    }
}

pub fn shown(script: &Script) -> Flags {
    let text = |value: serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    script.report().flags.into_iter().map(|(name, value)| (name, text(value))).collect()
}

pub fn layout(tp: u32, pp: u32) -> Layout {
    Layout { tp, pp, ..Layout::default() }
}
