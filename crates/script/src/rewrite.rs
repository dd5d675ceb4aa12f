//! Edits a script one flag at a time, reading it back after each edit, until it passes the planned flags.

use anyhow::{Result, bail};
use profile_agent_core::job::Dimension;
use profile_agent_core::trainers::{Flag, flag, stating_flag};
use profile_agent_shell::{MAIN_FILE, Text, joined, string};

use super::edits::{self, Edit};
use super::flags::{FlagUse, Values};
use super::launch::shown;
use super::{Script, deepspeed};

const MAX_EDITS: usize = 200;

pub fn rewrite(script: &Script, wanted: &Values, notes: &mut Vec<String>) -> Result<Script> {
    let mut script = script.clone();
    let mut names: Vec<&str> = wanted.keys().map(String::as_str).collect();
    names.sort_by_key(|name| urgency(name));
    for _ in 0..MAX_EDITS {
        let values = script.flags.values();
        let unmet = names.iter().find(|name| values.get(**name) != wanted.get(**name));
        // Descending, so that a flag goes before one whose name is the start of its own.
        let surplus = values.keys().rfind(|name| !wanted.contains_key(*name));
        script = match (unmet, surplus) {
            (Some(name), _) => set(&script, name, wanted, notes)?,
            (None, Some(name)) => remove(&script, name)?,
            (None, None) => return deepspeed::align(script, notes),
        };
    }
    bail!("{}: the edits do not settle", script.trace.name(script.launch.place))
}

/// Sizes come first, since conditions in the script may add or drop other flags for them. The flags of
/// recompute follow in the order in which people write them.
fn urgency(name: &str) -> usize {
    let recompute = [flag::RECOMPUTE_GRANULARITY, flag::RECOMPUTE_METHOD, flag::RECOMPUTE_NUM_LAYERS];
    let mut first = Dimension::sizes().filter_map(stating_flag).chain(recompute);
    let meaning = Flag::named(name).map(Flag::usual);
    first.position(|flag| Some(flag) == meaning).unwrap_or(usize::MAX)
}

impl Script {
    /// The script after an edit, if it can still be read and starts the same command.
    pub(super) fn edited(&self, edit: &Edit) -> Option<Self> {
        self.reread(edit).filter(|after| self.starts_as(after))
    }

    /// Whether two scripts start the same program in the same way.
    pub(super) fn starts_as(&self, other: &Self) -> bool {
        let frame = |script: &Self| {
            let words = script.launch.launcher.iter().chain([&script.launch.program]);
            let commands = script.trace.invocations.len();
            (words.map(|word| shown(word)).collect::<Vec<_>>(), commands, script.flags.strays.len())
        };
        frame(self) == frame(other)
    }

    fn fingerprint(&self, words: &[Text]) -> u64 {
        self.trace.fingerprint(&joined(words))
    }
}

fn set(script: &Script, name: &str, wanted: &Values, notes: &mut Vec<String>) -> Result<Script> {
    let (document, value) = (script.trace.document(), &wanted[name]);
    let mut expected = script.flags.values();
    expected.insert(name.to_owned(), value.clone());
    let first_exact = |edits: Vec<Edit>| {
        edits.iter().filter_map(|edit| script.edited(edit)).find(|after| after.flags.values() == expected)
    };
    let present = script.flags.get(name);
    if let Some(flag) = present {
        let variable = edits::at_variable(flag, value, document);
        let after = variable.as_ref().and_then(|edit| script.edited(edit));
        if let Some(after) = after.filter(|after| only_gains(script, after, name, wanted)) {
            return Ok(after);
        }
        if let Some(after) = first_exact(edits::at_flag(flag, value, document)) {
            notes.extend(variable.map(|edit| {
                let line = document.line(edit.range.start);
                format!("set {name} at the flag: other settings derive from the variable on line {line}, which stays")
            }));
            return Ok(after);
        }
    }

    let spelled = match present {
        Some(flag) => string(&flag.word),
        None if script.flags.prefers_underscores() => format!("--{}", name[2..].replace('-', "_")),
        None => name.to_owned(),
    };
    // A use that cannot be edited is overridden by a later one.
    let overridden = script.flags.uses.iter().rposition(|flag| flag.name == name).map_or(0, |at| at + 1);
    let later = &script.flags.uses[overridden..];
    let near = |wanted: &Flag| later.iter().rfind(|used| used.meaning == Some(*wanted));
    let neighbours = neighbours(name).iter().filter_map(near);
    let anchors = neighbours.chain(later.iter().rev()).filter(|flag| is_in_script(flag)).take(8);
    let words = [script.launch.arguments.last(), Some(&script.launch.program)].into_iter().flatten();
    let after = anchors
        .map(|anchor| edits::after_flag(anchor, &spelled, value, document))
        .chain(words.map(|word| edits::after_word(word, &spelled, value, document)))
        .find_map(first_exact);
    let place = present.and_then(FlagUse::place).unwrap_or(script.launch.place);
    let Some(after) = after else {
        bail!(
            "{}: cannot set {name} here without changing something else; edit it by hand",
            script.trace.name(place)
        )
    };
    if present.is_some() {
        notes.push(format!("overrode {name} of {} with a later use", script.trace.name(place)));
    }
    Ok(after)
}

