//! What a script is given when it is started.

use super::shell::Workspace;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Inputs {
    /// A variable of the script's environment, or one whose value only running it would tell.
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = assignment)]
    pub variables: Vec<(String, String)>,
    /// The script's own arguments.
    #[arg(last = true)]
    pub arguments: Vec<String>,
    /// Set while a script is prepared to be run.
    #[arg(skip)]
    pub workspace: Option<Workspace>,
}

impl Inputs {
    /// A variable's last value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// Over this process's variables, as a script that it starts would have them.
    pub fn in_this_environment(self) -> Self {
        const SET_BY_THE_SHELL: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let own = own.filter(|(name, _)| !SET_BY_THE_SHELL.contains(&name.as_str()));
        Self { variables: own.chain(self.variables).collect(), ..self }
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    pair.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}
