//! Fits the Ascend devices' speeds to tables of measured jobs, and scores the fit with each model family left out.
//!
//! ```sh
//! cargo run --example fit_speeds -- ~/measured > crates/planner/src/cost/full/ascend_speeds.json
//! ```
//!
//! The scores go to standard error. `--rows` after the folder adds each job's errors. docs/cost-model.md has the method.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::Path;

use profile_agent_core::job::{Arguments, Cluster, Workload};
use profile_agent_core::trainers::{SampleLengths, flag, settle};
use profile_agent_core::units::NS_PER_MS;
use profile_agent_planner::cost::{FittedRun, MeasuredRun, PublishedRun, SpeedShifts, fit_speeds};
use profile_agent_planner::device::device_named;
use serde::Deserialize;

/// Each table, and the usual error of its logarithms. Test jobs run for a few steps, on machines that are shared.
const TABLES: [(&str, f64); 2] = [("ascend-ci", 0.1), ("ascend-published", 0.05)];

#[derive(Deserialize)]
struct Row {
    /// The job, and after an `@` its revision.
    name: String,
    family: String,
    argv: Vec<String>,
    vocab_size: Option<u32>,
    device: String,
    devices: u32,
    devices_per_node: u32,
    step_ms: Option<f64>,
    suspect: Option<String>,
    superseded_by: Option<String>,
    #[serde(skip)]
    table: usize,
}

impl Row {
    fn job(&self) -> (usize, &str) {
        (self.table, self.name.split('@').next().unwrap_or_default())
    }

    /// The generations of a model, such as `qwen15` and `qwen3_moe`, are one family.
    fn family(&self) -> &str {
        self.family.split(|letter: char| !letter.is_ascii_alphabetic()).next().unwrap_or_default()
    }

    fn arguments(&self) -> Arguments {
        let mut arguments = Arguments::from_command_line(&self.argv);
        if let Some(size) = self.vocab_size {
            arguments.set(flag::VOCAB_SIZE, size);
        }
        arguments
    }

    /// The work must be known: samples that are not padded leave it to the data, and some rows to the tokenizer.
    fn is_usable(&self) -> bool {
        let is_sound = self.suspect.is_none() && self.superseded_by.is_none();
        let arguments = self.arguments();
        let is_padded = arguments.sample_lengths() != SampleLengths::Varying;
        is_sound && is_padded && self.step_ms.is_some() && arguments.model().vocab_size.is_some()
    }

    fn published(&self, revisions: usize) -> Result<PublishedRun, Box<dyn Error>> {
        let arguments = self.arguments();
        let layout = arguments.layout(Some(self.devices)).map_err(|flag| format!("{flag} is unreadable"))?;
        let job = Workload {
            model: arguments.model(),
            cluster: Cluster { devices: self.devices, devices_per_node: self.devices_per_node },
            global_batch_size: arguments.global_batch_size().ok_or("it has no global batch size")?,
            arguments,
        };
        let settled = settle(&job, &layout)?;
        let step_ns = self.step_ms.map(|ms| ms * NS_PER_MS);
        Ok(PublishedRun {
            device: device_named(&self.device)?.clone(),
            run: MeasuredRun { step_ns, ..MeasuredRun::new(settled.job, settled.layout) },
            scatter: TABLES[self.table].1,
            weight: 1.0 / revisions as f64,
        })
    }
}

fn read_rows(folder: &Path) -> Result<Vec<Row>, Box<dyn Error>> {
    let mut rows = Vec::new();
    for (table, (name, _)) in TABLES.iter().enumerate() {
        let path = folder.join(format!("{name}.jsonl"));
        let text = std::fs::read_to_string(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        for row in serde_json::Deserializer::from_str(&text).into_iter::<Row>() {
            rows.push(Row { table, ..row.map_err(|error| format!("{}: {error}", path.display()))? });
        }
    }
    rows.retain(Row::is_usable);
    Ok(rows)
}

/// Prints each table's median and mean error, from the logarithms of predicted over measured.
fn report(title: &str, rows: &[Row], logarithms: &[f64]) {
    for (table, (name, _)) in TABLES.iter().enumerate() {
        let own = rows.iter().zip(logarithms).filter(|(row, _)| row.table == table);
        let mut errors: Vec<f64> = own.map(|(_, logarithm)| 100.0 * logarithm.exp_m1().abs()).collect();
        errors.sort_by(f64::total_cmp);
        let count = errors.len();
        if count > 0 {
            let median = errors[(count - 1) / 2].midpoint(errors[count / 2]);
            let mean = errors.iter().sum::<f64>() / count as f64;
            eprintln!("{name}, {count} jobs, {title}: median {median:.1}%, mean {mean:.1}%");
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = std::env::args().nth(1).ok_or("give the folder of the tables")?;
    let rows = read_rows(Path::new(&folder))?;
    let mut published = Vec::new();
    for row in &rows {
        let revisions = rows.iter().filter(|other| other.job() == row.job()).count();
        published.push(row.published(revisions).map_err(|error| format!("{}: {error}", row.name))?);
    }
    let runs: Option<Vec<FittedRun>> = published.iter().map(FittedRun::new).collect();
    let runs = runs.ok_or("a job cannot be priced")?;

    let fit_without = |family: Option<&str>| {
        let others = runs.iter().zip(&rows).filter(|(_, row)| Some(row.family()) != family);
        fit_speeds(&others.map(|(run, _)| run).collect::<Vec<_>>())
    };
    let fitted = fit_without(None);
    let families: BTreeSet<&str> = rows.iter().map(Row::family).collect();
    let without: BTreeMap<_, _> =
        families.into_iter().map(|family| (family, fit_without(Some(family)))).collect();

    let errors = |shifts: &SpeedShifts| runs.iter().map(|run| run.error(shifts)).collect::<Vec<_>>();
    let (unfitted, in_sample) = (errors(&SpeedShifts::default()), errors(&fitted));
    let left_out: Vec<f64> =
        runs.iter().zip(&rows).map(|(run, row)| run.error(&without[row.family()])).collect();
    if std::env::args().any(|word| word == "--rows") {
        for (index, row) in rows.iter().enumerate() {
            let [a, b, c] = [&unfitted, &in_sample, &left_out].map(|errors| 100.0 * errors[index].exp_m1());
            eprintln!("{a:+4.0}% {b:+4.0}% {c:+4.0}% {}", row.name);
        }
    }
    report("with no fit", &rows, &unfitted);
    report("fitted to all", &rows, &in_sample);
    report("with its family left out", &rows, &left_out);

    let rounded = fitted.factors().into_iter().map(|(name, factor)| (name, (100.0 * factor).round() / 100.0));
    println!("{}", serde_json::to_string_pretty(&rounded.collect::<BTreeMap<_, _>>())?);
    Ok(())
}