/// The flags after which a reader would look for a new one.
fn neighbours(name: &str) -> &'static [Flag] {
    match Flag::named(name) {
        Some(flag::RECOMPUTE_METHOD | flag::RECOMPUTE_NUM_LAYERS) => {
            &[flag::RECOMPUTE_METHOD, flag::RECOMPUTE_GRANULARITY]
        }
        Some(flag::GLOBAL_BATCH_SIZE) => &[flag::MICRO_BATCH_SIZE],
        Some(flag::DECODER_LAST_PIPELINE_NUM_LAYERS) => &[flag::DECODER_FIRST_PIPELINE_NUM_LAYERS],
        Some(flag::NOOP_LAYERS) => &[flag::NUM_LAYERS],
        Some(flag::MOE_ROUTER_NUM_GROUPS) => &[flag::MOE_ROUTER_GROUP_TOPK],
        Some(flag::PAD_TO_MULTIPLE_OF) => &[flag::NO_PAD_TO_SEQ_LENGTHS],
        _ => &[flag::PIPELINE_MODEL_PARALLEL_SIZE, flag::TENSOR_MODEL_PARALLEL_SIZE, flag::MICRO_BATCH_SIZE],
    }
}

fn is_in_script(flag: &FlagUse) -> bool {
    !flag.conditional && flag.place().is_some_and(|place| place.file == MAIN_FILE)
}

/// Whether an edit to a variable gave `name` its value and spoilt nothing that was right.
fn only_gains(before: &Script, after: &Script, name: &str, wanted: &Values) -> bool {
    let (old, new) = (before.flags.values(), after.flags.values());
    let kept = |flag: &String| old.get(flag) != wanted.get(flag) || new.get(flag) == wanted.get(flag);
    let hidden = |script: &Script| {
        let flags = script.flags.uses.iter().filter(|flag| flag.unknown().is_some());
        let values: Vec<u64> = flags.map(|flag| script.fingerprint(&flag.values)).collect();
        (values, script.fingerprint(&script.launch.launcher))
    };
    new.get(name) == wanted.get(name)
        && old.keys().chain(new.keys()).all(kept)
        && hidden(before) == hidden(after)
}

/// Removes every use of a flag.
pub fn remove_all(script: &Script, name: &str) -> Result<Script> {
    (0..script.flags.count(name)).try_fold(script.clone(), |script, _| remove(&script, name))
}

fn remove(script: &Script, name: &str) -> Result<Script> {
    let Some(flag) = script.flags.get(name) else { return Ok(script.clone()) };
    let others = |script: &Script| {
        let mut values = script.flags.values();
        values.remove(name);
        values
    };
    let mut edits = edits::removals(flag, script.trace.document());
    edits.extend(edits::filters(flag, &script.trace));
    let is_gone = |after: &Script| {
        after.flags.count(name) < script.flags.count(name) && others(after) == others(script)
    };
    let Some(after) = edits.iter().filter_map(|edit| script.edited(edit)).find(is_gone) else {
        bail!(
            "{}: {name} has to go, and cannot be removed from here without changing something else; remove it by hand",
            script.trace.name(flag.place().unwrap_or(script.launch.place))
        )
    };
    Ok(after)
}
