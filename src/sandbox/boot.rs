//! Makes a sandbox's root and starts its container. Its parent, a supervisor or `do` itself, holds both.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::layout::{Layout, Source};
use crate::{Base, Description, Home, Options};
use base::error::Result;
use base::variables;
use bundle::{Bundle, Spec};
use egress::secret::Seed;
use files::image::{self, Image};
use linux::host;
use policy::{Forecast, Policy};
use runtime::audit::{self, Entry, Event};
use runtime::container::{self, Attach, Create, Launched, Runtime};
use runtime::store::{Kind, Layer, RunOptions};

/// In the container's state folder: a root that has no files of its own.
const ROOT: &str = "rootfs";

/// What a sandbox is to be.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    pub runtime: &'a Runtime,
    pub policy: &'a Policy,
    pub options: &'a Options,
    pub id: &'a str,
    /// May change the bundle before the policy sees it.
    pub adjust: Option<&'a dyn Fn(&mut Spec)>,
}

impl Recipe<'_> {
    pub(crate) fn forecast(&self) -> Forecast {
        let is_rootless = !rustix::process::geteuid().is_root();
        Forecast::of(&self.runtime.handler, self.policy, is_rootless)
    }
}

/// A sandbox that is ready to be started, any number of times.
pub struct Prepared<'a> {
    recipe: Recipe<'a>,
    pub layout: Layout,
    /// With the same one, a container that is made again has the same placeholders.
    pub seed: Option<Seed>,
    /// The folder of the pool whose spare guests it may take.
    pub pool: Option<PathBuf>,
}

/// `obtain` gets the policy's `registries`.
fn noting_refusal(
    policy: &Policy,
    id: &str,
    obtain: impl FnOnce(Option<&[String]>) -> Result<Image>,
) -> Result<Image> {
    obtain(policy.node.registries.as_deref()).inspect_err(|error| {
        let log = audit::path(&policy.node.audit_log);
        Entry::new(Event::Refusal, id).note_if_refused(error, log.as_deref());
    })
}

/// `image pull`. Returns the image's digest.
pub fn pull_image(runtime: &Runtime, name: &str) -> Result<String> {
    noting_refusal(&runtime.policy()?, "pull", |it| image::pull(name, it)).map(|it| it.digest())
}

impl Options {
    pub(crate) fn obtain_image(&self, policy: &Policy, id: &str) -> Result<Option<Image>> {
        match &self.base {
            Base::Image(reference) => {
                noting_refusal(policy, id, |it| image::obtain(reference, self.pull, it)).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Whether its root is mounted for it, which takes a [`Home`].
    pub(crate) fn has_own_root(&self) -> bool {
        !self.is_throwaway || matches!(self.base, Base::Image(_) | Base::Folder(_))
    }

    /// What backs the changes to a root of its own, if those stay in the guest.
    pub(crate) fn layer(&self, forecast: &Forecast) -> Option<Layer> {
        let is_asked = self.fast_root || forecast.holds_root;
        match (self.is_throwaway, host::is_rootless()) {
            _ if !forecast.is_gvisor || forecast.has_read_only_root() => None,
            (true, false) => Some(Layer::Bounded(forecast.usual_disk())),
            (false, true) => is_asked.then(|| Layer::Bounded(forecast.disk(self.disk))),
            _ => is_asked.then_some(Layer::BesideRoot),
        }
    }

    /// The last variable of each name: those that are text, and the others. A bundle holds only text, so the others
    /// go with each command.
    pub(crate) fn variables(&self) -> (Vec<OsString>, Vec<OsString>) {
        let last = variables::last_of_each(&self.env).cloned();
        last.partition(|it| it.to_str().is_some())
    }
}

impl<'a> Prepared<'a> {
    /// With a `home`, a root of its own is mounted there, in a mount namespace that this process makes for itself.
    pub fn new(recipe: Recipe<'a>, home: Option<&Home>, source: Source) -> Result<Self> {
        let (runtime, options) = (recipe.runtime, recipe.options);
        let forecast = recipe.forecast();
        let layout = if let Some(home) = home.filter(|_| options.has_own_root()) {
            let place = home.mounts()?;
            // The caller's umask is not for the root's folders, but `do` goes on to write the caller's files.
            let umask = rustix::process::umask(0o022.into());
            let layout = Layout::own(options, forecast, source, &place);
            rustix::process::umask(umask);
            layout?
        } else {
            let root = runtime.store.real_path(recipe.id)?.join(ROOT);
            Layout::plain(options, forecast, source.origin.beneath.as_ref(), root)?
        };
        Ok(Self {
            recipe,
            layout,
            seed: None,
            pool: None,
        })
    }

    /// `mode` is how its init gets sessions.
    pub fn launch(&self, kind: Kind, mode: &str, mut attach: Attach) -> Result<Launched> {
        let Recipe {
            runtime,
            policy,
            options,
            id,
            adjust,
        } = self.recipe;
        let layout = &self.layout;
        let mut spec = options.spec(layout, mode)?;
        adjust.inspect(|adjust| adjust(&mut spec));
        let path = runtime.store.real_path(id)?;
        attach.detach = true;
        let unbuilt = layout.skeleton.as_ref().filter(|_| layout.disk.is_none());
        let folder = layout.beneath.clone();
        let binds = options.volumes.iter().chain(&options.workspace);
        let sources = binds.map(|it| PathBuf::from(&it.source));
        let lockless = options.volumes.iter().filter(|it| it.nolock);
        container::launch(Create {
            runtime,
            policy,
            id,
            bundle: Bundle { spec, path },
            options: RunOptions {
                kind,
                layer: layout.layer,
                packed: layout.packed.clone(),
                pool: self.pool.clone(),
                builds_root: unbuilt.is_some(),
                names_user: true,
                workspace: options.workspace.as_ref().map(|it| it.destination.clone()),
                real_paths: sources.chain(folder.clone()).collect(),
                nolock: lockless.map(|it| it.destination.clone()).collect(),
                reach: policy.reach(&runtime.handler, options.allow.as_deref()),
                actor: Some(layout.commands).filter(|&it| it != layout.first),
                disk: layout.disk.clone(),
                secrets: options.secrets.clone(),
                seed: self.seed,
                beneath: folder,
                ..RunOptions::default()
            },
            attach,
            add_files: &|folder: &Path| unbuilt.map_or(Ok(()), |it| it.build(&folder.join(ROOT))),
        })
    }

    /// Fills in what is known only once it runs.
    pub fn describe(&self, launched: &Launched, description: &mut Description) -> Result<()> {
        let options = self.recipe.options;
        [_, description.env] =
            container::conceal(&launched.container, Vec::new(), options.variables().1)?;
        description.user = self.layout.commands;
        description.groups.clone_from(&self.layout.groups);
        description.disk.clone_from(&self.layout.disk);
        if let Base::Image(reference) = &options.base {
            description.image = Some(reference.clone());
        }
        Ok(())
    }
}
