//! Changes how many nodes and devices a script's launcher starts, and where its nodes meet.

use anyhow::{Result, bail, ensure};
use profile_agent_core::job::Cluster;
use profile_agent_shell::Text;

use super::Script;
use super::launch::{flag_name, shown};
use super::slurm;

/// A trial's script finds these in its environment.
pub const NODE_RANK_VARIABLE: &str = "PROFILE_AGENT_NODE_RANK";
pub const MASTER_VARIABLE: &str = "PROFILE_AGENT_MASTER_ADDR";
/// The variables in which launchers tell a node its rank, most telling first.
pub const RANK_VARIABLES: [&str; 6] =
    ["SLURM_NODEID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID"];

impl Script {
    /// Whether the script reaches its other nodes itself, and is not started once on each.
    pub fn starts_its_nodes(&self) -> bool {
        ["srun", "mpirun", "mpiexec", "deepspeed", "horovodrun"].iter().any(|name| self.launch.uses(name))
    }

    /// The variables that the script reads, and that Slurm would set from its `#SBATCH` lines.
    pub fn scheduler_variables(&self) -> Vec<(String, String)> {
        let mut variables = slurm::job_variables(&self.trace.document().whole(), &[]);
        variables.retain(|(name, _)| self.trace.files.iter().any(|(_, file)| file.whole().contains(name)));
        variables
    }

    fn uses_torchrun(&self) -> bool {
        ["torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher"]
            .iter()
            .any(|name| self.launch.uses(name))
    }

    /// The script with its launcher set to `cluster`.
    pub(super) fn launching(&self, cluster: Cluster) -> Result<Self> {
        let width = cluster.devices_per_node.min(cluster.devices);
        let nodes = cluster.devices.div_ceil(width);
        let sizes = if self.uses_torchrun() {
            vec![("--nproc-per-node", width), ("--nnodes", nodes)]
        } else if self.launch.uses("msrun") {
            vec![("--local-worker-num", width), ("--worker-num", cluster.devices)]
        } else if self.launch.uses("deepspeed") {
            vec![("--num-gpus", width), ("--num-nodes", nodes)]
        } else {
            Vec::new()
        };
        let is_done =
            |script: &Self| (script.nodes(), script.devices_per_node()) == (Some(nodes), Some(width));
        // `mpirun -np 16` says how many ranks there are, and leaves their nodes to its host file.
        let has_ranks = self.devices() == Some(cluster.devices) && self.devices_per_node().is_none();
        let is_alone = self.launch.launcher.len() <= 1 && cluster.devices == 1;
        ensure!(
            !sizes.is_empty() || self.devices().is_none() || is_done(self) || has_ranks || is_alone,
            "{}: this launcher cannot be changed to {nodes} × {width} devices; change it by hand",
            self.trace.name(self.launch.place)
        );
        let mut script = self.clone();
        if nodes > 1 {
            script = script.without_option("--standalone")?;
        }
        for (name, size) in sizes {
            if !is_done(&script) {
                script = script.with_option(name, &size.to_string(), &size.to_string())?;
            }
        }
        Ok(script)
    }

    /// The script with its node rank and master address taken from a trial's environment.
    pub(super) fn meeting_as_told(&self) -> Result<Self> {
        let told = |name: &str| (format!("${{{name}}}"), self.inputs.get(name).unwrap_or_default());
        let (rank, master) = (told(NODE_RANK_VARIABLE), told(MASTER_VARIABLE));
        let mut script = self.with_option("--node-rank", &rank.0, rank.1)?;
        script = script.with_option("--master-addr", &master.0, master.1)?;
        if let Some((_, endpoint)) = script.option("--rdzv-endpoint") {
            let port = shown(&endpoint).rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
            let [code, value] = [&master.0, master.1].map(|host| format!("{host}:{}", port.unwrap_or(29400)));
            script = script.with_option("--rdzv-endpoint", &code, &value)?;
        }
        Ok(script)
    }

    /// The place among the launcher's words of an option's last use, and its value.
    pub(super) fn option(&self, name: &str) -> Option<(usize, Text)> {
        let words = &self.launch.launcher;
        let at = words.iter().rposition(|word| flag_name(&shown(word)) == name)?;
        let value = match words[at].iter().position(|cell| cell.ch == '=') {
            Some(equals) => words[at][equals + 1..].to_vec(),
            None => {
                words.get(at + 1).filter(|next| !shown(next).starts_with('-')).cloned().unwrap_or_default()
            }
        };
        Some((at, value))
    }

    /// The launcher's words but for an option's, and the program's flags.
    fn all_but(&self, name: &str) -> impl PartialEq + use<> {
        let mut words: Vec<String> = self.launch.launcher.iter().map(|word| shown(word)).collect();
        while let Some(at) = words.iter().position(|word| flag_name(word) == name) {
            let has_value = name != "--standalone"
                && !words[at].contains('=')
                && words.get(at + 1).is_some_and(|next| !next.starts_with('-'));
            words.drain(at..=at + usize::from(has_value));
        }
        (words, shown(&self.launch.program), self.flags.values(), self.trace.invocations.len())
    }

    /// Sets an option of the launcher to shell `code` that comes to `value`.
    pub(super) fn with_option(&self, name: &str, code: &str, value: &str) -> Result<Self> {
        let has_it = |script: &Self| script.option(name).is_some_and(|(_, own)| shown(&own) == value);
        let right = |after: &Self| has_it(after) && after.all_but(name) == self.all_but(name);
        if has_it(self) {
            return Ok(self.clone());
        }
        // Every launcher takes the spelling with underscores, and older ones no other.
        let whole = format!("--{}={code}", name[2..].replace('-', "_"));
        let words = &self.launch.launcher;
        let changed = self.option(name).and_then(|(at, own)| match own.is_empty() {
            true => self.substitute(&words[at], &whole, right),
            false => self.substitute(&own, code, right),
        });
        let last = words.iter().rfind(|word| shown(word) != "-m");
        match changed.or_else(|| self.append(last?, &whole, right)) {
            Some(script) => Ok(script),
            None => bail!(
                "{}: cannot set the launcher's {name} without changing something else; write the option into \
                 this file, beside the launcher",
                self.trace.name(self.launch.place)
            ),
        }
    }

    fn without_option(&self, name: &str) -> Result<Self> {
        let Some((at, _)) = self.option(name) else { return Ok(self.clone()) };
        let right = |after: &Self| after.option(name).is_none() && after.all_but(name) == self.all_but(name);
        match self.substitute(&self.launch.launcher[at], "", right) {
            Some(script) => Ok(script),
            None => bail!("{}: {name} has to go; remove it by hand", self.trace.name(self.launch.place)),
        }
    }
}
