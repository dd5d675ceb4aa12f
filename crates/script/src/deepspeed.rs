//! DeepSpeed's JSON file repeats both batch sizes, and the job stops when they differ from the flags.

use anyhow::{Result, bail};
use profile_agent_core::trainers::{Flag, flag};
use profile_agent_shell::{Cell, MAIN_FILE, Span, string};

use super::Script;
use super::edits::Edit;

const KEYS: [(&str, Flag); 2] = [
    ("\"train_micro_batch_size_per_gpu\"", flag::MICRO_BATCH_SIZE),
    ("\"train_batch_size\"", flag::GLOBAL_BATCH_SIZE),
];

/// Brings the JSON that the script writes into line with its flags.
pub fn align(mut script: Script, notes: &mut Vec<String>) -> Result<Script> {
    let values = script.flags.values();
    let Some(file) = script.last_use(flag::DEEPSPEED_CONFIG).map(|used| used.value()) else {
        return Ok(script);
    };
    if KEYS.iter().all(|(key, _)| digits(&script, key).is_none()) {
        notes.push(format!("check that the batch sizes in DeepSpeed's {file} agree with the flags"));
    }
    for (key, flag) in KEYS {
        let (Some(cells), Some(wanted)) = (digits(&script, key), values.get(flag.name())) else { continue };
        if string(cells) == *wanted {
            continue;
        }
        // The last stop of each digit is in the JSON text, as a literal or as an expansion.
        let ends = [cells.first(), cells.last()].map(|cell| cell.map(Cell::trail).unwrap_or_default());
        let in_script = |(first, last): &(&Span, &Span)| first.file == MAIN_FILE && first.start < last.end;
        let places = ends[0].iter().rev().zip(ends[1].iter().rev()).filter(in_script);
        let edits = places.map(|(first, last)| Edit { range: first.start..last.end, text: wanted.clone() });
        let is_right = |after: &Script| {
            after.flags.values() == values && digits(after, key).is_some_and(|cells| string(cells) == *wanted)
        };
        let Some(after) = edits.filter_map(|edit| script.edited(&edit)).find(is_right) else {
            let place = ends[0].first().copied().unwrap_or(script.launch.place);
            bail!("{}: cannot set DeepSpeed's {key} to {wanted}; edit it by hand", script.trace.name(place))
        };
        script = after;
    }
    Ok(script)
}

fn digits<'s>(script: &'s Script, key: &str) -> Option<&'s [Cell]> {
    script.trace.outputs.iter().rev().find_map(|text| {
        let is_key = |window: &[Cell]| window.iter().map(|cell| cell.ch).eq(key.chars());
        let rest = &text[text.windows(key.len()).position(is_key)? + key.len()..];
        let rest = &rest[rest.iter().position(|cell| cell.ch != ':' && !cell.ch.is_whitespace())?..];
        Some(&rest[..rest.iter().take_while(|cell| cell.ch.is_ascii_digit()).count()])
            .filter(|cells| !cells.is_empty())
    })
}
