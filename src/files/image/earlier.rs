//! Moves the images of release 0.1 to today's format and place.

use std::fs::{self, File};
use std::path::Path;

use super::format::{FACTS, Facts, IMAGE_VERSION};
use crate::layers::{self, FILES, Layers};
use base::error::{Result, unless};
use base::input;
use linux::host;

/// An ordinary user's images were in `~/.cache`, which other programs empty. One that can't be renamed stays there, and
/// is unpacked again when it is needed.
pub fn move_users_images(cache: &Path) {
    let old = host::xdg_folder("XDG_CACHE_HOME", Some(".cache"));
    let Some(old) = old
        .and_then(|it| it.join("images").canonicalize().ok())
        .filter(|it| it != cache)
    else {
        return;
    };
    for entry in input::list(&old).unwrap_or_default() {
        let _ = entry
            .file_name()
            .map(|name| fs::rename(&entry, cache.join(name)));
    }
    let _ = fs::remove_dir(old);
}

/// Makes an image's `rootfs` its one layer. A sandbox that has the folder mounted does not notice. After a crash, the
/// same steps finish the job.
pub fn make_layer(image: &Path, layers: &Layers) -> Result<()> {
    let turn = File::open(image.join(super::format::CONFIG))?;
    rustix::io::retry_on_intr(|| {
        rustix::fs::flock(&turn, rustix::fs::FlockOperation::LockExclusive)
    })?;
    let mut facts = Facts::of(image)?;
    if facts.version == IMAGE_VERSION {
        return Ok(());
    }
    let id = format!("whole-{}", image.file_name().unwrap_or_default().display());
    let (_held, folder) = (layers.hold()?, layers.folder(&id));
    fs::create_dir_all(&folder)?;
    layers.list_for(image, &[id])?;
    let moved = fs::rename(image.join("rootfs"), folder.join(FILES));
    unless(&[libc::ENOENT, libc::ENOTEMPTY], moved)?;
    File::open(folder)?.sync_all()?;
    facts.version = IMAGE_VERSION;
    layers::write_durably(image, FACTS, &serde_json::to_vec(&facts)?)
}
