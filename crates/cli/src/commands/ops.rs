//! `profile-agent ops`: the operator database.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use profile_agent_core::device::DeviceKind;
use profile_agent_core::profile;
use profile_agent_core::units::format_ns;
use profile_agent_operators::{
    Database, Environment, Imported, Operator, Prediction, Profile, Record, Source, Tensor, find_profiles,
};
use serde_json::json;

use crate::operator_lists::{self, Listed};
use crate::output::{self, printable};

/// Keeps operators' times in a database, and predicts those of other shapes.
#[derive(clap::Args)]
#[command(after_help = "Example:
  profile-agent ops import kernel_details.csv --db operator_history.db --device 910B
  profile-agent ops predict wanted.csv --db operator_history.db")]
pub struct OpsOptions {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Adds profiled operators. Importing a file again changes nothing.
    #[command(
        after_help = "Example:\n  profile-agent ops import prof/ --db ops.db --device 910B --cann 8.3.RC1"
    )]
    Import {
        /// kernel_details.csv files, PyTorch traces (.json or .json.gz), or folders that hold them
        #[arg(required = true, value_name = "FILE")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// Gives a time for each row: measured, estimated or unknown.
    #[command(after_help = "Example:\n  profile-agent ops predict kernel_details.csv --db ops.db --json")]
    Predict {
        /// A table with the type, core, shape and data type columns of kernel_details.csv; a trace; or a rehearsal's folder
        #[arg(value_name = "FILE")]
        path: PathBuf,
        #[command(flatten)]
        common: Common,
    },
    /// Lists the stored operators, those that took longest in all first.
    #[command(after_help = "Example:\n  profile-agent ops list --db ops.db --type matmul")]
    List {
        /// Only types whose name holds this
        #[arg(long = "type", value_name = "TEXT")]
        kind: Option<String>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct Common {
    /// The database, such as MindSpeed's operator_history.db
    #[arg(long, value_name = "FILE")]
    db: PathBuf,
    /// The chip [default: to import, what the file tells; to predict, the last one imported]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// CANN's version
    #[arg(long, value_name = "V")]
    cann: Option<String>,
    /// The driver's version
    #[arg(long, value_name = "V")]
    driver: Option<String>,
    /// Whether operators were compiled just in time
    #[arg(long, value_name = "0|1", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    jit: Option<bool>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

impl Common {
    fn environment(&self) -> Environment {
        let Self { device, cann, driver, jit, .. } = self;
        Environment { device: device.clone(), cann: cann.clone(), driver: driver.clone(), jit: *jit }
    }
}

pub fn run(arguments: OpsOptions) -> Result<ExitCode> {
    match arguments.action {
        Action::Import { paths, common } => import(&paths, &common)?,
        Action::Predict { path, common } if path.is_dir() => predict_rehearsal(&path, &common)?,
        Action::Predict { path, common } => predict(&path, &common)?,
        Action::List { kind, common } => list(&kind.unwrap_or_default(), &common)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn import(paths: &[PathBuf], common: &Common) -> Result<()> {
    let mut files = Vec::new();
    for path in paths {
        let found = find_profiles(path)?;
        ensure!(!found.is_empty(), "{} holds no kernel_details.csv and no PyTorch trace", path.display());
        files.extend(found);
    }
    let mut results = Vec::new();
    for path in files {
        // Read first, so that a bad file leaves no empty database behind.
        let profile = Profile::read(&path).inspect_err(|_| {
            if !results.is_empty() {
                output::note(format_args!("{} files were imported before this one:", results.len()));
            }
        })?;
        let imported = Database::create(&common.db)?.import(&profile, &common.environment())?;
        results.push(Imported { path: path.to_string_lossy().into_owned().into(), ..imported });
    }
    if common.json {
        return Ok(output::print_json(&json!({ "results": results }))?);
    }
    let line = |file: &Imported| {
        let Imported { calls, operators, new_operators, collectives_left_out, .. } = file;
        let outcome = match (file.already_imported, collectives_left_out) {
            (true, _) => "already imported".into(),
            (_, 0) => format!("{calls} calls of {operators} operators, {new_operators} new"),
            (_, left) => format!(
                "{calls} calls of {operators} operators, {new_operators} new; {left} collectives left out"
            ),
        };
        format!("{}: {outcome}", printable(&file.path.to_string_lossy()))
    };
    Ok(output::print(results.iter().map(line).collect::<Vec<_>>().join("\n"))?)
}

fn predict(path: &Path, common: &Common) -> Result<()> {
    let operators = Profile::read_operators(path)?;
    let processor = operators.iter().find_map(Operator::processor);
    let predictor = Database::open(&common.db)?.predictor(&common.environment(), processor)?;
    match (predictor.environment(), predictor.other_devices()) {
        (None, _) => output::note(format_args!(
            "{} has nothing from this device; `profile-agent ops list` shows what it has",
            common.db.display()
        )),
        (_, []) => {}
        (Some(used), others) => output::note(printable(&format!(
            "using {used}, the last imported; --device takes {}",
            others.join(" or ")
        ))),
    }
    let mut distinct: Vec<(&Operator, Prediction, u64)> = Vec::new();
    let mut places = HashMap::new();
    let mut results = Vec::new();
    for operator in &operators {
        let place = *places.entry(operator).or_insert_with(|| {
            distinct.push((operator, predictor.predict(operator), 0));
            distinct.len() - 1
        });
        distinct[place].2 += 1;
        results.push(distinct[place].1);
    }
    if common.json {
        return Ok(output::print_json(
            &json!({ "results": results, "environment": predictor.environment() }),
        )?);
    }
    let mut table = output::table(&["type", "input shapes", "source", "rows", "each"], 3);
    for (operator, prediction, rows) in distinct {
        let each = prediction.duration_us.map_or("-".into(), time);
        table.add_row([
            printable(&operator.kind),
            shapes(operator),
            prediction.source.name().into(),
            rows.to_string(),
            each,
        ]);
    }
    let total = time(results.iter().filter_map(|result| result.duration_us).sum());
    let count = |source| results.iter().filter(|result| result.source == source).count();
    let [measured, estimated, unknown] = [Source::Measured, Source::Estimated, Source::Unknown].map(count);
    Ok(output::print(format_args!(
        "{table}\n\n{total} in all: {measured} rows measured, {estimated} estimated, {unknown} unknown"
    ))?)
}

/// The operators of the newest rehearsal in a folder, stage by stage.
fn predict_rehearsal(folder: &Path, common: &Common) -> Result<()> {
    let runs = profile::load(&[folder.to_owned()])?.runs;
    let run = runs.iter().rfind(|run| !run.is_timed());
    let run = run.with_context(|| {
        format!("{} holds no rehearsal, and only those list their operators", folder.display())
    })?;
    let predictor = Database::open(&common.db)?.predictor(&common.environment(), Some(DeviceKind::Npu))?;
    let mut results = Vec::new();
    let mut table = output::table(&["stage", "operator", "input shapes", "source", "calls", "each"], 4);
    for rank in &run.ranks {
        for Listed { calls, operator, prediction } in operator_lists::look_up(rank, &predictor) {
            results.push(json!({
                "stage": rank.job.stage, "name": calls.name, "tensors": calls.tensors, "calls": calls.calls,
                "duration_us": prediction.duration_us, "source": prediction.source,
            }));
            let each = prediction.duration_us.map_or("-".into(), time);
            let [stage, count] = [rank.job.stage, calls.calls].map(|number| number.to_string());
            table.add_row([
                stage,
                printable(&calls.name),
                shapes(&operator),
                prediction.source.name().into(),
                count,
                each,
            ]);
        }
    }
    match common.json {
        true => output::print_json(&json!({ "results": results, "environment": predictor.environment() }))?,
        false => output::print(table)?,
    }
    Ok(())
}

fn list(kind: &str, common: &Common) -> Result<()> {
    let (mut records, wanted) = (Database::open(&common.db)?.records()?, common.environment());
    records.retain(|r| {
        wanted.allows(&r.environment) && r.operator.kind.to_lowercase().contains(&kind.to_lowercase())
    });
    let total_us = |record: &Record| record.duration_us * record.samples as f64;
    records.sort_by(|a, b| a.environment.cmp(&b.environment).then(total_us(b).total_cmp(&total_us(a))));
    if common.json {
        let entry = |Record { operator, environment, precision, duration_us, samples }: &Record| {
            json!({
                "type": operator.kind, "core": operator.core, "dtype": precision.name(),
                "input_shapes": Tensor::shapes_text(&operator.inputs),
                "output_shapes": Tensor::shapes_text(&operator.outputs),
                "environment": environment, "duration_us": duration_us, "calls": samples,
            })
        };
        return Ok(output::print_json(&json!({ "results": records.iter().map(entry).collect::<Vec<_>>() }))?);
    }
    let section = |records: &[Record]| {
        let mut table = output::table(&["type", "input shapes", "dtype", "calls", "mean"], 3);
        for Record { operator, precision, duration_us, samples, .. } in records {
            let kind = printable(&operator.kind);
            table.add_row([
                kind,
                shapes(operator),
                precision.name().into(),
                samples.to_string(),
                time(*duration_us),
            ]);
        }
        format!("{}\n{table}", printable(&records[0].environment.to_string()))
    };
    let sections: Vec<_> = records.chunk_by(|a, b| a.environment == b.environment).map(section).collect();
    Ok(output::print(if sections.is_empty() { "no operators".into() } else { sections.join("\n\n") })?)
}

fn time(us: f64) -> String {
    format_ns(us * 1e3)
}

/// With spaces, at which a narrow table can break the line.
fn shapes(operator: &Operator) -> String {
    Tensor::shapes_text(&operator.inputs).trim_end_matches(';').replace(';', "; ")
}
