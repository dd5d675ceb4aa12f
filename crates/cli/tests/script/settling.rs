//! `script apply`, `simulate` and `search` follow one book of rules.

use std::fs;
use std::process::{Command, Output};

use profile_agent_core::job::{Layout, Recompute, even_split};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::Value;

use crate::bash::Folder;

const MODEL: &str = "--hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 16 --seq-length 4096 \
                     --vocab-size 32000 --micro-batch-size 1 --global-batch-size 128 --bf16 --use-flash-attn";

/// Jobs of 22 real layers, each with flags that some layouts break.
const JOBS: [&str; 8] = [
    "--num-layers 22",
    "--num-layers 22 --use-fused-rmsnorm --use-ascend-mc2 --tensor-model-parallel-size 2 --sequence-parallel",
    "--num-layers 24 --noop-layers 22,23 --pipeline-model-parallel-size 2 --schedules-method dualpipev \
     --num-experts 8 --expert-model-parallel-size 2 --expert-tensor-parallel-size 1 --moe-fb-overlap \
     --first-k-dense-replace 1 --recompute-norm --recompute-norm-num-layers 24 --swap-optimizer \
     --use-distributed-optimizer",
    "--num-layers 22 --interleave-sliding-window 1024 --stage sft --no-pad-to-seq-lengths",
    "--num-layers 22 --stage sft --context-parallel-size 4 --context-parallel-algo hybrid_cp_algo \
     --ulysses-degree-in-cp 2 --recompute-granularity full --recompute-method uniform --recompute-num-layers 11",
    "--num-layers 22 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split \
     --pipeline-model-parallel-size 4 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
     --tensorboard-dir NCCL",
    "--num-layers 22 --cuda-graph-impl local --group-query-attention --num-query-groups 1",
    "--num-layers 22 --deepspeed --zero-stage 1 --checkpoint-activations",
];

const SWITCHES: [&str; 8] = [
    "",
    "",
    "",
    " --add-flag=--overlap-grad-reduce",
    " --drop-flag=--overlap-grad-reduce --drop-flag=--use-ascend-mc2",
    " --add-flag=--recompute-activation-function --add-flag=--recompute-activation-function-num-layers=2",
    " --add-flag=--reuse-fp32-param",
    " --drop-flag=--schedules-method",
];

fn folder_with(job: &str) -> Folder {
    let folder = Folder::new();
    folder.file("old.sh", format!("torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py {MODEL} {job}\n"));
    folder
}

fn run(folder: &Folder, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_profile-agent"));
    command.args(arguments.split_whitespace()).current_dir(folder.path("")).output().unwrap()
}

/// The first result, or the refusal.
fn simulate(folder: &Folder, arguments: &str) -> Result<Value, String> {
    let output = run(folder, &format!("simulate --json --memory-limit 12GiB --device a100 {arguments}"));
    match serde_json::from_slice::<Value>(&output.stdout) {
        Ok(mut document) => Ok(document["results"][0].take()),
        Err(_) => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}

fn layouts() -> impl Strategy<Value = Layout> {
    let sizes = (select(vec![1, 2]), select(vec![1, 2, 4]), select(vec![1, 1, 2]), select(vec![1, 1, 2, 3]));
    let recompute = select(vec![Recompute::Off, Recompute::Selective, Recompute::Full, Recompute::Layers(2)]);
    (sizes, 1..3u32, any::<bool>(), recompute, 0..3u32).prop_map(
        |((tp, pp, cp, vpp), mbs, dist_opt, recompute, moved)| {
            let mut layout = Layout { tp, sp: tp > 1, pp, cp, mbs, dist_opt, recompute, ..Layout::default() };
            if pp > 1 && moved > 0 {
                layout.num_layer_list = even_split(22, pp);
                layout.num_layer_list[0] -= moved;
                layout.num_layer_list[pp as usize - 1] += moved;
            } else if pp > 1 {
                layout.vpp = vpp;
            }
            layout
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 72, rng_seed: RngSeed::Fixed(14), ..ProptestConfig::default() })]
    #[test]
    fn whatever_apply_writes_simulate_accepts_at_the_same_price(job in select(&JOBS[..]), wanted in layouts(), ep in 1..3u32, etp in select(vec![None, Some(1), Some(2)]), switches in select(&SWITCHES[..])) {
        let folder = folder_with(job);
        let flags = Layout { ep: if job.contains("--num-experts") { ep } else { 1 }, etp, ..wanted }.flags() + switches;
        let applied = run(&folder, &format!("script apply old.sh {flags} -o new.sh"));
        let asked = simulate(&folder, &format!("--script old.sh {flags}"));
        prop_assert_eq!(applied.status.success(), asked.is_ok(), "{:?} {:?}", applied, asked);
        if let Ok(asked) = asked {
            // A program passes on the result's own flags, which also name the switches that the layout loses.
            run(&folder, &format!("script apply old.sh {} -o again.sh", asked["flags"].as_str().unwrap()));
            let written = simulate(&folder, "--script new.sh").map_err(TestCaseError::fail)?;
            let again = simulate(&folder, "--script again.sh").map_err(TestCaseError::fail)?;
            prop_assert_eq!((&again["time_ms"], &again["memory_mib"]), (&asked["time_ms"], &asked["memory_mib"]));
            prop_assert_eq!(serde_json::from_value::<Layout>(asked.clone())?.without_switches(), serde_json::from_value::<Layout>(written.clone())?);
            prop_assert_eq!(&asked["memory_mib"], &written["memory_mib"]);
        }
    }
}

