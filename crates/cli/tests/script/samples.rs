//! Every sample script, read and rewritten.

use std::fs;

use profile_agent_core::job::{Layout, Recompute};
use profile_agent_script::{ApplyOptions, Script};
use serde_json::{Map, Value};

use crate::bash::{Flags, Folder, layout, samples, shown};

fn expected() -> Map<String, Value> {
    serde_json::from_slice(&fs::read(samples().join("expected.json")).unwrap()).unwrap()
}

#[test]
fn show_agrees_with_bash() {
    for (name, expected) in expected() {
        let script = Script::read(&samples().join(&name)).unwrap();
        let report = serde_json::to_value(script.report()).unwrap();
        for key in ["flags", "nodes", "devices_per_node"] {
            assert_eq!(report[key], expected[key], "{name}: {key}");
        }
        assert_eq!(report["unknown"], serde_json::json!([]), "{name}");
        assert_eq!(shown(&script), Folder::new().run(&fs::read_to_string(script.path()).unwrap()), "{name}");
    }
}

#[test]
fn a_scripts_own_layout_changes_nothing() {
    for name in expected().keys() {
        let script = Script::read(&samples().join(name)).unwrap();
        let rewrite = script.apply(&script.layout().unwrap(), &ApplyOptions::default()).unwrap();
        assert_eq!(rewrite.bytes, fs::read(script.path()).unwrap(), "{name}");
    }
}

/// The flags that a layout without virtual or uneven stages stands for.
fn flags_of(layout: &Layout) -> Flags {
    let full = layout.recompute.is_whole();
    [
        ("--tensor-model-parallel-size", layout.tp.to_string(), true),
        ("--pipeline-model-parallel-size", layout.pp.to_string(), true),
        ("--micro-batch-size", layout.mbs.to_string(), true),
        ("--sequence-parallel", "true".into(), layout.sp),
        ("--use-distributed-optimizer", "true".into(), layout.dist_opt),
        ("--recompute-granularity", "full".into(), full),
        ("--recompute-method", "uniform".into(), full),
        ("--recompute-num-layers", "1".into(), full),
    ]
    .into_iter()
    .filter_map(|(name, value, on)| on.then(|| (name.to_owned(), value)))
    .collect()
}

#[test]
fn bash_passes_the_new_layout_and_all_else_unchanged() {
    let layouts = [
        Layout { sp: true, mbs: 2, dist_opt: true, recompute: Recompute::Full, ..layout(2, 4) },
        Layout { mbs: 2, ..layout(1, 2) },
        Layout { sp: true, dist_opt: true, ..layout(2, 1) },
    ];
    let dashed =
        |flags: Flags| -> Flags { flags.into_iter().map(|(k, v)| (k.replace('_', "-"), v)).collect() };
    for name in expected().keys() {
        let (folder, original) = (Folder::new(), fs::read_to_string(samples().join(name)).unwrap());
        let before = dashed(folder.run(&original));
        for layout in &layouts {
            let (text, notes) =
                folder.apply(&original, layout).unwrap_or_else(|error| panic!("{name}: {error}"));
            let mut wanted = before.clone();
            wanted.retain(|flag, _| !notes.contains(&format!("dropped {flag}:")));
            wanted.extend(flags_of(layout));
            for size in ["--expert-model-parallel-size", "--context-parallel-size"] {
                wanted.entry(size.into()).and_modify(|value| *value = "1".into());
            }
            assert_eq!(dashed(folder.run(&text)), wanted, "{name}: {layout:?}");

            let read_back = folder.read(&text).unwrap().layout().unwrap();
            assert_eq!(Layout { dp: 1, ..read_back }, *layout, "{name}");
            assert_eq!(text.lines().next(), original.lines().next(), "{name}");
            assert_eq!(text.lines().last().map(is_comment), original.lines().last().map(is_comment));
            assert_eq!(text.replace("\r\n", "").contains('\n'), original.replace("\r\n", "").contains('\n'));
            for comment in original.lines().filter(|line| is_comment(line)) {
                assert!(text.contains(comment), "{name} lost {comment}");
            }
        }
    }
}

fn is_comment(line: &str) -> bool {
    line.starts_with('#')
}

#[test]
fn only_the_edited_words_change() {
    let original = fs::read_to_string(samples().join("glm-9b-crlf.sh")).unwrap();
    let wanted = Layout { num_layer_list: vec![21, 19], dist_opt: true, ..layout(1, 2) };
    let expected = original
        .replace("TP=2 ", "TP=1 ")
        .replace("PP=4 ", "PP=2 ")
        .replace("10,11,11,8", "21,19")
        .replace("    --sequence-parallel \\\r\n", "")
        .replace("$PP \\\r\n", "$PP \\\r\n    --use-distributed-optimizer \\\r\n");
    assert_eq!(Folder::new().apply(&original, &wanted).unwrap().0, expected);
}

#[test]
fn uneven_and_virtual_stages_come_in_the_scripts_dialect() {
    let uneven = |list: &[u32]| Layout { num_layer_list: list.to_vec(), ..layout(2, list.len() as u32) };
    for (name, wanted, flag, value) in [
        ("llama-7b-quoted.sh", uneven(&[7, 9, 9, 7]), "--decoder-first-pipeline-num-layers", "7"),
        ("llama-7b-quoted.sh", uneven(&[7, 9, 8, 8]), "--num-layer-list", "7,9,8,8"),
        ("falcon-40b-underscores.sh", uneven(&[21, 20, 19]), "--decoder_last_pipeline_num_layers", "19"),
        ("llama-70b-sourced.sh", uneven(&[19, 21, 21, 19]), "--decoder-last-pipeline-num-layers", "19"),
        ("gpt-30b-slurm.sh", uneven(&[25, 23]), "--pipeline-model-parallel-layout", "Et*25|t*23L"),
        (
            "gpt-1b-one-line.sh",
            Layout { vpp: 2, ..uneven(&[14, 10]) },
            "--num-virtual-stages-per-pipeline-rank",
            "2",
        ),
        ("glm-9b-crlf.sh", Layout { vpp: 5, ..layout(2, 4) }, "--num-layers-per-virtual-pipeline-stage", "2"),
        (
            "mixtral-8x7b-msrun.sh",
            Layout { ep: 8, cp: 2, ..layout(1, 4) },
            "--context-parallel-algo",
            "megatron_cp_algo",
        ),
    ] {
        let folder = Folder::new();
        let (text, _) = folder.apply(fs::read(samples().join(name)).unwrap(), &wanted).unwrap();
        assert_eq!(folder.run(&text)[flag], value, "{name}");
        assert_eq!(Layout { dp: 1, ..folder.read(&text).unwrap().layout().unwrap() }, wanted, "{name}");
    }
}
