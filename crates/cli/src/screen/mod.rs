//! Puts a search's candidates through rehearsals and solo runs, before they are offered or cost a trial.

mod checks;
mod same_model;
mod screener;

pub use checks::{Check, Checks, Finding};
pub use screener::{Screener, SoloRuns};
