//! The `profile-agent` command.

use std::process::ExitCode;

/// A search makes millions of small allocations, which take a fifth of its time with the C library's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    profile_agent_cli::commands::main()
}
