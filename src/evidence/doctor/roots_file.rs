//! A file that only the host's root may read, for a canary to try.

use std::fs::{self, OpenOptions, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

use super::canary;
use base::error::{Context, Result};
use linux::host;
use sandbox::Volume;

/// The folder that holds it, which is removed when this is dropped.
pub struct RootsFile(String);

impl RootsFile {
    /// `None` for an ordinary user.
    pub fn make() -> Result<Option<Self>> {
        if host::is_rootless() {
            return Ok(None);
        }
        // Stockade's own folders can't be bound.
        let path = format!("/run/{}", sandbox::new_id("stockade-canary"));
        fs::create_dir(&path).with_context(|| format!("make {path}"))?;
        let made = Self(path);
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(format!("{}/file", made.0));
        file.and_then(|_| fs::set_permissions(&made.0, Permissions::from_mode(0o755)))
            .with_context(|| format!("fill {}", made.0))?;
        Ok(Some(made))
    }

    pub fn volume(&self) -> Result<Volume> {
        format!("{}:{}:ro", self.0, canary::ROOTS_FOLDER).parse()
    }
}

impl Drop for RootsFile {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
