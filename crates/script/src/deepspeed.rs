//! DeepSpeed's JSON file repeats both batch sizes, and the job stops when they differ from the flags.

use std::ops::Range;

use anyhow::{Result, bail};
use profile_agent_core::trainers::{Flag, flag};
use profile_agent_shell::{Cell, MAIN_FILE, string};

use super::Script;
use super::edits::Edit;

/// Each key of the JSON, with the flag that it repeats.
const KEYS: [(&str, Flag); 2] = [
    ("\"train_micro_batch_size_per_gpu\"", flag::MICRO_BATCH_SIZE),
    ("\"train_batch_size\"", flag::GLOBAL_BATCH_SIZE),
];

/// Brings the JSON that the script writes into line with its flags.
pub fn align(mut script: Script, notes: &mut Vec<String>) -> Result<Script> {
    let Some(file) = script.last_use(flag::DEEPSPEED_CONFIG).map(|used| used.value()) else {
        return Ok(script);
    };
    if KEYS.iter().all(|(key, _)| written_number(&script, key).is_none()) {
        notes.push(format!("check that the batch sizes in DeepSpeed's {file} agree with the flags"));
    }
    let values = script.flags.values();
    for (key, flag) in KEYS {
        let Some(number) = written_number(&script, key) else { continue };
        let Some(wanted) = values.get(flag.name()) else { continue };
        if string(number) != *wanted {
            script = with_number(&script, key, number, wanted)?;
        }
    }
    Ok(script)
}

/// The script with `wanted` in place of the `number` under `key`, and with its flags as they were.
fn with_number(script: &Script, key: &str, number: &[Cell], wanted: &str) -> Result<Script> {
    let values = script.flags.values();
    for range in places_of(number) {
        let Some(edited) = script.edited(&Edit { range, text: wanted.to_owned() }) else { continue };
        let is_set = written_number(&edited, key).is_some_and(|number| string(number) == wanted);
        if is_set && edited.flags.values() == values {
            return Ok(edited);
        }
    }
    let origin = number.first().and_then(|digit| digit.trail().first().copied());
    let place = script.trace.name(origin.unwrap_or(script.launch.place));
    bail!("{place}: cannot set DeepSpeed's {key} to {wanted}; edit it by hand")
}

/// The places in the script that a number passes through, from the JSON's own text back to where it was assigned.
fn places_of(number: &[Cell]) -> Vec<Range<usize>> {
    let Some((first, last)) = number.first().zip(number.last()) else { return Vec::new() };
    let mut places = Vec::new();
    for (start, end) in first.trail().iter().rev().zip(last.trail().iter().rev()) {
        if start.file == MAIN_FILE && start.start < end.end {
            places.push(start.start..end.end);
        }
    }
    places
}

/// The digits under `key`, in the last text that the script writes with them.
fn written_number<'s>(script: &'s Script, key: &str) -> Option<&'s [Cell]> {
    script.trace.outputs.iter().rev().find_map(|text| number_after(key, text))
}

fn number_after<'t>(key: &str, text: &'t [Cell]) -> Option<&'t [Cell]> {
    let is_key = |window: &[Cell]| window.iter().map(|cell| cell.ch).eq(key.chars());
    let key_start = text.windows(key.len()).position(is_key)?;
    let after_key = &text[key_start + key.len()..];
    let value_start = after_key.iter().position(|cell| cell.ch != ':' && !cell.ch.is_whitespace())?;
    let value = &after_key[value_start..];
    let digits = value.iter().take_while(|cell| cell.ch.is_ascii_digit()).count();
    (digits > 0).then(|| &value[..digits])
}
