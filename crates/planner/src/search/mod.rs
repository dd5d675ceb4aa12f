//! Choosing layouts: enumeration, the split of layers over stages, and what to profile next.

mod advice;
mod choice;
pub mod cut_down;
mod full;
mod grids;
mod outcome;
mod re_profile;
mod space;
mod split;
mod tinker;

pub use advice::{Advice, Excluded, NextRun, advise, advise_among};
pub use choice::{RunChoice, chance_to_fit, choose_run};
pub use full::search_full;
pub use outcome::{Found, SearchOutcome};
pub use re_profile::{MAX_RE_PROFILES, ReProfile};
pub use space::{Allowed, Space};
pub use split::{fastest_split, smallest_split};
pub use tinker::search_tinker;
