//! The folder that `make guest-image` fills.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Deserialize;

use base::error::{Context, Result, ensure};

pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";
pub const FILES: [&str; 2] = [KERNEL, INITRAMFS];

const MANIFEST: &str = "manifest.json";
const LAYOUT: u32 = 1;

#[derive(Deserialize)]
struct Manifest {
    version: u32,
}

pub fn check(folder: &Path) -> Result<()> {
    for path in [KERNEL, INITRAMFS, MANIFEST].map(|name| folder.join(name)) {
        let file = path.metadata().with_context(|| path.display())?;
        let shown = path.display();
        ensure!(file.is_file(), "{shown} is not a regular file");
        ensure!(file.mode() & 0o002 == 0, "{shown} can be written by anyone");
        ensure!(
            file.mode() & 0o004 != 0,
            "{shown} can't be read by QEMU, which is not root"
        );
    }
    let path = folder.join(MANIFEST);
    let read = || -> Result<Manifest> {
        let bytes = base::input::read_bytes(std::fs::File::open(&path)?, 4096)?;
        Ok(serde_json::from_slice(&bytes)?)
    };
    let version = read().with_context(|| path.display())?.version;
    ensure!(
        version == LAYOUT,
        "{} has version {version}, and this Stockade knows {LAYOUT}",
        path.display()
    );
    Ok(())
}

/// The guest holds the initramfs in its memory for good.
pub fn resident_bytes(folder: &Path) -> Result<u64> {
    let path = folder.join(INITRAMFS);
    let size = path.metadata().map(|it| it.len());
    size.with_context(|| format!("examine {}", path.display()))
}
