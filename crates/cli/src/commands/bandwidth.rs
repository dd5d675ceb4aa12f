//! `profile-agent bandwidth`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use profile_agent_core::units::NS_PER_S;
use profile_agent_core::units::{GIB, MIB, format_bytes, format_ns, parse_size};
use profile_agent_formats::bandwidth::MeasuredWait;
use profile_agent_formats::bandwidth::Measurement;
use profile_agent_formats::{folder, tinker};

use crate::launch::bandwidth::{Request, measure};
use crate::output;

const EXAMPLE: &str = "Example:
  profile-agent bandwidth -o links
  profile-agent bandwidth -o links -- torchrun --nnodes 2 --node_rank 0 --nproc_per_node 8 --master_addr node0
  profile-agent search out links --nodes 16";

/// Measures transfers and collectives over message size, within and between nodes.
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct BandwidthOptions {
    /// The folder for bandwidth.json and Tinker's p2p_*.csv
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// The largest message, in MiB or with a unit [default: 1024, on CPU 64]
    #[arg(long, value_name = "MIB", value_parser = largest_message)]
    max_size: Option<u64>,
    /// How long to measure how the ranks slow each other down, which solo runs need; 0 leaves it out
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u32).range(..=3600))]
    crowding_seconds: u32,
    /// `auto` takes HCCL with NPUs, NCCL with GPUs, and else gloo
    #[arg(long, default_value = "auto", value_parser = ["auto", "hccl", "nccl", "gloo"])]
    backend: String,
    /// The Python that has PyTorch, when no launcher is given
    #[arg(long, value_name = "PATH", default_value = "python3", conflicts_with = "launcher")]
    python: PathBuf,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    /// The launcher, up to where a program's name would follow [default: torchrun on this node's devices]
    #[arg(last = true, value_name = "LAUNCHER")]
    launcher: Vec<OsString>,
}

fn largest_message(text: &str) -> Result<u64, String> {
    let bytes = parse_size(text)?;
    (MIB..=16.0 * GIB)
        .contains(&(bytes as f64))
        .then_some(bytes)
        .ok_or_else(|| "it must be from 1 MiB to 16 GiB".into())
}

pub fn run(arguments: BandwidthOptions) -> Result<ExitCode> {
    folder::prepare(&arguments.output)?;
    let measurement = measure(&Request {
        folder: &arguments.output,
        launcher: &arguments.launcher,
        python: &arguments.python,
        backend: &arguments.backend,
        max_bytes: arguments.max_size,
        crowding_seconds: arguments.crowding_seconds,
    })?;
    let written = measurement.write(&arguments.output)?;
    written.iter().for_each(|path| output::note(format_args!("wrote {}", path.display())));
    for (name, scope) in tinker::LINK_FILES.into_iter().zip(["within a node", "between nodes"]) {
        let path = arguments.output.join(name);
        if !written.contains(&path) {
            let earlier = if path.exists() { format!("; the earlier {name} stays") } else { String::new() };
            output::note(format_args!("these ranks have no link {scope} to measure{earlier}"));
        }
    }
    match arguments.json {
        true => output::print_json(&measurement)?,
        false => output::print(format_args!("{}{}", summary(&measurement), crowding(&measurement)))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn summary(measurement: &Measurement) -> output::Table {
    let header = ["operation", "where", "ranks", "smallest message", "best GB/s", "bus GB/s", "at"];
    let mut table = output::table(&header, 2);
    for curve in &measurement.curves {
        let best = curve.points.iter().max_by(|a, b| a.gb_per_s.total_cmp(&b.gb_per_s));
        let Some((smallest, best)) = curve.points.first().zip(best) else { continue };
        table.add_row([
            curve.operation.name().to_owned(),
            if curve.spans_nodes() { "between nodes" } else { "within a node" }.to_owned(),
            curve.ranks.to_string(),
            format_ns(smallest.seconds * NS_PER_S),
            format!("{:.2}", best.gb_per_s),
            format!("{:.2}", best.bus_gb_per_s),
            format_bytes(best.bytes as f64),
        ]);
    }
    table
}

fn crowding(measurement: &Measurement) -> String {
    let Some(crowding) = &measurement.crowding else { return String::new() };
    let wait = |wait: &MeasuredWait| {
        format!(
            "{} after {}",
            format_ns(wait.wait_seconds * NS_PER_S),
            format_ns(wait.compute_seconds * NS_PER_S)
        )
    };
    format!(
        "\n\nCompute takes {:.2} times as long when every rank computes, and hides {:.0}% of a collective beside it.\n\
         Beside its transfer, a collective costs {} of compute.",
        crowding.slowdown,
        100.0 * crowding.hidden_share,
        crowding.waits.iter().map(wait).collect::<Vec<_>>().join(", ")
    )
}
