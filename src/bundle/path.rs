//! Paths inside a container.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An absolute path inside a container, with no `.`, `..` or empty component.
///
/// The image decides what it leads to. So it deliberately isn't `AsRef<Path>`: the only way to
/// open one is through `enforce::rootfs::Root`, which resolves it inside the root.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct ContainerPath(String);

impl ContainerPath {
    /// A relative path counts from the container's root, as the specification says for mounts.
    pub fn new(path: &str) -> Self {
        let mut clean = String::with_capacity(path.len() + 1);
        for component in path.split('/') {
            match component {
                "" | "." => {}
                ".." => clean.truncate(clean.rfind('/').unwrap_or(0)),
                name => clean.extend(["/", name]),
            }
        }
        if clean.is_empty() {
            clean.push('/');
        }
        Self(clean)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether this is `folder` or lies beneath it, going by the names alone.
    pub fn is_within(&self, folder: &str) -> bool {
        let rest = self.0.strip_prefix(folder.trim_end_matches('/'));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The parent folder and the last name. The root has neither.
    pub fn split(&self) -> Option<(Self, &str)> {
        let (parent, name) = self.0.rsplit_once('/')?;
        (!name.is_empty()).then(|| (Self::new(parent), name))
    }
}

impl Default for ContainerPath {
    fn default() -> Self {
        Self::new("/")
    }
}

impl From<String> for ContainerPath {
    fn from(path: String) -> Self {
        Self::new(&path)
    }
}

impl PartialEq<str> for ContainerPath {
    fn eq(&self, other: &str) -> bool {
        self.0 == other
    }
}

impl fmt::Display for ContainerPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_cleaned_and_never_leaves_the_root() {
        for (written, clean) in [("", "/"), ("a//b/./", "/a/b"), ("/../../a/b/..", "/a")] {
            assert_eq!(ContainerPath::new(written).as_str(), clean);
        }
    }

    #[test]
    fn being_within_goes_by_whole_names() {
        let path = ContainerPath::new("/process/1");
        assert!(path.is_within("/") && path.is_within("/process") && path.is_within("/process/1"));
        assert!(!path.is_within("/proc"));
    }
}
