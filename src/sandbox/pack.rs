//! Packs an image into one EROFS file, which gVisor reads by itself instead of asking its file server for each name.

use std::path::{Path, PathBuf};

use base::error::{Context, Error, Result, unless};
use base::{log, process};
use bundle::{Capabilities, Mount, Process, Rlimit};
use files::image::{Image, Progress};
use linux::host;
use policy::Layers;
use runtime::backend::console::Console;
use runtime::backend::jail;
use seccomp::{Filter, Profile};

/// gVisor reads neither data within an inode nor attributes, and only an extended inode has a time of its own.
const OPTIONS: &str = "--quiet -x-1 -Enoinline_data,force-inode-extended /packed /image";

/// Returns the file, which is made from the files at `root` if it is missing. Without one, a sandbox is only slower.
pub fn obtain(image: &Image, root: &Path) -> Option<PathBuf> {
    if let Some(program) = host::find_program("mkfs.erofs").filter(|_| !host::is_rootless()) {
        let packed = image.pack(|file, most| make(&program, root, file, most));
        packed
            .context("the image's files will be slower: pack it for gVisor")
            .unwrap_or_else(log::warn)
    }
    Some(image.packed()).filter(|it| it.exists())
}

/// The image is hostile, so the program runs in a jail.
fn make(program: &Path, root: &Path, file: &Path, most: u64) -> Result<()> {
    let mut args = vec![program.to_string_lossy().into()];
    args.extend(OPTIONS.split(' ').map(String::from));
    let reading = vec![String::from("CAP_DAC_OVERRIDE")];
    let process = Process {
        args,
        capabilities: Some(Capabilities {
            bounding: reading.clone(),
            effective: reading.clone(),
            permitted: reading,
            ..Capabilities::default()
        }),
        rlimits: vec![Rlimit {
            kind: "RLIMIT_FSIZE".into(),
            hard: most,
            soft: most,
        }],
        ..Process::default()
    };
    let top = file.with_extension("jail");
    let clear = || unless(&[libc::ENOENT], std::fs::remove_dir_all(&top));
    let mut spec = jail::spec(&top, process);
    spec.mounts.extend([
        jail::read_only_bind(root, "/image"),
        Mount::new(
            "/packed",
            "bind",
            &file.to_string_lossy(),
            "bind,nosuid,nodev,noexec",
        ),
    ]);
    let layers = Layers {
        filter: Some(Filter::compile(&[Profile::standard()?])?),
        ..Layers::default()
    };
    let (console, mut progress) = (Console::new()?, Progress::default());
    progress.show(format_args!("Packing the image for gVisor"));
    clear()?;
    let status =
        jail::run(&spec, &layers, None, &console, Vec::new()).and_then(|it| process::wait(it.pid));
    clear()?;
    match status? {
        0 => Ok(()),
        status => {
            Err(console.explain(Error::new(format!("mkfs.erofs ended with status {status}"))))
        }
    }
}
