//! How trials are run, and the script that each gets.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use profile_agent_core::job::Workload;
use profile_agent_planner::search::cut_down::SmallRun;
use profile_agent_script::{Access, Dialect, Inputs, Permission, Script, Trial, TrialScript};

use super::node::LINK_PARENT;
use super::orders::{Orders, folder_of_node};
use super::record::JobSizes;
use crate::launch::preload;

#[derive(Clone, Debug)]
pub struct TrialSettings {
    /// Starts a command once on each node. `{nodes}` in a word is the trial's number of them.
    pub launcher: Vec<String>,
    /// The variables and arguments that the user gave for the script.
    pub inputs: Inputs,
    pub dialect: Option<Dialect>,
    pub permission: Permission,
    /// The user says that the script's container sees this program and the output folder.
    pub into_container: bool,
    /// The flags, variables and files that may differ from those of a folder's earlier trials.
    pub ignored_changes: Vec<String>,
    pub module_steps: u64,
    pub timed_steps: u64,
    pub time_limit: Duration,
    pub memory_limit_bytes: Option<u64>,
    /// Trials record their operators into this database.
    pub database: Option<PathBuf>,
}

impl Default for TrialSettings {
    fn default() -> Self {
        Self {
            launcher: Vec::new(),
            inputs: Inputs::default(),
            dialect: None,
            permission: Permission::Harmless(Vec::new()),
            into_container: false,
            ignored_changes: Vec::new(),
            module_steps: 5,
            timed_steps: 1,
            time_limit: Duration::from_secs(30 * 60),
            memory_limit_bytes: None,
            database: None,
        }
    }
}

impl TrialSettings {
    pub fn steps(&self) -> u64 {
        self.module_steps + self.timed_steps + u64::from(self.database.is_some())
    }

    /// Fails where no trial of the script could be measured, whatever its layout.
    pub fn require_reach(&self, script: &Script) -> Result<()> {
        script.require_reach(&env::current_dir()?, self.access())?;
        ensure!(
            self.launcher.is_empty() || !script.starts_its_nodes(),
            "{} reaches its nodes itself, so it takes no --launcher",
            script.path().display()
        );
        Ok(())
    }

    /// Fails where nothing would start the other nodes of a job.
    pub fn require_nodes(&self, script: &Script, nodes: u32, width: u32) -> Result<()> {
        ensure!(
            nodes == 1 || !self.launcher.is_empty() || script.starts_its_nodes(),
            "the trials need {nodes} nodes: give --launcher, as in --launcher 'srun -N{nodes}', or cut them down \
             to this node with --profile-devices {width}"
        );
        Ok(())
    }

    /// The script of a trial in `folder`.
    pub fn script(
        &self,
        script: &Script,
        whole: &Workload,
        run: &SmallRun,
        folder: &Path,
    ) -> Result<TrialScript> {
        let mut node_folder = folder_of_node(folder, 0);
        let mut own_program = env::current_exe()?;
        if self.uses_links(script, folder, JobSizes::of(&run.job).nodes())? {
            // Each node chooses its own name for this folder.
            let links = Path::new(LINK_PARENT).join("profile-agent-links");
            (node_folder, own_program) = (links.join("node"), links.join("profile-agent"));
        }
        script.for_trial(&Trial {
            whole: &whole.model,
            job: &run.job,
            layout: &run.layout,
            steps: self.steps(),
            folder: &node_folder,
            is_launched: !self.launcher.is_empty(),
            dialect: self.dialect,
            start_folder: &env::current_dir()?,
            permission: &self.permission,
            command_folder: own_program.parent().unwrap_or(&own_program),
            given_variables: &self.inputs.variables,
        })
    }

    /// The orders of the trial in `folder`, which is the `number`th and has `nodes` nodes.
    pub fn orders(&self, script: &Script, folder: &Path, number: u32, nodes: u32) -> Result<Orders> {
        let mut settings = vec![
            ("module_steps", self.module_steps.to_string()),
            ("timed_steps", self.timed_steps.to_string()),
            ("start_step", "0".into()),
            ("stop", "1".into()),
            ("run_id", format!("trial{number}")),
        ];
        settings.extend(self.memory_limit_bytes.map(|bytes| ("memory_limit", format!("{bytes}B"))));
        settings.extend(self.database.as_ref().map(|_| ("operators", "1".into())));
        let is_launched = !self.launcher.is_empty();
        let working_folder = env::current_dir()?;
        Ok(Orders {
            nodes: if is_launched { nodes } else { 1 },
            is_launched,
            program: script.program(),
            arguments: self.inputs.arguments.clone(),
            variables: self.inputs.variables.clone(),
            scheduler_variables: script.scheduler_variables(),
            settings: settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            own_program: env::current_exe()?,
            library: preload::library()?,
            has_distant_ranks: script.has_distant_ranks(&working_folder, nodes)?,
            uses_links: self.uses_links(script, folder, nodes)?,
            time_limit: self.time_limit,
            working_folder,
        })
    }

    fn access(&self) -> Access {
        Access {
            is_root: rustix::process::geteuid().is_root(),
            is_shared_with_container: self.into_container,
        }
    }

    /// Scripts keep flags in strings, which the shell splits at a path's spaces. A link has none, but only
    /// its own node sees it.
    fn uses_links(&self, script: &Script, folder: &Path, nodes: u32) -> Result<bool> {
        let is_split =
            |path: &Path| path.as_os_str().as_bytes().iter().any(|byte| b" \t\n*?[".contains(byte));
        let needs_links = is_split(folder) || is_split(&env::current_exe()?);
        Ok(needs_links && !script.has_distant_ranks(&env::current_dir()?, nodes)?)
    }
}
