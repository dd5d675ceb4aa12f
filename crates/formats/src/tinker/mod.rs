//! Tinker's profile folders and result folders. `docs/tinker.md` describes both.

mod export;
mod profile;
mod results;

pub use export::{ModelLabel, export, export_memory};
pub use profile::{BLOCKS_FILE, Folder, read_folder};
pub use results::{ResultFolder, file_name_part};

pub use crate::bandwidth::read_links;
pub use crate::link_tables::{LINK_FILES, has_links};
