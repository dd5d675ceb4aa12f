//! Gets the agent to every rank of a trial, or says why it cannot get there.
//!
//! The agent travels in the environment. Where something between the script and the training starts a new
//! one, or the script sets `LD_PRELOAD` itself, `profile-agent enter` is put in just before the training.
//! It sets the trial's variables anew on whichever node it runs, so no launcher has to forward them.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use profile_agent_shell::{Span, Step, Text, base_name, joined, string, trail_of};

use super::Script;
use super::confine::{Action, Confinement};
use super::edits::Edit;
use super::launch::{CONTAINER_RUNTIMES, REMOTE_SHELLS, flag_name, shown};
use super::logs::FOLDER_VARIABLE;
use super::training::sets_up;

/// A trial's script finds the path of `profile-agent` here.
pub const COMMAND_VARIABLE: &str = "PROFILE_AGENT_COMMAND";
/// The subcommand that runs a command under a trial's agent.
pub const ENTER: &str = "enter";
/// DeepSpeed starts Python itself on each node, so it gets a Python program that calls [`ENTER`].
const DEEPSPEED_ENTRY_NAME: &str = "train-with-agent.py";
const DEEPSPEED_ENTRY: &str = include_str!("deepspeed_entry.py");

const SHELLS: [&str; 2] = ["bash", "sh"];
/// Programs that hand their whole environment to the ranks of their own node.
const LOCAL_LAUNCHERS: [&str; 5] = ["torchrun", "msrun", "ft_launcher", "accelerate", "deepspeed"];

/// What is known of the place from which trials are started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub is_root: bool,
    /// The user says that the script's container sees this program and the output folder.
    pub is_shared_with_container: bool,
}

/// A program between the script and the training that may not pass the environment on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Barrier {
    Container,
    /// It hands the job to a scheduler, and returns at once.
    Queue,
    OtherUser,
    OtherNodes,
    NewEnvironment,
}

impl Barrier {
    fn of(word: &Text) -> Option<Self> {
        let name = base_name(word);
        let is_slurm_container = ["--container", "--container-image", "--container-name"];
        if CONTAINER_RUNTIMES.contains(&name.as_str())
            || is_slurm_container.contains(&&*flag_name(&shown(word)))
        {
            return Some(Self::Container);
        }
        match name.as_str() {
            "sbatch" => Some(Self::Queue),
            "sudo" => Some(Self::OtherUser),
            "srun" | "mpirun" | "mpiexec" | "horovodrun" => Some(Self::OtherNodes),
            "env" | "conda" | "profile-agent" => Some(Self::NewEnvironment),
            _ => None,
        }
    }
}

/// One of the commands that lead to the training: a shell that runs more code, or the training command.
struct Hop {
    /// Its place among the recorded steps.
    step: usize,
    /// The place among its words of the program that must be started with the agent.
    target: usize,
    /// The barriers before that program, each with its place among the words.
    barriers: Vec<(usize, Barrier)>,
}

/// Whether a script may change the variables that carry the agent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interference {
    None,
    /// It runs code that is not read, such as conda's, or sets the path on which the library may be sought.
    Possible,
    /// It names `LD_PRELOAD` or one of the agent's own variables.
    Likely,
}

impl Script {
    /// Fails with the cause where the agent could not follow the training, or a trial could not be stopped.
    pub fn require_reach(&self, start_folder: &Path, access: Access) -> Result<()> {
        let script = self.started_in(start_folder.to_owned())?;
        for hop in script.hops() {
            let step = &script.trace.record.steps[hop.step];
            let line = script.trace.name(script.place_of(step));
            for (index, barrier) in hop.barriers {
                let name = flag_name(&shown(&step.words[index]));
                let is_other_user = |word: &Text| ["-u", "--user"].contains(&&*flag_name(&shown(word)));
                match barrier {
                    Barrier::Container => ensure!(
                        access.is_shared_with_container,
                        "{line}: the training runs in a container ({name}), which the agent does not enter by \
                         itself. Run tune inside the container, on the commands that run there. Or mount \
                         profile-agent, its library and the output folder at the paths that they have here, and \
                         give --into-container"
                    ),
                    Barrier::Queue => bail!(
                        "{line}: sbatch would queue each trial as a job that tune can neither follow nor stop. \
                         Give tune the script that is submitted, and run it inside an allocation"
                    ),
                    Barrier::OtherUser => ensure!(
                        access.is_root && !step.words[index..hop.target].iter().any(is_other_user),
                        "{line}: sudo starts the training as another user, whose captures tune could not read. \
                         Run tune as that user, on a script without sudo"
                    ),
                    Barrier::OtherNodes => ensure!(
                        !step.words.iter().any(|word| shown(word) == ":"),
                        "{line}: {name} starts several programs, and the agent can be passed to one only"
                    ),
                    Barrier::NewEnvironment => {}
                }
            }
        }
        Ok(())
    }

