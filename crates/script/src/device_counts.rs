//! How many nodes and devices a script's launcher starts.

use std::collections::BTreeMap;

use profile_agent_shell::{Text, base_name, first_unknown, is_placeholder, string};

use super::Script;
use super::launch::flag_name;
use super::slurm;

/// What is known of a job's shape. Any two of them give the third.
#[derive(Clone, Copy, Default)]
struct Counts {
    nodes: Option<u32>,
    per_node: Option<u32>,
    total: Option<u32>,
}

#[derive(Clone, Copy)]
enum Launcher {
    Torch,
    Msrun,
    DeepSpeed,
    Accelerate,
    Mpi,
    Srun,
}

impl Launcher {
    fn named(word: &Text) -> Option<Self> {
        Some(match base_name(word).as_str() {
            "torchrun" | "ft_launcher" | "torch.distributed.run" | "torch.distributed.launch" => Self::Torch,
            "msrun" => Self::Msrun,
            "deepspeed" => Self::DeepSpeed,
            "accelerate" => Self::Accelerate,
            "mpirun" | "mpiexec" | "horovodrun" => Self::Mpi,
            "srun" => Self::Srun,
            _ => return None,
        })
    }
}

impl Script {
    pub fn nodes(&self) -> Option<u32> {
        self.counts().nodes
    }

    pub fn devices_per_node(&self) -> Option<u32> {
        self.counts().per_node
    }

    pub fn devices(&self) -> Option<u32> {
        self.counts().total
    }

    /// The last launcher starts the ranks. One before it, as in `srun torchrun`, only reaches the nodes.
    fn counts(&self) -> Counts {
        let words = &self.launch.launcher;
        let mut launchers =
            words.iter().enumerate().filter_map(|(at, word)| Some((at, Launcher::named(word)?)));
        let Some((at, launcher)) = launchers.next_back() else { return Counts::default() };
        let call = self.trace.invocations.iter().find(|call| call.place == self.launch.place);
        let variables = call.iter().flat_map(|call| call.environment());
        let environment =
            variables.filter_map(|(name, value)| Some((name, positive(&string(value))?))).collect();
        let own = LauncherOptions { words: &words[at + 1..], environment: &environment };
        let mut counts = own.counts(launcher).completed();
        if let (None, Some((outer_at, outer))) = (counts.nodes, launchers.next_back()) {
            let outer_options = LauncherOptions { words: &words[outer_at + 1..at], ..own };
            counts.nodes = outer_options.counts(outer).completed().nodes;
        }
        counts.completed()
    }
}

impl Counts {
    fn completed(self) -> Self {
        let even_share = || {
            let (total, nodes) = self.total.zip(self.nodes)?;
            total.is_multiple_of(nodes).then_some(total / nodes)
        };
        Self {
            nodes: self.nodes.or_else(|| Some(self.total?.div_ceil(self.per_node?))),
            per_node: self.per_node.or_else(even_share),
            total: self.total.or_else(|| self.nodes?.checked_mul(self.per_node?)),
        }
    }

    /// These counts, with those of a list of hosts where they are missing. Each host has its number of devices.
    fn or_on_hosts(self, hosts: &[Option<u32>]) -> Self {
        let is_even = hosts.windows(2).all(|pair| pair[0] == pair[1]);
        let per_node = self.per_node.or(hosts.first().copied().flatten().filter(|_| is_even));
        // Hosts are filled in turn, so the last may stay unused.
        let nodes = Self { per_node, ..self }.completed().nodes.or(u32::try_from(hosts.len()).ok());
        let per_node = per_node.map(|count| count.min(self.total.unwrap_or(count)));
        Self { nodes, per_node, ..self }
    }
}

fn positive(text: &str) -> Option<u32> {
    text.parse().ok().filter(|count| *count > 0)
}

/// The words after one launcher's name, and the counts among the variables that it gets.
#[derive(Clone, Copy)]
struct LauncherOptions<'a> {
    words: &'a [Text],
    environment: &'a BTreeMap<&'a str, u32>,
}

