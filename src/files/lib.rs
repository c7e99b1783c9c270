//! Unpacks and caches images, and copies files to and from a sandbox.

pub mod archive;
pub mod image;
mod jail;

pub use jail::UnpackJob;
