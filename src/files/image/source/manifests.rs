//! Follows a tag or a digest in a registry to this machine's image, and checks each digest on the way.

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::orders::Request;
use super::platform::{self, ARCHITECTURE};
use super::puller::Puller;
use super::reference::digits;
use crate::image::hex;
use base::error::{Cause, Context, Result, bail, ensure};
use base::input::MIB;

/// The size of the largest manifest or configuration.
pub const LARGEST: u64 = 4 * MIB;
/// An index may lead to another, which has a manifest for each platform.
pub const DEEPEST: usize = 4;

pub struct Parts {
    pub config: Vec<u8>,
    /// The digest of each in hexadecimal, and its size.
    pub layers: Vec<(String, u64)>,
}

pub fn resolve(puller: &Puller, version: &str) -> Result<Parts> {
    let mut version = version.to_owned();
    for _ in 0..DEEPEST {
        let request = Request::Manifest(version.clone());
        let bytes = fetch(puller, &request, digits(&version), "its manifest")?;
        let node: Value = serde_json::from_slice(&bytes).context("read its manifest")?;
        if let Some(layers) = node["layers"].as_array() {
            return Ok(Parts {
                layers: Result::from_iter(layers.iter().map(described))?,
                config: config(puller, &node["config"])?,
            });
        }
        ensure!(
            node["manifests"].is_array(),
            "its manifest is neither OCI's nor Docker's schema 2"
        );
        let missing = format!("it has no image for linux/{ARCHITECTURE}");
        let entry = platform::fitting(&node).first().copied();
        version = format!(
            "sha256:{}",
            described(entry.ok_or(Cause::NotFound(missing))?)?.0
        );
    }
    bail!("its indexes are nested too deep")
}

fn described(descriptor: &Value) -> Result<(String, u64)> {
    let digits = descriptor["digest"].as_str().and_then(digits);
    let digits = digits.context("its manifest has a digest that is not SHA-256")?;
    let size = descriptor["size"].as_u64();
    Ok((digits.into(), size.context("its manifest lacks a size")?))
}

fn config(puller: &Puller, descriptor: &Value) -> Result<Vec<u8>> {
    let (digits, size) = described(descriptor)?;
    let (digest, from) = (format!("sha256:{digits}"), 0);
    let request = Request::Blob { digest, from, size };
    fetch(puller, &request, Some(&digits), "its configuration")
}

fn fetch(puller: &Puller, request: &Request, digits: Option<&str>, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let fetched = puller.fetch(request, LARGEST, |piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    });
    fetched.with_context(|| format!("fetch {what}"))?;
    ensure!(
        digits.is_none_or(|it| it == hex(Sha256::new_with_prefix(&bytes))),
        "the registry sent bytes for {what} that do not have its digest"
    );
    Ok(bytes)
}
