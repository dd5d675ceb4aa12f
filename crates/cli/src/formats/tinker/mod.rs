//! Tinker's profile folders and result folders. `docs/tinker.md` describes both.

mod profile;
mod results;

pub use profile::{BLOCKS_FILE, Folder, has_links, read_folder, read_links};
pub use results::{ResultFolder, file_name_part};
