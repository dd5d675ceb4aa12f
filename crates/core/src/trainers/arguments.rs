//! Reading and changing a job's arguments, with the table of flags at hand.

use super::table::{Flag, Kind, Role};
use crate::job::{Argument, Arguments, Switches, Trainer, Trainers};

/// A flag, or the name of one.
pub trait FlagName: Copy {
    fn flag(self) -> Option<Flag>;
}

impl FlagName for Flag {
    fn flag(self) -> Option<Flag> {
        Some(self)
    }
}

impl FlagName for &str {
    fn flag(self) -> Option<Flag> {
        Flag::named(self)
    }
}

impl<N: FlagName> FlagName for &N {
    fn flag(self) -> Option<Flag> {
        (*self).flag()
    }
}

impl Argument {
    fn new(name: &str, value: &str) -> Self {
        let row = Flag::named(name).map(|flag| flag.usual().0);
        Self { name: name.replace('_', "-"), row, value: value.to_owned() }
    }

    fn flag(&self) -> Option<Flag> {
        self.row.map(Flag)
    }

    /// Parsers built on dataclasses, such as ms-swift's, take `--sequence_parallel false`.
    fn is_switched_off(&self) -> bool {
        let is_switch = self.flag().is_some_and(|flag| flag.kind() == Kind::Switch);
        let says = |word: &&str| self.value.eq_ignore_ascii_case(word);
        is_switch && ["false", "f", "no", "n", "0"].iter().any(says)
    }
}

impl Arguments {
    /// From all names of a command line, in its order, with their values. A bare switch has an empty value.
    pub fn from_pairs<N: AsRef<str>, V: AsRef<str>>(pairs: impl IntoIterator<Item = (N, V)>) -> Self {
        let mut arguments = Self { is_whole: true, ..Self::default() };
        for (name, value) in pairs {
            arguments.push(name.as_ref(), value.as_ref());
        }
        arguments.trainers = arguments.possible_trainers();
        arguments
    }

    /// From the words that follow the training program, as argparse groups them.
    pub fn from_command_line(words: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut pairs: Vec<(String, Vec<String>)> = Vec::new();
        for word in words {
            let word = word.as_ref();
            let (name, value) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            if is_flag_name(name) {
                pairs.push((name.to_owned(), value.map(str::to_owned).into_iter().collect()));
            } else if let Some((_, values)) = pairs.last_mut() {
                values.push(word.to_owned());
            }
        }
        Self::from_pairs(pairs.into_iter().map(|(name, values)| (name, values.join(" "))))
    }

    /// Passes a flag after all others, whether or not the table has it.
    pub fn push(&mut self, name: &str, value: &str) {
        let argument = Argument::new(name, value);
        self.passed.retain(|earlier| earlier.name != argument.name);
        self.passed.push(argument);
    }

    /// Gives a flag this value, under the name that it is passed by, else under one that the trainer has.
    pub fn set(&mut self, flag: Flag, value: impl ToString) {
        let (row, value) = (Some(flag.usual().0), value.to_string());
        if !self.passed.iter().any(|argument| argument.row == row) {
            let is_parsed = self.trainers.is_within(flag.trainers());
            let name = if is_parsed { flag } else { flag.spelling(self.trainers).unwrap_or(flag) };
            return self.push(name.name(), &value);
        }
        for argument in self.passed.iter_mut().filter(|argument| argument.row == row) {
            let has_truth_value = flag.kind() == Kind::Switch && !argument.value.is_empty();
            if !has_truth_value {
                argument.value.clone_from(&value);
            } else if argument.is_switched_off() {
                argument.value = "true".into();
            }
        }
    }

    /// Takes a flag away under all its names, and returns the value that it had.
    pub fn remove(&mut self, flag: impl FlagName) -> Option<String> {
        let value = self.value(flag)?.to_owned();
        let row = flag.flag().map(|flag| flag.usual().0);
        self.passed.retain(|argument| argument.row != row);
        Some(value)
    }

