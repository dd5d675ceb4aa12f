//! Tinker's search: every profiled shape, and for each layout its fastest splits by falling memory.

use super::{Found, Outcome, Space, fastest_split, smallest_split};
use crate::cost::{StageCosts, TinkerModel, stage_ranges};
use crate::strategy::{Layout, Workload, divisors, even_split};

const RESULTS_A_LAYOUT: usize = 5;

/// Every layout that fits, and the lower-memory alternatives of those that may be among the `top` fastest.
pub fn search_tinker(
    model: &TinkerModel,
    workload: &Workload,
    space: &Space,
    limit_bytes: f64,
    top: usize,
) -> Outcome {
    let layouts = layouts(model, workload, space);
    let priced = || layouts.iter().filter_map(|layout| Some((layout, model.stages(workload, layout).ok()?)));
    let fastest = priced().filter_map(|(layout, costs)| {
        let split = match space.even_stages {
            true => even_split(costs.layers(), layout.pp),
            false => fastest_split(&costs, limit_bytes)?,
        };
        Some((summarize(workload, layout, &costs, split), layout, costs))
    });
    let fastest: Vec<_> = fastest.filter(|(result, ..)| result.memory_bytes < limit_bytes).collect();
    let mut times: Vec<_> = fastest.iter().map(|(result, ..)| result.step_ns).collect();
    times.sort_by(f64::total_cmp);
    // An alternative is never faster than its layout's first split, but for the transfers between unlike layers.
    let slowest_shown_ns = times.get(top).map_or(f64::INFINITY, |ns| 1.01 * ns);
    let mut found = Vec::new();
    for (first, layout, costs) in fastest {
        let count = if space.even_stages || first.step_ns > slowest_shown_ns { 1 } else { RESULTS_A_LAYOUT };
        let smaller = |last: &Found| {
            Some(summarize(workload, layout, &costs, fastest_split(&costs, last.memory_bytes)?))
        };
        found.push(first);
        for _ in 1..count {
            let Some(next) = found.last().and_then(smaller) else { break };
            found.push(next);
        }
    }
    let smallest = priced()
        .filter_map(|(layout, costs)| Some(summarize(workload, layout, &costs, smallest_split(&costs)?)));
    Outcome::new(found, || smallest.min_by(|a, b| a.memory_bytes.total_cmp(&b.memory_bytes)))
}

fn layouts(model: &TinkerModel, workload: &Workload, space: &Space) -> Vec<Layout> {
    let devices = workload.cluster.devices;
    let most_stages = if model.can_pipeline() { workload.model.num_layers.unwrap_or(0) } else { 1 };
    let mut layouts = Vec::new();
    for shape in model.profile.sets.iter().filter(|set| !set.out_of_memory).map(|set| set.shape) {
        for pp in divisors(devices, most_stages) {
            let uneven = space.even_stages && !most_stages.is_multiple_of(pp);
            if uneven || !devices.is_multiple_of(shape.tp.saturating_mul(shape.ep).saturating_mul(pp)) {
                continue;
            }
            for (recompute, dist_opt) in [(false, false), (false, true), (true, false), (true, true)] {
                let layout = workload.fill(Layout { pp, recompute, dist_opt, ..shape.layout() });
                if (!dist_opt || (layout.ep == 1 && layout.dp > 1)) && space.contains(&layout) {
                    layouts.push(layout);
                }
            }
        }
    }
    layouts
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
