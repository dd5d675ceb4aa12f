//! What each way of running a job does to its time, with nothing measured.

use profile_agent_core::job::{Arguments, Cluster, Workload};
use profile_agent_planner::cost::{
    BlockProfile, CostModel, Estimate, Evidence, FittedRun, FullModel, MeasuredRun, PublishedRun,
    SpeedShifts, TimeTerms, fit_speeds, training_flops,
};
use profile_agent_planner::device::{Hardware, device_named};

/// A Llama of 7B as MindSpeed-LLM runs it. A later flag overrides one of these.
const LLAMA: &str = "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 \
    --seq-length 4096 --vocab-size 32000 --swiglu --bf16 --attention-dropout 0.0 --hidden-dropout 0.0 \
    --untie-embeddings-and-output-weights --normalization RMSNorm --position-embedding-type rope \
    --transformer-impl local --use-flash-attn --use-fused-rmsnorm --use-fused-rotary-pos-emb --use-fused-swiglu \
    --micro-batch-size 1 --global-batch-size 128 --use-distributed-optimizer";
const TP: &str = "--tensor-model-parallel-size 2 --sequence-parallel";
const EXPERTS: &str = "--num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 1024 --moe-grouped-gemm \
    --moe-shared-expert-intermediate-size 1024 --expert-model-parallel-size 4 --moe-token-dispatcher-type alltoall";
const RING: &str = "--context-parallel-size 4 --context-parallel-algo megatron_cp_algo";
const LORA: &str = "--lora-r 16 --lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2";
const FULL_RECOMPUTE: &str =
    "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1";

/// [`LLAMA`] with further flags, and without those that are written as `no:--flag`.
fn job(flags: &str) -> Workload {
    let dropped: Vec<_> = flags.split_whitespace().filter_map(|word| word.strip_prefix("no:")).collect();
    let words = LLAMA.split_whitespace().chain(flags.split_whitespace());
    let arguments = Arguments::from_command_line(
        words.filter(|word| !word.starts_with("no:") && !dropped.contains(word)),
    );
    Workload {
        model: arguments.model(),
        cluster: Cluster { devices: 8, devices_per_node: 8 },
        global_batch_size: arguments.global_batch_size().unwrap(),
        arguments,
    }
}

fn estimate_on(device: &str, flags: &str) -> Estimate {
    let job = job(flags);
    let hardware = Hardware::Known(device_named(device).unwrap().clone());
    let model = FullModel::fit(&Evidence { hardware, ..Evidence::default() }, &job);
    model.estimate(&job, &job.arguments.layout(Some(8)).unwrap()).unwrap()
}

fn terms(flags: &str) -> TimeTerms {
    estimate_on("910b2", flags).stages[0].time
}

/// The step time with `more` flags, over that without them.
fn slowdown(base: &str, more: &str) -> f64 {
    estimate_on("910b2", &format!("{base} {more}")).step_ns() / estimate_on("910b2", base).step_ns()
}

#[track_caller]
fn assert_within(value: f64, low: f64, high: f64) {
    assert!(low < value && value < high, "{value} is not between {low} and {high}");
}

