//! Which command starts the training, and on how many devices.

use anyhow::{Result, bail};
use profile_agent_shell::Document;
use profile_agent_shell::{
    Cell, Conventions, Invocation, Span, Text, Trace, base_name, first_unknown, string,
};

const LAUNCHERS: [&str; 8] =
    ["torchrun", "msrun", "deepspeed", "accelerate", "srun", "mpirun", "mpiexec", "horovodrun"];
const WRAPPERS: [&str; 21] = [
    "nohup",
    "env",
    "time",
    "timeout",
    "command",
    "exec",
    "setsid",
    "stdbuf",
    "sudo",
    "nice",
    "taskset",
    "numactl",
    "nsys",
    "msprof",
    "docker",
    "singularity",
    "apptainer",
    "conda",
    "uv",
    "profile-agent",
    "ft_launcher",
];
const TELLING_FLAGS: [&str; 3] =
    ["--num-layers", "--tensor-model-parallel-size", "--pipeline-model-parallel-size"];

/// The command that starts the training program.
#[derive(Clone, Debug)]
pub struct Launch {
    pub launcher: Vec<Text>,
    pub program: Text,
    pub arguments: Vec<Text>,
    pub place: Span,
}

/// What the shell's reader needs to know of launchers and of Slurm.
pub fn conventions(document: &Document) -> Conventions {
    let mut scheduler_variables = Vec::new();
    if let Some(nodes) = sbatch_number(document, &["--nodes", "-N"]) {
        for name in ["SLURM_NNODES", "SLURM_JOB_NUM_NODES"] {
            scheduler_variables.push((name.to_owned(), nodes.to_string()));
        }
    }
    Conventions { starts_programs, scheduler_variables }
}

/// Whether a command may start a training program, as `echo`, `cp` and `pkill` do not.
fn starts_programs(command: &[Cell]) -> bool {
    let name = base_name(command);
    name.starts_with("python")
        || name.ends_with(".py")
        || LAUNCHERS.contains(&name.as_str())
        || WRAPPERS.contains(&name.as_str())
        || command.last().is_some_and(|cell| cell.unknown().is_some())
}

fn is_launcher(word: &Text) -> bool {
    LAUNCHERS.contains(&base_name(word).as_str()) || string(word).starts_with("torch.distributed.")
}

impl Launch {
    pub fn find(trace: &Trace) -> Result<Self> {
        let mut candidates: Vec<_> = trace.invocations.iter().filter_map(Self::candidate).collect();
        let best = candidates.iter().map(|(evidence, _)| *evidence).max().unwrap_or(0).min(3);
        candidates.retain(|(evidence, _)| *evidence >= best.max(1));
        let mut launches = candidates.into_iter().map(|(_, launch)| launch);
        let Some(first) = launches.next() else { bail!(no_launch(trace)) };
        // One command in a loop over retries or node ranks is still one job.
        let words = |launch: &Self| launch.arguments.iter().map(|word| shown(word)).collect::<Vec<_>>();
        match launches.find(|other| other.place != first.place || words(other) != words(&first)) {
            Some(other) => bail!(
                "{}: the script may start more than one training, here and at {}. Keep one, or settle the choice \
                 with --set NAME=VALUE",
                trace.name(first.place),
                trace.name(other.place)
            ),
            None => Ok(first),
        }
    }

    /// The invocation as a launch, with a score for how much it looks like one.
    fn candidate(invocation: &Invocation) -> Option<(u32, Self)> {
        let words = &invocation.words;
        let texts: Vec<String> = words.iter().map(|word| string(word)).collect();
        let is_telling = |text: &String| TELLING_FLAGS.contains(&flag_name(text).as_str());
        let is_module = |at: usize| at > 0 && texts[at - 1] == "-m" && !is_launcher(&words[at]);
        let telling = texts.iter().position(is_telling);
        let at = (0..telling.unwrap_or(texts.len()))
            .find(|at| (texts[*at].ends_with(".py") && !texts[*at].starts_with('-')) || is_module(*at))
            .or_else(|| {
                first_operand(&texts[..telling?], words.iter().rposition(is_launcher).unwrap_or(0))
            })?;
        let name = base_name(&words[at]);
        let is_trainer =
            ["pretrain", "posttrain", "train", "finetune"].iter().any(|start| name.starts_with(start));
        let is_distributed = words[..at].iter().any(is_launcher);
        let launch = Self {
            launcher: words[..at].to_vec(),
            program: words[at].clone(),
            arguments: words[at + 1..].to_vec(),
            place: invocation.place,
        };
        let is_tool = ["convert", "preprocess"].iter().any(|word| name.contains(word));
        let evidence = 2 * u32::from(is_trainer) + u32::from(is_distributed) + u32::from(telling.is_some());
        (!is_tool).then_some((evidence, launch))
    }

