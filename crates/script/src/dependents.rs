//! Flags that stop the job when the layout under them changes.

use profile_agent_core::job::Layout;

use super::plan::Plan;
use super::settings::{ETP, GBS, is, number};
use super::stages::{self, LIST, Stages};

const GRAD_OVERLAP: &str = "--overlap-grad-reduce";
const PARAM_OVERLAP: &str = "--overlap-param-gather";
const SCHEDULE: &str = "--schedules-method";
const FB_OVERLAP: &str = "--moe-fb-overlap";
const ALLTOALL_OVERLAP: &str = "--moe-alltoall-overlap-comm";
const EXTEND_EP: &str = "--moe-tp-extend-ep";
const ALGORITHM: &str = "--context-parallel-algo";
const ULYSSES: &str = "--ulysses-degree-in-cp";
const WINDOW: &str = "--cp-window-size";
const COMM_TYPE: &str = "--cp-comm-type";
const HIERARCHY: &str = "--hierarchical-context-parallel-sizes";

/// Drops or adjusts each flag that `new` makes illegal, with a note for each.
pub fn settle(plan: &mut Plan, old: &Layout, new: &Layout, devices: Option<u32>, like_tinker: bool) {
    let stages = stages::read(&plan.values).ok();
    tensor(plan, new);
    context(plan, old, new, like_tinker);
    pipeline(plan, new, stages.as_ref(), devices);
    experts(plan, new, stages.as_ref(), devices);
    optimizer(plan, new, like_tinker);
}

fn require(plan: &mut Plan, holds: bool, need: &str, flags: &[&str]) {
    for flag in flags.iter().filter(|_| !holds) {
        plan.remove(flag, &format!("it needs {need}"));
    }
}

fn tensor(plan: &mut Plan, new: &Layout) {
    let flags = ["--tp-comm-overlap", "--use-ascend-mc2", "--mla-up-proj-tp-overlap"];
    require(plan, new.sp && new.tp > 1, "sequence parallelism with tp above 1", &flags);
    let flags = ["--distribute-saved-activations"];
    require(
        plan,
        new.tp > 1 && new.recompute.is_whole() && !new.sp,
        "tp above 1 and full recompute, without sp",
        &flags,
    );
    let grid =
        number(&plan.values, "--tp-x").unwrap_or(1).checked_mul(number(&plan.values, "--tp-y").unwrap_or(1));
    require(plan, grid == Some(new.tp), "--tp-x times --tp-y to be tp", &["--tp-2d", "--tp-x", "--tp-y"]);
}

fn context(plan: &mut Plan, old: &Layout, new: &Layout, like_tinker: bool) {
    let cp = new.cp;
    if cp == 1 {
        let flags = [ALGORITHM, ULYSSES, WINDOW, "--use-cp-send-recv-overlap", COMM_TYPE, HIERARCHY];
        return require(plan, old.cp == 1 && !like_tinker, "cp above 1", &flags);
    }
    let heads = number(&plan.values, "--num-attention-heads");
    let shares_heads =
        |size: u32| heads.is_none_or(|heads| heads.is_multiple_of(size.saturating_mul(new.tp)));
    let is_hybrid = plan.values.get(ALGORITHM).is_some_and(|name| name.starts_with("hybrid"));
    let degree = number(&plan.values, ULYSSES).filter(|_| is_hybrid);
    let is_valid = match degree {
        Some(degree) => degree < cp && cp.is_multiple_of(degree) && shares_heads(degree),
        None => !is(&plan.values, ALGORITHM, "ulysses_cp_algo") || shares_heads(cp),
    };
    if !is_valid {
        let algorithm = plan.values.insert(ALGORITHM.into(), "megatron_cp_algo".into()).unwrap_or_default();
        plan.notes.push(format!(
            "set {ALGORITHM} to megatron_cp_algo: {algorithm} does not fit tp {} and cp {cp}",
            new.tp
        ));
        plan.remove(ULYSSES, "it needs a hybrid algorithm");
    }
    let ring = cp / degree.filter(|_| is_valid).unwrap_or(1);
    let window = number(&plan.values, WINDOW).unwrap_or(1);
    require(
        plan,
        window < ring && ring.is_multiple_of(window),
        "to divide the ring and be smaller",
        &[WINDOW],
    );

    let levels = plan.values.get(HIERARCHY).map(|sizes| {
        sizes.split_whitespace().map(|size| size.parse().unwrap_or(0)).fold(1u32, u32::saturating_mul)
    });
    require(plan, levels == Some(cp), "its sizes to multiply to cp", &[HIERARCHY]);
    let is_valid = match plan.values.get(COMM_TYPE).map(String::as_str) {
        Some("a2a") => shares_heads(cp),
        Some(kinds) => !kinds.contains("a2a+p2p") || levels == Some(cp),
        None => true,
    };
    require(plan, is_valid, "another context-parallel size", &[COMM_TYPE]);
}

