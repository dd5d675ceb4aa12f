//! Tinker's profile folders and result folders. `docs/tinker.md` describes both.

mod export;
mod profile;
mod results;

pub use export::{ModelLabel, export, export_memory, link_files};
pub use profile::{BLOCKS_FILE, Folder, LINK_FILES, has_links, read_folder, read_links};
pub use results::{ResultFolder, file_name_part};
