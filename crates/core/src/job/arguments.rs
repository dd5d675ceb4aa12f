//! A job's flags as plain data. What they mean, and so every method, is in `trainers`.

use super::Trainers;

/// The flags that a job passes to its trainer, whether a script, a capture or a table tells them.
///
/// A flag is found under any of its names. Defaults are not in here: [`Arguments::value_or_default`] has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arguments {
    pub(crate) passed: Vec<Argument>,
    pub(crate) trainers: Trainers,
    /// They are from a whole command line, so a flag that is not here was not passed.
    pub(crate) is_whole: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Argument {
    /// As passed, with `-` for `_`.
    pub name: String,
    /// The row of the flag's usual name in the table of flags, if the table has it.
    pub row: Option<u16>,
    /// Its words, joined by one space. A bare switch has none.
    pub value: String,
}

impl Default for Arguments {
    /// Megatron-DeepSpeed is assumed only on a sign of it, since it lacks most of today's flags.
    fn default() -> Self {
        Self { passed: Vec::new(), trainers: Trainers::MEGATRON | Trainers::MINDSPEED, is_whole: false }
    }
}
