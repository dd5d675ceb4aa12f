//! A plan for people: tables and sentences for the terminal, and a page. All of it takes priced layouts,
//! and none of it searches.

mod answer;
mod findings;
mod page;
mod schedule;
mod subject;
mod sweep;
mod tables;
mod verdicts;
mod wording;

pub use answer::{Answer, rates_and_changes, without_converting};
pub use page::page;
pub use subject::{ReportedTrial, TrialResult};
pub use sweep::sweep;
pub(crate) use tables::yes_or_no;
pub use tables::{details, summary};
pub use verdicts::{explanation, nothing_fits};
