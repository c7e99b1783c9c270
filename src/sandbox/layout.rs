//! A sandbox's root, and who its processes are there.

use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::skeleton::Skeleton;
use super::volume::WORKING_FOLDER;
use super::{Base, HOSTNAME, Options, disk, pack, supplied};
use crate::format::Origin;
use crate::stack::Stack;
use base::error::{Context, Result};
use base::units::show_size;
use base::{fd, log};
use bundle::ContainerPath;
use files::image::{Beneath, Image, Settings};
use files::layers::{self, FILES};
use linux::enforce::passwd::{Account, Passwd};
use linux::enforce::rootfs::Root;
use linux::host;
use policy::{Forecast, HOME};
use runtime::store::{Layer, Packed};

/// What a root of its own is made of.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub origin: &'a Origin,
    pub layers: &'a [String],
    /// If it is still at hand, and may be packed.
    pub image: Option<&'a Image>,
    /// The folder that its changes are stored in.
    pub own: Option<&'a Path>,
    /// Whether no workload has had it yet.
    pub is_new: bool,
    /// Whether those are only to be read.
    pub is_read_only: bool,
}

impl Origin {
    pub(crate) fn of(options: &Options, image: Option<&Image>) -> Result<Self> {
        let contents = image.map(|it| it.contents.clone()).unwrap_or_default();
        Ok(Self {
            beneath: match &options.base {
                Base::HostPrograms => Some(Beneath::HostPrograms),
                Base::Folder(root) => Some(Beneath::Folder(root.clone())),
                _ => contents.beneath,
            },
            config: contents.config,
            layers: contents.layers.len(),
            size: image.map_or(Ok(0), Image::size)?,
        })
    }
}

pub struct Layout {
    pub root: PathBuf,
    pub skeleton: Option<Skeleton>,
    /// What the root is on, if it is the sandbox's own.
    pub disk: Option<String>,
    pub bound: Option<disk::Bound>,
    /// What lies beneath its own changes, and where those are mounted.
    pub lowers: Vec<PathBuf>,
    pub changes: PathBuf,
    /// The folder of the host's that is the lowest of those.
    pub beneath: Option<PathBuf>,
    /// Present if the changes to that root stay in the guest.
    pub layer: Option<Layer>,
    pub packed: Option<Packed>,
    pub forecast: Forecast,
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

impl Layout {
    /// A read-only root that is yet to be built at `root`.
    pub fn plain(
        options: &Options,
        forecast: Forecast,
        beneath: Option<&Beneath>,
        root: PathBuf,
    ) -> Result<Self> {
        let (skeleton, beneath) = match beneath {
            Some(Beneath::HostPrograms) => (Some(Skeleton::survey(&options.volumes)?), None),
            Some(Beneath::Folder(root)) => (None, Some(root.clone())),
            None => (
                matches!(options.base, Base::Empty).then(Skeleton::default),
                None,
            ),
        };
        let cwd = options.workdir.clone();
        let cwd = cwd.unwrap_or_else(|| ContainerPath::new(WORKING_FOLDER));
        Ok(Self {
            root,
            skeleton,
            disk: None,
            bound: None,
            lowers: Vec::new(),
            changes: PathBuf::new(),
            beneath,
            layer: None,
            packed: None,
            first: forecast.user(),
            commands: forecast.user(),
            forecast,
            groups: Vec::new(),
            home: HOME.into(),
            cwd,
            env: Vec::new(),
            is_read_only: matches!(options.base, Base::Folder(_)) && options.is_throwaway,
        })
    }

    /// A root of its own, mounted beneath `place` in a mount namespace that this process makes for itself.
    pub fn own(
        options: &Options,
        forecast: Forecast,
        source: Source,
        place: &Path,
    ) -> Result<Self> {
        let mut layout = Self::plain(
            options,
            forecast,
            source.origin.beneath.as_ref(),
            PathBuf::new(),
        )?;
        let is_lasting = !options.is_throwaway && !source.is_read_only;
        layout.layer = options
            .layer(&layout.forecast)
            .filter(|_| !layout.is_read_only && !source.is_read_only);
        let mut stack = Stack::new(place)?;
        let may_have_disk = is_lasting && !matches!(layout.layer, Some(Layer::Bounded(_)));
        let (storage, warnings) =
            layout
                .forecast
                .storage(may_have_disk, options.disk, options.memory);
        warnings.into_iter().for_each(log::warn);
        let own = disk::mount(
            place,
            storage,
            source.own.filter(|_| is_lasting && layout.layer.is_none()),
        )?;
        layout.disk = Some(match layout.layer {
            Some(Layer::Bounded(most)) => {
                format!("its own, on a disk of at most {}", show_size(most))
            }
            _ => own.what,
        });
        (layout.bound, layout.changes) = (own.bound, own.folder);
        let image = layout.stack_up(&mut stack, source)?;
        layout.root = layers::overlay(place, &stack.lowers, Some(&layout.changes))?;
        layout.lowers = stack.lowers;
        if layout.is_read_only {
            return Ok(layout);
        }
        let root = Root::at(&layout.root)?;
        let settings = source
            .origin
            .config
            .as_deref()
            .map(Settings::of)
            .transpose()?;
        if let Some((settings, image)) = settings.as_ref().zip(image) {
            // Its user is looked up in files that no workload has changed.
            let applied = layout.apply(options, settings, &Root::at(&image)?);
            applied.context("apply the image's settings")?;
        }
        let volumes = settings.iter().flat_map(|it| &it.volumes).flatten();
        let made = layout.make_usual_folders(&root, volumes.map(|(path, _)| path.as_str()));
        if source.is_new {
            return made.map(|()| layout);
        }
        // What its workload has since put in the way of those must not keep it from starting.
        let is_folder = |it| fd::kind(&it).is_ok_and(|kind| kind.is_dir());
        if options.workspace.is_none()
            && !root
                .find(&layout.cwd)
                .is_ok_and(|it| it.is_none_or(is_folder))
        {
            log::warn(format_args!(
                "{} is no folder any more, so commands start in /",
                layout.cwd
            ));
            layout.cwd = ContainerPath::new("/");
        }
        Ok(layout)
    }

