//! Choosing layouts: enumeration, the split of layers over stages, and what to profile next.

mod advice;
mod candidates;
mod choice;
pub mod cut_down;
mod fitting;
mod full;
mod grids;
mod neighbourhoods;
mod outcome;
mod re_profile;
mod scope;
mod space;
mod split;
mod suggestion;
mod switching;
mod tinker;
mod walk;

pub use advice::{Advice, Excluded, NextRun, advise, advise_among};
pub use choice::{RunChoice, chance_to_fit, choose_run};
pub use full::search_full;
pub use outcome::{Found, SearchOutcome};
pub use re_profile::{MAX_RE_PROFILES, ReProfile};
pub use space::{Allowed, Space};
pub use split::{fastest_split, smallest_split};
pub use suggestion::{much_faster, pins_in, smallest_change};
pub use tinker::search_tinker;
