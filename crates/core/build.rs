//! Checks the table of flags, and compiles it to constants and rows.
//!
//! A row holds offsets into one string, and no pointer. The loader would have to relocate each pointer
//! in every process that the library is preloaded into.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const TABLE: &str = "src/trainers/flags.txt";
const ROLES: [&str; 6] = ["layout", "size", "priced", "unpriced", "minor", "harmless"];
const KINDS: [&str; 9] =
    ["switch", "integer", "number", "text", "list", "input", "inputs", "output", "secret"];
/// MindSpeed and MindSpeed-LLM add to the parser of Megatron-LM 0.12.
const TRAINERS: [(&str, &[&str]); 6] = [
    ("m12", &["Megatron012", "MindSpeed", "MindSpeedLlm"]),
    ("main", &["Megatron"]),
    ("ms", &["MindSpeed"]),
    ("llm", &["MindSpeedLlm"]),
    ("ds", &["MegatronDeepSpeed"]),
    ("-", &[]),
];
const DETAILS: [&str; 9] = ["argument", "config", "derived", "needs", "off", "main", "ms", "llm", "ds"];

struct Row<'a> {
    line: usize,
    name: &'a str,
    /// A role, or the name of the flag that this one means.
    role: &'a str,
    trainers: Vec<&'static str>,
    kind: &'a str,
    /// The default and the last column, as `key=value` words.
    details: String,
}

fn main() {
    println!("cargo::rerun-if-changed={TABLE}");
    let text = fs::read_to_string(TABLE).expect("the table of flags is part of the crate");
    match read(&text).and_then(|rows| compile(&rows)) {
        Ok((rows, constants)) => {
            let folder = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
            fs::write(Path::new(&folder).join("rows.rs"), rows).expect("OUT_DIR is writable");
            fs::write(Path::new(&folder).join("constants.rs"), constants).expect("OUT_DIR is writable");
        }
        Err((line, cause)) => println!("cargo::error={TABLE}:{line}: {cause}"),
    }
}

/// The rows, sorted by name. An error has the line and the cause.
fn read(text: &str) -> Result<Vec<Row<'_>>, (usize, String)> {
    let mut rows = BTreeMap::new();
    for (line, content) in (1..).zip(text.lines()) {
        if content.trim().is_empty() || content.starts_with('#') {
            continue;
        }
        let row = read_row(line, content).map_err(|cause| (line, cause))?;
        if let Some(earlier) = rows.insert(row.name, row) {
            return Err((line, format!("{} has a row already, on line {}", earlier.name, earlier.line)));
        }
    }
    Ok(rows.into_values().collect())
}

fn read_row(line: usize, content: &str) -> Result<Row<'_>, String> {
    let words: Vec<&str> = content.split_whitespace().collect();
    let [name, role, listed, value, rest @ ..] = words.as_slice() else {
        return Err("a row needs a name, a role, trainers and a kind of value".into());
    };
    if !name.starts_with("--") || name.contains('_') {
        return Err(format!("{name} must start with -- and have - for _"));
    }
    if !role.starts_with("--") && !ROLES.contains(role) {
        return Err(format!("{role} is neither a flag nor one of {ROLES:?}"));
    }
    let mut trainers = Vec::new();
    for word in listed.split(',') {
        let known = TRAINERS.iter().find(|(short, _)| *short == word);
        trainers.extend(known.ok_or(format!("{word} is no trainer"))?.1);
    }
    let (kind, default) = value.split_once('=').unwrap_or((value, ""));
    if !KINDS.contains(&kind) {
        return Err(format!("{kind} is not one of {KINDS:?}"));
    }
    let mut details = Vec::new();
    if !default.is_empty() {
        details.push(format!("={default}"));
    }
    for word in rest {
        if !DETAILS.contains(&word.split_once('=').map_or(*word, |(key, _)| key)) {
            return Err(format!("{word} is not one of {DETAILS:?}"));
        }
        details.push((*word).to_owned());
    }
    Ok(Row { line, name, role, trainers, kind, details: details.join(" ") })
}

/// The source of the rows, and that of the constants.
fn compile(rows: &[Row]) -> Result<(String, String), (usize, String)> {
    let (mut text, mut items, mut constants) = (String::new(), String::new(), String::new());
    for (index, row) in rows.iter().enumerate() {
        let usual = match row.role.starts_with("--") {
            false => index,
            true => rows
                .iter()
                .position(|other| other.name == row.role && !other.role.starts_with("--"))
                .ok_or((row.line, format!("{} has no row with a role", row.role)))?,
        };
        let trainers: Vec<String> = row.trainers.iter().map(|name| format!("Trainer::{name}")).collect();
        let _ = writeln!(
            items,
            "Row {{ start: {}, name_length: {}, details_length: {}, usual: {usual}, role: Role::{}, \
             kind: Kind::{}, trainers: Trainers::of(&[{}]) }},",
            text.len(),
            row.name.len(),
            row.details.len(),
            capitalized(rows[usual].role),
            capitalized(row.kind),
            trainers.join(", ")
        );
        text += row.name;
        text += &row.details;
        let constant = row.name[2..].replace(['-', '.'], "_").to_uppercase();
        let _ = writeln!(constants, "/// `{}`\npub const {constant}: Flag = Flag({index});", row.name);
    }
    let table = format!("static TEXT: &str = {text:?};\nstatic ROWS: [Row; {}] = [\n{items}];\n", rows.len());
    Ok((table, constants))
}

fn capitalized(word: &str) -> String {
    word[..1].to_uppercase() + &word[1..]
}
