//! Leaves out the commands that are not known to be harmless, and those that follow the training.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use profile_agent_shell::{
    Cell, MAIN_FILE, START_FOLDER, Site, Span, Step, Text, Trace, Trail, extent, is_known_environment,
    joined, names_environment_tool, string, trail_of,
};

use super::harmless::{is_builtin, is_harmless, program_name, written_argument};
use super::{Action, Confinement};
use crate::Script;
use crate::edits::Edit;
use crate::launch::shown;

/// Each of these, put before a command, makes its words the arguments of one that ignores them.
const SUCCEEDS: &str = ": left-out ";
const FAILS: &str = "false left-out ";
/// The training would die of a broken pipe if nothing read its output.
const PASSES_ON: &str = "sh -c cat left-out ";
const MAX_ROUNDS: usize = 500;
const SHOWN_CHARS: usize = 100;

/// A command that must not run.
struct Objection {
    site: Site,
    /// Where the command can be left out, best first.
    places: Vec<Span>,
    /// The line to tell the user of.
    place: Span,
    is_reached: bool,
    leads_to_training: bool,
}

/// Whether a command is one that was left out.
pub fn is_left_out(words: &[Text]) -> bool {
    let command = string(&joined(words)) + " ";
    [SUCCEEDS, FAILS, PASSES_ON].iter().any(|start| command.starts_with(start))
}

