//! The training program's arguments, read as flags.

use std::collections::{BTreeMap, BTreeSet};

use profile_agent_core::trainers::{Flag, Kind};
use profile_agent_shell::{Cell, Span, Text, Trace, first_unknown, joined, string};

use super::launch::{flag_name, shown};

/// One use of a flag.
#[derive(Clone, Debug)]
pub struct FlagUse {
    /// With `-` for `_`; empty for the words before the first flag.
    pub name: String,
    /// The flag that the name stands for, if the table of flags has it.
    pub meaning: Option<Flag>,
    /// The name as written.
    pub word: Text,
    pub values: Vec<Text>,
    /// Whether it is passed at all hangs on an unknown condition, which is then its value.
    pub conditional: bool,
    /// The values of a conditional flag, where it is passed.
    pub values_if_passed: Vec<Text>,
}

impl FlagUse {
    pub fn value(&self) -> String {
        shown(&joined(&self.values))
    }

    pub fn unknown(&self) -> Option<usize> {
        self.values.iter().find_map(|value| first_unknown(value))
    }

    pub fn place(&self) -> Option<Span> {
        self.word.iter().flat_map(Cell::trail).next()
    }
}

/// Each flag's last value under its name with `-` for `_`. A switch has an empty value.
pub type Values = BTreeMap<String, String>;

#[derive(Clone, Debug, Default)]
pub struct Flags {
    pub uses: Vec<FlagUse>,
    /// Unknown words that stand where a flag could, and so may hold any flags.
    pub strays: Vec<Cell>,
    /// The choices already looked into, which would otherwise be visited once for each path to them.
    opened: BTreeSet<usize>,
}

impl Flags {
    pub fn parse(words: &[Text], trace: &Trace) -> Self {
        Self::default().extended(words, trace)
    }

    fn extended(self, words: &[Text], trace: &Trace) -> Self {
        let mut flags = self;
        let is_outermost = flags.opened.is_empty();
        for word in words {
            // The same choice may be passed twice, and then its later place counts.
            if is_outermost {
                flags.opened.clear();
            }
            let equals = word.iter().position(|cell| cell.ch == '=');
            let name = &word[..equals.unwrap_or(word.len())];
            if !string(word).starts_with("--") {
                flags.add_operand(word, trace);
            } else if let Some(unknown) = name.iter().find(|cell| cell.unknown().is_some()) {
                flags.strays.push(unknown.clone());
            } else {
                let values = Vec::from_iter(equals.map(|equals| word[equals + 1..].to_vec()));
                flags.uses.push(FlagUse {
                    name: flag_name(&string(name)),
                    meaning: Flag::named(&string(name)).map(Flag::usual),
                    word: name.to_vec(),
                    values,
                    conditional: false,
                    values_if_passed: Vec::new(),
                });
            }
        }
        flags
    }

    fn add_operand(&mut self, word: &Text, trace: &Trace) {
        let is_value = self.uses.last().is_some_and(|flag| takes(flag, word, trace));
        let is_opaque = !word.is_empty() && word.iter().all(|cell| cell.unknown().is_some());
        let mut rest = Text::new();
        for cell in word {
            match cell.unknown().map(|unknown| (unknown, &trace.unknowns[unknown])) {
                Some((unknown, _)) if holds_flags(unknown, trace) => self.add_choice(cell, unknown, trace),
                Some((_, unknown)) if is_opaque && !is_value && unknown.absent => {}
                Some(_) if is_opaque && !is_value => self.strays.push(cell.clone()),
                _ => rest.push(cell.clone()),
            }
        }
        if rest.is_empty() && !word.is_empty() {
            return;
        }
        match self.uses.last_mut() {
            Some(flag) => flag.values.push(rest),
            None => self.uses.push(FlagUse {
                name: String::new(),
                meaning: None,
                word: Text::new(),
                values: vec![rest],
                conditional: false,
                values_if_passed: Vec::new(),
            }),
        }
    }

    fn add_choice(&mut self, cell: &Cell, unknown: usize, trace: &Trace) {
        if !self.opened.insert(unknown) {
            return;
        }
        let value = vec![cell.clone()];
        let mut found = Vec::new();
        for alternative in &trace.unknowns[unknown].alternatives {
            let words = alternative.split(|cell| cell.ch.is_whitespace()).filter(|word| !word.is_empty());
            let inner = Self { opened: std::mem::take(&mut self.opened), ..Self::default() };
            let inner = inner.extended(&words.map(<[Cell]>::to_vec).collect::<Vec<_>>(), trace);
            self.opened = inner.opened;
            self.strays.extend(inner.strays);
            found.extend(inner.uses);
        }
        // The choice starts with a value of the flag before it.
        if let Some(before) = self.uses.last_mut().filter(|_| found.iter().any(|flag| flag.name.is_empty())) {
            before.values.push(value.clone());
        }
        found.retain(|flag| !flag.name.is_empty());
        self.uses.extend(found.into_iter().map(|flag| FlagUse {
            values: vec![value.clone()],
            values_if_passed: if flag.conditional { flag.values_if_passed } else { flag.values },
            conditional: true,
            ..flag
        }));
    }

    /// The use that counts: the last.
    pub fn get(&self, name: &str) -> Option<&FlagUse> {
        self.uses.iter().rfind(|flag| flag.name == name)
    }

    pub fn count(&self, name: &str) -> usize {
        self.uses.iter().filter(|flag| flag.name == name).count()
    }

    pub fn values(&self) -> Values {
        self.uses.iter().map(|flag| (flag.name.clone(), flag.value())).collect()
    }

    /// Whether most flags of several words are spelled with underscores.
    pub fn prefers_underscores(&self) -> bool {
        let count =
            |joint| self.uses.iter().filter(|flag| flag.word.iter().skip(2).any(|c| c.ch == joint)).count();
        count('_') > count('-')
    }
}

/// Whether an unknown is a choice between texts of which one has a flag.
fn holds_flags(unknown: usize, trace: &Trace) -> bool {
    let mut seen = BTreeSet::from([unknown]);
    let mut open = vec![unknown];
    while let Some(unknown) = open.pop() {
        for text in &trace.unknowns[unknown].alternatives {
            if string(text).split_whitespace().any(|word| word.starts_with("--")) {
                return true;
            }
            open.extend(text.iter().filter_map(Cell::unknown).filter(|inner| seen.insert(*inner)));
        }
    }
    false
}

/// Whether a word is the value of the flag before it. The table of flags tells how many words a flag
/// takes. Where that leaves it open, a value is taken to stand on its flag's line.
fn takes(flag: &FlagUse, word: &[Cell], trace: &Trace) -> bool {
    let trail = word.first().map(Cell::trail).unwrap_or_default();
    let is_beside = flag.place().is_some_and(|place| {
        trail.iter().any(|span| span.file == place.file && trace.line(*span) == trace.line(place))
    });
    match flag.meaning.map(Flag::kind) {
        Some(Kind::Switch) => false,
        Some(Kind::Inputs) => flag.values.is_empty() || is_beside,
        Some(_) => flag.values.is_empty(),
        None => flag.values.is_empty() && is_beside,
    }
}
