//! The full record of a reading: every command that ran, and every file that it named.
//!
//! It is kept only for a caller that is going to run the script, and so asks for it with a [`crate::Workspace`].

use std::ops::Range;

use crate::text::{Text, Trail};

/// One run of one command.
#[derive(Clone, Debug)]
pub struct Step {
    /// Of the command's name as it is written.
    pub site: Trail,
    pub words: Vec<Text>,
    pub folder: Text,
    /// Which of [`crate::Trace::invocations`] it led to.
    pub invocations: Range<usize>,
    pub is_function: bool,
    /// It runs more shell code, and that code is in [`Record::codes`].
    pub is_followed: bool,
}

/// A file, or a string that is run as shell code.
#[derive(Clone, Debug)]
pub struct Code {
    pub text: Text,
    /// The command that runs it.
    pub opener: Trail,
}

/// A script that was read with `source`, or given to another shell.
#[derive(Clone, Debug)]
pub struct Load {
    pub word: Text,
    /// Its place in [`crate::Trace::files`].
    pub file: usize,
    pub is_sourced: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Record {
    pub steps: Vec<Step>,
    pub codes: Vec<Code>,
    pub loads: Vec<Load>,
    /// The word after each `<`, and the folder that it is meant from.
    pub inputs: Vec<(Text, Text)>,
    /// The redirections that turned out to name a stream such as `/dev/null`.
    pub stream_sites: Vec<Trail>,
}