impl Confinement<'_> {
    /// Stops a loop from starting the training again, as one does that restarts a failed job.
    pub(super) fn end_after_training(&mut self) -> Result<()> {
        let starts = self.script.training_invocations();
        let is_training = |step: &&Step| !step.is_function && step.invocations.contains(&starts[0]);
        let step = self.script.trace.record.steps.iter().rfind(is_training);
        let Some(step) = step.filter(|_| starts.len() > 1) else { return Ok(()) };
        let survey = profile_agent_shell::survey(&self.script.trace)?;
        let Some(site) = survey.sites.iter().find(|site| site.trail == step.site) else { return Ok(()) };
        for place in site.pipeline_end.iter().rev() {
            let edit = Edit { range: place.end..place.end, text: "; exit; :".into() };
            let Some(after) = self.script.reread_files([(place.file, &edit)]) else { continue };
            if after.training_invocations().len() == 1 && after.flags.values() == self.script.flags.values() {
                self.note(*place, Action::LeftOut, "starting the training again");
                self.script = after;
                break;
            }
        }
        Ok(())
    }

    /// `rm -rf x; mkdir x` would fail without its first half, and under `set -e` end the script.
    pub(super) fn accept_existing_folders(&mut self) -> Result<()> {
        let mut edits = BTreeMap::new();
        for site in profile_agent_shell::survey(&self.script.trace)?.sites {
            let words: Vec<String> = site.words.iter().map(|word| string(word)).collect();
            let is_strict = words[0] == "mkdir" && !words.iter().any(|word| word == "-p");
            if let Some(name) = extent(&site.code[0]).filter(|_| is_strict) {
                let edit = Edit { range: name.end..name.end, text: " -p".into() };
                edits.insert((&self.script.trace.files[name.file].0, name.end), (name.file, edit));
            }
        }
        if !edits.is_empty()
            && let Some(after) =
                self.script.reread_files(edits.values().rev().map(|(file, edit)| (*file, edit)))
        {
            self.script = after;
        }
        Ok(())
    }

    /// Has `jq … > new.json; mv new.json ds.json` copy instead, which a trial can do in its own folder.
    pub(super) fn copy_instead_of_moving(&mut self) {
        for index in 0..self.script.training_step() {
            let step = &self.script.trace.record.steps[index];
            let mut words: Vec<String> = step.words.iter().map(|word| string(word)).collect();
            if words.first().is_none_or(|name| name != "mv") || self.may_run(&self.script, &step.site) {
                continue;
            }
            words[0] = "cp".into();
            let Some(target) = written_argument(&words) else { continue };
            let file = self.script.trace.file_named(&step.words[target], &step.folder, self.start_folder());
            let copies = |after: &Script| {
                let step = after.trace.record.steps.get(index);
                step.is_some_and(|step| step.words.iter().map(|word| string(word)).eq(words.iter().cloned()))
            };
            if !file.is_dir()
                && self.is_read_by_training(&file)
                && let Some(after) = self.script.substitute(&step.words[0], "cp", copies)
            {
                self.script = after;
            }
        }
    }

    pub(super) fn leave_out_commands(&mut self) -> Result<()> {
        for _ in 0..MAX_ROUNDS {
            let objections = self.objections(&self.script)?;
            let Some(first) = objections.first() else { return Ok(()) };
            if self.leave_out_together(&objections) || self.take_over_file(first)? {
                continue;
            }
            self.leave_out(first, objections.len())?;
        }
        bail!("{}: a trial would have to leave out too many commands", self.script.path().display())
    }

    /// Most commands are left out where they stand, and so in one edit. A sourced library has hundreds.
    fn leave_out_together(&mut self, objections: &[Objection]) -> bool {
        let is_plain = |objection: &&Objection| {
            objection.site.trail.len() == 1
                && !objection.leads_to_training
                && self.written_file(objection).is_none()
        };
        let plain: Vec<&Objection> = objections.iter().filter(is_plain).collect();
        // A file that is sourced twice is edited once.
        let mut edits = BTreeMap::new();
        for objection in &plain {
            let Span { file, start, .. } = objection.site.trail[0];
            let edit = Edit { range: start..start, text: prefixes(&objection.site)[0].into() };
            edits.insert((&self.script.trace.files[file].0, start), (file, edit));
        }
        if edits.is_empty() {
            return false;
        }
        let Some(after) = self.script.reread_files(edits.values().rev().map(|(file, edit)| (*file, edit)))
        else {
            return false;
        };
        plain.iter().for_each(|objection| self.note_left_out(objection));
        self.script = after;
        true
    }

    fn leave_out(&mut self, objection: &Objection, objections: usize) -> Result<()> {
        for place in &objection.places {
            for prefix in prefixes(&objection.site) {
                let edit = Edit { range: place.start..place.start, text: (*prefix).into() };
                let Some(after) = self.script.reread_files([(place.file, &edit)]) else { continue };
                if self.objection_count(&after) < objections {
                    self.note_left_out(objection);
                    self.script = after;
                    return Ok(());
                }
            }
        }
        bail!(
            "{}: `{}` is not known to be harmless, and a trial cannot leave it out. Give it a line of its own, \
             or let this line run with --run-line",
            self.script.trace.name(objection.place),
            shown_command(&objection.site.code)
        )
    }

    fn objection_count(&self, script: &Script) -> usize {
        self.objections(script).map_or(usize::MAX, |objections| objections.len())
    }

    fn note_left_out(&mut self, objection: &Objection) {
        // A sourced library's unused functions would bury the lines that matter.
        if objection.is_reached
            || objection.place.file == MAIN_FILE
            || !objection.site.position.is_in_function
        {
            let what = shown_command(&objection.site.code);
            self.note(objection.place, Action::LeftOut, what);
        }
    }

    /// Lets `cp` or `sed -i` make a file that the training reads, in the trial's folder.
    fn take_over_file(&mut self, objection: &Objection) -> Result<bool> {
        let Some(file) = self.written_file(objection) else { return Ok(false) };
        self.move_file(&file, objection.place)?;
        Ok(true)
    }

    fn written_file(&self, objection: &Objection) -> Option<std::path::PathBuf> {
        let trace = &self.script.trace;
        let mut steps = trace.record.steps.iter().take(self.script.training_step());
        steps.find_map(|step| {
            let words: Vec<String> = step.words.iter().map(|word| string(word)).collect();
            let target = written_argument(&words).filter(|_| step.site == objection.site.trail)?;
            let file = trace.file_named(&step.words[target], &step.folder, self.start_folder());
            let is_new = !self.is_in_folder(&words[target]) && !self.moved.contains_key(&file);
            (is_new && !file.is_dir() && self.is_read_by_training(&file)).then_some(file)
        })
    }

    fn objections(&self, script: &Script) -> Result<Vec<Objection>> {
        let survey = profile_agent_shell::survey(&script.trace)?;
        let training = script.training_invocations();
        let training_step = script.training_step();
        let mut runs: BTreeMap<&Trail, Vec<(usize, &Step)>> = BTreeMap::new();
        for (index, step) in script.trace.record.steps.iter().enumerate() {
            runs.entry(&step.site).or_default().push((index, step));
        }
        let leads_to_training = |step: &Step| training.iter().any(|start| step.invocations.contains(start));

        // The commands that will not run. Nothing inside the code that they would run matters.
        let mut gone: BTreeSet<Trail> = BTreeSet::new();
        let mut objections: Vec<Objection> = Vec::new();
        for site in survey.sites {
            let runs = runs.get(&site.trail).map(Vec::as_slice).unwrap_or_default();
            if is_left_out(&site.words) || gone.contains(&site.position.opener) {
                gone.extend(Some(site.trail).filter(|trail| !trail.is_empty()));
                continue;
            }
            if self.may_run(script, &lines_of(&site)) {
                continue;
            }
            let earlier = objections.len();
            let objection = |places: Vec<Span>, place: Option<&Span>| Objection {
                place: *place.or(site.position.opener.first()).unwrap_or(&script.launch.place),
                places: places.into_iter().chain(site.position.opener.iter().rev().copied()).collect(),
                is_reached: !runs.is_empty(),
                leads_to_training: runs.iter().any(|(_, step)| leads_to_training(step)),
                site: site.clone(),
            };
            let own_places: Vec<Span> = site.trail.iter().rev().copied().collect();
            if runs.is_empty() && !is_harmless_as_written(&site, &survey.functions) {
                objections.push(objection(own_places.clone(), site.trail.first()));
            }
            let mut names = BTreeSet::new();
            for (index, step) in runs {
                let may_run = match leads_to_training(step) {
                    true => step.is_function || !hides_code(step, &script.trace),
                    false if *index > training_step && starts_program(step, &site) => false,
                    false => self.is_harmless_step(step, &survey.functions, &script.trace),
                };
                // `run() { "$@"; }` stands for several commands, each with a line of its own.
                let name = step.words.first().map(|name| trail_of(name)).unwrap_or_default();
                if !may_run && !self.may_run(script, &name) && names.insert(name.clone()) {
                    let is_shared = runs.iter().any(|(_, other)| trail_of(&other.words.concat()) != name);
                    let at_name = name.iter().rev().copied().filter(|place| !own_places.contains(place));
                    objections.push(match is_shared {
                        true => Objection {
                            site: Site { code: step.words.clone(), trail: Trail::new(), ..site.clone() },
                            ..objection(
                                name.iter().copied().chain(own_places.clone()).collect(),
                                name.first(),
                            )
                        },
                        false => {
                            objection(own_places.iter().copied().chain(at_name).collect(), site.trail.first())
                        }
                    });
                }
            }
            let whole = objections[earlier..].iter().filter(|objection| !objection.leads_to_training);
            gone.extend(
                whole.map(|objection| objection.site.trail.clone()).filter(|trail| !trail.is_empty()),
            );
        }
        Ok(objections)
    }

    fn is_harmless_step(&self, step: &Step, functions: &BTreeSet<String>, trace: &Trace) -> bool {
        let words: Vec<String> = step.words.iter().map(|word| string(word)).collect();
        let Some(name) = words.first() else { return true };
        if step.is_function || is_left_out(&step.words) {
            return true;
        }
        match program_name(name) {
            "source" | "." => step.is_followed || words.get(1).is_some_and(|path| is_known_environment(path)),
            "eval" => is_known_code(&joined(&step.words[1..]), trace),
            // Its files are among the sinks.
            "tee" => true,
            _ if written_argument(&words).is_some_and(|target| self.is_in_folder(&words[target])) => true,
            // The reader does not follow `~/.bashrc`, and so does not know its functions.
            _ => is_harmless(&words) || functions.contains(name),
        }
    }
}

