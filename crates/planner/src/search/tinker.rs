//! Tinker's search: every profiled shape, and for each layout its fastest splits by falling memory.

use profile_agent_core::job::{Layout, Recompute, Workload, divisors, even_split};

use super::{Found, SearchOutcome, Space, fastest_split, smallest_split};
use crate::cost::{StageCosts, TinkerModel, stage_ranges};

const RESULTS_A_LAYOUT: usize = 5;

/// The `top` fastest layouts that fit, lower-memory alternatives included; there may be more.
pub fn search_tinker(
    model: &TinkerModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    top: usize,
) -> SearchOutcome {
    let layouts = layouts(model, workload, space);
    let priced = || layouts.iter().filter_map(|layout| Some((layout, model.stages(workload, layout).ok()?)));
    let bounded = priced().map(|(layout, costs)| (least_step_ns(workload, layout, &costs), layout, costs));
    let mut queue: Vec<_> = bounded.collect();
    queue.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut found: Vec<Found> = Vec::new();
    for (bound_ns, layout, costs) in queue {
        if found.len() >= top && found.iter().filter(|result| result.step_ns < bound_ns).count() >= top {
            break;
        }
        if space.even_stages {
            let result = summarize(workload, layout, &costs, even_split(costs.layers(), layout.pp));
            found.extend(Some(result).filter(|result| result.memory_bytes < limit_bytes));
            continue;
        }
        let mut limit_bytes = limit_bytes;
        for _ in 0..RESULTS_A_LAYOUT {
            let Some(split) = fastest_split(&costs, limit_bytes) else { break };
            let result = summarize(workload, layout, &costs, split);
            limit_bytes = result.memory_bytes;
            found.push(result);
        }
    }
    let smallest = priced()
        .filter_map(|(layout, costs)| Some(summarize(workload, layout, &costs, smallest_split(&costs)?)));
    SearchOutcome::new(found, || smallest.min_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)))
}

fn layouts(model: &TinkerModel, workload: &Workload, space: &Space) -> Vec<Layout> {
    let devices = workload.cluster.devices;
    let most_stages = if model.can_pipeline() { workload.model.num_layers.unwrap_or(0) } else { 1 };
    let mut layouts = Vec::new();
    for shape in model.profile.sets.iter().filter(|set| !set.out_of_memory).map(|set| set.shape) {
        for pp in divisors(devices, most_stages) {
            let uneven = space.even_stages && !most_stages.is_multiple_of(pp);
            if uneven || !devices.is_multiple_of(shape.tp().saturating_mul(shape.ep()).saturating_mul(pp)) {
                continue;
            }
            for (recompute, dist_opt) in [
                (Recompute::Off, false),
                (Recompute::Off, true),
                (Recompute::Full, false),
                (Recompute::Full, true),
            ] {
                let layout = workload.fill(Layout { pp, recompute, dist_opt, ..shape.layout() });
                if (!dist_opt || (layout.ep == 1 && layout.dp > 1)) && space.contains(&layout) {
                    layouts.push(layout);
                }
            }
        }
    }
    layouts
}

/// With level stages, less a hundredth: transfers between unlike layers depend on the split.
fn least_step_ns(workload: &Workload, layout: &Layout, costs: &impl StageCosts) -> f64 {
    let split = even_split(costs.layers(), layout.pp);
    let once_through: f64 = stage_ranges(&split).map(|(stage, layers)| costs.time_ns(stage, layers)).sum();
    0.99 * once_through * (1.0 + f64::from(workload.micro_batches(layout) - 1) / f64::from(layout.pp))
}

fn summarize(workload: &Workload, layout: &Layout, costs: &impl StageCosts, split: Vec<u32>) -> Found {
    let (mut once_through, mut slowest, mut memory_bytes) = (0.0, 0.0f64, 0.0f64);
    for (stage, layers) in stage_ranges(&split) {
        let time = costs.time_ns(stage, layers.clone());
        once_through += time;
        slowest = slowest.max(time);
        memory_bytes = memory_bytes.max(costs.memory_bytes(stage, layers));
    }
    Found {
        step_ns: once_through + f64::from(workload.micro_batches(layout) - 1) * slowest,
        memory_bytes,
        layout: Layout { num_layer_list: split, ..layout.clone() },
    }
}
