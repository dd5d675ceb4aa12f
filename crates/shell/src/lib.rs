//! Works out what a script would start, from its syntax tree alone. Nothing is ever executed: what
//! only running could tell becomes an [`Unknown`], and so does all that derives from it.

#![forbid(unsafe_code)]

mod arithmetic;
mod braces;
mod branches;
mod builtins;
mod children;
mod conditions;
mod control;
mod document;
mod environments;
mod escapes;
mod expand;
mod filters;
mod getopts;
mod inputs;
mod numbers;
mod options;
mod own_name;
mod parameters;
mod parser_gaps;
mod pattern;
mod printf;
mod programs;
mod read;
mod record;
mod redirects;
mod regex;
mod shell;
mod simple;
mod source;
mod state;
mod status;
mod steps;
mod survey;
mod text;
mod trace;
mod variables;
mod words;

pub use document::{Document, bytes_of, chars_of, path_of, raw_byte};
pub use environments::{is_known_environment, names_environment_tool};
pub use inputs::{Conventions, Inputs, Workspace};
pub use own_name::{OwnName, OwnNameUse, own_folder_uses, starts_itself};
pub use record::{Record, Step};
pub use redirects::is_stream;
pub use shell::evaluate;
pub use survey::{Site, survey};
pub use text::{
    Cell, MAIN_FILE, START_FOLDER, Span, Text, Trail, base_name, extent, first_unknown, is_placeholder,
    joined, string, trail_of,
};
pub use trace::{Feeder, Invocation, Sink, Trace, Unknown};
