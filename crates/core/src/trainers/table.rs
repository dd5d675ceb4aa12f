//! The table of flags. `flags.txt` holds its rows, and `build.rs` compiles them.

use std::fmt;
use std::sync::LazyLock;

use crate::job::{Dimension, Trainer, Trainers};

/// One name in the table. [`flag`] has a constant for each.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Flag(pub(super) u16);

/// A constant for each row of the table: `NUM_LAYERS` is `--num-layers`.
pub mod flag {
    use super::Flag;

    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

/// What a flag has to do with the cost of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It states the layout or the batch.
    Layout,
    /// It states one of the model's sizes, or a part of its make-up that [`crate::job::ModelSizes`] holds.
    Size,
    /// The cost formulas follow it.
    Priced,
    /// It changes time or memory, and no formula follows it.
    Unpriced,
    /// It costs less than the formulas' error, tunes an unpriced flag, or decides which layouts are legal.
    Minor,
    Harmless,
}

/// What follows a flag on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Integer,
    Number,
    Text,
    /// Several words.
    List,
    /// A path that the trainer reads, or a cache that any run may fill.
    Input,
    Inputs,
    /// A path that the trainer writes to.
    Output,
    /// Text that may hold a token or a password.
    Secret,
}

impl Kind {
    pub fn takes_several_words(self) -> bool {
        matches!(self, Self::List | Self::Inputs)
    }

    /// Whether the value must stay out of captures and reports.
    pub fn is_private(self) -> bool {
        matches!(self, Self::Input | Self::Inputs | Self::Output | Self::Secret)
    }

    /// Whether there is a value that may be kept, shown and compared.
    pub fn has_public_value(self) -> bool {
        self != Self::Switch && !self.is_private()
    }
}

/// A dimension that must be in use, or out of use, for the trainer to accept a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub dimension: Dimension,
    pub is_used: bool,
}

struct Row {
    /// Where the name starts in `TEXT`. The details follow it.
    start: u32,
    name_length: u8,
    details_length: u8,
    usual: u16,
    role: Role,
    kind: Kind,
    trainers: Trainers,
}

include!(concat!(env!("OUT_DIR"), "/rows.rs"));

impl Row {
    fn name(&self) -> &'static str {
        &TEXT[self.start as usize..][..self.name_length.into()]
    }

    /// The value of a `key=value` word, which is empty for a bare `key`. The default's key is empty.
    fn detail(&self, key: &str) -> Option<&'static str> {
        let start = self.start as usize + usize::from(self.name_length);
        let words = TEXT[start..][..self.details_length.into()].split_whitespace();
        let mut details = words.map(|word| word.split_once('=').unwrap_or((word, "")));
        details.find(|(own, _)| *own == key).map(|(_, value)| value)
    }
}

impl Flag {
    /// The flag of this name, written with `-` or `_`.
    pub fn named(name: &str) -> Option<Self> {
        let wanted = || name.bytes().map(|byte| if byte == b'_' { b'-' } else { byte });
        let found = ROWS.binary_search_by(|row| row.name().bytes().cmp(wanted()));
        found.ok().map(|index| Self(index as u16))
    }

