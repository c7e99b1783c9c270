//! What a workload may not be given to write: what Stockade trusts, and the places from which the host runs things.

use std::path::{Path, PathBuf};

use super::facts::Facts;
use super::keys::{RootUser, Rules};
use base::system_folders::is_for_projects;
use bundle::Mount;

impl Rules {
    /// Whether a workload can have root's rights over the files of any bind.
    pub fn reaches_roots_files(&self) -> bool {
        let is_harmless = |name: &String| name.starts_with("CAP_NET_");
        self.root_user == RootUser::Keep || !self.keep_capabilities.iter().all(is_harmless)
    }
}

/// What a workload could replace through this bind, if it is anything protected.
pub(super) fn within_reach<'a>(mount: &Mount, rules: &Rules, facts: &'a Facts) -> Option<&'a str> {
    let source = Path::new(&mount.source);
    let file = facts.files.get(source);
    if mount.is_read_only() || file.is_some_and(|it| it.is_socket) {
        return None;
    }
    let others = file
        .iter()
        .flat_map(|it| it.aliases.iter().chain(&it.other_names));
    let names = Vec::from_iter(others.map(PathBuf::as_path).chain([facts.real(source)]));
    let is_owned = |name: &&Path| {
        let mut owned = rules.owned_host_paths.iter();
        owned.any(|it| name.starts_with(facts.real(it)))
    };
    let acts_as_owner = rules.reaches_roots_files()
        || facts.workspace.as_ref() == Some(&mount.destination)
        || names.iter().any(is_owned);
    let mut exposed = facts
        .protected
        .iter()
        .filter(|it| acts_as_owner || !it.needs_owner);
    let found = exposed.find(|it| {
        names.iter().any(|name| {
            let holds = it
                .links
                .iter()
                .chain([&it.real])
                .any(|step| step.starts_with(name));
            let is_project = is_for_projects(name) && !is_for_projects(&it.real);
            holds || (name.starts_with(&it.real) && !is_project)
        })
    });
    found.map(|it| it.what.as_str())
}
