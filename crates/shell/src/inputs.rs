//! What a script is given when it is started.

use crate::steps::Workspace;

#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// A variable of the script's environment, or one whose value only running it would tell.
    pub variables: Vec<(String, String)>,
    /// The script's own arguments.
    pub arguments: Vec<String>,
    /// Set while a script is prepared to be run.
    pub workspace: Option<Workspace>,
}

impl Inputs {
    /// A variable's last value.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }
}
