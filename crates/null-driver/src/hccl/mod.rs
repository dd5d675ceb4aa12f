//! An HCCL in which every peer is a mirror image of this rank.
//!
//! It can be loaded alone beside a real CANN, whose memory the host cannot address. So it reaches buffers
//! only through whichever ACL the process has.

mod buffers;
mod collectives;
mod communicators;
mod mail;

use crate::Status;

const BAD_PARAMETER: Status = 1;
const RUNTIME_FAILED: Status = 15;
