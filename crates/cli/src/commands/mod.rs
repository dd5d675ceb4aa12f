//! Arguments in, one call, output out. One file a command.

mod predict;
mod script;
mod search;
mod simulate;
mod tinker;

mod bandwidth;
mod captures;
mod completions;
mod devices;
mod diff;
mod doctor;
mod export;
mod layout_flags;
mod next;
mod ops;
mod paths;
mod rehearse;
mod run;
mod show;
mod trigger;
mod tune;
mod view;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::launch::family::Interrupted;
use crate::output;

/// Profiles PyTorch and Megatron training, and plans its parallel layout.
#[derive(Parser)]
#[command(name = "profile-agent", version, after_help = EXAMPLE)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLE: &str = "Example:
  profile-agent run -o out -- python train.py
  profile-agent show out";

#[derive(Subcommand)]
enum Command {
    Run(run::RunOptions),
    Trigger(trigger::TriggerOptions),
    Show(show::ShowOptions),
    Export(export::ExportOptions),
    Diff(diff::DiffOptions),
    Next(next::NextOptions),
    Rehearse(rehearse::RehearseOptions),
    Tune(tune::TuneOptions),
    /// One node's part of a trial; `tune` starts it.
    #[command(hide = true)]
    Trial {
        folder: std::path::PathBuf,
    },
    /// Runs a command of a trial's script under the agent; that script starts it.
    #[command(hide = true, name = profile_agent_script::ENTER)]
    Enter {
        folder: std::path::PathBuf,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<std::ffi::OsString>,
    },
    Bandwidth(bandwidth::BandwidthOptions),
    Doctor(doctor::DoctorOptions),
    Ops(ops::OpsOptions),
    /// Reads a launch script, or rewrites it for another layout.
    Script(script::ScriptOptions),
    /// Predicts the time and memory of one layout.
    Simulate(simulate::SimulateOptions),
    /// Finds the fastest layouts that fit, and writes their launch scripts.
    Search(search::SearchOptions),
    /// Predicts a table of layouts from a table of measured runs.
    Predict(predict::PredictOptions),
    Devices(devices::DevicesOptions),
    /// Takes Tinker's own flags, and gives Tinker's numbers.
    Tinker(tinker::TinkerOptions),
    Paths(paths::PathsOptions),
    Completions(completions::CompletionsOptions),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Trigger(arguments) => trigger::run(arguments),
        Command::Show(arguments) => show::run(arguments),
        Command::Diff(arguments) => diff::run(arguments),
        Command::Export(arguments) => export::run(arguments),
        Command::Next(arguments) => next::run(arguments),
        Command::Rehearse(arguments) => rehearse::run(arguments),
        Command::Tune(arguments) => tune::run(arguments),
        Command::Trial { folder } => crate::tune::node::run(&folder),
        Command::Enter { folder, command } => crate::tune::node::enter(&folder, &command),
        Command::Bandwidth(arguments) => bandwidth::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Ops(arguments) => ops::run(arguments),
        Command::Script(arguments) => script::run(arguments),
        Command::Simulate(arguments) => simulate::run(arguments),
        Command::Search(arguments) => search::run(arguments),
        Command::Predict(arguments) => predict::run(arguments),
        Command::Devices(arguments) => devices::run(arguments),
        Command::Paths(arguments) => paths::run(arguments),
        Command::Completions(arguments) => completions::run(arguments, Program::command()),
        Command::Tinker(arguments) => tinker::run(arguments),
    }
}

/// Runs the command line. Exit status: 0 done, 1 bad input or failure, 2 wrong usage.
pub fn main() -> ExitCode {
    match dispatch(Program::parse().command) {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("{error:#}"));
            error
                .downcast_ref()
                .map_or(ExitCode::FAILURE, |Interrupted { signal, .. }| ExitCode::from(128 + signal))
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