    /// The files that Stockade supplies lie above the image's, and beneath all that the sandbox has written. Returns
    /// where the image shows by itself, unless it has the host's programs.
    fn stack_up(&mut self, stack: &mut Stack, source: Source) -> Result<Option<PathBuf>> {
        let (of_image, of_sandbox) = source
            .layers
            .split_at_checked(source.origin.layers)
            .context("some of its layers are missing")?;
        self.beneath
            .take_if(|it| source.is_read_only && !it.exists());
        stack.lowers.extend(self.beneath.clone());
        self.skeleton
            .iter()
            .try_for_each(|it| stack.add_made(|folder| it.build(folder)))?;
        stack.add_layers(of_image)?;
        let view = self.skeleton.is_none().then(|| stack.view()).transpose()?;
        if let Some(view) = &view {
            self.env.push(format!("HOSTNAME={HOSTNAME}"));
            // Only a root whose changes stay in the guest can lie on such a file.
            let may_pack = self.layer.is_some() && self.beneath.is_none() && of_sandbox.is_empty();
            let file = source
                .image
                .filter(|_| may_pack)
                .and_then(|it| pack::obtain(it, view));
            self.packed = file.map(|file| Packed {
                file,
                additions: self.changes.join(FILES),
            });
            match &self.packed {
                Some(packed) => supplied::cover(view, &packed.additions)?,
                None => stack.add_made(|folder| supplied::cover(view, folder))?,
            }
        }
        stack.add_layers(of_sandbox)?;
        source
            .own
            .filter(|_| source.is_read_only)
            .map_or(Ok(false), |it| stack.add(it))
            .map(|_| view)
    }

    pub fn is_writable(&self) -> bool {
        self.disk.is_some() && !self.is_read_only && !self.forecast.has_read_only_root()
    }

    fn apply(&mut self, options: &Options, settings: &Settings, root: &Root) -> Result<()> {
        let user = settings.user.as_deref().filter(|_| !options.wants_root);
        let named = match user.unwrap_or_default() {
            group if group.is_empty() || group.starts_with(':') => format!("0{group}"),
            user => user.into(),
        };
        let account = Passwd::read(root)?.resolve(&Passwd::groups(root)?, &named)?;
        if !self.forecast.has_only_root() {
            self.adopt(&account);
        }
        let is_own = self.commands.0 == account.uid;
        let is_usable = |it: &String| is_own && it != "/" && it != "/nonexistent";
        self.home = account.home.filter(is_usable).unwrap_or(HOME.into());
        let is_free = options.workdir.is_none() && options.workspace.is_none();
        let cwd = settings.working_dir.as_deref();
        let cwd = cwd.filter(|it| is_free && !it.is_empty());
        self.cwd = cwd.map_or(self.cwd.clone(), ContainerPath::new);
        // To Docker, a name with no value means that the variable is not set.
        let variables = settings.env.iter().flatten().filter(|it| it.contains('='));
        self.env.extend(variables.cloned());
        Ok(())
    }

    /// Makes the image's account the user of the commands. If the tier replaces root, the replacement gets none of
    /// root's groups, and nobody gets group 0.
    fn adopt(&mut self, account: &Account) {
        let (root_uid, root_gid) = self.forecast.user();
        let unless_root = |id, replacement| if id == 0 { replacement } else { id };
        let uid = unless_root(account.uid, root_uid);
        let gid = unless_root(account.gid, root_gid);
        self.commands = (uid, gid);
        if !self.forecast.is_contained() {
            self.first = self.commands;
        }
        // An ordinary user has one gid to map, and it owns all of the image.
        if uid == account.uid && !host::is_rootless() {
            self.groups.clone_from(&account.groups);
            self.groups.retain(|&it| it != 0 || root_gid == 0);
        }
    }

    /// Makes those of the usual writable folders, and of the image's `volumes`, that the root lacks.
    fn make_usual_folders<'a>(
        &'a self,
        root: &Root,
        volumes: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let make = |path, mode, owner: Option<(u32, u32)>| -> Result<()> {
            let path = ContainerPath::new(path);
            if root.find(&path)?.is_some() {
                return Ok(());
            }
            let made = root.create_folder(&path)?;
            let (uid, gid) = owner.unzip();
            std::os::unix::fs::chown(fd::path(&made), uid, gid)?;
            rustix::fs::chmod(fd::path(&made), Mode::from(mode))
                .with_context(|| format!("make {path}"))
        };
        for path in ["/tmp", "/var/tmp", "/run"] {
            make(path, 0o1777, None)?;
        }
        let owner = Some(self.commands).filter(|_| !host::is_rootless());
        let own = [self.home.as_str(), WORKING_FOLDER, self.cwd.as_str()];
        let mut own = own.into_iter().chain(volumes);
        own.try_for_each(|path| make(path, 0o755, owner))
    }
}
