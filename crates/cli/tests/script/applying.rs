//! Rewrites whose difficulty is in the script or in the layout.

use profile_agent_core::job::{Layout, Recompute};
use profile_agent_script::{ApplyOptions, layout_flags};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::bash::{Folder, layout};

const TP: &str = "--tensor-model-parallel-size";
const PP: &str = "--pipeline-model-parallel-size";
const START: &str =
    "CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc_per_node 8 pretrain_gpt.py --num-attention-heads 16";

fn script(flags: &str) -> String {
    format!("{START} --global-batch-size 64 {flags}\n")
}

#[test]
fn a_removal_keeps_its_neighbours_and_the_chain() {
    for (before, after) in [
        ("RUN \\\n  --sequence-parallel\necho done\n", "RUN\necho done\n"),
        ("RUN \\\n  --sequence-parallel # why\necho done\n", "RUN # why\necho done\n"),
        ("RUN \\\n  --sequence-parallel --bf16 \\\n  --lr 1", "RUN \\\n  --bf16 \\\n  --lr 1"),
        ("RUN \\\n  --sequence-parallel | cat", "RUN \\\n  | cat"),
        ("RUN --sequence-parallel --bf16 --sequence-parallel", "RUN --bf16"),
        ("A=--sequence-parallel\nRUN $A", "A=\nRUN $A"),
        ("A=\"--sequence-parallel\"\nRUN $A", "A=\"\"\nRUN $A"),
        (
            "A=(\"--recompute-granularity\" \"selective\" --bf16)\nRUN \"${A[@]}\"",
            "A=(--bf16)\nRUN \"${A[@]}\"",
        ),
        ("A=(\n \"--recompute-granularity selective\"\n)\nRUN ${A[@]}", "A=(\n)\nRUN ${A[@]}"),
        ("G=selective\nRUN --recompute-granularity=\"$G\" --bf16", "G=selective\nRUN --bf16"),
    ] {
        let spell = |text: &str| text.replace("RUN", script("--num-layers 8").trim_end());
        assert_eq!(Folder::new().apply(spell(before), &layout(1, 1)).unwrap().0, spell(after));
    }
}

#[test]
fn a_variable_that_others_depend_on_stays() {
    for dependent in ["--save ckpt/tp$TP", "--save $(date +%F)/tp$TP", "--seed $((RANDOM * TP))"] {
        let text = format!("TP=4\n{}", script(&format!("--num-layers 8 {TP} $TP {dependent}")));
        let (new, notes) = Folder::new().apply(&text, &layout(2, 1)).unwrap();
        assert_eq!(new, text.replace("size $TP", "size 2"));
        assert!(notes.contains("line 1"), "{notes}");
    }
    let text =
        format!("N=8\ntorchrun --nproc_per_node $N train.py --num-layers 8 --global-batch-size 8 {TP} $N");
    assert_eq!(Folder::new().apply(&text, &layout(2, 1)).unwrap().0, text.replace("size $N", "size 2"));
}

#[test]
fn the_experts_get_a_size_of_their_own_without_moving_tp() {
    let flags = format!("--num-layers 8 --num-experts 8 --sequence-parallel {TP} $TP");
    let wanted = Layout { sp: true, etp: Some(1), ..layout(4, 1) };
    for stated in ["", "--expert-tensor-parallel-size $TP", "--expert-tensor-parallel-size 2"] {
        let folder = Folder::new();
        let (new, _) =
            folder.apply(format!("TP=2\n{}", script(&format!("{flags} {stated}"))), &wanted).unwrap();
        let passed = folder.run(&new);
        assert_eq!((&*passed[TP], &*passed["--expert-tensor-parallel-size"]), ("4", "1"), "{new}");
    }
}

#[test]
fn values_that_only_tune_the_layout_follow_their_formulas() {
    let text = |tp: u32, cp: u32| {
        let derived =
            "--pad-to-multiple-of $((4*TP*CP)) --expert-tensor-parallel-size $TP --no-pad-to-seq-lengths";
        let flags = format!(
            "--num-layers 8 --num-experts 8 --sequence-parallel {TP} $TP --context-parallel-size $CP"
        );
        format!("TP={tp}\nCP={cp}\n{}", script(&format!("{flags} {derived}")))
    };
    let (folder, wanted) = (Folder::new(), Layout { sp: true, cp: 2, ..layout(4, 1) });
    let (new, notes) = folder.apply(text(2, 1), &wanted).unwrap();
    assert_eq!(new, text(4, 2));
    assert!(notes.contains("--pad-to-multiple-of follows the layout, and is now 32"), "{notes}");

    // A ring cuts each sample into 2·cp parts, which this formula forgets.
    let wanted = Layout { sp: true, cp: 4, ..layout(1, 1) };
    let (new, _) = folder.apply(text(1, 1).replace("4*TP", "TP"), &wanted).unwrap();
    assert_eq!(folder.run(&new)["--pad-to-multiple-of"], "8");
}

