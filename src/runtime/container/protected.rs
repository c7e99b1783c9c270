//! Finds where the things really are that no workload may be given to write, for the policy to judge.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::gateway;
use super::writable::Bind;
use crate::audit;
use crate::backend::microvm;
use crate::store::{roots, writers};
use base::error::Result;
use base::fd;
use base::system_folders::{self, HOMES, ROOTS_HOME};
use bundle::Spec;
use linux::host;
use linux::network::resolvers;
use policy::{AuditLog, Facts, IN_A_HOME, Policy, Protected, Rules, volumes};

/// The programs that Stockade looks for in the system's folders. One that is missing could be put there.
const PROGRAMS: [&str; 5] = ["runsc", "mke2fs", "mkfs.erofs", "newuidmap", "newgidmap"];

/// Adds them to `facts`. A container that writes only what its engine made for it costs nothing.
pub(super) fn survey(
    facts: &mut Facts,
    spec: &Spec,
    binds: &[Bind],
    policy: &Policy,
    tables: &[&Rules],
) -> Result<()> {
    let file = |source: &str| facts.files.get(Path::new(source));
    let mut written = spec.mounts.iter().filter(|it| volumes::is_writable(it));
    let is_engines = |it| {
        volumes::is_engines(it)
            && file(&it.source).is_some_and(|it| policy::is_in_engines_folder(&it.real))
    };
    if written.all(is_engines) {
        return Ok(());
    }
    let mut survey = Survey::default();
    survey.stockades_own(&facts.own_files, policy);
    survey.nodes_files()?;
    let is_workspace = |it: &&Bind| facts.workspace.as_ref() == Some(&it.destination);
    let workspace = binds.iter().find(is_workspace);
    let owner = workspace.and_then(|it| Some(facts.files.get(&it.source)?.owner.0));
    if owner.is_some() || tables.iter().any(|it| it.may_act_as_owner()) {
        survey.places_that_run(binds, owner);
    }
    facts.protected = survey.found;
    for bind in binds {
        if let Some(file) = facts.files.get_mut(&bind.source) {
            file.other_names.clone_from(&bind.names);
        }
    }
    Ok(())
}

/// One name on the way to something.
#[derive(Clone)]
struct Step {
    link: Option<PathBuf>,
    is_only_roots: bool,
}

#[derive(Default)]
struct Survey {
    /// `None` for what does not exist.
    seen: BTreeMap<PathBuf, Option<Step>>,
    found: Vec<Protected>,
}

impl Survey {
    /// These are kept from every workload, whoever owns them.
    fn stockades_own(&mut self, own_files: &[PathBuf], policy: &Policy) {
        let runsc = policy.runsc.path.as_ref();
        const OWN: &str = "Stockade's own";
        let runsc_programs = runsc.map(|it| it.with_file_name("gvisor-bin"));
        let usual_state = host::xdg_folder("XDG_RUNTIME_DIR", Some(".local/state"));
        let mut named = vec![
            ("Stockade's images and sandboxes", Some(host::data_folder())),
            // What lies there is taken over as images.
            (
                "Stockade's earlier image cache",
                host::xdg_folder("XDG_CACHE_HOME", Some(".cache")).map(|it| it.join("images")),
            ),
            ("the policy's runsc", runsc.cloned()),
            ("the programs of the policy's runsc", runsc_programs),
            ("the policy's ca_file", policy.gateway.ca_file.clone()),
            ("the microVM's image", Some(policy.microvm.image.clone())),
            (OWN, Some(writers::registry())),
            // The caller's usual ones, whatever this command was told to use.
            (OWN, usual_state),
            (OWN, audit::path(&AuditLog::Default)),
        ];
        named.extend(own_files.iter().map(|it| (OWN, Some(it.clone()))));
        named.extend(roots::USUAL.map(|it| (OWN, Some(it.into()))));
        for (what, path) in named {
            if let Some(path) = path.filter(|it| it.is_absolute()) {
                let what = format!("{what} {}", path.display());
                self.add(what, &path).needs_owner = false;
            }
        }
    }

