//! `-v SRC:DST[:ro|:nolock]`, and the workspace.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use base::error::{Context, Error, Result, bail, ensure};
use base::fd;
use bundle::{ContainerPath, Mount};

pub(super) const WORKING_FOLDER: &str = "/work";

#[derive(Clone, Debug)]
pub struct Volume {
    /// It had no link in it when the caller named it.
    pub(super) source: String,
    pub(super) destination: ContainerPath,
    pub(super) read_only: bool,
    /// The caller's word that no file lock matters there.
    pub(super) nolock: bool,
}

impl FromStr for Volume {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORM: &str = "a volume is SRC:DST, SRC:DST:ro or SRC:DST:nolock";
        let [source, destination, ref options @ ..] = text.split(':').collect::<Vec<_>>()[..]
        else {
            bail!("{FORM}")
        };
        let mut options = Vec::from_iter(options.iter().flat_map(|it| it.split(',')));
        let nolock = options.extract_if(.., |it| *it == "nolock").count() > 0;
        let read_only = match options[..] {
            [] | ["rw"] => false,
            ["ro"] => true,
            _ => bail!("{FORM}"),
        };
        if !destination.starts_with('/') {
            bail!("the destination {destination:?} is not an absolute path");
        }
        let volume = Self::new(source, destination, read_only)?;
        Ok(Self { nolock, ..volume })
    }
}

impl Volume {
    /// `--workspace DIR[:ro]`.
    pub fn workspace(text: &str) -> Result<Self> {
        let (folder, read_only) = match text.strip_suffix(":ro") {
            Some(folder) => (folder, true),
            None => (text.strip_suffix(":rw").unwrap_or(text), false),
        };
        ensure!(
            !folder.contains(":/") || Path::new(folder).exists(),
            "a workspace is always at {WORKING_FOLDER}, so give only its folder"
        );
        let volume = Self::new(folder, WORKING_FOLDER, read_only)?;
        let found = std::fs::metadata(&volume.source)?;
        let caller = rustix::process::geteuid();
        ensure!(found.is_dir(), "{folder:?} is not a folder");
        ensure!(
            volume.read_only || caller.is_root() || found.uid() == caller.as_raw(),
            "{folder:?} belongs to uid {}, and only root can act as another user. Add :ro, or use -v",
            found.uid()
        );
        Ok(volume)
    }

    pub fn new(source: &str, destination: &str, read_only: bool) -> Result<Self> {
        let real = fd::real_path(source.as_ref(), fd::Links::Systems)
            .with_context(|| format!("find {source:?}"))?;
        let source = real.to_str().context(format!("{real:?} is not UTF-8"))?;
        Ok(Self {
            source: source.into(),
            destination: ContainerPath::new(destination),
            read_only,
            nolock: false,
        })
    }

    /// Whether `path` is in it, and missing there.
    pub(super) fn lacks(&self, path: &ContainerPath) -> bool {
        let rest = Path::new(path.as_str()).strip_prefix(self.destination.as_str());
        let on_host = rest.map(|rest| Path::new(&self.source).join(rest));
        on_host.is_ok_and(|it| it.symlink_metadata().is_err())
    }

    pub(super) fn mount(&self) -> Mount {
        let options = match self.read_only {
            true => "rbind,nosuid,nodev,ro,rro,rprivate",
            false => "rbind,nosuid,nodev",
        };
        Mount::new(self.destination.as_str(), "bind", &self.source, options)
    }
}