fn pipeline(plan: &mut Plan, new: &Layout, stages: Option<&Stages>, devices: Option<u32>) {
    let flags = [
        "--recompute-in-advance",
        "--recompute-in-bubble",
        "--enable-recompute-layers-per-pp-rank",
        "--optimize-vpp-send-recv-comm",
        "--use-nanopipe",
        "--use-nanopipe-swap",
        "--microbatch-group-size-per-virtual-pipeline-stage",
        "--overlap-p2p-communication-warmup-flush",
        "--overlap-param-gather-with-optimizer-step",
    ];
    require(plan, new.vpp > 1, "virtual stages", &flags);
    require(plan, new.pp == 1, "pp 1", &["--no-pipeline-parallel"]);
    require(plan, new.pp > 1, "pp above 1", &["--defer-embedding-wgrad-compute"]);
    if is(&plan.values, SCHEDULE, "dualpipev") {
        let batch = number(&plan.values, GBS).filter(|_| devices.is_some());
        let has_batches = batch.is_none_or(|batch| batch / (new.dp * new.mbs) >= 2 * new.pp - 1);
        let has_halves =
            stages.and_then(Stages::padded_layers).is_none_or(|all| all.is_multiple_of(2 * new.pp));
        let holds = new.pp > 1 && new.cp == 1 && new.vpp == 1 && !plan.values.contains_key(LIST);
        let need =
            "pp above 1, two equal chunks on each stage, 2·pp − 1 micro-batches, and neither cp nor vpp";
        require(plan, holds && has_batches && has_halves, need, &[SCHEDULE, "--dualpipev-dw-detach"]);
    }
}

fn experts(plan: &mut Plan, new: &Layout, stages: Option<&Stages>, devices: Option<u32>) {
    let fits = |etp: u32| devices.is_none_or(|all| all.is_multiple_of(etp.saturating_mul(new.ep * new.pp)));
    if number(&plan.values, ETP).is_some_and(|etp| !fits(etp)) {
        plan.set(ETP, 1);
        plan.notes.push(format!("set {ETP} to 1: with ep and pp, its old value does not divide the devices"));
    }
    let experts = number(&plan.values, "--num-experts").unwrap_or(0);
    require(
        plan,
        experts.is_multiple_of(new.tp.saturating_mul(new.ep)),
        "tp × ep to divide the experts",
        &[EXTEND_EP],
    );
    require(
        plan,
        new.ep > 1,
        "ep above 1",
        &[ALLTOALL_OVERLAP, FB_OVERLAP, "--overlap-moe-expert-parallel-comm"],
    );

    let is_sequential = is(&plan.values, "--moe-token-dispatcher-type", "alltoall_seq");
    let holds = new.tp == 1 || !is_sequential || plan.values.contains_key(EXTEND_EP);
    require(plan, holds, "--moe-tp-extend-ep when tp is above 1", &[ALLTOALL_OVERLAP]);
    let is_interleaved = new.pp == 1 || new.vpp > 1;
    require(plan, is_interleaved, "pp 1 or virtual stages", &["--overlap-moe-expert-parallel-comm"]);
    let holds = is_interleaved || is(&plan.values, SCHEDULE, "dualpipev");
    require(plan, holds, "pp 1, virtual stages or DualPipeV", &[FB_OVERLAP]);
    require(
        plan,
        number(&plan.values, ETP).unwrap_or(new.tp) == 1,
        "experts without tensor parallelism",
        &[FB_OVERLAP],
    );
    let pads_early = stages.and_then(|stages| Some((*stages.noop.first()?, stages.padded_layers()?)));
    let pads_early =
        pads_early.is_some_and(|(first, all)| new.vpp > 1 && first < all - all / (new.pp * new.vpp));
    require(plan, !pads_early, "all no-op layers in the last chunk", &[FB_OVERLAP]);

    let (forward_backward, all_to_all) =
        (plan.values.contains_key(FB_OVERLAP), plan.values.contains_key(ALLTOALL_OVERLAP));
    require(plan, forward_backward, FB_OVERLAP, &["--moe-unperm2-mem-optim-swap"]);
    let holds = forward_backward || all_to_all || is(&plan.values, "--moe-zero-memory", "disable");
    require(
        plan,
        holds,
        "overlapped expert communication",
        &["--moe-zero-memory", "--moe-zero-memory-num-layers"],
    );
}

fn optimizer(plan: &mut Plan, new: &Layout, like_tinker: bool) {
    let flags = [
        PARAM_OVERLAP,
        "--overlap-param-gather-with-optimizer-step",
        "--use-precision-aware-optimizer",
        "--optimizer-cpu-offload",
        "--num-distributed-optimizer-instances",
        "--fp8-param-gather",
        "--swap-optimizer",
        "--swap-optimizer-times",
    ];
    require(plan, new.dist_opt, "the distributed optimizer", &flags);
    if like_tinker {
        for flag in [PARAM_OVERLAP, "--overlap-param-gather-with-optimizer-step"] {
            plan.remove(flag, "Tinker's layouts run without it");
        }
        if !is(&plan.values, SCHEDULE, "dualpipev") && !plan.values.contains_key(FB_OVERLAP) {
            plan.set(GRAD_OVERLAP, "");
        }
    }
}
