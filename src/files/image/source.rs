//! Reads an OCI layout or a `docker save` archive, as a folder or as a tar file, or an image in a registry.

mod download;
mod manifests;
pub mod orders;
mod platform;
mod puller;
pub mod reference;
pub mod remote;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Take};
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::manifests::{DEEPEST, LARGEST};
use self::platform::ARCHITECTURE;
use self::remote::Remote;
use super::Settings;
use super::layers::{ImageJob, Index};
use crate::jail::Unpacking;
use base::error::{Cause, Context, Error, Result, bail, ensure};
use base::fd;
use base::input;
use bundle::ContainerPath;
use linux::enforce::rootfs::Root;

const MOST_LAYERS: usize = 256;

pub enum Source<'a> {
    Folder(Root),
    Archive(File, Index),
    /// Its members are its layers, each under the digits of its digest.
    Registry(&'a Remote),
}

#[derive(Deserialize)]
pub struct Config {
    pub config: Option<Settings>,
    architecture: Option<String>,
    os: Option<String>,
    rootfs: Layers,
}

#[derive(Deserialize)]
struct Layers {
    diff_ids: Vec<String>,
}

pub struct Manifest {
    pub config: Vec<u8>,
    /// Each member, and the digest of its contents when they are not compressed.
    pub layers: Vec<(String, String)>,
}

impl Source<'_> {
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let as_missing = |error: Error| match error.errno() {
            Some(libc::ENOENT) => Cause::NotFound(error.to_string()).into(),
            _ => error,
        };
        let file = fd::open_unlinked(path, flags, Mode::empty()).map_err(as_missing)?;
        match fd::kind(&file)? {
            FileType::Directory => Ok(Self::Folder(file.into())),
            FileType::RegularFile => Self::of_archive(file.into()),
            _ => bail!("it is neither a folder nor a file"),
        }
    }

    pub fn of_archive(file: File) -> Result<Self> {
        let indexing = Unpacking::start(ImageJob::Index, &[file.as_fd()])?;
        Ok(Self::Archive(file, indexing.finish()?))
    }

    /// The members of an archive share one position, so each has to be read before the next is opened.
    pub fn member(&self, name: &str) -> Result<Option<Take<File>>> {
        let path = ContainerPath::new(name);
        match self {
            Self::Registry(remote) => remote.layer(name),
            Self::Archive(archive, members) => {
                let Some(&(start, size)) = members.get(&path) else {
                    return Ok(None);
                };
                let mut file = archive.try_clone()?;
                file.seek(SeekFrom::Start(start))?;
                Ok(Some(file.take(size)))
            }
            Self::Folder(root) => {
                let Some(found) = root.find(&path)? else {
                    return Ok(None);
                };
                let is_file = fd::kind(&found)?.is_file();
                ensure!(is_file, "{:?} is not a regular file", path.as_str());
                let file = File::from(root.open_as(&path, OFlags::RDONLY | OFlags::NONBLOCK)?);
                let size = file.metadata()?.len();
                Ok(Some(file.take(size)))
            }
        }
    }

    /// Says which layers are about to be read, in their order.
    pub fn want(&self, members: &[&str]) -> Result<()> {
        match self {
            Self::Registry(remote) => remote.want(members),
            Self::Folder(_) | Self::Archive(..) => Ok(()),
        }
    }

    fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let bytes = self.member(name)?.map(|it| input::read_bytes(it, LARGEST));
        bytes.transpose().with_context(|| format!("read {name:?}"))
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let value = self.bytes(name)?.map(|it| serde_json::from_slice(&it));
        value.transpose().with_context(|| format!("read {name:?}"))
    }

    /// The configuration, and the member for each layer.
    fn parts(&self) -> Result<(Vec<u8>, Vec<String>)> {
        if let Self::Registry(Remote { parts, .. }) = self {
            let members = parts.layers.iter().map(|it| it.0.clone());
            return Ok((parts.config.clone(), members.collect()));
        }
        let (name, members) = match self.json::<Vec<Value>>("manifest.json")?.as_deref() {
            Some([only]) => (
                text(&only["Config"])?,
                list(&only["Layers"]).map(text).collect::<Result<_>>()?,
            ),
            Some(all) => bail!("it holds {} images, and has to hold one", all.len()),
            None => self.of_layout()?,
        };
        let config = self.bytes(&name)?;
        let config = config.with_context(|| format!("it lacks its configuration, {name:?}"))?;
        Ok((config, members))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let (config, members) = self.parts()?;
        let parsed: Config = serde_json::from_slice(&config).context("read its configuration")?;
        if let Some(other) = parsed.architecture.filter(|it| it != ARCHITECTURE) {
            bail!("it is for {other:?}, and this machine is {ARCHITECTURE}");
        }
        if let Some(other) = parsed.os.filter(|it| it != "linux") {
            bail!("it is for {other:?}, and not for Linux");
        }
        let (count, named) = (members.len(), parsed.rootfs.diff_ids.len());
        if count != named {
            bail!("it has {count} layers, and its configuration names {named}");
        }
        if count > MOST_LAYERS {
            bail!("it has more than {MOST_LAYERS} layers");
        }
        let layers = members.into_iter().zip(parsed.rootfs.diff_ids).collect();
        Ok(Manifest { config, layers })
    }

    fn of_layout(&self) -> Result<(String, Vec<String>)> {
        let blob = |it: &Value| Ok(format!("blobs/{}", text(&it["digest"])?.replace(':', "/")));
        let index = self.json("index.json")?;
        let mut node: Value = index.context("it has neither manifest.json nor index.json")?;
        for _ in 0..DEEPEST {
            if node["layers"].is_array() {
                let layers = Result::from_iter(list(&node["layers"]).map(blob))?;
                return Ok((blob(&node["config"])?, layers));
            }
            let names = platform::fitting(&node).into_iter().map(blob);
            let mut names = names.collect::<Result<Vec<_>>>()?;
            names.dedup();
            let [only] = &names[..] else {
                let count = names.len();
                bail!("it holds {count} images for linux/{ARCHITECTURE}, and has to hold one")
            };
            node = (self.json(only)?).with_context(|| format!("it lacks {only:?}"))?;
        }
        bail!("its indexes are nested too deep")
    }
}

fn text(value: &Value) -> Result<String> {
    Ok(value.as_str().context("its manifest is malformed")?.into())
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