/// For a command that the reader did not come to, whose expansions are therefore unknown.
fn is_harmless_as_written(site: &Site, functions: &BTreeSet<String>) -> bool {
    let words: Vec<String> = site.words.iter().map(|word| string(word)).collect();
    match words[0].as_str() {
        "source" | "." => words.get(1).is_some_and(|path| is_known_environment(path)),
        "eval" => {
            let is_one_expansion = matches!(site.words.as_slice(), [_, word] if word.len() == 1);
            is_one_expansion && names_environment_tool(&string(&site.code[1]))
        }
        name => is_harmless(&words) || functions.contains(name),
    }
}

/// Whether all the code for `eval` could be read, or comes from a tool such as conda.
fn is_known_code(code: &[Cell], trace: &Trace) -> bool {
    match code.iter().filter_map(Cell::unknown).find(|unknown| *unknown != START_FOLDER) {
        None => true,
        Some(unknown) => {
            let unknown = &trace.unknowns[unknown];
            code.len() == 1 && unknown.alternatives.is_empty() && names_environment_tool(&unknown.cause)
        }
    }
}

/// Whether the code for `eval` or `bash -c` holds a choice that may be more than arguments.
fn hides_code(step: &Step, trace: &Trace) -> bool {
    let mut open: Vec<usize> = step.words.iter().flatten().filter_map(Cell::unknown).collect();
    let mut seen = BTreeSet::new();
    while let Some(unknown) = open.pop().filter(|_| step.is_followed) {
        for text in &trace.unknowns[unknown].alternatives {
            if string(text).contains([';', '|', '&', '>', '`', '(']) {
                return true;
            }
            open.extend(text.iter().filter_map(Cell::unknown).filter(|inner| seen.insert(*inner)));
        }
    }
    false
}

/// Whether a step starts a program for its own sake, and not for its output or the training's.
fn starts_program(step: &Step, site: &Site) -> bool {
    let name = step.words.first().map(|name| string(name)).unwrap_or_default();
    let is_shells_own = step.is_function || is_builtin(&name) || name.is_empty() || is_left_out(&step.words);
    !is_shells_own && !site.position.is_piped && !site.position.is_in_substitution
}

/// A command that goes over several lines may be named by any of them.
fn lines_of(site: &Site) -> Vec<Span> {
    site.code.iter().flat_map(|word| trail_of(word).into_iter().take(1)).chain(site.trail.clone()).collect()
}

/// The ways to leave a command out, best first. The second is for a script that would exit otherwise.
fn prefixes(site: &Site) -> &'static [&'static str] {
    if site.position.repeats_on_success == Some(true) {
        &[FAILS]
    } else if site.position.is_piped && !site.position.is_in_substitution {
        &[PASSES_ON]
    } else {
        &[SUCCEEDS, FAILS]
    }
}

fn shown_command(words: &[Text]) -> String {
    let command = shown(&joined(words)).split_whitespace().collect::<Vec<_>>().join(" ");
    match command.char_indices().nth(SHOWN_CHARS) {
        Some((cut, _)) => format!("{}…", &command[..cut]),
        None => command,
    }
}
