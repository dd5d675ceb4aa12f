//! Seeded campaigns whose true step times are known. All that decides is what `tune` runs: the policy, the
//! planner, the judging of captures and the verdict. Only the trials are made up.
//!
//! `CAMPAIGNS=1000 cargo test --release --test noisy_campaigns -- --nocapture` runs more, and prints the counts.
//! `RECOMPUTE=1` adds the layouts that recompute, and `FIRST_SEED` moves on to other campaigns.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use clap::Parser;
use profile_agent_core::capture::{
    Call, Header, Job, Module, ModuleKind, Pass, Record, Step, StepKind, Writer,
};
use profile_agent_core::job::{Cluster, Layout};
use profile_agent_core::profile::Loaded;
use profile_agent_core::units::NS_PER_MS;

use profile_agent_cli::plan::{Bounds, Request};
use profile_agent_cli::tune::{Method, Source, Store, TrialPolicy, TrialRecord, Verdict, choices, judge};

const BUDGET: usize = 10;
const MICRO_BATCHES: [u32; 4] = [1, 2, 4, 8];
const GLOBAL_BATCH: u32 = 8;
/// Every run is off by up to this share, either way.
const JITTER: f64 = 0.02;
const RECOMPUTE_COST: f64 = 1.33;
const SLOWED_SHARE: f64 = 0.25;
const MOST_SLOWED: f64 = 0.6;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    request: Request,
    #[command(flatten)]
    bounds: Bounds,
}

/// SplitMix64, so that the campaigns stay the same whatever a crate's version does.
struct Random(u64);

impl Random {
    /// From 0 up to 1.
    fn share(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }

    fn take(&mut self, choices: &mut Vec<u32>) -> u32 {
        choices.remove((self.share() * choices.len() as f64) as usize)
    }
}

struct Tuned {
    /// The micro-batch, or 0 for a layout that recomputes.
    best: u32,
    verdict: Verdict,
    records: Vec<TrialRecord>,
}

/// Tunes a script whose own micro-batch is `own`. `true_ms` has the step time of each micro-batch.
fn tune(own: u32, true_ms: &BTreeMap<u32, f64>, budget: usize, random: &mut Random) -> Tuned {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("train.sh");
    let command = format!(
        "torchrun --nproc_per_node 1 pretrain.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 \
         --seq-length 32 --vocab-size 64 --micro-batch-size {own} --global-batch-size {GLOBAL_BATCH}"
    );
    fs::write(&script, command).unwrap();
    let recompute = if std::env::var_os("RECOMPUTE").is_some() { "0,1" } else { "0" };
    let bounds = ["--recompute", recompute, "--selective-recompute", "0", "--dist-opt", "0"];
    let options = Options::parse_from(["tune", "--script", script.to_str().unwrap()].iter().chain(&bounds));
    let policy = TrialPolicy {
        checks: Default::default(),
        request: options.request,
        given: Loaded { runs: Vec::new(), warnings: Vec::new() },
        space: options.bounds.space(),
        room: Cluster { devices: 1, devices_per_node: 1 },
        method: Method::Adaptive,
        baseline: false,
    };
    let mut records: Vec<TrialRecord> = Vec::new();
    let mut findings = policy.learn(folder.path(), &records).unwrap();
    while records.len() < budget {
        let Some(next) = policy.propose(&findings, &records, &[], budget - records.len()).unwrap() else {
            break;
        };
        let mut record = next.record;
        let slowed = if random.share() < SLOWED_SHARE { MOST_SLOWED * random.share() } else { 0.0 };
        let jitter = JITTER * (2.0 * random.share() - 1.0);
        let recomputing = if record.layout.recompute.is_whole() { RECOMPUTE_COST } else { 1.0 };
        let step_ms = true_ms[&record.layout.mbs] * recomputing * (1.0 + slowed) * (1.0 + jitter);
        let place = Store::place(folder.path(), &record);
        write_capture(&place, &record, step_ms * NS_PER_MS).unwrap();
        record.outcome = Some(judge(&record, &place, ""));
        records.push(record);
        findings = policy.learn(folder.path(), &records).unwrap();
    }
    let advice = findings.planner.next(&policy.space, &[]).unwrap();
    let best = choices(&findings, &advice, &records).unwrap().remove(0);
    let plain_mbs = if best.layout.recompute.is_whole() { 0 } else { best.layout.mbs };
    Tuned { best: plain_mbs, verdict: Verdict::new(&findings, &records, &best), records }
}

