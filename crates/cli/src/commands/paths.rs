//! `profile-agent paths`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use crate::launch::preload::library;
use crate::output;

/// Prints where the library and the C headers are.
#[derive(clap::Args)]
#[group(multiple = false)]
#[command(
    after_help = "Example:\n  LD_PRELOAD=$(profile-agent paths --library) PROFILE_AGENT_OUTPUT=out python train.py"
)]
pub struct PathsOptions {
    /// Only the library's path
    #[arg(long)]
    library: bool,
    /// Only the folder of the headers
    #[arg(long)]
    include: bool,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: PathsOptions) -> Result<ExitCode> {
    let library = library()?;
    // An installation has them beside `lib`, and a checkout beside `target`.
    let places = library.ancestors().skip(2).take(3).map(|folder| folder.join("include"));
    let include: Option<PathBuf> = places.into_iter().find(|folder| folder.join("profile_agent.h").is_file());
    if arguments.json {
        output::print_json(&json!({"library": library, "include": include}))?;
    } else if arguments.library {
        output::print(library.display())?;
    } else if arguments.include {
        output::print(
            include.context("the headers are not installed; `scripts/install` adds them")?.display(),
        )?;
    } else {
        let include = include.map_or("not installed".to_owned(), |folder| folder.display().to_string());
        output::print(format_args!("library  {}\ninclude  {include}", library.display()))?;
    }
    Ok(ExitCode::SUCCESS)
}
