//! Writes an image as one archive, which is both an OCI layout and what `docker load` takes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::hex;
use base::error::{Context, Result};
use base::input::MIB;

const BLOCK: u64 = 512;
const TYPES: &str = "application/vnd.oci.image";

fn header(name: &str, size: u64) -> Result<tar::Header> {
    let mut header = tar::Header::new_gnu();
    header.set_path(name)?;
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_cksum();
    Ok(header)
}

fn path(blob: &Value) -> String {
    format!(
        "blobs/{}",
        blob["digest"]
            .as_str()
            .unwrap_or_default()
            .replace(':', "/")
    )
}

fn describe(kind: &str, hash: Sha256, size: u64) -> Value {
    json!({"mediaType": format!("{TYPES}.{kind}"), "digest": format!("sha256:{}", hex(hash)), "size": size})
}

/// A blob's name is its digest, so its header is written after it.
fn add_layer(mut file: &File, mut layer: impl Read) -> Result<Value> {
    let (mut hash, mut size, mut buffer) = (Sha256::new(), 0, vec![0; MIB as usize]);
    file.seek(SeekFrom::Start(BLOCK))?;
    while let count @ 1.. = layer.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        file.write_all(&buffer[..count])?;
        size += count as u64;
    }
    let blob = describe("layer.v1.tar", hash, size);
    file.rewind()?;
    file.write_all(header(&path(&blob), size)?.as_bytes())?;
    file.seek(SeekFrom::Start(BLOCK + size.next_multiple_of(BLOCK)))?;
    Ok(blob)
}

/// `layer` is a tar archive of all its files, and `name` has a tag.
pub fn export(
    file: &File,
    layer: impl Read,
    config: Option<&str>,
    name: Option<&str>,
    created: &str,
) -> Result<()> {
    let layer = add_layer(file, layer)?;
    let mut archive = tar::Builder::new(io::BufWriter::new(file));
    let mut add = |name: &str, value: &Value| -> Result<()> {
        let text = value.to_string();
        Ok(archive.append(&header(name, text.len() as u64)?, text.as_bytes())?)
    };
    let mut add_blob = |kind, value: Value| {
        let text = value.to_string();
        let blob = describe(kind, Sha256::new_with_prefix(&text), text.len() as u64);
        add(&path(&blob), &value).map(|()| blob)
    };
    let mut config: Value = serde_json::from_str(config.unwrap_or("{}"))?;
    let fields = config
        .as_object_mut()
        .context("its configuration is malformed")?;
    // It has an entry for each of the layers that are now one.
    fields.remove("history");
    let architecture = if cfg!(target_arch = "x86_64") {
        "amd64"
    } else {
        "arm64"
    };
    fields.entry("architecture").or_insert(architecture.into());
    fields.entry("os").or_insert("linux".into());
    fields.entry("config").or_insert(json!({}));
    config["created"] = created.into();
    config["rootfs"] = json!({"type": "layers", "diff_ids": [layer["digest"]]});
    let config = add_blob("config.v1+json", config)?;
    let kind = "manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": format!("{TYPES}.{kind}"), "config": config, "layers": [layer]});
    let mut manifest = add_blob(kind, manifest)?;
    if let Some(name) = name {
        manifest["annotations"] =
            json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    }
    add("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
    add(
        "index.json",
        &json!({"schemaVersion": 2, "manifests": [manifest]}),
    )?;
    add(
        "manifest.json",
        &json!([{"Config": path(&config), "RepoTags": name.as_slice(), "Layers": [path(&layer)]}]),
    )?;
    Ok(archive.into_inner()?.flush()?)
}