/// Two module steps and two timed ones, in which four blocks share the time.
fn write_capture(folder: &Path, record: &TrialRecord, step_ns: f64) -> std::io::Result<()> {
    const BLOCKS: [(&str, ModuleKind); 4] = [
        ("embedding", ModuleKind::Head),
        ("layers.0", ModuleKind::Layer),
        ("layers.1", ModuleKind::Layer),
        ("output_layer", ModuleKind::Tail),
    ];
    fs::create_dir_all(folder)?;
    let mut header = Header { launch_id: record.name.clone(), world_size: 1, ..Header::default() };
    header.started_unix_ns = record.number.into();
    header.device.backend = "cpu".into();
    let mut writer = Writer::create(folder, &header, 1 << 20)?;
    let layout: Layout = record.layout.clone();
    let micro_batches = GLOBAL_BATCH / layout.mbs;
    let kept_bytes = u64::from(layout.mbs) << 18;
    writer.record(Record::Job(&Job {
        model: record.job.model.clone(),
        layout: Some(layout),
        global_batch_size: Some(GLOBAL_BATCH),
        ..Job::default()
    }))?;
    for (id, (path, kind)) in (0..).zip(BLOCKS) {
        let module = Module {
            id,
            path: path.into(),
            kind: Some(kind),
            parameter_bytes: Some(1 << 17),
            ..Module::default()
        };
        writer.record(Record::Module(&module))?;
    }
    // A backward pass takes twice as long as its forward pass.
    let forward_ns = step_ns as u64 / u64::from(3 * micro_batches * BLOCKS.len() as u32);
    for (index, kind) in (0..).zip([StepKind::Module, StepKind::Module, StepKind::Timed, StepKind::Timed]) {
        for micro_batch in (0..micro_batches).filter(|_| kind == StepKind::Module) {
            for module in 0..BLOCKS.len() as u32 {
                let call = Call {
                    module,
                    micro_batch: Some(micro_batch),
                    peak_bytes: Some(kept_bytes),
                    ..Call::default()
                };
                let kept = kept_bytes as i64;
                writer.call(&Call {
                    pass: Pass::Forward,
                    duration_ns: forward_ns,
                    change_bytes: Some(kept),
                    ..call
                })?;
                writer.call(&Call {
                    pass: Pass::Backward,
                    duration_ns: 2 * forward_ns,
                    change_bytes: Some(-kept),
                    ..call
                })?;
            }
        }
        let peak_bytes = Some((2 << 20) + 4 * kept_bytes);
        writer.record(Record::Step(&Step {
            index,
            kind,
            duration_ns: step_ns as u64,
            peak_bytes,
            ..Step::default()
        }))?;
    }
    writer.record(Record::Closed)?;
    writer.flush()
}

fn shown(records: &[TrialRecord]) -> String {
    records
        .iter()
        .map(|record| format!("{} in {:.0} ms; ", record.layout.mbs, record.time_ms().unwrap()))
        .collect()
}

fn seeds(usual_count: u64) -> std::ops::Range<u64> {
    let number = |name: &str, usual: u64| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let first = number("FIRST_SEED", 0);
    first..first + number("CAMPAIGNS", usual_count)
}

/// Which layout is best is drawn anew each time, so the cost model cannot know it. The second is 10% behind,
/// the others by up to 50%, and the script's own is any of them.
#[test]
fn the_best_layout_is_returned_in_95_of_100_campaigns() {
    let seeds = seeds(100);
    let count = seeds.end - seeds.start;
    let (mut right, mut gains, mut covered, mut runs) = (0, 0, 0, 0);
    for seed in seeds {
        let mut random = Random(seed);
        let own = random.take(&mut MICRO_BATCHES.to_vec());
        let mut unplaced = MICRO_BATCHES.to_vec();
        let best = random.take(&mut unplaced);
        let mut true_ms = BTreeMap::from([(best, 100.0), (random.take(&mut unplaced), 110.0)]);
        true_ms.extend(unplaced.into_iter().map(|mbs| (mbs, 110.0 + 40.0 * random.share())));

        let tuned = tune(own, &true_ms, BUDGET, &mut random);
        right += u64::from(tuned.best == best);
        runs += tuned.records.len();
        if tuned.best != best {
            println!("seed {seed}, from {own} with {true_ms:.0?}: {}", shown(&tuned.records));
        }
        if let Some(gain) = tuned.verdict.gain.filter(|_| tuned.best > 0) {
            let own_was_timed = tuned
                .records
                .iter()
                .any(|record| record.layout.mbs == own && !record.layout.recompute.is_whole());
            assert_eq!(gain.basis == Source::Measured, own_was_timed, "seed {seed}");
            let [low, high] = gain.speed.interval;
            gains += 1;
            covered += u64::from((low..=high).contains(&(true_ms[&own] / true_ms[&tuned.best])));
        }
    }
    println!(
        "best in {right} of {count}, with {runs} runs; {covered} of {gains} gains within their interval"
    );
    assert!(100 * right >= 95 * count && 100 * covered >= 85 * gains);
}

#[test]
fn layouts_that_are_equally_fast_tie_and_the_script_keeps_its_own() {
    let seeds = seeds(20);
    let count = seeds.end - seeds.start;
    let true_ms = MICRO_BATCHES.map(|mbs| (mbs, 100.0)).into();
    let mut kept = 0;
    for seed in seeds {
        let mut random = Random(seed);
        let own = random.take(&mut MICRO_BATCHES.to_vec());
        let Tuned { best, verdict, records } = tune(own, &true_ms, BUDGET, &mut random);
        if best != own {
            println!("seed {seed}, from {own}: {}", shown(&records));
        }
        kept += u64::from(best == own && verdict.gain.is_none());
        assert_eq!(verdict.to_string().contains("It ties with"), !verdict.ties.is_empty());
    }
    println!("own layout kept in {kept} of {count}");
    assert!(100 * kept >= 90 * count);
}

#[test]
fn a_gain_over_a_layout_that_never_ran_is_called_predicted() {
    let true_ms = BTreeMap::from([(1, 200.0), (2, 140.0), (4, 110.0), (8, 100.0)]);
    let verdict = tune(1, &true_ms, 1, &mut Random(0)).verdict;
    assert_eq!(verdict.gain.unwrap().basis, Source::Predicted);
    assert!(!verdict.to_string().contains("measured"), "{verdict}");
}