#[test]
fn tensor_parallelism_gets_the_one_queue_that_megatron_asks_for() {
    let command =
        format!("torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --global-batch-size 8 {TP} 1\n");
    for (before, after) in [
        ("", "ONE\n"),
        ("#!/bin/bash\n#SBATCH -N 1\n\n# Why.\n", "#!/bin/bash\n#SBATCH -N 1\nONE\n\n# Why.\n"),
        ("export CUDA_DEVICE_MAX_CONNECTIONS=32\n", "ONE\n"),
        ("unset CUDA_DEVICE_MAX_CONNECTIONS\n", "unset CUDA_DEVICE_MAX_CONNECTIONS\nONE\n"),
    ] {
        let (new, notes) = Folder::new().apply(format!("{before}{command}"), &layout(2, 1)).unwrap();
        let after = after.replace("ONE", "export CUDA_DEVICE_MAX_CONNECTIONS=1");
        assert_eq!(new, after + &command.replace("size 1", "size 2"));
        assert!(notes.contains("exported CUDA_DEVICE_MAX_CONNECTIONS=1"), "{notes}");
    }
}

#[test]
fn a_switch_that_takes_a_truth_value_gets_one() {
    let text = |on: bool| script(&format!("--num-layers 8 {TP} 2 --sequence_parallel {on}"));
    assert_eq!(Folder::new().apply(text(true), &layout(2, 1)).unwrap().0, text(false));
    assert_eq!(Folder::new().apply(text(false), &Layout { sp: true, ..layout(2, 1) }).unwrap().0, text(true));
}

#[test]
fn a_global_batch_that_was_left_out_is_pinned() {
    let folder = Folder::new();
    let (text, _) =
        folder.apply(format!("{START} --num-layers 8 --micro-batch-size 2"), &layout(2, 1)).unwrap();
    assert_eq!(folder.run(&text)["--global-batch-size"], "16");
}

#[test]
fn deepspeeds_file_follows_the_flags() {
    let folder = Folder::new();
    let json =
        "cat > ds.json <<END\n{\"train_batch_size\": $G, \"train_micro_batch_size_per_gpu\": $M}\nEND\n";
    let flags = "--num-layers 8 --micro-batch-size $M --global-batch-size $G --deepspeed_config ds.json";
    let (text, _) =
        folder.apply(format!("M=4\nG=$((M * 16))\n{json}{START} {flags}"), &layout(1, 1)).unwrap();
    assert_eq!(folder.run(&text)["--micro-batch-size"], "1");
    let written = std::fs::read_to_string(folder.path("ds.json")).unwrap();
    assert_eq!(written, "{\"train_batch_size\": 64, \"train_micro_batch_size_per_gpu\": 1}\n");
}

#[test]
fn padding_is_redone_and_the_real_layers_stay() {
    let text = script(&format!("--num-layers 32 --noop-layers 0,31 {PP} 4 --stage sft"));
    let listed = Layout { num_layer_list: vec![7, 8, 8, 7], ..layout(1, 4) };
    for (wanted, layers, noop, list) in [
        (layout(1, 2), "30", None, None),
        (layout(1, 8), "32", Some("0,31"), None),
        (listed.clone(), "32", Some("0,31"), None),
        (Layout { num_layer_list: vec![6, 8, 8, 8], ..listed }, "30", None, Some("6,8,8,8")),
        (Layout { vpp: 3, ..layout(1, 4) }, "36", Some("26,29,32,35,20,23"), None),
    ] {
        let folder = Folder::new();
        let new = folder.apply(&text, &wanted).unwrap().0;
        let flags = folder.run(&new);
        let set = |list: &str| list.split(',').map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
        assert_eq!(flags["--num-layers"], layers);
        assert_eq!(flags.get("--noop-layers").map(|list| set(list)), noop.map(set));
        assert_eq!(flags.get("--num-layer-list").map(String::as_str), list);
        assert_eq!(folder.read(&new).unwrap().model().num_layers, Some(30));
    }
}

