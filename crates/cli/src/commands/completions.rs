//! `profile-agent completions`.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

use crate::output;

/// Prints a shell's completions.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(profile-agent completions bash)")]
pub struct CompletionsOptions {
    shell: Shell,
}

pub fn run(arguments: CompletionsOptions, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics when it cannot write.
    let mut text = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "profile-agent", &mut text);
    // For bash, it spells a name with a hyphen in two ways, so that no subcommand would match.
    let text = String::from_utf8_lossy(&text).replace("profile__subcmd__agent", "profile__agent");
    output::print(text.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
