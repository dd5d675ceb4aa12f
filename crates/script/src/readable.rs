//! Words of a script that is not UTF-8, for people to read.

use profile_agent_core::io::guess_encoding;
use profile_agent_shell::{bytes_of, raw_byte};

use super::Script;

impl Script {
    /// `text` from this script, decoded as the script seems to be saved. It is never written back.
    pub(super) fn readable(&self, text: &str) -> String {
        if text.chars().all(|c| raw_byte(c).is_none()) {
            return text.to_owned();
        }
        let saved: Vec<u8> = self.trace.files.iter().flat_map(|(_, document)| document.bytes()).collect();
        guess_encoding(&saved).decode(&bytes_of(text)).0.into_owned()
    }
}