#[test]
fn padding_stays_where_another_flag_counts_it() {
    let text = script(&format!("--num-layers 8 --noop-layers 7 {PP} 2 --ratios 0 0 4 4 4 4 4 0"));
    assert!(Folder::new().apply(&text, &layout(1, 1)).unwrap().0.contains("--num-layers 8 --noop-layers 7"));
    let listed = Layout { num_layer_list: vec![2, 5], ..layout(1, 2) };
    assert!(Folder::new().apply(&text, &listed).unwrap_err().to_string().contains("--ratios counts"));
}

#[test]
fn flags_that_the_layout_makes_illegal_go_and_are_named() {
    let dependents = [
        "--use-ascend-mc2",
        "--moe-fb-overlap",
        "--recompute-in-advance",
        "--schedules-method dualpipev",
        "--overlap-param-gather",
        "--cp-window-size 2",
    ];
    let old =
        format!("--num-layers 8 --num-experts 8 {PP} 2 --context-parallel-size 4 --overlap-grad-reduce");
    let (text, notes) =
        Folder::new().apply(script(&format!("{old} {}", dependents.join(" "))), &layout(1, 1)).unwrap();
    assert_eq!(text, script(&old.replace("size 2", "size 1").replace("size 4", "size 1")));
    for flag in dependents.map(|flag| flag.split(' ').next().unwrap()) {
        assert!(notes.contains(&format!("dropped {flag}: it needs")), "{notes}");
    }
}

#[test]
fn a_checkpoint_is_mentioned_when_its_split_changes() {
    let text = script("--num-layers 8 --load ckpt --ckpt-format torch");
    let notes = |layout| Folder::new().apply(&text, &layout).unwrap().1;
    assert!(notes(layout(2, 1)).contains("ckpt is split for the old layout, and must be converted"));
    assert_eq!(notes(Layout { mbs: 2, recompute: Recompute::Full, ..layout(1, 1) }), "");
}

#[test]
fn a_sourced_file_is_filtered_or_overridden_and_never_edited() {
    let folder = Folder::new();
    let shared =
        format!("A=\"{TP} 4 --recompute-granularity selective --bf16\"\nB=(--sequence-parallel --lr 1)\n");
    folder.file("shared.env", &shared);
    let (text, _) = folder
        .apply(format!(". ./shared.env\n{}", script("--num-layers 8 $A ${B[@]}")), &layout(2, 1))
        .unwrap();
    assert_eq!(folder.run(&text), folder.run(&script(&format!("--num-layers 8 {TP} 2 --bf16 --lr 1"))));
    assert_eq!(std::fs::read_to_string(folder.path("shared.env")).unwrap(), shared);

    let error =
        folder.apply(format!("#!/bin/sh\n. ./shared.env\n{}", script("--num-layers 8 $A")), &layout(2, 1));
    assert!(error.unwrap_err().to_string().contains("shared.env:1: --recompute-granularity has to go"));
}

#[test]
fn what_is_illegal_or_unsure_is_refused() {
    let plain = script("--num-layers 8");
    for (text, wanted, message) in [
        (plain.clone(), layout(3, 1), "tp 3 does not divide 8 devices".to_owned()),
        (plain.clone(), Layout { ep: 2, ..layout(1, 1) }, "ep 2 needs a model with experts".into()),
        (plain.clone(), Layout { mbs: 3, ..layout(1, 1) }, "does not divide the global batch size 64".into()),
        (plain.clone(), Layout { vpp: 3, ..layout(1, 2) }, "pp 2 × vpp 3 does not divide 8 layers".into()),
        (plain, Layout { num_layer_list: vec![4, 5], ..layout(1, 2) }, "sums to 9".into()),
        (
            format!("\nL=$(cat n)\n{}", script("--num-layers $L")),
            layout(1, 1),
            ":2: --num-layers cannot be known".into(),
        ),
        (script(&format!("--num-layers 8 {TP} $TP")), layout(1, 1), format!(":1: {TP} gets no value")),
        (
            format!("X=$(cat x)\n{}", script("--num-layers 8 $X")),
            layout(1, 1),
            ":1: $X cannot be known".into(),
        ),
        (
            format!("[ -e /x ] && S=--sequence-parallel\n{}", script("--num-layers 8 $S")),
            layout(2, 1),
            ":1: --sequence-parallel cannot be known".into(),
        ),
        (
            script(&format!("{PP} 2 --hybrid-layer-pattern 'M-|M*'")),
            layout(1, 1),
            "fixes the pipeline stages".into(),
        ),
        ("torchrun train.py --epochs 3".into(), layout(1, 1), "nothing to rewrite".into()),
        (
            "torchrun train_fsdp2.py model.YAML".into(),
            layout(1, 1),
            "takes its settings from model.YAML. YAML is neither read nor rewritten".into(),
        ),
    ] {
        let error = Folder::new().apply(text, &wanted).unwrap_err().to_string();
        assert!(error.contains(&message), "{error}");
    }
}

