//! The options that say how a launch script is started, and whose flags it is written in.

use profile_agent_core::trainers::Trainer;
use profile_agent_script::{Dialect, Inputs};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct InputOptions {
    /// A variable of the script's environment, or one whose value only running it would tell.
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    variables: Vec<(String, String)>,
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
        Self { variables: own.chain(self.variables).collect(), ..self }
    }
}

impl From<InputOptions> for Inputs {
    fn from(InputOptions { variables, arguments }: InputOptions) -> Self {
        Self { variables, arguments, workspace: None }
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
