//! What a sandbox stands on: its root, and who it is there.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Gid, Mode, Uid};

use super::skeleton::Skeleton;
use super::volume::WORKING_FOLDER;
use super::{Base, HOSTNAME, Request, disk, supplied};
use base::error::{Context, Result, bail};
use base::units::show_size;
use base::{fd, log};
use bundle::ContainerPath;
use files::image::{Image, Settings};
use linux::enforce::passwd::{Account, Passwd};
use linux::enforce::rootfs::Root;
use linux::host;
use policy::abilities::HOST_PROCESSES;
use policy::{HOME, Policy, RootUser, Rules};
use runtime::container::Runtime;

const USUAL_DISK: u64 = 10 << 30;

/// What the policy will make of it. An error there comes up again in the decision itself, which records it.
#[derive(Default)]
pub struct Terms {
    pub rules: Option<Rules>,
    pub is_guest: bool,
}

impl Terms {
    pub fn of(runtime: &Runtime, policy: &Policy) -> Self {
        let terms = |choice: policy::Choice| Self {
            rules: policy.foresee(&choice),
            is_guest: !choice.backend.can(&HOST_PROCESSES),
        };
        runtime
            .handler
            .choose(policy)
            .map(terms)
            .unwrap_or_default()
    }

    pub fn is_contained(&self) -> bool {
        self.rules
            .as_ref()
            .is_some_and(|it| it.root_user == RootUser::Contain)
    }

    /// An ordinary user's gVisor has no id to store a file under but its root's.
    fn has_only_root(&self) -> bool {
        !nix::unistd::geteuid().is_root() && (self.is_guest || self.is_contained())
    }

    fn user(&self) -> (u32, u32) {
        self.rules
            .as_ref()
            .filter(|_| !self.is_contained() && !self.has_only_root())
            .map_or((0, 0), |it| it.user)
    }
}

pub struct Footing {
    pub root: PathBuf,
    pub skeleton: Option<Skeleton>,
    /// What the root is on, if it is the sandbox's own.
    pub disk: Option<String>,
    pub reserver: Option<disk::Reserver>,
    pub terms: Terms,
    /// The user of its init, and that of its commands.
    pub first: (u32, u32),
    pub commands: (u32, u32),
    /// The supplementary groups of its commands.
    pub groups: Vec<u32>,
    pub home: String,
    pub cwd: ContainerPath,
    /// The image's, and those that an engine would add.
    pub env: Vec<String>,
    /// `do` writes nothing over a `--rootfs`.
    is_read_only: bool,
}

impl Footing {
    /// A read-only root. Unless the request names one, it is yet to be built at `root`.
    pub fn plain(request: &Request, terms: Terms, root: PathBuf) -> Result<Self> {
        let (root, skeleton) = match &request.base {
            Base::Empty => (root, Some(Skeleton::default())),
            Base::HostPrograms => (root, Some(Skeleton::survey(&request.volumes)?)),
            Base::Folder(root) => (root.clone(), None),
            Base::Image(_) => (root, None),
        };
        let cwd = request
            .workdir
            .clone()
            .unwrap_or_else(|| ContainerPath::new(WORKING_FOLDER));
        Ok(Self {
            root,
            skeleton,
            disk: None,
            reserver: None,
            first: terms.user(),
            commands: terms.user(),
            terms,
            groups: Vec::new(),
            home: HOME.into(),
            cwd,
            env: Vec::new(),
            is_read_only: matches!(request.base, Base::Folder(_)) && request.disk.is_none(),
        })
    }

    /// A root of its own, mounted beneath `place` in a mount namespace that this process makes for itself.
    pub fn own(
        request: &Request,
        terms: Terms,
        image: Option<&Image>,
        place: &Path,
    ) -> Result<Self> {
        let mut footing = Self::plain(request, terms, place.join("disk/root"))?;
        let (disk, reserver) = disk::mount(place, footing.storage(request))?;
        (footing.disk, footing.reserver) = (Some(disk), reserver);
        let lower = image
            .map(|it| &it.root)
            .or(footing.skeleton.is_none().then_some(&footing.root));
        match (lower, &footing.skeleton) {
            (Some(lower), _) => {
                supplied::cover(lower, &place.join(disk::UPPER))?;
                footing.root = disk::lay_over(place, lower)?;
                footing.env.push(format!("HOSTNAME={HOSTNAME}"));
            }
            (None, Some(skeleton)) => skeleton.build(&footing.root)?,
            (None, None) => bail!("the sandbox has no root"),
        }
        if footing.is_read_only {
            return Ok(footing);
        }
        let root = Root::at(&footing.root)?;
        image
            .map_or(Ok(()), |it| footing.apply(request, &it.settings, &root))
            .context("apply the image's settings")?;
        let volumes = image.iter().flat_map(|it| &it.settings.volumes).flatten();
        footing.furnish(&root, volumes.map(|(path, _)| path.as_str()))?;
        Ok(footing)
    }