#[test]
fn an_unknown_that_is_no_part_of_the_layout_is_harmless() {
    let text = format!(
        "A='{TP} 4'\n[ -d /c ] && A=\"$A --load /c\"\n{}",
        script("--num-layers 8 $A --data-path $1")
    );
    assert_eq!(Folder::new().apply(&text, &layout(2, 1)).unwrap().0, text.replace("size 4", "size 2"));
}

#[test]
fn other_encodings_keep_their_bytes() {
    let text = |tp: u32| format!("# 张量并行\nTP={tp}\n{}", script(&format!("--num-layers 8 {TP} $TP")));
    let gbk = |text: String| encoding_rs::GBK.encode(&text).0.into_owned();
    let utf16 = |text: String| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin = |text: String| [b"# caf\xe9\n", text.as_bytes()].concat();
    for encode in [gbk as fn(String) -> Vec<u8>, utf16, latin] {
        let script = Folder::new().read(encode(text(4))).unwrap();
        assert_eq!(script.apply(&layout(2, 1), &ApplyOptions::default()).unwrap().bytes, encode(text(2)));
    }
}

#[test]
fn tinkers_habits_are_an_option() {
    let options = ApplyOptions { like_tinker: true, global_batch_size: Some(32), ..ApplyOptions::default() };
    let wanted = Layout { dist_opt: true, num_layer_list: vec![4, 4], ..layout(1, 2) };
    let flags = layout_flags(&wanted, None, &options).unwrap().join(" ");
    let expected = "--micro-batch-size 1 --global-batch-size 32 --num-layer-list 4,4 --overlap-grad-reduce";
    assert_eq!(flags, format!("{TP} 1 {PP} 2 {expected} --use-distributed-optimizer"));

    let folder = Folder::new();
    let old = script("--num-layers 8 --context-parallel-size 1 --overlap-param-gather");
    let new = folder.read(old).unwrap().apply(&wanted, &options).unwrap().bytes;
    assert_eq!(
        folder.run(str::from_utf8(&new).unwrap()),
        folder.run(&script(&format!("--num-layers 8 {flags}")))
    );
}

fn layouts() -> impl Strategy<Value = Layout> {
    (0..2u32, 0..3u32, 1..3u32, 1..3u32, any::<[bool; 3]>(), 0..3).prop_map(
        |(tp, pp, vpp, mbs, on, recompute)| {
            let (tp, pp) = (1 << tp, 1 << pp);
            let mut layout = Layout { mbs, sp: on[0], dist_opt: on[1], ..layout(tp, pp) };
            layout.recompute = Recompute::from_parts(recompute == 1, None, recompute == 2);
            if pp > 1 && on[2] {
                layout.num_layer_list = vec![16 / pp; pp as usize];
                layout.num_layer_list[0] -= 1;
                layout.num_layer_list[pp as usize - 1] += 1;
            } else if pp > 1 {
                layout.vpp = vpp;
            }
            layout
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]
    #[test]
    fn any_layout_follows_any_other(
        form in prop::sample::select(vec![
            "RUN \\\n  FLAGS\n",
            "A=\"\n  FLAGS \\\n\"\nRUN $A\n",
            "A=(\n  FLAGS\n)\nRUN \"${A[@]}\"\n",
            "C=\"RUN FLAGS\"\neval \"$C\"\n",
            "bash -c 'RUN FLAGS'\n",
        ]),
        dialect in prop::sample::select(vec!["# MindSpeed-LLM\n", "# NPU\n", "# NCCL\n"]),
        sequence in prop::collection::vec(layouts(), 2),
    ) {
        let folder = Folder::new();
        let mut text = format!("{dialect}{form}").replace("RUN", START).replace("FLAGS", "--num-layers 16 --global-batch-size 64");
        for wanted in sequence {
            text = folder.apply(&text, &wanted).unwrap().0;
            let script = folder.read(&text).unwrap();
            prop_assert_eq!(crate::bash::shown(&script), folder.run(&text));
            prop_assert_eq!(Layout { dp: 1, ..script.layout().unwrap() }, wanted);
        }
    }
}
