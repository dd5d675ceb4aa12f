//! The options that say how a launch script is started, and whose flags it is written in.

use std::path::Path;

use anyhow::Result;
use profile_agent_core::trainers::Trainer;
use profile_agent_script::{Dialect, Inputs, Script};

use crate::output::{self, printable};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct InputOptions {
    /// A variable of the script's environment, or one whose value only running it would tell.
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    variables: Vec<(String, String)>,
    /// This process's variables, which those of `--set` go before.
    #[arg(skip)]
    environment: Vec<(String, String)>,
    /// The script's own arguments.
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl InputOptions {
    /// Over this process's variables, as a script that it starts would have them.
    pub fn in_this_environment(self) -> Self {
        const SET_BY_THE_SHELL: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let own = own.filter(|(name, _)| !SET_BY_THE_SHELL.contains(&name.as_str()));
        Self { environment: own.collect(), ..self }
    }

    /// A warning for each `--set` that the script overrides.
    pub fn overridden(&self, script: &Script) -> Vec<String> {
        let warning = |(name, given): &(String, String)| {
            let (place, value) = script.override_of(name)?;
            Some(format!(
                "{place}: the script overrides --set {name}={given} with {name}={value}; edit that line, or write \
                 {name}=${{{name}:-{value}}} there"
            ))
        };
        self.variables.iter().filter_map(warning).collect()
    }

    /// Reads the script, and warns of each `--set` that it overrides.
    pub fn read(&self, path: &Path) -> Result<Script> {
        let script = Script::read_with(path, self.clone().into())?;
        self.overridden(&script).iter().for_each(|warning| output::note(printable(warning)));
        Ok(script)
    }
}

impl From<InputOptions> for Inputs {
    fn from(InputOptions { variables, environment, arguments }: InputOptions) -> Self {
        Self { variables: [environment, variables].concat(), arguments, workspace: None }
    }
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum DialectOption {
    /// MindSpeed, with or without MindSpeed-LLM.
    Mindspeed,
    /// MindSpeed-LLM.
    MindspeedLlm,
    /// Megatron-LM of any release from 0.12.
    Megatron,
    /// Megatron-LM 0.12.
    #[value(name = "megatron-0.12")]
    Megatron012,
    /// Megatron-LM 0.16 or later.
    MegatronMain,
    /// Megatron-DeepSpeed.
    Deepspeed,
}

impl From<DialectOption> for Dialect {
    fn from(option: DialectOption) -> Self {
        match option {
            DialectOption::Mindspeed => Self::Mindspeed,
            DialectOption::Megatron => Self::Megatron,
            DialectOption::MindspeedLlm => Self::Exactly(Trainer::MindSpeedLlm),
            DialectOption::Megatron012 => Self::Exactly(Trainer::Megatron012),
            DialectOption::MegatronMain => Self::Exactly(Trainer::Megatron),
            DialectOption::Deepspeed => Self::Exactly(Trainer::MegatronDeepSpeed),
        }
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}
