//! The programs that tests run: the binary under test, the prober, and what `scripts/setup` fetched.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process,
    sync::LazyLock,
};

use super::Cmd;

pub fn repository() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|it| it.join("Cargo.lock").exists()).unwrap()
}

/// A path in the folder that `scripts/setup` fills.
pub fn tool(path: &str) -> PathBuf {
    let tools = env::var_os("STOCKADE_TOOLS").unwrap_or("/var/cache/stockade-dev".into());
    Path::new(&tools).join(path)
}

/// This process's folder for temporary files. It vanishes with the isolation, and any user can enter it.
pub fn scratch() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        assert!(
            env::var_os("STOCKADE_ISOLATED").is_some(),
            "these tests change the machine: run them with `cargo test` or scripts/isolate"
        );
        let folder = PathBuf::from(format!("/tmp/tests-{}", process::id()));
        fs::create_dir_all(folder.join("bin")).unwrap();
        folder
    });
    &FOLDER
}

/// A copy of the binary under test, so that no test can damage the original, called by `name`.
pub fn stockade_as(name: &str) -> PathBuf {
    static COPY: LazyLock<PathBuf> = LazyLock::new(|| {
        // Cargo puts each test in `deps`, beside the programs.
        let own = env::current_exe().unwrap();
        let built = own.parent().unwrap().with_file_name("stockade");
        let built = env::var_os("STOCKADE_TEST_BINARY").map_or(built, PathBuf::from);
        let copy = scratch().join("bin/stockade");
        copy_program(&built, &copy);
        // A release may be older than these.
        for name in ["stockade-gateway", "stockade-pull"] {
            if built.with_file_name(name).exists() {
                copy_program(&built.with_file_name(name), &copy.with_file_name(name));
            }
        }
        copy
    });
    let path = COPY.with_file_name(name);
    if let Err(error) = symlink("stockade", &path) {
        assert!(path.exists(), "link {}: {error}", path.display());
    }
    path
}

pub fn stockade() -> PathBuf {
    stockade_as("stockade")
}

/// Copies in another process. A descriptor open for writing here could leak into a child that
/// another test is forking, and executing the copy would then fail with ETXTBSY.
pub fn copy_program(from: &Path, to: &Path) {
    Cmd::new("cp").arg(from).arg(to).run().ok();
    fs::set_permissions(to, fs::Permissions::from_mode(0o755)).unwrap();
}

/// The prober from `tests/probe`. Run it with no arguments for its usage.
pub fn probe() -> &'static Path {
    static PROBE: LazyLock<PathBuf> = LazyLock::new(|| {
        let copy = scratch().join("bin/probe");
        build_probe(&copy);
        copy
    });
    &PROBE
}

/// Keeps the result in cargo's folder where that is writable, because an emulated VM compiles slowly.
fn build_probe(output: &Path) {
    let mut sources = super::host::entries(&repository().join("tests/probe"));
    let mut hasher = DefaultHasher::new();
    for source in &sources {
        fs::read(source).unwrap().hash(&mut hasher);
    }
    let cached = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("probe-{}", hasher.finish()));
    if cached.exists() {
        return copy_program(&cached, output);
    }
    sources.retain(|source| source.extension().is_some_and(|ending| ending == "c"));
    let flags = ["-static", "-s", "-O1", "-Wall", "-Wextra", "-pthread", "-o"];
    let compiler = Cmd::new("cc").args(flags).arg(output).args(sources);
    compiler.run().ok();
    let partial = cached.with_extension(super::host::unique_name());
    if fs::copy(output, &partial).is_ok() {
        fs::rename(partial, cached).unwrap();
    }
}

/// A static busybox, and the names that it answers to.
pub fn busybox() -> &'static (PathBuf, Vec<String>) {
    static BUSYBOX: LazyLock<(PathBuf, Vec<String>)> = LazyLock::new(|| {
        let copy = scratch().join("bin/busybox");
        copy_program(Path::new("/bin/busybox"), &copy);
        let list = Cmd::new(&copy).arg("--list").run().ok();
        let applets = list.lines().filter(|name| *name != "busybox");
        (copy, applets.map(str::to_owned).collect())
    });
    &BUSYBOX
}

pub fn runsc() -> Option<PathBuf> {
    let places = ["/usr/local/bin/runsc", "/usr/bin/runsc"].map(PathBuf::from);
    places.into_iter().find(|path| path.exists())
}

/// A microVM's kernel and initramfs, with the binary under test as init.
pub fn guest_image() -> PathBuf {
    static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        let image = scratch().join("guest");
        let build = Cmd::new(repository().join("scripts/guest-image"));
        build
            .args([&tool("kernel"), &stockade(), &image])
            .run()
            .ok();
        image
    });
    IMAGE.clone()
}
