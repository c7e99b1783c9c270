//! Unpacks and caches images, and copies files to and from a sandbox.

pub mod archive;
pub mod image;
mod jail;
pub mod layers;
pub mod tree;

pub use archive::copy::host::CopyJob;
pub use image::layers::ImageJob;
