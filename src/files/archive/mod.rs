//! Trees of files as streams: an image's layers, and copies to and from a sandbox. What is read is taken to be hostile.

pub mod copy;
mod draft;
mod unpack;

pub use draft::Draft;
pub use unpack::Unpacker;
