//! The file server of one VM.
//!
//! It acts for every user of the guest, so it has to be root: the lease's, or else the host's. It keeps only the capabilities that
//! bear on owning and opening files, and it can reach no files but the export's.

use std::os::unix::net::UnixListener;
use std::path::Path;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::backend::console::Console;
use crate::backend::jail;
use base::error::{Context, Result};
use base::process::Running;
use bundle::{Capabilities, ContainerPath, Mount, Process, Rlimit};
use policy::{Ids, Layers, MASKED_PATHS};
use seccomp::{Filter, Profile};

/// The one written in Rust, and then the one that QEMU shipped until its version 8.
pub const PLACES: [&str; 4] = [
    "/usr/local/libexec/virtiofsd",
    "/usr/libexec/virtiofsd",
    "/usr/lib/virtiofsd",
    "/usr/lib/qemu/virtiofsd",
];

const PROFILE: &str = include_str!("../../../../seccomp/virtiofsd.json");

const FILES: u64 = 1 << 20;

/// Where the export lies in the jail.
const EXPORT: &str = "/export";

/// The last two let it enter the export and shed capabilities, and it then drops them.
const CAPABILITIES: [&str; 8] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_SETGID",
    "CAP_SETUID",
    "CAP_SETPCAP",
    "CAP_SYS_CHROOT",
];

/// In the spelling that both programs take. Each then installs a seccomp filter of its own.
const OPTIONS: &str =
    "-o sandbox=chroot -o cache=auto -o announce_submounts -o modcaps=-mknod:-setfcap";

/// From 1.14 on, virtiofsd uses file handles unless told otherwise, and they need the capability to open any file of the host's.
const FILE_HANDLES: &str = "inode-file-handles";

/// The older program rejects the option, and distributions keep either at each place. Asking it would mean
/// running it outside its jail.
fn has_file_handles(program: &str) -> Result<bool> {
    let bytes = std::fs::read(program).with_context(|| format!("read {program}"))?;
    Ok(memchr::memmem::find(&bytes, FILE_HANDLES.as_bytes()).is_some())
}

pub fn start(
    root: &Path,
    export: &Path,
    listener: UnixListener,
    ids: &Ids,
    console: &Console,
) -> Result<Running> {
    let words = format!("--fd=3 --rlimit-nofile=0 -o source={EXPORT} {OPTIONS}");
    let mut args = vec![jail::find_program(&PLACES)?];
    args.extend(words.split(' ').map(String::from));
    if has_file_handles(&args[0])? {
        args.push(format!("--{FILE_HANDLES}=never"));
    }

    let names = Vec::from(CAPABILITIES.map(String::from));
    let capabilities = Capabilities {
        bounding: names.clone(),
        effective: names.clone(),
        permitted: names,
        ..Capabilities::default()
    };
    // It holds a descriptor for every file that the guest has cached.
    // Without CAP_SYS_RESOURCE the limit can't be raised, and the caller's has to do.
    if getrlimit(Resource::Nofile).maximum < Some(FILES) {
        let (current, maximum) = (Some(FILES), Some(FILES));
        let _ = setrlimit(
            Resource::Nofile,
            rustix::process::Rlimit { current, maximum },
        );
    }
    let files = getrlimit(Resource::Nofile).maximum.unwrap_or(FILES);
    let rlimits = vec![Rlimit {
        kind: "RLIMIT_NOFILE".into(),
        hard: files,
        soft: files,
    }];

    let process = Process {
        args,
        capabilities: Some(capabilities),
        rlimits,
        ..Process::default()
    };
    let mut spec = jail::spec(root, process);
    spec.mounts
        .push(Mount::of("proc", "/proc", "ro,nosuid,nodev,noexec"));
    spec.linux.masked_paths = MASKED_PATHS.map(ContainerPath::new).into();
    spec.mounts.push(jail::read_only_bind(export, EXPORT));
    let mut profiles = Vec::new();
    if !ids.is_leased() {
        profiles.push(Profile::parse(PROFILE)?);
    }
    profiles.extend(ids.forbids_set_id.then(Profile::no_set_id).transpose()?);
    let mut layers = Layers::default();
    if !profiles.is_empty() {
        layers.filter = Some(Filter::compile(&profiles)?);
    }
    jail::run(&spec, &layers, ids.first, console, vec![listener.into()])
}
