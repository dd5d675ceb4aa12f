//! Arguments in, one call, output out. One file a command.

mod script;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output;

/// Profiles PyTorch and Megatron training, and plans its parallel layout.
#[derive(Parser)]
#[command(name = "profile-agent", version, after_help = EXAMPLE)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

const EXAMPLE: &str = "Example:
  profile-agent run -o out -- python train.py
  profile-agent show out";

#[derive(Subcommand)]
enum Command {
    /// Reads a launch script, or rewrites it for another layout.
    Script(script::Arguments),
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Script(arguments) => script::run(arguments),
    }
}

/// Runs the command line. Exit status: 0 done, 1 bad input or failure, 2 wrong usage.
pub fn main() -> ExitCode {
    let Some(command) = Arguments::parse().command else {
        return ExitCode::from(2);
    };
    match dispatch(command) {
        Ok(status) => status,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