    /// The last value of the first of these options that is given; `Some(None)` when it is no number.
    fn option(&self, names: &[&str]) -> Option<Option<u32>> {
        let words: Vec<String> = self.launcher.iter().map(|word| string(word)).collect();
        names.iter().find_map(|name| {
            let at = words.iter().rposition(|word| flag_name(word) == *name)?;
            let value =
                words[at].split_once('=').map(|(_, value)| value).or(words.get(at + 1).map(String::as_str));
            Some(value.and_then(|value| value.parse().ok()).filter(|value| *value > 0))
        })
    }

    pub fn devices_per_node(&self) -> Option<u32> {
        self.option(&[
            "--nproc-per-node",
            "--local-worker-num",
            "--num-gpus",
            "--ntasks-per-node",
            "-npernode",
        ])?
    }

    pub fn total_devices(&self) -> Option<u32> {
        self.option(&["--worker-num", "-np"])?
    }

    pub fn nodes(&self) -> Option<u32> {
        if let Some((total, each)) = self.total_devices().zip(self.devices_per_node()) {
            return Some(total.div_ceil(each));
        }
        let is_torch = self.uses("torchrun")
            || self.launcher.iter().any(|w| string(w).starts_with("torch.distributed."));
        // An unknown word may hold the option.
        let is_plain = || self.launcher.iter().all(|word| word.len() != 1 || first_unknown(word).is_none());
        self.option(&["--nnodes", "--num-nodes", "--nodes"])
            .unwrap_or_else(|| (is_torch && is_plain()).then_some(1))
    }

    pub fn uses(&self, launcher: &str) -> bool {
        self.launcher.iter().any(|word| base_name(word) == launcher)
    }
}

/// The first word after `start` that is neither an option nor an option's value.
fn first_operand(texts: &[String], start: usize) -> Option<usize> {
    let takes_value = |option: &str| {
        option.starts_with("--")
            && !option.contains('=')
            && !["--no-python", "--standalone", "--use-env"].contains(&flag_name(option).as_str())
    };
    (start + 1..texts.len()).find(|at| !texts[*at].starts_with('-') && !takes_value(&texts[at - 1]))
}

/// An option's name with `-` for `_`, and without its `=value`.
pub fn flag_name(word: &str) -> String {
    word.split('=').next().unwrap_or_default().replace('_', "-")
}

/// Text for people, with `…` for what is unknown.
pub fn shown(text: &[Cell]) -> String {
    text.iter().map(|cell| cell.unknown().map_or(cell.ch, |_| '…')).collect()
}

fn no_launch(trace: &Trace) -> String {
    match (trace.exit, trace.warnings.first()) {
        (Some(exit), _) => format!(
            "{}: the script ends here before it starts a training program. Give the variables it needs with \
             --set NAME=VALUE, and its arguments after --",
            trace.name(exit)
        ),
        (None, Some((place, warning))) => {
            format!("{}: no training program is started; {warning}", trace.name(*place))
        }
        (None, None) => format!(
            "{}: no command starts a training program, as `torchrun pretrain_gpt.py ...` would",
            trace.files[0].0.display()
        ),
    }
}

/// A number from the `#SBATCH` lines, which count up to the first command.
pub fn sbatch_number(document: &Document, names: &[&str]) -> Option<u32> {
    let text = document.whole();
    let header = text.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with('#'));
    let value = |line: &str| {
        let options = line.strip_prefix("#SBATCH")?.split('#').next()?;
        let (_, rest) = names.iter().find_map(|name| options.split_once(&format!(" {name}")))?;
        rest.trim_start_matches('=').split_whitespace().next()?.parse().ok()
    };
    header.filter_map(|line| value(&line.replace('\t', " "))).last()
}
