//! Landlock: read and execute beneath the root, write where the plan says, and nothing outside.

use std::os::fd::{AsFd, BorrowedFd};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, RulesetStatus,
};
use rustix::fs::{FileType, OFlags};
use rustix::stdio::{stderr, stdin, stdout};

use super::rootfs::Root;
use base::error::{Context, Error, Result, ensure};
use base::fd;
use bundle::ContainerPath;
use sys::task::landlock_abi;

const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// The newest version whose filesystem rights the rules below were written for.
const NEWEST_ABI: u32 = 5;

fn failed(error: RulesetError) -> Error {
    Error::new(error.to_string())
}

/// Rules that are built and not yet in force.
///
/// Signals and sockets are not scoped: an exec'd process is in a sibling domain, and could no
/// longer signal the container's other processes.
pub struct Rules {
    ruleset: RulesetCreated,
    abi: ABI,
}

impl Rules {
    /// Call it inside the container, with the final stdio, while every path can still be opened.
    pub fn new(root: &Root, writable: &[ContainerPath]) -> Result<Self> {
        let abi = ABI::from(landlock_abi().min(NEWEST_ABI) as i32);
        ensure!(abi as u32 >= 2, "Landlock ABI 2 is not available");
        let ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(AccessFs::from_all(abi))
            .and_then(Ruleset::create)
            .map_err(failed)
            .context("create the Landlock ruleset")?;
        let mut rules = Self { ruleset, abi };
        rules
            .allow(root.as_fd(), AccessFs::from_read(abi))
            .context("allow reading the root")?;
        let write = AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        // A device can be written on a read-only mount, so /dev may not be among the writable.
        let dev = ContainerPath::new("/dev");
        let devices = (&dev, AccessFs::WriteFile | AccessFs::IoctlDev);
        for (path, rights) in writable.iter().map(|path| (path, write)).chain([devices]) {
            // A mount that a later one hides needs no rule.
            if let Some(place) = root.find(path)? {
                let allowed = rules.allow(place.as_fd(), rights);
                allowed.with_context(|| format!("allow writing {path}"))?;
            }
        }
        for stream in [stdin(), stdout(), stderr()] {
            let allowed = rules.allow_reopening(stream);
            allowed.context("allow reopening a standard stream")?;
        }
        Ok(rules)
    }

    /// Puts the rules in force, and sets no_new_privs.
    pub fn restrict(self) -> Result<()> {
        let status = self.ruleset.restrict_self().map_err(failed);
        let is_full = status.context("apply Landlock")?.ruleset == RulesetStatus::FullyEnforced;
        ensure!(is_full, "Landlock is not fully enforced");
        Ok(())
    }

    fn allow(&mut self, place: BorrowedFd, mut rights: BitFlags<AccessFs>) -> Result<()> {
        rights &= AccessFs::from_all(self.abi);
        if !fd::kind(place)?.is_dir() {
            rights &= AccessFs::from_file(self.abi);
        }
        let rule = PathBeneath::new(place, rights);
        (&mut self.ruleset).add_rule(rule).map_err(failed)?;
        Ok(())
    }

    /// Opening `/dev/stdout` reaches the file itself, which lies outside the root. It may be opened
    /// again the way it is open already.
    fn allow_reopening(&mut self, stream: BorrowedFd) -> Result<()> {
        let has_path = match fd::kind(stream)? {
            FileType::Fifo => rustix::fs::fstatfs(stream)?.f_type != PIPEFS_MAGIC,
            // Landlock does not govern a file that has no name, such as a memfd.
            FileType::RegularFile => rustix::fs::fstat(stream)?.st_nlink > 0,
            kind => kind == FileType::CharacterDevice,
        };
        if !has_path {
            return Ok(());
        }
        let (read, write) = (AccessFs::ReadFile, AccessFs::WriteFile | AccessFs::Truncate);
        match rustix::fs::fcntl_getfl(stream)? & (OFlags::RWMODE | OFlags::PATH) {
            OFlags::RDONLY => self.allow(stream, read.into()),
            OFlags::WRONLY => self.allow(stream, write),
            OFlags::RDWR => self.allow(stream, write | read | AccessFs::IoctlDev),
            _ => Ok(()),
        }
    }
}