#[test]
fn search_varies_the_experts_size_only_when_given_values() {
    let folder = folder_with("--num-layers 22 --num-experts 8 --expert-tensor-parallel-size 1");
    let search = |bound: &str| {
        let fixed = "--tp 4 --pp 1 --cp 1 --ep 2 --micro-batch-size 1 --dist-opt 1 --recompute 0";
        let output = run(&folder, &format!("search --script old.sh --device a100 --json {fixed} {bound}"));
        let mut document: Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut results = std::mem::take(document["results"].as_array_mut().unwrap());
        results.sort_by_key(|result| result["etp"].as_u64());
        results
    };
    let sizes = |results: &[Value]| results.iter().map(|result| result["etp"].clone()).collect::<Vec<_>>();
    assert_eq!(sizes(&search("")), [1]);
    let results = search("--etp 1-4");
    assert_eq!(sizes(&results), [1, 2, 4]);
    for result in &results {
        let flags = result["flags"].as_str().unwrap();
        let again = simulate(&folder, &format!("--script old.sh {flags}")).unwrap();
        assert_eq!((&again["etp"], &again["memory_mib"]), (&result["etp"], &result["memory_mib"]));
    }
    // Each doubling halves the experts' weights on a device.
    let memory: Vec<f64> = results.iter().map(|result| result["memory_mib"].as_f64().unwrap()).collect();
    assert!(memory[0] > memory[1], "{memory:?}");
}

#[test]
fn search_writes_what_it_priced_and_nothing_in_doubt() {
    for job in [JOBS[2], JOBS[3], JOBS[5], JOBS[7]] {
        let folder = folder_with(job);
        let bounds = "--micro-batch-size 1 --tp 1,2 --cp 1 --pp 2,4 --vpp 1-3";
        let output = run(
            &folder,
            &format!(
                "search --script old.sh --memory-limit 12GiB --device a100 {bounds} --top 3 --json -o out"
            ),
        );
        let notes = String::from_utf8_lossy(&output.stderr);
        for doubt in ["only the flags", "changes the model", "changes the routing", "may refuse", "--dialect"]
        {
            assert!(!notes.contains(doubt), "{job}: {notes}");
        }
        let document: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{job}: {notes}"));
        let scripts =
            fs::read_dir(folder.path(document["folder"].as_str().unwrap()).join("configs")).unwrap();
        let scripts: Vec<_> = scripts.map(|entry| entry.unwrap().path().display().to_string()).collect();
        let results = document["results"].as_array().unwrap();
        assert_eq!(results.len(), 3, "{job}");
        for (rank, result) in (1..).zip(results) {
            let script = scripts.iter().find(|path| path.contains(&format!("-rank{rank}_"))).unwrap();
            let written = simulate(&folder, &format!("--script {script}")).unwrap();
            for key in ["num_layer_list", "vpp", "recompute", "memory_mib", "time_ms"] {
                assert_eq!(written[key], result[key], "{job}: {key} of rank {rank}");
            }
        }
    }
}
