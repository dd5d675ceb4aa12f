//! The shapes that one pipeline stage sends the next, which zeroes cannot stand for.
//!
//! A receive gives the first message of its length that this rank sent. Until it has sent one, it gives the
//! one that another rank's rehearsal left in the mail folder.

use std::collections::BTreeMap;
use std::path::PathBuf;

use null_cann::{Dtype, replace_file};
use parking_lot::Mutex;

use super::buffers::{Buffer, Result};
use crate::session::settings;

/// Megatron sends three dimensions, and MindSpeed up to this many.
const LONGEST_SHAPE: usize = 8;

static FIRST_SENT: Mutex<BTreeMap<usize, Vec<u8>>> = Mutex::new(BTreeMap::new());

fn is_shape(message: Buffer) -> bool {
    message.dtype == Dtype::Int64 && message.count <= LONGEST_SHAPE
}

fn mailbox(message: Buffer) -> Option<PathBuf> {
    Some(settings().mail.as_ref()?.join(format!("sent{}", message.count)))
}

pub fn post(message: Buffer) -> Result<()> {
    if !is_shape(message) || FIRST_SENT.lock().contains_key(&message.count) {
        return Ok(());
    }
    let bytes = message.read()?;
    // The first rank to run sets the shape, so later ranks get the same one in whatever order they run.
    if let Some(path) = mailbox(message).filter(|path| !path.exists()) {
        replace_file(&path, &bytes).map_err(|error| error.to_string())?;
    }
    FIRST_SENT.lock().insert(message.count, bytes);
    Ok(())
}

pub fn collect(message: Buffer) -> Option<Vec<u8>> {
    if !is_shape(message) {
        return None;
    }
    let own = FIRST_SENT.lock().get(&message.count).cloned();
    let bytes = own.or_else(|| std::fs::read(mailbox(message)?).ok())?;
    (bytes.len() == message.count * size_of::<i64>()).then_some(bytes)
}