    /// Whether some of the ranks may be no descendants of the script, and so get none of its signals.
    pub fn has_distant_ranks(&self, start_folder: &Path, nodes: u32) -> Result<bool> {
        let hops = self.started_in(start_folder.to_owned())?.hops();
        let mut barriers = hops.into_iter().flat_map(|hop| hop.barriers).map(|(_, barrier)| barrier);
        let spans_nodes = self.launch.uses("deepspeed") && nodes > 1;
        Ok(spans_nodes || barriers.any(|barrier| barrier != Barrier::NewEnvironment))
    }

    pub(super) fn interference(&self) -> Interference {
        let mentions = |name: &str| self.trace.files.iter().any(|(_, file)| file.whole().contains(name));
        if mentions("LD_PRELOAD") || mentions("PROFILE_AGENT_") {
            Interference::Likely
        } else if mentions("LD_LIBRARY_PATH")
            || self.trace.record.steps.iter().any(|step| sets_up(&step.words))
        {
            Interference::Possible
        } else {
            Interference::None
        }
    }

    /// Outermost first. The last is the training command.
    fn hops(&self) -> Vec<Hop> {
        let (training, last) = (self.training_invocations()[0], self.training_step());
        let mut hops = Vec::new();
        for (index, step) in self.trace.record.steps.iter().enumerate() {
            let names: Vec<String> = step.words.iter().map(|word| base_name(word)).collect();
            let stays_in_shell = step.is_function || names.first().is_none_or(|name| name == "eval");
            if stays_in_shell || !step.invocations.contains(&training) {
                continue;
            }
            let target = match index == last {
                true => innermost_starter(&step.words[..step.words.len() - self.launch.arguments.len()]),
                false => names.iter().position(|name| SHELLS.contains(&name.as_str())).unwrap_or(0),
            };
            // A barrier that is itself the first word, as `sbatch` is, has no word for a shell after it.
            let before = step.words.iter().take(target.max(1)).enumerate();
            let barriers = before.filter_map(|(at, word)| Some((at, Barrier::of(word)?))).collect();
            hops.push(Hop { step: index, target, barriers });
        }
        hops
    }

    fn place_of(&self, step: &Step) -> Span {
        step.site.first().copied().unwrap_or(self.launch.place)
    }

    /// The script with more words in one of its steps. `code` comes to `values`.
    fn with_words(&self, step: usize, before: usize, code: &[String], values: &[String]) -> Option<Self> {
        let words = &self.trace.record.steps[step].words;
        let mut expected: Vec<String> = words.iter().map(|word| shown(word)).collect();
        expected.splice(before..before, values.iter().cloned());
        let is_right = |after: &Self| {
            let words = after.trace.record.steps.get(step).map(|step| &step.words);
            words.is_some_and(|words| words.iter().map(|word| shown(word)).eq(expected.iter().cloned()))
        };
        for place in trail_of(&words[before]).into_iter().rev() {
            let earlier = self.trace.files[place.file].1.chars[..place.start].last();
            let outside_quotes = earlier.filter(|c| "\"'".contains(**c)).map(|_| place.start - 1);
            for start in outside_quotes.into_iter().chain([place.start]) {
                for text in quotings(code) {
                    let after = self.reread_files([(place.file, &Edit { range: start..start, text })]);
                    if let Some(after) = after.filter(is_right) {
                        return Some(after);
                    }
                }
            }
        }
        None
    }
}

/// Whether a word names Python, or a launcher of the ranks of one node.
pub fn starts_ranks(word: &Text) -> bool {
    let name = base_name(word);
    let is_python = name.starts_with("python") && !string(word).contains('=');
    is_python || LOCAL_LAUNCHERS.contains(&name.as_str())
}

/// Which of a training command's words, up to its program, starts the ranks of one node or is one of them.
fn innermost_starter(words: &[Text]) -> usize {
    let is_starter = |at: &usize| {
        let is_module = *at > 0 && string(&words[at - 1]) == "-m";
        let is_unknown = shown(&words[*at]) == "…" && *at == 0;
        !is_module && (is_unknown || starts_ranks(&words[*at]))
    };
    // In `conda run -n deepspeed python`, the first of the two is an option's value.
    let may_be_value = |at: &usize| *at > 0 && string(&words[at - 1]).starts_with('-');
    let program = words.len() - 1;
    let starters: Vec<usize> = (0..program).filter(is_starter).collect();
    let surest = starters.iter().rfind(|at| !may_be_value(at)).or(starters.last());
    let has_barrier = words[..program].iter().any(|word| Barrier::of(word).is_some());
    surest.copied().unwrap_or(if has_barrier { program } else { 0 })
}

