//! Reading numbers from a script's flags.

use super::flags::Values;

pub const ETP: &str = "--expert-tensor-parallel-size";
pub const GBS: &str = "--global-batch-size";
pub const LAYERS: &str = "--num-layers";

pub fn number(values: &Values, name: &str) -> Option<u32> {
    values.get(name)?.parse().ok()
}
