//! What a workload may not be given to write: what Stockade trusts, and the places from which the host runs things.

use std::path::{Path, PathBuf};

use super::{Facts, Protected, RootUser, Rules};
use base::system_folders::is_for_projects;
use bundle::Mount;

/// What a login, a shell, the user's manager or Stockade runs or trusts in a home.
pub const IN_A_HOME: [&str; 18] = [
    ".bash_profile",
    ".bashrc",
    ".bashrc.d",
    ".cache/stockade",
    ".cargo/bin",
    ".config",
    ".docker",
    ".gitconfig",
    ".gnupg",
    ".kube",
    ".local/bin",
    ".local/lib",
    ".local/share/systemd",
    ".local/state/stockade",
    ".profile",
    ".ssh",
    ".zshrc",
    "bin",
];

impl Rules {
    /// Whether a workload can have root's rights over the files of any bind.
    fn reaches_roots_files(&self) -> bool {
        let is_harmless = |name: &String| name.starts_with("CAP_NET_");
        self.root_user == RootUser::Keep || !self.keep_capabilities.iter().all(is_harmless)
    }

    /// Whether a workload may act as the owner of any bind but its workspace.
    pub fn may_act_as_owner(&self) -> bool {
        self.reaches_roots_files() || !self.owned_host_paths.is_empty()
    }
}

/// What a workload could replace through this bind, if it is anything protected.
pub(super) fn within_reach<'a>(mount: &Mount, rules: &Rules, facts: &'a Facts) -> Option<&'a str> {
    let source = Path::new(&mount.source);
    let file = facts.files.get(source);
    if mount.is_read_only() || file.is_some_and(|it| it.is_socket) {
        return None;
    }
    let mut names = vec![facts.real(source)];
    if let Some(file) = file {
        let others = file.aliases.iter().chain(&file.other_names);
        names.extend(others.map(PathBuf::as_path));
    }
    let is_owned = |name: &&Path| facts.is_within(name, &rules.owned_host_paths);
    let acts_as_owner =
        rules.reaches_roots_files() || facts.is_workspace(mount) || names.iter().any(is_owned);
    let reaches = |name: &Path, it: &Protected| {
        let holds = it.real.starts_with(name) || it.links.iter().any(|link| link.starts_with(name));
        let is_project = is_for_projects(name) && !is_for_projects(&it.real);
        holds || (name.starts_with(&it.real) && !is_project)
    };
    let is_exposed = |it: &&Protected| {
        (acts_as_owner || !it.needs_owner) && names.iter().any(|name| reaches(name, it))
    };
    Some(&facts.protected.iter().find(is_exposed)?.what)
}