    /// Adds and drops flags without asking any rule. `settle` is the way to a job that runs.
    pub fn apply(&mut self, switches: &Switches) {
        for (name, value) in switches.added() {
            self.push(name, value);
        }
        for name in &switches.drop {
            self.remove(name.as_ref());
        }
    }

    /// Keeps the flags for whose name and value `keep` holds.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &str) -> bool) {
        self.passed.retain(|argument| keep(&argument.name, &argument.value));
    }

    /// The name under which a flag is passed.
    pub fn name_of(&self, flag: Flag) -> Option<Flag> {
        let row = Some(flag.usual().0);
        Flag::named(&self.passed.iter().rfind(|argument| argument.row == row)?.name)
    }

    pub fn has(&self, flag: impl FlagName) -> bool {
        self.value(flag).is_some()
    }

    /// The flag's last value, which is empty for a bare switch.
    pub fn value(&self, flag: impl FlagName) -> Option<&str> {
        let row = Some(flag.flag()?.usual().0);
        let last = self.passed.iter().rfind(|argument| argument.row == row)?;
        (!last.is_switched_off()).then_some(last.value.as_str())
    }

    /// The value passed, else the default, where all of the job's trainers have the same.
    pub fn value_or_default(&self, flag: Flag) -> Option<&str> {
        self.value(flag).or_else(|| self.default_of(flag))
    }

    fn default_of(&self, flag: Flag) -> Option<&'static str> {
        let mut defaults = self.trainers.iter().map(|trainer| flag.default_under(trainer));
        let first = defaults.next()??;
        defaults.all(|other| other == Some(first)).then_some(first)
    }

    /// Whether passing the flag with this value is the same as leaving it out.
    pub(super) fn is_default(&self, flag: Flag, value: &str) -> bool {
        flag.kind().has_public_value()
            && self.default_of(flag).is_some_and(|default| are_equal(default, value))
    }

    /// Whether the flag is passed with this value.
    pub fn is(&self, flag: impl FlagName, value: &str) -> bool {
        self.value(flag) == Some(value)
    }

    /// The value passed, if it is a number and not negative.
    pub fn number(&self, flag: impl FlagName) -> Option<f64> {
        self.value(flag)?.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0)
    }

    /// The value passed, if it is a whole number and not negative.
    pub fn count(&self, flag: impl FlagName) -> Option<u32> {
        self.value(flag)?.parse().ok()
    }

    /// Every name as it is passed, with its value, in the order given.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.passed.iter().map(|argument| (argument.name.as_str(), argument.value.as_str()))
    }

    /// The flags in force that the table has, each once and under its usual name.
    pub fn flags(&self) -> impl Iterator<Item = (Flag, &str)> {
        self.passed.iter().enumerate().filter_map(|(index, argument)| {
            let is_overridden = self.passed[index + 1..].iter().any(|later| later.row == argument.row);
            let is_in_force = !is_overridden && !argument.is_switched_off();
            is_in_force.then_some((argument.flag()?, argument.value.as_str()))
        })
    }

    /// The names that the table lacks, sorted. Nothing is known of what they cost.
    pub fn unrecognised(&self) -> Vec<String> {
        let unknown = self.passed.iter().filter(|argument| argument.row.is_none());
        let mut names: Vec<String> =
            unknown.map(|argument| argument.name.clone()).filter(|name| is_flag_name(name)).collect();
        names.sort();
        names
    }

    /// The flags that change time or memory and have no formula, sorted, each with its value unless
    /// that is private. One that only restates its default changes nothing.
    pub fn unpriced(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (flag, value) in self.flags().filter(|(flag, _)| flag.role() == Role::Unpriced) {
            if !flag.kind().has_public_value() {
                found.push(flag.to_string());
            } else if !self.is_default(flag, value) {
                found.push(format!("{flag} {value}").trim_end().to_owned());
            }
        }
        found.sort();
        found
    }

    /// What a capture may keep: the flags that bear on cost, without any path or secret, and the bare
    /// names of those that the table lacks.
    pub fn for_capture(&self) -> Self {
        let mut kept = self.clone();
        kept.passed.retain(|argument| argument.flag().is_none_or(|flag| flag.role() != Role::Harmless));
        for argument in &mut kept.passed {
            // A stray word after a flag is no value of it, and could be anything.
            let words = match argument.flag().map(Flag::kind) {
                Some(Kind::List | Kind::Text) => usize::MAX,
                Some(Kind::Integer | Kind::Number) => 1,
                Some(Kind::Switch) if argument.is_switched_off() => 1,
                _ => 0,
            };
            let is_no_path = |word: &&str| !word.contains('/');
            let value: Vec<&str> = argument.value.split_whitespace().take(words).filter(is_no_path).collect();
            argument.value = value.join(" ");
        }
        kept
    }

    /// Each flag as one word, `--name` or `--name=value`, which is how captures and tables list them.
    pub fn words(&self) -> Vec<String> {
        let word = |(name, value): (&str, &str)| match value {
            "" => name.to_owned(),
            _ => format!("{name}={value}"),
        };
        self.iter().map(word).collect()
    }

    /// Whether these are all that a command line passes, so that a flag not among them was not passed.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// The trainers that the job may be written for. Setting and removing flags leaves them as they are.
    pub fn trainers(&self) -> Trainers {
        self.trainers
    }

    /// Adds what else tells the trainer, such as a script's text. The flags win where they disagree.
    pub fn narrow_to(&mut self, hinted: Trainers) {
        let by_flags = self.best_parsers();
        if self.trainers.overlaps(hinted) {
            self.trainers = self.trainers & hinted;
        } else if by_flags.overlaps(hinted) {
            self.trainers = by_flags & hinted;
        }
    }

    /// States the trainer, whatever the flags suggest.
    pub fn set_trainers(&mut self, trainers: Trainers) {
        self.trainers = trainers;
    }

    fn possible_trainers(&self) -> Trainers {
        let (best, usual) = (self.best_parsers(), Self::default().trainers);
        if best.overlaps(usual) { best & usual } else { best }
    }

    /// The trainers whose parsers lack the fewest of the names passed. A script for an older release or
    /// for a fork has some that every one of them lacks.
    fn best_parsers(&self) -> Trainers {
        let names: Vec<Flag> = self.iter().filter_map(|(name, _)| Flag::named(name)).collect();
        let lacking = |trainer| names.iter().filter(|name| !name.trainers().contains(trainer)).count();
        let fewest = Trainer::ALL.iter().map(|&trainer| lacking(trainer)).min();
        Trainers::ALL.iter().filter(|&trainer| Some(lacking(trainer)) == fewest).collect()
    }
}

fn is_flag_name(word: &str) -> bool {
    let Some(name) = word.strip_prefix("--") else { return false };
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Whether two values are the same text, or the same number as `1` and `1.0` are.
pub(super) fn are_equal(first: &str, second: &str) -> bool {
    first == second || first.parse::<f64>().is_ok_and(|number| second.parse() == Ok(number))
}

/// Adds flags written as `--name` or `--name=value`.
impl<S: AsRef<str>> Extend<S> for Arguments {
    fn extend<I: IntoIterator<Item = S>>(&mut self, flags: I) {
        for flag in flags {
            let (name, value) = flag.as_ref().split_once('=').unwrap_or((flag.as_ref(), ""));
            self.push(name, value);
        }
    }
}

impl<S: AsRef<str>> FromIterator<S> for Arguments {
    fn from_iter<I: IntoIterator<Item = S>>(flags: I) -> Self {
        let mut arguments = Self::default();
        arguments.extend(flags);
        arguments.trainers = arguments.possible_trainers();
        arguments
    }
}
