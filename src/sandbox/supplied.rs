//! The files that an engine gives every container. An image has none, or what its builder happened to leave.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use super::HOSTNAME;
use base::error::{Context, Result};
use base::fd;
use bundle::ContainerPath;
use linux::enforce::rootfs::Root;
use linux::host;

const HOSTS: &str = "127.0.0.1\tlocalhost\n\
    ::1\tlocalhost ip6-localhost ip6-loopback\n\
    fe00::\tip6-localnet\n\
    ff00::\tip6-mcastprefix\n\
    ff02::1\tip6-allnodes\n\
    ff02::2\tip6-allrouters\n";

/// Nothing listens there, so a lookup fails at once. With an egress list, the policy covers this file.
const RESOLVERS: &str = "nameserver 127.0.0.1\n";

/// Writes them in `etc`, a folder that Stockade has just made.
pub fn write(etc: &Path) -> io::Result<()> {
    let hosts = format!("{HOSTS}127.0.0.1\t{HOSTNAME}\n");
    write_file(&etc.join("hosts"), &hosts)?;
    write_file(&etc.join("hostname"), &format!("{HOSTNAME}\n"))?;
    write_file(&etc.join("resolv.conf"), RESOLVERS)?;
    symlink("/proc/mounts", etc.join("mtab"))
}

/// Makes `upper`, the upper folder of an overlay on `lower`, with these files in it. There they hide whatever
/// `lower` has under their names, and nothing is written through a link of the image's.
pub fn cover(lower: &Path, upper: &Path) -> Result<()> {
    let cover = || -> Result<()> {
        let etc = real_etc(lower)?;
        fs::create_dir_all(upper.join(&etc))?;
        // An overlay shows the owner and the mode of a folder's upper half.
        for folder in etc.ancestors().filter(|it| *it != Path::new("")) {
            let found = lower.join(folder).symlink_metadata().ok();
            if let Some(found) = found.filter(|it| it.is_dir()) {
                if !host::is_rootless() {
                    chown(upper.join(folder), Some(found.uid()), Some(found.gid()))?;
                }
                fs::set_permissions(upper.join(folder), found.permissions())?;
            }
        }
        write(&upper.join(etc))?;
        // By this file, programs tell that they are in a container.
        Ok(write_file(&upper.join(".dockerenv"), "")?)
    };
    cover().context("supply /etc/hosts and the other files of an engine's")
}

/// The folder that `/etc` leads to, from the top of `root`. If it leads to no folder, a new one is to hide it.
fn real_etc(root: &Path) -> Result<PathBuf> {
    let root = Root::at(root)?;
    let found = root.open(&ContainerPath::new("/etc")).ok();
    let Some(etc) = found.filter(|it| fd::kind(it).is_ok_and(|kind| kind.is_dir())) else {
        return Ok("etc".into());
    };
    let top = fs::read_link(fd::path(&root))?;
    let etc = fs::read_link(fd::path(&etc))?;
    let within = etc.strip_prefix(top).ok().context("its /etc has moved")?;
    Ok(within.into())
}

/// The mode is set afterwards, because the caller's umask may be strict.
pub fn write_file(path: &Path, text: &str) -> io::Result<()> {
    fs::write(path, text)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}
