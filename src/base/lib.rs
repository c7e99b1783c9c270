//! What every layer needs: errors, descriptors, helper processes and the streams between them.

pub mod attend;
pub mod error;
pub mod fd;
pub mod flood;
pub mod gate;
pub mod input;
pub mod link;
pub mod log;
pub mod mirror;
pub mod poll;
pub mod process;
pub mod pump;
pub mod socket;
pub mod system_folders;
pub mod text;
pub mod units;
pub mod variables;
