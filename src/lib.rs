//! `libprofile_agent.so`: loads into a training process and measures it.

pub mod device;
