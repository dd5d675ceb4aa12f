//! How a command ended.

/// A command's exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    Known(bool),
    Unknown(usize),
}

pub const SUCCESS: Status = Status::Known(true);
pub const FAILURE: Status = Status::Known(false);

impl Status {
    pub fn negated(self) -> Self {
        match self {
            Self::Known(value) => Self::Known(!value),
            unknown => unknown,
        }
    }
}
