//! The shell's constructs against bash, and what cannot be known without it.

use profile_agent_script::{Inputs, Script};

use crate::bash::{Folder, shown};

const LAUNCH: &str = "\ntorchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 ";

#[test]
fn constructs_are_read_as_bash_reads_them() {
    let mut differences = Vec::new();
    for (setup, flags) in [
        ("A=1; A+=2; B=$A$A; unset A", "--a x$A --b $B"),
        ("R=/r; N=n; OUT=$R/$N/logs", "--out $OUT"),
        (
            "A=(1 'b c'); A+=(d); A[5]=e",
            r#"--a "${A[@]}" --n ${#A[@]} --i ${A[1]} --k ${!A[@]} --z ${A[-1]}"#,
        ),
        ("A=(1 2 3); E=()", r#"--a "$(IFS=,; echo "${A[*]}")" "${E[@]}" --b "${A[@]:1}" --e """#),
        ("declare -A S=([7B]=32 [13B]=40); M=13B", "--a ${S[$M]}"),
        ("declare -i N=2*3; N+=4; let 'K = N / 3'; ((K++))", "--n $N --k $K --p $[N**2] --o $((010 + 0x10))"),
        (
            "E=; : ${D:=4}",
            r#"--a ${E:-x} --b ${E-y} --c ${D:+"--d $D"} ${D:+--e 1} --f "${U:-a b}" --g ${U:-${D}k}"#,
        ),
        (
            "P=/a/b.tar.gz",
            "--a ${P##*/} ${P%.*} ${P%%.*} ${P#/?} ${P/b/c} ${P//./-} ${P:1:3} ${P^^} ${#P} ${P/#\\/a/x}",
        ),
        ("T=tp; tp=4", "--a ${!T}"),
        ("f() { local N=$1; shift; R=$((N * $#)); return 1; }; N=9; f 3 a b || S=no", "--a $R $N $S"),
        ("size() { echo $(($1 * 2)); }", "--a $(size 4) `size 1` $(expr 3 \\* 4 + 1) $(printf '%s-%d' a 7)"),
        ("for i in 1 2 3 4; do [ $i = 2 ] && continue; [ $i = 4 ] && break; L=$L,$i; done", "--a $L"),
        ("for ((i = 0; i < 3; i++)); do L+=$i; done; for j in {1..2} $(seq 2); do L+=$j; done", "--a $L"),
        ("N=1; while [ $N -lt 20 ]; do N=$((N * 2)); done; until ((N < 9)); do ((N -= 9)); done", "--a $N"),
        (
            "set -- --tp 4 x; while [ $# -gt 0 ]; do case $1 in --tp) T=$2; shift;; esac; shift; done",
            "--a $T",
        ),
        ("case ab in a) R=1;; a[a-c]) R=2;& x) R+=3;; *) R=4;; esac", "--a $R"),
        ("if [[ abc == a* && ! -z x ]] && [ 1 -eq 1 -a a != b ]; then R=1; else R=2; fi", "--a $R"),
        (r#"if [ -n "$1" ]; then R=$1; else R=2; fi; X=$2"#, "--a $R ${X:-5}"),
        ("A=1; (A=2); A=3 true; echo | A=4; { B=5; }", "--a $A $B"),
        ("eval 'A=\"x  y\"'; N=B; eval $N=7", r#"--a "$A" --b $B"#),
        ("A=$(cat <<END\n--x 1 \\\n--y $((1 + 1))\nEND\n)", "$A"),
        ("A='数据 é'\nB=\"a\\\nb \\\" \\$\"", r#"--a "$A" --b "$B" --c a\ b'#'#"#),
        ("A=1", "--a $A `# a remark` --b $(basename /x/y.txt) $(dirname a/b/c) $(dirname $0)"),
    ] {
        let (folder, text) = (Folder::new(), format!("{setup}{LAUNCH}{flags}\n"));
        let script = folder.read(&text).unwrap();
        let (ours, bashs) = (shown(&script), folder.run(&text));
        differences.extend((ours != bashs).then(|| format!("{text}ours {ours:?}\nbash {bashs:?}")));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

#[test]
fn the_launch_is_found_behind_wrappers() {
    for text in [
        "main() { torchrun pretrain_gpt.py --num-layers \"$1\"; }\nmain 8",
        "export N=8; M=1\nsrun -l bash -c 'torchrun pretrain_gpt.py --num-layers $N$M'",
        "for try in 1 2; do torchrun pretrain_gpt.py --num-layers 8 && break; done",
        "while true; do torchrun pretrain_gpt.py --num-layers 8 || sleep 1; done",
        "while true; do\nN=$(ray status | grep -c NPU | head -1); for i in {1..30}; do :; done\n\
         if [ $N = 8 ]; then torchrun pretrain_gpt.py --num-layers 8; break; fi\ndone",
        "pkill -f pretrain_gpt.py\necho python train.py --num-layers 1\nX=1 numactl -N 0 python3 gpt.py --num-layers 8",
        "sbatch <<END\n#!/bin/bash\nsrun python pretrain_gpt.py \\\n --num-layers $((2 * 4))\nEND\n",
        "torchrun --nnodes 1 --no-python ./trainer --num-layers 8",
        "python -m torch.distributed.run -m my.trainer --num-layers 8",
    ] {
        assert_eq!(Folder::new().read(text).unwrap().model().num_layers, Some(8), "{text}");
    }
}

#[test]
fn reading_runs_nothing() {
    let folder = Folder::new();
    let mark = folder.path("mark").display().to_string();
    let text =
        format!("A=$(/usr/bin/touch {mark})\necho > {mark}\neval 'touch {mark}'\n`touch {mark}`{LAUNCH}");
    assert_eq!(folder.read(text).unwrap().model().num_layers, Some(8));
    assert!(!folder.path("mark").exists());
}

#[test]
fn what_only_running_could_tell_is_unknown_with_its_line() {
    for (setup, flags, unknown, line) in [
        ("\nN=$(nproc)\nTP=$((N / 2))", "--tp $TP", "--tp", 2),
        ("TP=$1", "--tp=$TP", "--tp", 1),
        ("TP=2\nif [ -d /data ]; then TP=4; fi", "--tp $TP", "--tp", 2),
        ("TP=2\ngrep -q a b && TP=4", "--tp $TP", "--tp", 2),
        ("TP=2\nread TP < file", "--tp $TP", "--tp", 2),
        ("TP=2\nfor f in *.txt; do TP=$((TP + 1)); done", "--tp $TP", "--tp", 2),
        ("f() { TP=1; [ -e /x ] && return; TP=2; }\nf", "--tp $TP", "--tp", 1),
        ("for i in 1 2; do TP=$i\n[ -e /x$i ] && break; done", "--tp $TP", "--tp", 2),
        ("case $(hostname) in a) TP=1;; *) TP=2;; esac", "--tp $TP", "--tp", 1),
        ("source missing.env", "--tp ${TP:-2}", "--tp", 1),
        (": ${TP:?}", "--tp ${TP:?}", "--tp", 2),
        ("A='--lr 1'\n[ -d /c ] && A=\"$A --load /c\"", "$A", "--load", 2),
        ("A=(--lr 1)\n[ -d /c ] && A+=(--load /c)", "\"${A[@]}\"", "--load", 2),
        ("EXTRA=$(cat flags.txt)", "--bf16 $EXTRA", "$EXTRA", 1),
    ] {
        let report = Folder::new().read(format!("{setup}{LAUNCH}{flags}\n")).unwrap().report();
        assert_eq!(report.unknown, [unknown], "{setup}");
        assert_eq!(report.unknown_details[0].line, line, "{setup}");
        assert!(!report.flags.contains_key(unknown));
        assert_eq!(report.flags["--num-layers"], "8");
    }
}

#[test]
fn many_unknown_conditions_stay_cheap_and_each_flag_is_named() {
    let choices: String = (0..60).map(|n| format!("[ -d /x{n} ] && A=\"--f{n} 1 $A\"\n")).collect();
    assert_eq!(Folder::new().read(format!("{choices}{LAUNCH}$A")).unwrap().report().unknown.len(), 60);
}

#[test]
fn a_broken_chain_is_pointed_out() {
    let report = Folder::new().read(format!("{LAUNCH}\\\n  # --lr 1 \\\n  --bf16")).unwrap().report();
    assert!(!report.flags.contains_key("--bf16"));
    assert!(report.warnings[0].contains("train.sh:4: --bf16 is run as a command"), "{:?}", report.warnings);
}

#[test]
fn unknown_values_can_be_supplied() {
    let folder = Folder::new();
    let path = folder.file("a.sh", format!("TP=$(nproc)\nPP=$1{LAUNCH}--tp $TP --pp $PP --ep ${{EP:-1}}"));
    let variables = [("TP".into(), "4".into()), ("EP".into(), "8".into())].into();
    let flags = shown(
        &Script::read_with(&path, Inputs { variables, arguments: vec!["2".into()], workspace: None })
            .unwrap(),
    );
    assert_eq!([&flags["--tp"], &flags["--pp"], &flags["--ep"]], ["4", "2", "8"]);
}

#[test]
fn a_toolkits_environment_file_hides_nothing() {
    let text =
        format!("source /opt/ascend-toolkit/set_env.sh\n[ -d /x ] || exit 1{LAUNCH}$UNSET --tp ${{TP:-2}}");
    let report = Folder::new().read(text).unwrap().report();
    assert_eq!((report.flags["--tp"].as_str(), report.unknown.len()), (Some("2"), 0));
}

#[test]
fn scripts_that_cannot_be_read_are_refused_with_the_line() {
    let deep = format!("\nA=$(({}1{}))", "(".repeat(5000), ")".repeat(5000));
    for (text, message) in [
        ("A=1\nB=\"open\nC=2", "train.sh:2: syntax error"),
        ("A=1\nfi\n", "train.sh:2: syntax error"),
        ("\nDATA=<your path>\n", "train.sh:2: syntax error in `DATA=<your path>`"),
        ("echo hello", "no command starts a training program"),
        ("\n[ -z \"$1\" ] && exit 2\ntorchrun train.py", "train.sh:2: the script ends here"),
        (
            "torchrun train.py --a 1\ntorchrun train.py --a 2",
            "train.sh:1: the script may start more than one",
        ),
        ("f() { f; }\nf", "train.sh:1: commands nest more than"),
        ("source train.sh", "nest more than"),
        ("A=A\necho $((A))", "nest more than"),
        ("A=x\nwhile :; do A=$A$A; done", "train.sh:2: the script expands to more than"),
        (deep.as_str(), "train.sh:2: brackets nest"),
        ("\0\0", "not a text file"),
        (&"#".repeat(2 << 20), "1 MiB at most"),
    ] {
        let error = format!("{:#}", Folder::new().read(text).unwrap_err());
        assert!(error.contains(message), "{error}");
    }
}