/// For a command, a string of words, and code for `eval` in double quotes.
fn quotings(code: &[String]) -> [String; 3] {
    let with = |quote: fn(&String) -> String| -> String {
        let word = |word: &String| if word.contains('$') { quote(word) } else { word.clone() };
        code.iter().map(|part| word(part) + " ").collect()
    };
    [
        with(|word| format!("\"{word}\"")),
        with(String::clone),
        with(|word| format!("\\\"{}\\\"", word.replace('$', "\\$"))),
    ]
}

impl Confinement<'_> {
    /// A line that runs as written may start the other nodes' part of the job, out of the agent's reach.
    pub(super) fn require_no_remote_training(&self) -> Result<()> {
        let script = &self.script;
        let own_name = script.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        for step in script.trace.record.steps.iter().filter(|step| !step.is_function) {
            let program = step.words.iter().find(|word| base_name(word) != "nohup");
            let name = program.map(|word| base_name(word)).unwrap_or_default();
            let command = shown(&joined(&step.words));
            ensure!(
                !REMOTE_SHELLS.contains(&name.as_str())
                    || !(command.contains(&script.program()) || command.contains(&own_name)),
                "{}: {name} would start the real training on another node, without the agent. Let trials \
                 leave this line out, and start the nodes with --launcher 'pdsh -w HOSTS'",
                script.trace.name(script.place_of(step))
            );
        }
        Ok(())
    }

    pub(super) fn pass_agent_on(&mut self, interference: Interference) -> Result<()> {
        let last = self.script.training_step();
        for hop in self.script.hops() {
            let step = self.script.trace.record.steps[hop.step].clone();
            let place = self.script.place_of(&step);
            let is_training = hop.step == last;
            if is_training
                && base_name(&step.words[hop.target]) == "deepspeed"
                && self.enter_deepspeed(&step)?
            {
                continue;
            }
            let cause = match hop.barriers.last() {
                Some((index, _)) => Some(format!("through {}", flag_name(&shown(&step.words[*index])))),
                None if is_training && interference == Interference::Likely => {
                    Some("after the script's own variables".to_owned())
                }
                None if is_training && interference == Interference::Possible => None,
                None => continue,
            };
            let variables = [COMMAND_VARIABLE, FOLDER_VARIABLE];
            let [command, folder] = variables.map(|name| format!("${{{name}}}"));
            let code = [command, ENTER.to_owned(), folder];
            let [command, folder] = variables.map(|name| self.script.inputs.get(name).unwrap_or_default());
            let values = [command, ENTER, folder].map(str::to_owned);
            match (self.script.with_words(hop.step, hop.target, &code, &values), cause) {
                (Some(after), cause) => {
                    cause.into_iter().for_each(|cause| self.note(place, Action::PassedOn, cause));
                    self.script = after;
                }
                (None, Some(cause)) => bail!(self.cannot_pass(place, &cause)),
                (None, None) => {}
            }
        }
        Ok(())
    }

    /// DeepSpeed forwards only a few variables to other nodes. Returns whether it was given the entry program.
    fn enter_deepspeed(&mut self, step: &Step) -> Result<bool> {
        let script = &self.script;
        let place = script.place_of(step);
        if let Some(option) =
            ["--module", "--no-python"].into_iter().find(|name| script.option(name).is_some())
        {
            ensure!(
                script.nodes() == Some(1),
                "{}: with {option}, DeepSpeed cannot be made to pass the agent to other nodes. Name the training \
                 program's .py file instead",
                script.trace.name(place)
            );
            return Ok(false);
        }
        const CAUSE: &str = "through deepspeed, to the ranks of every node";
        let (code, path) = script.in_folder(DEEPSPEED_ENTRY_NAME);
        let program = step.words.len() - script.launch.arguments.len() - 1;
        let Some(after) = script.with_words(script.training_step(), program, &[code], &[path]) else {
            bail!(self.cannot_pass(place, CAUSE))
        };
        self.note(place, Action::PassedOn, CAUSE);
        self.supplies.files.insert(DEEPSPEED_ENTRY_NAME.to_owned(), DEEPSPEED_ENTRY.into());
        self.script = after;
        Ok(true)
    }

    fn cannot_pass(&self, place: Span, cause: &str) -> String {
        let remedy = match self.folder().contains(char::is_whitespace) {
            true => "Choose an output folder without a space in its path",
            false => "Write the training command out on this line",
        };
        format!(
            "{}: a trial cannot be made to pass the agent on {cause}. {remedy}",
            self.script.trace.name(place)
        )
    }
}
