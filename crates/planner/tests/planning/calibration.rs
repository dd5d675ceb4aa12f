//! The `full` model's formulas against published ones, and its fit against runs with a known truth.

use profile_agent_core::device::DeviceKind;
use profile_agent_core::job::{Layout, Recompute, Workload};
use profile_agent_planner::cost::{CostModel, Estimate, Evidence, FullModel, MeasuredRun};
use profile_agent_planner::device::Hardware;

use super::gpt;

fn uncalibrated(workload: &Workload, layout: Layout, kind: DeviceKind) -> Estimate {
    let model =
        FullModel::fit(&Evidence { hardware: Hardware::Typical(kind), ..Evidence::default() }, workload);
    model.estimate(workload, &workload.fill(layout)).unwrap()
}

/// Korthikanti et al., arXiv 2205.05198, table 2. The CPU's defaults add no allowances.
#[test]
fn a_layers_activations_are_the_published_ones() {
    let (sbh, scores, tp) = (2048.0 * 2048.0, 5.0 * 16.0 * 2048.0 / 2048.0, 4.0);
    let base = Layout { tp: 4, pp: 2, ..Layout::default() };
    for (layout, expected) in [
        (base.clone(), sbh * (10.0 + 24.0 / tp + scores / tp)),
        (Layout { sp: true, ..base.clone() }, sbh * (34.0 + scores) / tp),
        (Layout { sp: true, recompute: Recompute::Selective, ..base.clone() }, sbh * 34.0 / tp),
        (Layout { recompute: Recompute::Full, ..base.clone() }, sbh * 2.0),
    ] {
        let held = |layers| {
            uncalibrated(&gpt(layers, 8, 8), layout.clone(), DeviceKind::Cpu).stages[1].memory.activations
        };
        assert_eq!(held(42) - held(40), expected, "{layout:?}");
    }
}

#[test]
fn a_parameter_takes_the_bytes_that_megatron_documents() {
    for (dtype, plain, sharded) in
        [("bf16", 18.0, 6.0 + 12.0 / 8.0), ("fp16", 20.0, 4.0 + 16.0 / 8.0), ("fp32", 16.0, 8.0 + 1.0)]
    {
        let mut workload = gpt(10, 8, 8);
        workload.model.dtype = Some(dtype.to_owned());
        let parameters = 10.0 * (12.0 * 2048.0 + 2.0) * 2048.0 + 32768.0 * 2048.0;
        for (dist_opt, expected) in [(false, plain), (true, sharded)] {
            let memory = uncalibrated(&workload, Layout { dist_opt, ..Layout::default() }, DeviceKind::Cpu)
                .stages[0]
                .memory;
            assert_eq!((memory.weights + memory.gradients + memory.optimizer) / parameters, expected);
        }
    }
}

#[test]
fn each_dimension_has_its_price() {
    let mut workload = gpt(16, 16, 64);
    (workload.model.flash_attention, workload.model.num_experts) = (Some(true), Some(16));
    let first = |workload: &Workload, layout| uncalibrated(workload, layout, DeviceKind::Gpu).stages[0];
    let base = Layout { pp: 2, ..Layout::default() };
    let plain = first(&workload, base.clone());
    assert_eq!(plain.time.collectives, 0.0);
    let experts = first(&workload, Layout { ep: 8, ..base.clone() });
    assert!(experts.time.collectives > 0.0 && experts.memory.weights < plain.memory.weights / 4.0);
    assert!(
        experts.memory.activations > plain.memory.activations,
        "the busiest rank gets more than its share"
    );
    let interleaved = first(&workload, Layout { vpp: 2, ..base.clone() });
    assert!(
        interleaved.time.bubble < plain.time.bubble
            && interleaved.memory.activations > plain.memory.activations
    );
    let context = Layout { cp: 2, ..base };
    let ring = first(&workload, context.clone());
    assert!((ring.memory.activations / plain.memory.activations - 0.5).abs() < 0.01);
    workload.arguments.extend(["--cp-comm-type=a2a"]);
    assert!(
        first(&workload, context).time.collectives > ring.time.collectives,
        "a ring hides behind attention"
    );
    let wide =
        |tp| first(&gpt(16, 16, 64), Layout { tp, ..Layout::default() }).time.collectives / f64::from(tp);
    assert!(wide(16) > 1.5 * wide(8), "crossing nodes is slow");
}

