//! The options that add flags to a job, or drop them.

use profile_agent_core::job::{Illegal, Switches};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SwitchOptions {
    /// Give the trainer this flag, as in --add-flag=--swap-optimizer or --add-flag=--moe-zero-memory=level0.
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    add_flag: Vec<String>,
    /// Take this flag from the job, as in --drop-flag=--reuse-fp32-param.
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    drop_flag: Vec<String>,
}

impl SwitchOptions {
    pub fn switches(&self) -> Result<Switches, Illegal> {
        Switches::asked(&self.add_flag, &self.drop_flag)
    }
}
