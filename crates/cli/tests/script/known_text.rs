//! Builtins and small programs at work on text that stands in the script, against bash.

use crate::bash::{Folder, shown};

/// Each line sets `R`. All of a list run in one shell, each in a subshell of its own.
fn assert_read_as_bash_reads(cases: &str) {
    let cases: Vec<String> = cases.trim().lines().map(|case| case.trim().replace('⏎', "\n")).collect();
    let mut text = String::from("FLAGS=()\n");
    for (index, case) in cases.iter().enumerate() {
        text += &format!(
            "case_{index}() {{\n{case}\necho \"<$R>\"\n}}\nFLAGS+=(--c{index} \"$(case_{index})\")\n"
        );
    }
    text += "torchrun pretrain_gpt.py \"${FLAGS[@]}\"\n";
    let folder = Folder::new();
    let ours = shown(&folder.read(&text).unwrap());
    let bashs = folder.run(&text);
    let mut differences = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let flag = format!("--c{index}");
        if ours.get(&flag) != bashs.get(&flag) {
            differences.push(format!("{case}\n  ours {:?}\n  bash {:?}", ours.get(&flag), bashs.get(&flag)));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn input_that_stands_in_the_script_is_read() {
    assert_read_as_bash_reads(
        r#"
        W=4; read -r -d "" R <<END⏎  --tp $W⏎  --pp 1⏎END
        read -d '' R <<'END' || true⏎a \⏎b\ c $x⏎END
        read A B C <<< " 1  2 3 4 "; R="$A|$B|$C"
        IFS=, read -r A B C <<< "1,,3,"; R="$A|$B|$C"
        IFS=', ' read -ra A <<< "1 , 2,,3"; R="${#A[@]} ${A[*]}"
        IFS=x read TP PP <<< 4x2; R=$((TP * PP))$IFS
        read <<< "  kept "; R=$REPLY
        while IFS== read -r K V; do R+="[$K:$V]"; done <<END⏎a=1⏎⏎b=2=3⏎END
        while read A; do R+=$A; done < <(printf '%s\n' 1 2 3)
        R=$(printf 'a\nb' | { read A; read B || B+=!; echo $B$A; })
        R=1; echo 2 | read R
        mapfile -t A <<END⏎a b⏎c⏎END⏎R="${#A[@]}${A[1]}"
        readarray -td, A < <(printf 1,2,3); R=${A[2]}
        set -- -t 4 -xp2 -- rest; while getopts t:p:x O; do R+="$O=$OPTARG "; done; shift $((OPTIND - 1)); R+=$1
        set -- -z -t; while getopts :t: O; do R+="$O=$OPTARG "; done
        eval set -- "$(getopt -o t:v --long pp:,fast -n x -- a -t4 --pp=2 --fast -v --pp "it's")"; R="$*"
        "#,
    );
}

#[test]
fn filters_on_known_text_give_what_the_programs_do() {
    assert_read_as_bash_reads(
        r#"
        R=$(echo TP=4=x | cut -d= -f1; echo a,b,c,d | cut -d , -f 2-3,1; echo abc | cut -c2-; echo x | cut -d: -f2)
        R=$(echo 0,1,2,3 | tr ',' '\n' | wc -l)$(wc -w <<< "a b")$(echo -n abc | wc -c)
        R=$(echo Llama-7b | tr a-z A-Z; echo AB | tr '[:upper:]' '[:lower:]'; echo 'a  b' | tr -s ' ')
        R=$(echo 'a 1,2' | tr -d ' ,'; echo 0,1,2 | tr -cd , | wc -c)
        R=$(seq 5 | head -n 2; seq 5 | tail -1; seq 4 | tail -n +3; seq 3 | head -n -2; echo abc | head -c 2)
        R=$(seq -s, 0 2 7; seq 3 | paste -sd+ -; seq 3 1; expr 7 / 2 - 1)
        R=$(printf '%s\n' 10 9 9 2 | sort -n | uniq | xargs; echo a/b | rev | cut -d/ -f1)
        R=$(echo llama-13b | sed 's/.*-\([0-9]*\)b/\1/'; echo a,b,c | sed -e 's/,/ /g' -e 's|a|[&]|')
        R=$(echo tp4_pp2 | sed -E 's/tp([0-9]+)_pp([0-9]+)/\2 \1/'; seq 3 | sed -n 2p; seq 3 | sed '/2/d;$d')
        R=$(echo ' a b ' | sed 's/^[[:space:]]*//;s/ *$//'; echo abc | sed 's/b*/-/g'; printf a | sed s/a/b/)x
        R=$(echo 13b-tp4 | grep -oE '[0-9]+' | tail -n1; printf '# a\nb\n' | grep -v '^#'; echo a+ | grep -c 'a+')
        if echo Qwen-MoE | grep -qi moe; then R=1; fi; echo x | grep -q y || R+=2
        R=$(echo 0,1,2 | awk -F, '{print NF}'; echo 'a b c' | awk '{ print $NF, $1 "-" $(NF-1) }')
        R=$(awk 'BEGIN { print int(7 / 2), 2 ^ 10, 1 / 3, 3e-2 }'; awk -v n=5 'BEGIN {printf "%d %.2f", n / 2, n / 4}')
        R=$(printf '1 2\n3 4\n' | awk 'NR == 2 {print $1 * $2}'; seq 4 | awk 'END {print NR}')
        R=$(cat <<END | tee /dev/null | tr '\n' ' '⏎--a 1⏎--b 2⏎END⏎)
        R=$(basename a/train.sh .sh; basename /a/b/; dirname /a/b/; dirname /a)
        A=$'tp=4\npp=2'; R=$(awk -F= '$1 == "pp" {print $2}' <<< "$A"; awk '/^t/ {print}' <<< "$A"; grep -m1 p <<< "$A"; expr 4 \> 3)
        set -o pipefail; echo a | grep b | cat || R=failed
        "#,
    );
}

/// Not every machine has `bc` to compare with.
#[test]
fn bc_calculates_in_whole_numbers() {
    let text = "torchrun pretrain_gpt.py --a $(echo '300 * 1000^3 / (1024 * 2048)' | bc; bc <<< '7 % 4 > 2')";
    assert_eq!(shown(&Folder::new().read(text).unwrap())["--a"], "143051 1");
}

#[test]
fn words_and_builtins_are_read_as_bash_reads_them() {
    assert_read_as_bash_reads(
        r#"
        R=$(printf '%05d|%-3s|%3s|%.2f|%x|%%|%b|%q ' -42 a b 1.5 255 'x\ty' 'a b'; printf '%s,' 1 2 3; printf -- '-%s' x)
        R=$(echo -e 'a\tb\\c\x41')$'\'\101'
        R=$(echo {a,b}{1..2} x{0..8..4} {3..1} {c..e} a{,b} "{a,b}" ${U:-{a}})
        [[ llama-70b =~ ([0-9]+)b$ ]] && R=${BASH_REMATCH[1]}; P='^[0-9]+$'; [[ 1a =~ $P ]] || R+=!
        [[ a.b =~ "a.b" && ! axb =~ a"."b ]] && R=1; [[ tp2 =~ ^(tp|pp)(.) || x =~ (x) ]] && R+=${BASH_REMATCH[2]}
        A=' a b '; B=word; R="${A//[[:space:]]/}${B^}${B@U}${A@Q}"; [[ 5 == [![:alpha:]] ]] && R+=1
        add() { local -n L=$1; L+=("$2"); L[0]=z; }; A=(a); add A b; R="${A[*]}"
        declare -l A=ABC; declare -u B; B=x; declare -A M=([k]=1); M+=([k]=2); [[ -v M[k] ]] && R=$A$B${M[@]}
        A=7B; R=$(case $A in 7B) echo "it's";; *) echo 2;; esac)$(cat <<END⏎it's :) $(echo "$A")⏎END⏎)
        R=$( ( (echo a) ) ); for ((i = 0;; i++)); do ((i > 1)) && break; R+=$i; done
        f() { return 3; }; f; R=$?; (exit 4); R+=$?; false; R+=$?
        shopt -s nocasematch lastpipe; echo Ab | read A; [[ $A == [a-b]B && $A =~ ^aB ]] && R=1
        OLD=$IFS; IFS=,; IFS=$OLD; A="a b"; set -- $A; R=$#
        A=1,,3; IFS=,; set -- $A; R=$#
        for i in $(seq 1 $((2 * 1))) "a*"; do R+=$i; done
        cd /usr; pushd /tmp > /dev/null; popd > /dev/null; R=$PWD; cd /; cd - > /dev/null; R+=$PWD
        R=$({ echo a; } > /dev/null; echo b)$((10#08))
        "#,
    );
}

#[test]
fn what_bash_accepts_is_no_syntax_error() {
    let folder = Folder::new();
    for text in [
        "exec &> >(tee -a log)",
        "exec &>> >(tee log)",
        "exec > >(tee log) 2>&1",
        "echo a |& tee log",
        "exec {lock}> lock; exec {lock}>&-",
        "for ((;;)) { break; }",
        "cat >& >(tee log)",
        "select A in a b; do break; done",
        "function f { :; }; function g() ( : )",
        "A=$(case a in a) echo 1;; esac)",
        "A=$(cat <<END\nit's (\nEND\n)",
        "A=$(\n# it's a remark\necho 1\n)",
        "( (echo a) )",
        "A=$( (echo a) | cat)",
        "[[ a =~ ^(a|b)$ ]]",
        "shopt -s extglob\ncase a in @(a|b)) ;; esac",
        "A=(\n  --a 1 # it's\n  --b 2\n)",
        "diff <(echo a) <(echo b) > /dev/null",
        "time -p true; ! ! true",
        "case a in\n(a) ;;\nb) A=1\nesac",
        "if [[ -n a &&\n -n b ]]; then :; fi",
        "A=${B:-'}'}; C=\"${B:-\"x\"}\"",
        "cat <<A <<B\na\nA\nb\nB",
        "(( A = (1 + 2) * (3) )); (( B = 1 << 2, C = A > B ? 1 : 0 ))",
        "for a; do :; done; for a\ndo :; done",
    ] {
        let script = folder.read(format!("{text}\ntorchrun pretrain_gpt.py --num-layers 8\n"));
        assert_eq!(
            script.map(|script| script.model().num_layers).map_err(|error| error.to_string()),
            Ok(Some(8)),
            "{text}"
        );
    }
}

#[test]
fn what_a_filter_cannot_be_sure_of_stays_unknown() {
    let folder = Folder::new();
    for setup in [
        "R=$(nvidia-smi -L | wc -l)",
        "R=$(wc -l < hosts)",
        "R=$(echo 4 | cut -f1 hosts)",
        "R=$(echo 4 | ./cut -f1)",
        "R=$(echo ab | sed -E 's/a|ab/4/')",
        "R=$(echo 'scale=2; 1/3' | bc)",
        "R=$(echo 4 | awk '{n += $1} END {print n}')",
        "R=$(printf '%s\\n' b A | sort)",
        "read A R <<< \"$(hostname) 4\"",
        "R=0; while read A; do R=$((R + 1)); done < <(cat hosts)",
        "[[ $(hostname) =~ ([0-9]) ]]; R=${BASH_REMATCH[1]}",
        "select R in 1 2; do break; done",
    ] {
        let report = folder.read(format!("{setup}\ntorchrun pretrain_gpt.py --tp $R\n")).unwrap().report();
        assert_eq!(report.unknown, ["--tp"], "{setup}");
    }
}

#[test]
fn flags_that_pass_through_read_and_filters_can_be_rewritten() {
    let folder = Folder::new();
    let flags = "--num-layers 8\n--global-batch-size 8\n--tensor-model-parallel-size 4\n--sequence-parallel\n--save $(date +%F)";
    for setup in [
        format!("read -r -d '' A <<END\n{flags}\nEND"),
        format!("A=$(cat <<END | tr '\\n' ' '\n{flags}\nEND\n)"),
    ] {
        let text = format!("{setup}\ntorchrun --nproc_per_node 8 pretrain_gpt.py $A\n");
        let passed = folder.run(&folder.apply(text, &crate::bash::layout(2, 1)).unwrap().0);
        assert_eq!(passed["--tensor-model-parallel-size"], "2");
        assert!(!passed.contains_key("--sequence-parallel"));
    }
}
