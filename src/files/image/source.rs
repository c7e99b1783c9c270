//! Reads an OCI layout or a `docker save` archive, as a folder or as a tar file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Settings;
use super::zstd::Frames;
use base::error::{Context, Result, bail, ensure};
use base::fd;
use base::input::{self, MIB};
use bundle::ContainerPath;
use linux::enforce::rootfs::Root;

const MOST_MEMBERS: usize = 10_000;
const MOST_LAYERS: usize = 256;
const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") {
    "amd64"
} else {
    "arm64"
};

pub enum Source {
    Folder(Root),
    /// With where each member lies in it, and its size.
    Archive(File, BTreeMap<ContainerPath, (u64, u64)>),
}

#[derive(Deserialize)]
pub struct Config {
    pub config: Option<Settings>,
    architecture: Option<String>,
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

pub fn hex(digest: Sha256) -> String {
    digest
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(fd::open_unlinked(path, flags, Mode::empty())?);
        let found = file.metadata()?;
        ensure!(
            found.is_dir() || found.is_file(),
            "it is neither a folder nor a file"
        );
        if found.is_dir() {
            Ok(Self::Folder(OwnedFd::from(file).into()))
        } else {
            Self::of_archive(file)
        }
    }

    pub fn of_archive(mut file: File) -> Result<Self> {
        let (mut members, mut links) = (BTreeMap::new(), Vec::new());
        let mut index = || -> std::io::Result<()> {
            file.rewind()?;
            // Raw, so that no header is read into memory. The names that matter are short.
            for member in tar::Archive::new(&file)
                .entries_with_seek()?
                .raw(true)
                .take(MOST_MEMBERS)
            {
                let member = member?;
                let name = member.path()?.to_string_lossy().into_owned();
                match member.link_name()? {
                    Some(target) => links.push((
                        ContainerPath::new(&name),
                        ContainerPath::new(&format!("{name}/../{}", target.display())),
                    )),
                    None => drop(members.insert(
                        ContainerPath::new(&name),
                        (member.raw_file_position(), member.size()),
                    )),
                }
            }
            Ok(())
        };
        index()
            .ok()
            .context("it is not a tar archive. If it is compressed, decompress it first")?;
        // Docker stores a layer that recurs as a link.
        for (name, target) in links {
            members.extend(members.get(&target).map(|&place| (name, place)));
        }
        Ok(Self::Archive(file, members))
    }

    /// A member, and its size.
    pub fn member(&self, name: &str) -> Result<Option<(impl Read + use<>, u64)>> {
        let name = ContainerPath::new(name);
        let (mut file, start, size) = match self {
            Self::Archive(file, members) => {
                let Some(&(start, size)) = members.get(&name) else {
                    return Ok(None);
                };
                (file.try_clone()?, start, size)
            }
            Self::Folder(root) => {
                let Some(found) = root.find(&name)? else {
                    return Ok(None);
                };
                ensure!(
                    fd::kind(&found)?.is_file(),
                    "{:?} is not a regular file",
                    name.as_str()
                );
                let file = File::from(root.open_as(&name, OFlags::RDONLY | OFlags::NONBLOCK)?);
                let size = file.metadata()?.len();
                (file, 0, size)
            }
        };
        file.seek(SeekFrom::Start(start))?;
        Ok(Some((file.take(size), size)))
    }

    fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.member(name)?
            .map(|(member, _)| input::read_bytes(member, 4 * MIB))
            .transpose()
            .with_context(|| format!("read {name:?}"))
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.bytes(name)?
            .map(|it| serde_json::from_slice(&it))
            .transpose()
            .with_context(|| format!("read {name:?}"))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let (config, layers) = match self.json::<Vec<Value>>("manifest.json")?.as_deref() {
            Some([only]) => (
                text(&only["Config"])?,
                list(&only["Layers"]).map(text).collect::<Result<_>>()?,
            ),
            Some(all) => bail!("it holds {} images, and has to hold one", all.len()),
            None => self.of_layout()?,
        };
        let bytes = self
            .bytes(&config)?
            .with_context(|| format!("it lacks its configuration, {config:?}"))?;
        let Config {
            architecture,
            rootfs,
            ..
        } = serde_json::from_slice(&bytes).context("read its configuration")?;
        if let Some(other) = architecture.filter(|it| it != ARCHITECTURE) {
            bail!("it is for {other:?}, and this machine is {ARCHITECTURE}");
        }
        ensure!(
            layers.len() == rootfs.diff_ids.len(),
            "it has {} layers, and its configuration names {}",
            layers.len(),
            rootfs.diff_ids.len()
        );
        ensure!(
            layers.len() <= MOST_LAYERS,
            "it has more than {MOST_LAYERS} layers"
        );
        Ok(Manifest {
            config: bytes,
            layers: layers.into_iter().zip(rootfs.diff_ids).collect(),
        })
    }

    fn of_layout(&self) -> Result<(String, Vec<String>)> {
        let blob = |it: &Value| {
            text(&it["digest"]).map(|digest| format!("blobs/{}", digest.replace(':', "/")))
        };
        let mut node: Value = self
            .json("index.json")?
            .context("it has neither manifest.json nor index.json")?;
        // An index may lead to another, which has a manifest for each platform.
        for _ in 0..4 {
            if node["layers"].is_array() {
                return Ok((
                    blob(&node["config"])?,
                    list(&node["layers"]).map(blob).collect::<Result<_>>()?,
                ));
            }
            let fits = |it: &&Value| {
                it["platform"].is_null()
                    || it["platform"]["os"] == "linux"
                        && it["platform"]["architecture"] == ARCHITECTURE
            };
            let mut names: Vec<String> = list(&node["manifests"])
                .filter(fits)
                .map(blob)
                .collect::<Result<_>>()?;
            names.dedup();
            let [only] = &names[..] else {
                bail!(
                    "it holds {} images for linux/{ARCHITECTURE}, and has to hold one",
                    names.len()
                )
            };
            node = self
                .json(only)?
                .with_context(|| format!("it lacks {only:?}"))?;
        }
        bail!("its indexes are nested too deep")
    }
}

fn text(value: &Value) -> Result<String> {
    value
        .as_str()
        .map(Into::into)
        .context("its manifest is malformed")
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A `docker save` archive does not say how a layer is compressed, so its first bytes have to.
pub fn decompressed<'a>(layer: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut layer = BufReader::with_capacity(1 << 16, layer);
    Ok(match layer.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Frames::new(layer))
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            bail!("it is compressed with xz or bzip2, and Stockade reads only gzip and zstd")
        }
        _ => Box::new(layer),
    })
}