/// Learns from eight layouts of a machine unlike the default one, and returns the errors on the others.
fn errors(disturb: impl Fn(usize, f64) -> f64) -> Vec<f64> {
    let workload = gpt(24, 16, 128);
    let grid = [1, 2, 4]
        .into_iter()
        .flat_map(|tp| [1, 2, 4].into_iter().flat_map(move |pp| [1, 2, 4].map(|mbs| (tp, pp, mbs))));
    let runs = grid.map(|(tp, pp, mbs)| {
        let estimate = uncalibrated(&workload, Layout { tp, pp, mbs, ..Layout::default() }, DeviceKind::Gpu);
        let time = estimate.stages[0].time;
        let step_ns = 0.5 * time.total() + time.collectives + 0.7 * time.gradient_sync;
        MeasuredRun { step_ns: Some(step_ns), ..MeasuredRun::new(workload.clone(), estimate.layout) }
    });
    let runs: Vec<_> = runs.collect();
    let known = [0, 5, 7, 11, 13, 15, 19, 26].into_iter().enumerate().map(|(order, index)| MeasuredRun {
        step_ns: runs[index].step_ns.map(|ns| disturb(order, ns)),
        ..runs[index].clone()
    });
    let model = FullModel::fit(&Evidence { runs: known.collect(), ..Evidence::default() }, &workload);
    let error = |run: &MeasuredRun| {
        (model.estimate(&workload, &run.layout).unwrap().step_ns() / run.step_ns.unwrap() - 1.0).abs()
    };
    [1, 2, 3, 4, 6, 8, 9, 10, 12, 14, 16, 17, 18, 20, 21, 22, 23, 24, 25]
        .map(|index| error(&runs[index]))
        .to_vec()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[test]
fn eight_runs_teach_it_another_machine() {
    let errors = errors(|_, ns| ns);
    assert!(mean(&errors) < 0.04, "{errors:?}");
}

#[test]
fn an_outlier_does_not_wreck_it() {
    for (disturbed, factor) in [(0, 5.0), (4, 5.0), (7, 2.0), (3, 0.001)] {
        let errors = errors(|order, ns| if order == disturbed { factor * ns } else { ns });
        assert!(mean(&errors) < 0.06, "run {disturbed} times {factor}: {errors:?}");
    }
}

#[test]
fn a_ring_of_short_blocks_is_slower_than_data_parallelism() {
    let mut workload = gpt(16, 8, 64);
    (workload.model.flash_attention, workload.model.seq_length) = (Some(true), Some(8192));
    let step_ns = |cp| {
        let layout = Layout { cp, mbs: cp, dist_opt: true, ..Layout::default() };
        uncalibrated(&workload, layout, DeviceKind::Npu).step_ns()
    };
    assert!(step_ns(1) < step_ns(2) && 1.5 * step_ns(1) < step_ns(8));
}

#[test]
fn a_gain_is_surer_than_either_time() {
    let workload = gpt(24, 16, 128);
    let model = FullModel::fit(&Evidence::default(), &workload);
    let layout = |tp, pp| workload.fill(Layout { tp, pp, mbs: 4, ..Layout::default() });
    let spread =
        |other: &Layout| model.ratio_spread((&workload, other), (&workload, &layout(1, 2))).unwrap().0;
    let of_one_time = model.estimate(&workload, &layout(1, 2)).unwrap().confidence.unwrap().time.0;
    let (same, near, far) = (spread(&layout(1, 2)), spread(&layout(1, 4)), spread(&layout(8, 2)));
    assert!(
        same < 1e-3 && 0.01 < near && near < far && far < of_one_time / 2.0,
        "{near} {far} {of_one_time}"
    );
}