    pub fn is_writable(&self) -> bool {
        self.disk.is_some()
            && !self.is_read_only
            && self
                .terms
                .rules
                .as_ref()
                .is_none_or(|it| !it.read_only_root)
    }

    fn storage(&self, request: &Request) -> disk::Storage {
        let rules = self.terms.rules.as_ref();
        let asked = request.disk.flatten();
        let most = rules.and_then(|it| it.disk_max).unwrap_or(u64::MAX);
        if let Some(asked) = asked.filter(|&it| it > most) {
            log::warn(format_args!(
                "the disk is lowered from {} to {}, the policy's disk_max",
                show_size(asked),
                show_size(most)
            ));
        }
        let size = asked.unwrap_or(USUAL_DISK).min(most);
        if request.disk.is_some() && !host::is_rootless() {
            return disk::Storage::Disk(size);
        }
        // Files in memory count against the limit, and a full root must leave room to run in.
        let memory = request
            .memory
            .or(rules.map(|it| it.memory_default))
            .into_iter()
            .chain(rules.and_then(|it| it.memory_max))
            .min();
        let room = size.min(memory.map_or(u64::MAX, |it| it / 2));
        if asked.is_some() && room < size {
            log::warn(format_args!(
                "an ordinary user's sandbox keeps its root in memory, so that is lowered to {}, half of --memory",
                show_size(room)
            ));
        }
        disk::Storage::Memory(room)
    }

    fn apply(&mut self, request: &Request, settings: &Settings, root: &Root) -> Result<()> {
        let named = match settings.user.as_deref().unwrap_or_default() {
            group if group.is_empty() || group.starts_with(':') => format!("0{group}"),
            user => user.into(),
        };
        let account = Passwd::read(root)?.resolve(&Passwd::groups(root)?, &named)?;
        if !self.terms.has_only_root() {
            self.adopt(&account);
        }
        self.home = account
            .home
            .filter(|it| self.commands.0 == account.uid && it != "/" && it != "/nonexistent")
            .unwrap_or(HOME.into());
        let cwd = settings.working_dir.as_deref().filter(|it| {
            !it.is_empty() && request.workdir.is_none() && request.workspace.is_none()
        });
        self.cwd = cwd.map_or(self.cwd.clone(), ContainerPath::new);
        // To Docker, a name with no value means that the variable is not set.
        let variables = settings.env.iter().flatten().filter(|it| it.contains('='));
        self.env.extend(variables.cloned());
        Ok(())
    }

    /// Where the tier has a user in the place of root, that user has none of root's groups, and nobody has group 0.
    fn adopt(&mut self, account: &Account) {
        let (root_uid, root_gid) = self.terms.user();
        let uid = if account.uid == 0 {
            root_uid
        } else {
            account.uid
        };
        let gid = if account.gid == 0 {
            root_gid
        } else {
            account.gid
        };
        self.commands = (uid, gid);
        if !self.terms.is_contained() {
            self.first = self.commands;
        }
        // An ordinary user has one gid to map, and it owns all of the image.
        if uid == account.uid && !host::is_rootless() {
            self.groups.clone_from(&account.groups);
            self.groups.retain(|&it| it != 0 || root_gid == 0);
        }
    }

    /// Makes those of the usual writable folders, and of the image's `volumes`, that the root lacks.
    fn furnish<'a>(&'a self, root: &Root, volumes: impl Iterator<Item = &'a str>) -> Result<()> {
        let shared = ["/tmp", "/var/tmp", "/run"].map(|it| (it, 0o1777, None));
        let own = [self.home.as_str(), WORKING_FOLDER, self.cwd.as_str()]
            .into_iter()
            .chain(volumes)
            .map(|it| {
                (
                    it,
                    0o755,
                    Some(self.commands).filter(|_| !host::is_rootless()),
                )
            });
        shared
            .into_iter()
            .chain(own)
            .try_for_each(|(path, mode, owner)| {
                let path = ContainerPath::new(path);
                if root.find(&path)?.is_some() {
                    return Ok(());
                }
                let made = root.create_folder(&path)?;
                let (uid, gid) = owner
                    .map(|(uid, gid)| (Uid::from_raw(uid), Gid::from_raw(gid)))
                    .unzip();
                rustix::fs::chownat(made.as_fd(), "", uid, gid, AtFlags::EMPTY_PATH)?;
                rustix::fs::chmod(fd::path(&made), Mode::from(mode))
                    .with_context(|| format!("make {path}"))
            })
    }
}