    /// Where only root can change one of these, a workload without its rights may have the bind.
    fn nodes_files(&mut self) -> Result<()> {
        let binary = host::own_binary()?;
        self.add("Stockade's binary".into(), &binary);
        let gateway = binary.with_file_name(host::GATEWAY);
        self.add("Stockade's gateway".into(), &gateway);
        let programs = PROGRAMS.into_iter().flat_map(host::program_places);
        let files = microvm::programs()
            .chain(gateway::trust::SYSTEMS)
            .chain(resolvers::NODE_FILES);
        for path in programs.chain(files.map(PathBuf::from)) {
            self.add(format!("{}, which Stockade trusts", path.display()), &path);
        }
        Ok(())
    }

    /// These are kept from a workload that acts as their owner. `owner` is that of its workspace.
    fn places_that_run(&mut self, binds: &[Bind], owner: Option<u32>) {
        let callers = std::env::var_os("HOME").filter(|_| host::is_rootless());
        let users = [0].into_iter().chain(owner).filter_map(host::home_of);
        let mut homes = Vec::from_iter(users.chain([ROOTS_HOME.into()]));
        homes.extend(callers.map(PathBuf::from));
        homes.retain(|it| it.is_absolute() && it.parent().is_some());
        homes.dedup();
        let mut places = Vec::from_iter(system_folders::ALL.map(PathBuf::from));
        for home in homes {
            places.extend(IN_A_HOME.map(|it| home.join(it)));
            // Any program may keep its settings in a hidden folder there.
            let real = self.follow(&home).real;
            for path in binds.iter().flat_map(|it| &it.names) {
                let name = path.file_name().unwrap_or_default();
                if path.parent() == Some(&real) && name.as_encoded_bytes().starts_with(b".") {
                    places.push(path.clone());
                }
            }
        }
        places.push(Path::new(HOMES).join("*"));
        for path in places {
            self.add(format!("what the host runs from {}", path.display()), &path)
                .needs_owner = true;
        }
    }

    fn add(&mut self, what: String, path: &Path) -> &mut Protected {
        let (found, index) = (self.follow(path), self.found.len());
        self.found.push(Protected { what, ..found });
        &mut self.found[index]
    }

    /// Resolves a path as the kernel would, and goes on where it does not exist yet.
    fn follow(&mut self, path: &Path) -> Protected {
        let names = |path: &Path| Vec::from_iter(path.iter().rev().map(OsString::from));
        let (mut rest, mut exists) = (names(path), true);
        let mut way = Protected {
            needs_owner: true,
            ..Protected::default()
        };
        while let Some(name) = rest.pop().filter(|_| way.links.len() <= 2 * fd::MOST_LINKS) {
            if name == ".." {
                // A link could be put in the place of the folder that it leaves.
                way.links.push(way.real.clone());
                way.real.pop();
            } else if name != "." {
                way.real.push(name);
                let step = exists.then(|| self.look_at(&way.real)).flatten();
                exists = step.is_some();
                way.needs_owner &= step.as_ref().is_none_or(|it| it.is_only_roots);
                if let Some(target) = step.and_then(|it| it.link) {
                    way.links.push(way.real.clone());
                    way.real.pop();
                    rest.extend(names(&target));
                }
            }
        }
        way
    }

    fn look_at(&mut self, path: &Path) -> Option<Step> {
        let look = || {
            let stat = rustix::fs::lstat(path).ok()?;
            let is_link = rustix::fs::FileType::from_raw_mode(stat.st_mode).is_symlink();
            Some(Step {
                link: is_link.then(|| path.read_link().ok()).flatten(),
                is_only_roots: fd::is_only_roots(&stat),
            })
        };
        self.seen.entry(path.into()).or_insert_with(look).clone()
    }
}
