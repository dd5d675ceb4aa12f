//! `simulate`, `search`, `predict` and `tinker`, as a user runs them.

mod answers;
mod bad_input;
mod captures;
mod devices;
mod full;
mod memory;
mod models;
mod next;
mod operators;
mod outputs;
mod parity;
mod sweeps;
mod switches;
mod tables;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const ONE_NODE: &str = "--nodes 1 --devices-per-node 8 --global-batch-size 64";

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/planning/fixtures")
}

/// A scratch folder to run in.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With a copy of a fixture profile, named `profile`.
    fn with(profile: &str) -> Self {
        let desk = Self::new();
        fs::create_dir(desk.path("profile")).unwrap();
        for entry in fs::read_dir(fixtures().join("profiles").join(profile)).unwrap().flatten() {
            fs::write(desk.path("profile").join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
        }
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn edit(&self, name: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.path(name)).unwrap();
        assert!(text.contains(old), "{old}");
        self.write(name, text.replacen(old, new, 1));
    }

    fn run(&self, words: &str) -> Output {
        let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
        command.args(words.split_whitespace()).current_dir(self.0.path()).output().unwrap()
    }

    fn text(&self, words: &str) -> String {
        let output = self.run(words);
        assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    fn results(&self, words: &str) -> Vec<Value> {
        self.json(words)["results"].as_array().unwrap().clone()
    }

    /// Checks that the command fails on its input, and that its message holds `expected`.
    #[track_caller]
    fn refuses(&self, words: &str, expected: &str) {
        let output = self.run(words);
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{words}: {message}");
        assert!(message.contains(expected), "{message}");
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_close(found: &Value, expected: &Value) {
    match expected.as_array() {
        Some(items) => {
            assert_eq!(found.as_array().unwrap().len(), items.len());
            items.iter().enumerate().for_each(|(index, item)| assert_close(&found[index], item));
        }
        None => assert!((number(found) / number(expected) - 1.0).abs() < 1e-6, "{found} is not {expected}"),
    }
}

/// A result as the flags of `simulate`.
fn layout_flags(result: &Value) -> String {
    let names = [
        "tp",
        "sp",
        "ep",
        "cp",
        "pp",
        "vpp",
        "mbs",
        "dist_opt",
        "recompute",
        "recompute_layers",
        "selective_recompute",
    ];
    let flags =
        names.iter().filter_map(|name| Some(format!("--{} {} ", name.replace('_', "-"), result.get(name)?)));
    format!(
        "{}--num-layer-list {}",
        flags.collect::<String>(),
        result["num_layer_list"].to_string().trim_matches(['[', ']'])
    )
}

/// A launch script for a Llama of 7B on one node.
fn llama_script(further_flags: &str) -> String {
    format!(
        "#!/bin/bash\ntorchrun --nproc_per_node 8 --nnodes 1 pretrain_gpt.py \\\n  \
         --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 \\\n  \
         --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 \\\n  \
         --seq-length 4096 --vocab-size 32000 --swiglu --use-flash-attn --bf16 \\\n  \
         --attention-dropout 0.0 --hidden-dropout 0.0 --untie-embeddings-and-output-weights \\\n  \
         --micro-batch-size 1 --global-batch-size 64 {further_flags}\n"
    )
}
