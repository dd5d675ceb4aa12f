//! Which command starts the training, and on how many devices.

use anyhow::{Result, bail};
use profile_agent_shell::Document;
use profile_agent_shell::{Cell, Conventions, Invocation, Span, Text, Trace, base_name, string};

use super::slurm;

const LAUNCHERS: [&str; 8] =
    ["torchrun", "msrun", "deepspeed", "accelerate", "srun", "mpirun", "mpiexec", "horovodrun"];
const WRAPPERS: [&str; 18] = [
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
    "conda",
    "uv",
    "profile-agent",
    "ft_launcher",
];
pub const CONTAINER_RUNTIMES: [&str; 9] =
    ["docker", "podman", "nerdctl", "isula", "kubectl", "singularity", "apptainer", "enroot", "shifter"];
pub const REMOTE_SHELLS: [&str; 6] = ["ssh", "sshpass", "pdsh", "clush", "pssh", "parallel-ssh"];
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
    Conventions {
        starts_programs,
        submitter: "sbatch",
        job_variables: slurm::job_variables,
        ambient_prefixes: &["SLURM_", "OMPI_", "PBS_"],
        is_batch_job: slurm::is_batch_script(document),
    }
}

/// Whether a command may start a training program, as `echo`, `cp` and `pkill` do not.
fn starts_programs(command: &[Cell]) -> bool {
    let name = base_name(command);
    name.starts_with("python")
        || name.ends_with(".py")
        || LAUNCHERS.contains(&name.as_str())
        || WRAPPERS.contains(&name.as_str())
        || CONTAINER_RUNTIMES.contains(&name.as_str())
        || REMOTE_SHELLS.contains(&name.as_str())
        || command.last().is_some_and(|cell| cell.unknown().is_some())
}

fn is_launcher(word: &Text) -> bool {
    LAUNCHERS.contains(&base_name(word).as_str()) || string(word).starts_with("torch.distributed.")
}

impl Launch {
    pub fn find(trace: &Trace) -> Result<Self> {
        // The other host's shell reads the words again, so they are not what the program gets.
        let local = trace.invocations.iter().filter(|call| leading_program(call, &REMOTE_SHELLS).is_none());
        let mut candidates: Vec<_> = local.filter_map(Self::candidate).collect();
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

/// The one of `names` that a command starts, by itself or through wrappers such as `nohup` and `timeout 60`.
fn leading_program(invocation: &Invocation, names: &[&str]) -> Option<String> {
    let programs = invocation.words.iter().filter(|word| starts_programs(word)).map(|word| base_name(word));
    let first = programs.into_iter().find(|name| !WRAPPERS.contains(&name.as_str()))?;
    names.contains(&first.as_str()).then_some(first)
}

fn no_launch(trace: &Trace) -> String {
    for invocation in trace.invocations.iter().rev() {
        let line = trace.name(invocation.place);
        if let Some(name) = leading_program(invocation, &REMOTE_SHELLS) {
            return format!(
                "{line}: no training starts here, and neither the reader nor the agent follows {name} to other \
                 nodes. Give the script that each node runs; tune starts it there with --launcher 'pdsh -w HOSTS'"
            );
        }
        if let Some(name) = leading_program(invocation, &CONTAINER_RUNTIMES) {
            return format!(
                "{line}: no training starts here, and neither the reader nor the agent follows {name} into its \
                 container. Give the script that runs there, and run tune inside the container"
            );
        }
    }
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