impl LauncherOptions<'_> {
    fn counts(&self, launcher: Launcher) -> Counts {
        match launcher {
            Launcher::Torch => self.torch_counts(),
            Launcher::Msrun => Counts {
                nodes: None,
                per_node: self.count(&["--local-worker-num"]),
                total: self.count(&["--worker-num"]),
            },
            Launcher::DeepSpeed => self.deepspeed_counts(),
            Launcher::Accelerate => Counts {
                nodes: self.count(&["--num-machines"]),
                per_node: None,
                total: self.count(&["--num-processes"]),
            },
            Launcher::Mpi => self.mpi_counts(),
            Launcher::Srun => self.srun_counts(),
        }
    }

    /// The last value of an option that has these names. A name of one letter may have its digits attached.
    fn value(&self, names: &[&str]) -> Option<String> {
        let value_at = |at: usize| {
            let word = string(&self.words[at]);
            if !names.contains(&flag_name(&word).as_str()) {
                let attached =
                    names.iter().filter(|name| name.len() == 2).find_map(|name| word.strip_prefix(name));
                return attached.filter(|digits| positive(digits).is_some()).map(str::to_owned);
            }
            let next = || self.words.get(at + 1).map(|next| string(next)).unwrap_or_default();
            Some(word.split_once('=').map_or_else(next, |(_, value)| value.to_owned()))
        };
        (0..self.words.len()).rev().find_map(value_at)
    }

    fn count(&self, names: &[&str]) -> Option<u32> {
        positive(&self.value(names)?)
    }

    /// `default` holds only where the option is surely left out: an unknown word may hold it.
    fn count_or(&self, names: &[&str], default: Option<u32>) -> Option<u32> {
        match self.value(names) {
            Some(value) => positive(&value),
            None => default.filter(|_| !self.may_hide_options()),
        }
    }

    fn may_hide_options(&self) -> bool {
        self.words.iter().any(|word| word.len() == 1 && first_unknown(word).is_some())
    }

    fn variable(&self, name: &str) -> Option<u32> {
        self.environment.get(name).copied()
    }

    fn torch_counts(&self) -> Counts {
        const NODES: &[&str] = &["--nnodes"];
        const PER_NODE: &[&str] = &["--nproc-per-node"];
        let range = self.value(NODES).unwrap_or_default();
        let nodes = match range.split_once(':') {
            Some((least, most)) => positive(least).filter(|_| least == most),
            None => self.count_or(NODES, Some(1)),
        };
        let per_node = match self.value(PER_NODE).as_deref() {
            Some("gpu" | "auto") => self.variable(slurm::GPUS_ON_NODE),
            _ => self.count(PER_NODE),
        };
        Counts { nodes, per_node, total: None }
    }

    fn deepspeed_counts(&self) -> Counts {
        let counts = Counts {
            nodes: self.count(&["--num-nodes"]),
            per_node: self.count(&["--num-gpus", "--num-accelerators"]),
            total: None,
        };
        // `--include a:0,1@b:0,1` lists hosts and their devices.
        let Some(list) = self.known_value(&["--include", "-i"]) else { return counts };
        let devices = |host: &str| u32::try_from(host.split_once(':')?.1.split(',').count()).ok();
        counts.or_on_hosts(&list.split('@').map(devices).collect::<Vec<_>>())
    }

    fn known_value(&self, names: &[&str]) -> Option<String> {
        self.value(names).filter(|value| !value.contains(is_placeholder))
    }

    /// Open MPI's, MPICH's and Horovod's options.
    fn mpi_counts(&self) -> Counts {
        let mapping = self.value(&["--map-by", "-map-by"]).unwrap_or_default();
        let mapped_per_node = match mapping.split(':').collect::<Vec<_>>()[..] {
            ["ppr", count, "node", ..] => positive(count),
            _ => None,
        };
        let counts = Counts {
            nodes: None,
            per_node: self
                .count(&["-npernode", "--npernode", "-N", "-ppn", "--ppn", "-perhost"])
                .or(mapped_per_node),
            total: self.count(&["-np", "--np", "-n", "--n", "--num-proc"]),
        };
        const HOSTS: &[&str] = &["-H", "-host", "--host", "-hosts", "--hosts"];
        const HOST_FILE: &[&str] = &["-hostfile", "--hostfile", "-machinefile", "--machinefile", "-f"];
        if let Some(list) = self.known_value(HOSTS) {
            let mut hosts = BTreeMap::<&str, Option<u32>>::new();
            for entry in list.split(',') {
                let (host, slots) = entry.split_once(':').unwrap_or((entry, ""));
                // A host that is named twice has a slot for each time, which is not followed.
                hosts.entry(host).and_modify(|known| *known = None).or_insert(positive(slots));
            }
            return counts.or_on_hosts(&hosts.into_values().collect::<Vec<_>>());
        }
        let names_hosts = self.value(HOSTS).or(self.value(HOST_FILE)).is_some() || self.may_hide_options();
        if counts.completed().nodes.is_some() || names_hosts {
            return counts;
        }
        Counts { nodes: self.variable(slurm::NODES), ..counts }
    }

    /// What `srun` is not told, it takes from the allocation.
    fn srun_counts(&self) -> Counts {
        const NODES: &[&str] = &["--nodes", "-N"];
        const PER_NODE: &[&str] = &["--ntasks-per-node", "--tasks-per-node"];
        const TASKS: &[&str] = &["--ntasks", "-n"];
        let or_allocated = |names: &[&str], variable: &str| match self.value(names) {
            Some(value) => positive(&value),
            None => self.variable(variable),
        };
        let nodes = or_allocated(NODES, slurm::NODES);
        let per_node = or_allocated(PER_NODE, slurm::TASKS_PER_NODE);
        if self.value(TASKS).is_none() {
            let total = self.variable(slurm::TASKS).filter(|_| per_node.is_none() || nodes.is_none());
            return Counts { nodes, per_node, total };
        }
        // Fewer tasks than the allocation has room for are spread over its nodes.
        let total = self.count(TASKS);
        let nodes = nodes.map(|nodes| nodes.min(total.unwrap_or(nodes)));
        Counts { nodes, per_node: per_node.filter(|_| nodes.is_none()), total }
    }
}