    /// Every name in the table, in alphabetical order.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..ROWS.len() as u16).map(Self)
    }

    fn row(self) -> &'static Row {
        &ROWS[usize::from(self.0)]
    }

    pub fn name(self) -> &'static str {
        self.row().name()
    }

    pub fn role(self) -> Role {
        self.row().role
    }

    pub fn kind(self) -> Kind {
        self.row().kind
    }

    /// The trainers whose parser has this very name.
    pub fn trainers(self) -> Trainers {
        self.row().trainers
    }

    /// The flag that an old name, or another trainer's, stands for. Any other flag is its own.
    pub fn usual(self) -> Self {
        Self(self.row().usual)
    }

    /// All names of this flag, the usual one first.
    pub fn names(self) -> impl Iterator<Item = Self> {
        // Pricing asks for defaults by the thousand, and would otherwise go through the whole table for each.
        static OTHER_NAMES: LazyLock<Vec<Flag>> = LazyLock::new(|| {
            let mut others: Vec<Flag> = Flag::all().filter(|flag| flag.usual() != *flag).collect();
            others.sort_by_key(|flag| flag.usual().0);
            others
        });
        let usual = self.usual();
        let first = OTHER_NAMES.partition_point(|other| other.usual().0 < usual.0);
        let others = OTHER_NAMES[first..].iter().copied().take_while(move |other| other.usual() == usual);
        [usual].into_iter().chain(others)
    }

    /// A name of this flag that all of `trainers` parse.
    pub fn spelling(self, trainers: Trainers) -> Option<Self> {
        self.names().find(|name| trainers.is_within(name.trainers()))
    }

    /// The attribute of the trainer's parsed arguments that the flag sets.
    pub fn argument(self) -> String {
        self.row().detail("argument").map_or_else(|| self.name()[2..].replace('-', "_"), str::to_owned)
    }

    /// The field of Megatron-Core's configuration that the argument is copied to.
    pub fn config_field(self) -> String {
        self.row().detail("config").map_or_else(|| self.argument(), str::to_owned)
    }

    /// Whether this is a switch that makes its argument false.
    pub fn switches_off(self) -> bool {
        self.row().detail("off").is_some()
    }

    /// Whether the trainer fills the argument in from others where the flag is not passed.
    pub fn is_derived(self) -> bool {
        self.row().detail("derived").is_some()
    }

    /// The value that most trainers take where the flag is not passed.
    pub fn default(self) -> Option<&'static str> {
        self.row().detail("")
    }

    pub fn default_under(self, trainer: Trainer) -> Option<&'static str> {
        let own = match trainer {
            Trainer::Megatron012 => None,
            Trainer::Megatron => self.row().detail("main"),
            Trainer::MindSpeed => self.row().detail("ms"),
            Trainer::MindSpeedLlm => self.row().detail("llm"),
            Trainer::MegatronDeepSpeed => self.row().detail("ds"),
        };
        // Only a name that the trainer lacks is worth the search for another.
        let name = if self.trainers().contains(trainer) { None } else { self.spelling(trainer.into()) };
        own.or(name.and_then(Self::default)).or(self.default()).filter(|value| !value.is_empty())
    }

    /// What the trainer asks of the layout before it accepts this flag.
    pub fn needs(self) -> impl Iterator<Item = Need> {
        let words = self.usual().row().detail("needs").into_iter().flat_map(|needs| needs.split(','));
        words.filter_map(|word| {
            let dimension = Dimension::named(word.trim_start_matches('!'))?;
            Some(Need { dimension, is_used: !word.starts_with('!') })
        })
    }
}

impl AsRef<str> for Flag {
    fn as_ref(&self) -> &str {
        self.name()
    }
}

impl fmt::Display for Flag {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl fmt::Debug for Flag {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_by_its_name_and_reads_whole() {
        for flag in Flag::all() {
            assert_eq!(Flag::named(&flag.name().replace('-', "_")), Some(flag));
            let written = flag.usual().row().detail("needs").map_or(0, |needs| needs.split(',').count());
            assert_eq!(flag.needs().count(), written, "{flag} needs something that is no dimension");
            if let (Kind::Integer | Kind::Number, Some(default)) = (flag.kind(), flag.default()) {
                assert!(default.parse::<f64>().is_ok(), "{flag} has the default {default}");
            }
            assert_eq!(flag.kind().is_private(), flag.usual().kind().is_private(), "{flag}");
            assert_eq!(flag.kind() == Kind::Switch, flag.usual().kind() == Kind::Switch, "{flag}");
        }
        assert_eq!(Flag::named("--num-layer"), None);
    }

    #[test]
    fn a_trainer_has_its_own_names_and_defaults() {
        let expert_parallel = flag::EXPERT_MODEL_PARALLEL_SIZE;
        assert_eq!(expert_parallel.spelling(Trainers::MINDSPEED), Some(expert_parallel));
        assert_eq!(expert_parallel.spelling(Trainers::DEEPSPEED), Some(flag::MOE_EXPERT_PARALLEL_SIZE));
        assert_eq!(flag::NUM_LAYER_LIST.spelling(Trainers::MINDSPEED), None);
        assert_eq!(flag::MOE_ROUTER_TOPK.default_under(Trainer::MindSpeedLlm), Some("2"));
        assert_eq!(flag::MOE_ROUTER_TOPK.default_under(Trainer::MegatronDeepSpeed), Some("1"));
        assert_eq!(flag::TRANSFORMER_IMPL.default_under(Trainer::MegatronDeepSpeed), Some("local"));
    }
}
