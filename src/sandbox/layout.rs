//! A sandbox's root, and who its processes are there.

use std::path::{Path, PathBuf};

use rustix::fs::Mode;

use super::skeleton::Skeleton;
use super::volume::WORKING_FOLDER;
use super::{Base, HOSTNAME, Options, disk, supplied};
use base::error::{Context, Result, bail};
use base::units::show_size;
use base::{fd, log};
use bundle::ContainerPath;
use files::image::{Image, Settings};
use linux::enforce::passwd::{Account, Passwd};
use linux::enforce::rootfs::Root;
use linux::host;
use policy::{Forecast, HOME};
use runtime::store::{Layer, Packed};

pub struct Layout {
    pub root: PathBuf,
    pub skeleton: Option<Skeleton>,
    /// What the root is on, if it is the sandbox's own.
    pub disk: Option<String>,
    pub reserver: Option<disk::Reserver>,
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
    /// A read-only root. Unless the options name one, it is yet to be built at `root`.
    pub fn plain(options: &Options, forecast: Forecast, root: PathBuf) -> Result<Self> {
        let (root, skeleton) = match &options.base {
            Base::Empty => (root, Some(Skeleton::default())),
            Base::HostPrograms => (root, Some(Skeleton::survey(&options.volumes)?)),
            Base::Folder(root) => (root.clone(), None),
            Base::Image(_) => (root, None),
        };
        let cwd = options.workdir.clone();
        let cwd = cwd.unwrap_or_else(|| ContainerPath::new(WORKING_FOLDER));
        Ok(Self {
            root,
            skeleton,
            disk: None,
            reserver: None,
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
        image: Option<&Image>,
        place: &Path,
    ) -> Result<Self> {
        let mut layout = Self::plain(options, forecast, place.join("disk/root"))?;
        let may_have_disk = !options.is_throwaway && !host::is_rootless();
        let forecast = &layout.forecast;
        let (storage, warnings) = forecast.storage(may_have_disk, options.disk, options.memory);
        warnings.into_iter().for_each(log::warn);
        files::layers::enter_own_place(place)?;
        let (disk, reserver) = disk::mount(place, storage)?;
        layout.disk = Some(disk);
        layout.reserver = reserver;
        layout.layer = options
            .layer(&layout.forecast)
            .filter(|_| !layout.is_read_only);
        if let Some(Layer::Bounded(most)) = layout.layer {
            layout.disk = Some(format!("its own, on a disk of at most {}", show_size(most)));
        }
        let file = image
            .map(Image::packed)
            .filter(|it| layout.layer.is_some() && it.exists());
        let additions = place.join(disk::UPPER);
        layout.packed = file.map(|file| Packed { file, additions });
        let given = layout.skeleton.is_none().then_some(&layout.root);
        let store = files::layers::Layers::open()?;
        let of_image = image.map(|it| {
            Vec::from_iter(
                it.contents
                    .layers
                    .iter()
                    .map(|id| store.folder(id).join("upper")),
            )
        });
        match (
            of_image.or(given.map(|it| vec![it.clone()])),
            &layout.skeleton,
        ) {
            (Some(lowers), _) => {
                let lower = files::layers::overlay(&place.join("disk/image"), &lowers, None)?;
                supplied::cover(&lower, &place.join(disk::UPPER))?;
                std::fs::create_dir(place.join("disk/work"))?;
                layout.root = files::layers::overlay(place, &lowers, Some(&place.join("disk")))?;
                layout.env.push(format!("HOSTNAME={HOSTNAME}"));
            }
            (None, Some(skeleton)) => skeleton.build(&layout.root)?,
            (None, None) => bail!("the sandbox has no root"),
        }
        if layout.is_read_only {
            return Ok(layout);
        }
        let root = Root::at(&layout.root)?;
        if let Some(image) = image {
            let applied = layout.apply(
                options,
                &image.contents.settings()?.unwrap_or_default(),
                &root,
            );
            applied.context("apply the image's settings")?;
        }
        let settings = image.and_then(|it| it.contents.settings().ok()?);
        let volumes = settings.iter().flat_map(|it| &it.volumes).flatten();
        layout.make_usual_folders(&root, volumes.map(|(path, _)| path.as_str()))?;
        Ok(layout)
    }

    pub fn is_writable(&self) -> bool {
        self.disk.is_some() && !self.is_read_only && !self.forecast.has_read_only_root()
    }

    fn apply(&mut self, options: &Options, settings: &Settings, root: &Root) -> Result<()> {
        let named = match settings.user.as_deref().unwrap_or_default() {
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