#[test]
fn no_saving_of_memory_and_no_unfused_kernel_is_free() {
    let overlapped = format!("{EXPERTS} --moe-alltoall-overlap-comm");
    let zero_memory = format!("{overlapped} --moe-zero-memory level0");
    let mut wrong = Vec::new();
    for (base, more) in [
        ("", "--swap-optimizer"),
        ("", "--reuse-fp32-param"),
        ("", "--swap-attention"),
        ("--swap-attention", "--recompute-num-layers 8"),
        ("", "--recompute-activation-function"),
        ("", "--recompute-norm"),
        ("", "--loss-compute-mode chunk"),
        ("", "--output-layer-slice-num 4"),
        ("", "--no-gradient-accumulation-fusion"),
        ("", "no:--use-fused-rmsnorm"),
        ("", "no:--use-fused-rotary-pos-emb"),
        ("", "no:--use-fused-swiglu --no-bias-swiglu-fusion"),
        ("", "no:--use-flash-attn"),
        ("no:--use-flash-attn", "--no-masked-softmax-fusion"),
        (LORA, "--qlora"),
        (RING, "--attention-mask-type general"),
        (EXPERTS, "no:--moe-grouped-gemm"),
        (&overlapped, "--moe-zero-memory level0"),
        (&zero_memory, "--moe-zero-memory level1"),
        ("--mtp-num-layers 1", "--recompute-mtp-layer"),
    ] {
        let slowdown = slowdown(base, more);
        if slowdown <= 1.0001 {
            wrong.push((more, slowdown));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn every_overlap_and_fusion_gains() {
    let gathering = format!("{EXPERTS} --moe-token-dispatcher-type allgather");
    let mut wrong = Vec::new();
    for (base, more) in [
        ("", "--overlap-grad-reduce"),
        ("--overlap-grad-reduce", "--overlap-param-gather"),
        (TP, "--use-ascend-mc2"),
        (TP, "--use-ascend-coc --coc-parallel-num 4"),
        (TP, "--use-ascend-coc --coc-fused-kernel"),
        (RING, "--use-cp-send-recv-overlap"),
        (RING, "--use-fused-ring-attention-update"),
        (EXPERTS, "--moe-alltoall-overlap-comm"),
        (EXPERTS, "--moe-shared-expert-overlap"),
        (EXPERTS, "--moe-fb-overlap"),
        (EXPERTS, "--moe-permute-fusion"),
        (EXPERTS, "--gemm-gradient-accumulation-fusion"),
        (&gathering, "--moe-allgather-overlap-comm"),
        (&gathering, "--moe-permutation-async-comm"),
    ] {
        let slowdown = slowdown(base, more);
        if !(0.6..0.9999).contains(&slowdown) {
            wrong.push((more, slowdown));
        }
    }
    assert!(wrong.is_empty(), "{wrong:?}");
}

#[test]
fn an_overlap_with_nothing_to_hide_changes_nothing() {
    assert_eq!(slowdown(TP, "--use-ascend-coc"), 1.0, "CoC's default is one part");
    assert_eq!(slowdown("", "--use-ascend-mc2"), 1.0);
    let one_micro_batch = format!("{EXPERTS} --global-batch-size 8");
    assert_eq!(slowdown(&one_micro_batch, "--moe-fb-overlap"), 1.0);
}

#[test]
fn frozen_weights_have_no_gradients_to_compute_or_send() {
    let (full, lora) = (terms(""), terms(LORA));
    assert_within(lora.forward / full.forward, 1.0, 1.3);
    assert_within(lora.backward / full.backward, 0.55, 0.8);
    assert!(lora.gradient_sync < full.gradient_sync / 10.0);
    let flops = |flags| training_flops(&job(flags), &BlockProfile::default()).unwrap();
    assert_within(flops(LORA) / flops(""), 0.67, 0.72);
}

#[test]
fn dpo_runs_pairs_through_two_models() {
    let (two_samples, dpo) = (terms("--micro-batch-size 2 --global-batch-size 256"), terms("--stage dpo"));
    assert_within(dpo.forward / two_samples.forward, 1.95, 2.15);
    assert_within(dpo.backward / two_samples.backward, 0.99, 1.1);
}

#[test]
fn a_window_and_a_recurrent_mixer_cost_in_proportion_to_the_sequence() {
    let growth = |flags: &str| slowdown(&format!("{flags} --seq-length 32768"), "--seq-length 65536");
    assert!(growth("") > 2.8);
    assert_within(growth("--sliding-window 1024"), 1.95, 2.05);
    assert_within(growth("--mamba-d-ssm 8192"), 1.95, 2.05);
    assert_within(growth("--full-attention-interval 64"), 1.95, 2.05);
    let flops = |flags| training_flops(&job(flags), &BlockProfile::default()).unwrap();
    assert_eq!(flops("no:--use-flash-attn"), flops(""));
    assert!(flops("--sliding-window 1024") < flops(""));
}

#[test]
fn a_gated_mlp_has_a_third_product_whatever_its_function() {
    // MindSpeed has a fused kernel only for SwiGLU.
    assert_within(slowdown("", "no:--swiglu --geglu"), 1.0, 1.05);
    assert_within(slowdown("", "no:--swiglu"), 0.75, 0.88);
}

#[test]
fn each_method_of_recompute_repeats_its_own_layers() {
    let chunks = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4";
    let repeated = |flags: &str| terms(&format!("{chunks} {FULL_RECOMPUTE} {flags}")).recompute;
    let share = |flags| (16.0 * repeated(flags) / repeated("")).round();
    assert_eq!(share("--recompute-num-layers 2"), 16.0, "uniform counts the layers of a group");
    assert_eq!(share("--recompute-method block --recompute-num-layers 2"), 8.0);
    assert_eq!(
        share("--recompute-method block --recompute-num-layers 2 --enable-recompute-layers-per-pp-rank"),
        2.0
    );
}

#[test]
fn no_op_layers_take_no_time_and_dualpipev_shortens_the_bubble() {
    let stages = "--pipeline-model-parallel-size 4 --global-batch-size 32";
    let last_stage = |flags: &str| estimate_on("910b2", &format!("{stages} {flags}")).stages[3].time;
    let padded = last_stage("--num-layers-per-virtual-pipeline-stage 2 --noop-layers 30,31");
    assert_within(
        padded.forward / last_stage("--num-layers-per-virtual-pipeline-stage 2").forward,
        0.75,
        0.83,
    );
    // The output layer moves to the first stage.
    let folded = estimate_on("910b2", &format!("{stages} --schedules-method dualpipev"));
    assert!(folded.stages[0].time.forward > 1.05 * folded.stages[3].time.forward);
    assert_within(folded.stages[0].time.bubble / terms(stages).bubble, 0.1, 0.6);
}

#[test]
fn the_host_sets_the_pace_of_a_small_model() {
    let small =
        "--hidden-size 512 --ffn-hidden-size 1024 --num-attention-heads 4 --seq-length 256 --vocab-size 1024";
    assert_within(slowdown(small, "--micro-batch-size 2 --global-batch-size 256"), 1.0, 1.05);
    assert_within(slowdown("", "--micro-batch-size 2 --global-batch-size 256"), 1.8, 2.0);
}

#[test]
fn an_a3s_interval_is_wider_than_an_a2s() {
    let width = |device| {
        let [low, high] = estimate_on(device, TP).confidence.unwrap().time.interval(1.0);
        high / low
    };
    assert_within(width("910b2"), 1.3, 2.0);
    // Its two timed runs are 11% and 36% faster than predicted.
    assert_within(width("a3"), 1.4 * 1.4, 3.5);
}

#[test]
fn the_fit_of_speeds_finds_a_slower_device_in_spite_of_an_outlier() {
    let device = device_named("a100").unwrap();
    let mut slower = device.clone();
    slower.tflops *= 0.8;
    let evidence = Evidence { hardware: Hardware::Known(slower), ..Evidence::default() };
    let mut published = Vec::new();
    for flags in [
        "",
        TP,
        LORA,
        EXPERTS,
        FULL_RECOMPUTE,
        "--hidden-size 8192",
        "--seq-length 32768",
        "--seq-length 1024",
    ] {
        let job = job(flags);
        let layout = job.arguments.layout(Some(8)).unwrap();
        let step_ns = FullModel::fit(&evidence, &job).estimate(&job, &layout).unwrap().step_ns();
        let step_ns = Some(if flags == TP { 3.0 * step_ns } else { step_ns });
        let run = MeasuredRun { step_ns, ..MeasuredRun::new(job, layout) };
        published.push(PublishedRun { device: device.clone(), run, scatter: 0.02, weight: 1.0 });
    }
    let runs: Vec<_> = published.iter().map(|run| FittedRun::new(run).unwrap()).collect();
    let fitted = fit_speeds(&runs.iter().collect::<Vec<_>>());
    assert!(runs[0].error(&SpeedShifts::default()) < -0.1 && runs[0].error(&fitted).abs() < 0.02);
    assert_within(fitted.factors()["matmul_flops"], 0.75, 0.88);
}
