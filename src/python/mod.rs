//! The agent as Python sees it: how it gets in, its hooks, and the functions behind `_runtime`.

mod backward;
mod bootstrap;
mod callable;
mod control;
mod embedded;
mod forward;
mod regions;
mod torch;

pub use bootstrap::{install, on_load};
