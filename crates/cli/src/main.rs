//! The `profile-agent` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    profile_agent_cli::commands::main()
}
