//! The runtime under test, with a state root, a policy and an audit log of its own.

use std::{
    cell::{Cell, RefCell},
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{Bundle, Cmd, Container, Output, host, poll, programs, report_skip};

/// A tier with its backend, or the peer that `Trusted` is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Trusted,
    Standard,
    Runsc,
    Microvm,
    Runc,
}

impl Target {
    pub fn named(name: &str) -> Self {
        match name {
            "trusted" => Self::Trusted,
            "standard" => Self::Standard,
            "runsc" => Self::Runsc,
            "microvm" => Self::Microvm,
            "runc" => Self::Runc,
            _ => panic!("there is no target {name}"),
        }
    }

    pub fn tier(self) -> &'static str {
        match self {
            Self::Trusted | Self::Runc => "trusted",
            Self::Standard => "standard",
            Self::Runsc | Self::Microvm => "untrusted",
        }
    }

    pub fn backend(self) -> &'static str {
        match self {
            Self::Runsc => "runsc",
            Self::Microvm => "microvm",
            _ => "native",
        }
    }

    pub fn is_confined(self) -> bool {
        self.tier() != "trusted"
    }

    pub fn has_guest(self) -> bool {
        self.tier() == "untrusted"
    }

    /// Why this target can't run here, if it can't.
    pub fn obstacle(self) -> Option<&'static str> {
        let (present, obstacle) = match self {
            Self::Trusted | Self::Standard => return None,
            Self::Runsc => (programs::runsc().is_some(), "no runsc: run scripts/setup"),
            Self::Runc => (
                programs::tool("bin/runc").exists(),
                "no runc: run scripts/setup",
            ),
            Self::Microvm => (
                programs::tool("kernel").exists(),
                "no guest kernel: run scripts/setup vm",
            ),
        };
        (!present).then_some(obstacle)
    }

    /// Runs a test on a new runtime, and then checks that nothing is left.
    pub fn test(self, body: impl FnOnce(&Runtime)) {
        if let Some(obstacle) = self.obstacle() {
            return report_skip(obstacle);
        }
        let runtime = Runtime::new(self);
        body(&runtime);
        runtime.assert_nothing_left();
    }

    fn options(self) -> [&'static str; 2] {
        match self {
            Self::Microvm => ["--backend", "microvm"],
            _ => ["--tier", self.tier()],
        }
    }
}

pub struct Runtime {
    pub target: Target,
    name: String,
    containers: Cell<u32>,
    /// Set by `install`.
    guest_image: RefCell<Option<PathBuf>>,
}

impl Runtime {
    pub fn new(target: Target) -> Self {
        let runtime = Self {
            target,
            name: host::unique_name(),
            containers: Cell::new(0),
            guest_image: RefCell::default(),
        };
        fs::create_dir_all(runtime.path("exits")).unwrap();
        runtime.policy("");
        runtime
    }

    /// Gives this runtime a binary and a guest image of its own. Like a package manager, it renames
    /// the new binary over any earlier one, which running processes keep.
    pub fn install(&self, binary: &Path, guest_image: &Path) -> &Self {
        fs::create_dir_all(self.path("installed")).unwrap();
        programs::copy_program(binary, &self.path("installed/new"));
        fs::rename(self.path("installed/new"), self.path("installed/stockade")).unwrap();
        self.guest_image.replace(Some(guest_image.into()));
        self.policy("")
    }

    /// Replaces the policy. The audit log and the guest image are filled in unless `toml` has them.
    pub fn policy(&self, toml: &str) -> &Self {
        let mut text = format!("{toml}\n");
        if !toml.contains("audit_log") {
            text.insert_str(0, &format!("audit_log = {:?}\n", self.path("audit.jsonl")));
        }
        if self.target == Target::Microvm && !toml.contains("[microvm]") {
            let accelerator = if host::has_hardware_virtualisation() {
                "kvm"
            } else {
                "tcg"
            };
            let image = self.guest_image.borrow().clone();
            let image = image.unwrap_or_else(programs::guest_image);
            text += &format!("[microvm]\nimage = {image:?}\naccelerator = {accelerator:?}\n");
        }
        host::write(self.path("policy.toml"), text, 0o644);
        self
    }

    /// Replaces the policy with these keys under this runtime's tier.
    pub fn tier_policy(&self, keys: &str) -> &Self {
        self.policy(&format!("[tiers.{}]\n{keys}", self.target.tier()))
    }

    /// A path in this runtime's folder, which holds `state`, `policy.toml` and `audit.jsonl`.
    pub fn path(&self, name: &str) -> PathBuf {
        programs::scratch().join(&self.name).join(name)
    }

    pub fn root(&self) -> PathBuf {
        self.path("state")
    }

    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.path("audit.jsonl")).unwrap_or_default();
        log.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// The processes that wait for the end of a container's `max_lifetime`.
    pub fn reclaimers(&self) -> Vec<u32> {
        let is_one = |&pid: &u32| {
            host::status_field(pid, "Name").is_some_and(|name| name == "stockade-clock")
        };
        let named = host::processes_named(&self.name).into_iter();
        named.map(|(pid, _)| pid).filter(is_one).collect()
    }

    /// The state folders of the spare guests that were booted under its policy, taken or not.
    pub fn spares(&self) -> Vec<PathBuf> {
        let folders = fs::read_dir("/run/stockade-spares")
            .into_iter()
            .flatten()
            .flatten();
        let is_own = |folder: &PathBuf| {
            fs::read_to_string(folder.join("state.json")).is_ok_and(|it| it.contains(&self.name))
        };
        folders.map(|it| it.path()).filter(is_own).collect()
    }

    /// An unused container id that `assert_nothing_left` can trace.
    pub fn new_id(&self) -> String {
        let count = self.containers.replace(self.containers.get() + 1);
        format!("{}c{count}x", self.name)
    }

    /// The binary called by `name`, with the state root and policy but no tier.
    pub fn called(&self, name: &str) -> Cmd {
        let installed = Some(self.path("installed").join(name)).filter(|path| path.exists());
        let command = self.with_state(&installed.unwrap_or_else(|| programs::stockade_as(name)));
        command.arg("--policy").arg(self.path("policy.toml"))
    }

    /// The binary with all its global options, and then `args`.
    pub fn cmd(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        match self.target {
            Target::Runc => self.with_state(&programs::tool("bin/runc")),
            target => self.called("stockade").args(target.options()),
        }
        .args(args)
    }

    /// The binary with all its global options, and with `folder` for its images and its disks.
    pub fn with_data(&self, folder: &Path) -> Cmd {
        fs::create_dir_all(folder).unwrap();
        fs::create_dir_all("/var/lib/stockade").unwrap();
        let private = Cmd::new("unshare").args(["--mount", "--propagation", "slave"]);
        self.cmd([""; 0])
            .after(&format!(
                "mount --bind {} /var/lib/stockade",
                folder.display()
            ))
            .under(private)
    }

    /// Completes a `run` or `create` command with the bundle and a new id.
    pub fn with_bundle(&self, command: Cmd, bundle: &Bundle) -> Cmd {
        let id = self.new_id();
        command.arg("--bundle").arg(bundle.write(&id)).arg(id)
    }

    pub fn run_cmd(&self, bundle: &Bundle, flags: &[&str]) -> Cmd {
        self.with_bundle(self.cmd(["run"]).args(flags), bundle)
    }

    #[track_caller]
    pub fn run(&self, bundle: &Bundle) -> Output {
        self.run_cmd(bundle, &[]).run()
    }

    #[track_caller]
    pub fn create(&self, bundle: &Bundle) -> Container<'_> {
        self.launch(self.cmd(["create"]), bundle)
    }

    /// `create`, then `start`.
    #[track_caller]
    pub fn start(&self, bundle: &Bundle) -> Container<'_> {
        let container = self.create(bundle);
        container.call("start", &[]).ok();
        container
    }

    /// Completes and runs a `create` or `run --detach` command, which must succeed.
    #[track_caller]
    pub fn launch(&self, command: Cmd, bundle: &Bundle) -> Container<'_> {
        Container::launch(self, command, bundle, self.new_id())
    }

    /// Asserts that no process, cgroup, mount or state of this runtime's containers remains.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let state = host::entries(&self.root());
        assert!(state.is_empty(), "state is left: {state:?}");
        let kept = host::kept_sandboxes(Path::new("/var/lib/stockade"), &self.name);
        assert!(kept.is_empty(), "sandboxes are left: {kept:?}");
        let mounts = host::mounts_named(&self.name);
        assert!(mounts.is_empty(), "mounts are left: {mounts:#?}");
        let cgroups = || host::cgroups_named(&self.name);
        if host::uses_systemd() {
            // `run` and `do` leave their empty scope for systemd to remove, and return first.
            poll(|| cgroups().is_empty().then_some(()));
        }
        assert!(cgroups().is_empty(), "cgroups are left: {:#?}", cgroups());
        let has_no_spare = poll(|| self.spares().is_empty().then_some(())).is_some();
        assert!(has_no_spare, "spare guests are left: {:#?}", self.spares());
        // A process that has been killed may take a moment to go.
        let processes = || host::processes_named(&self.name);
        let gone = poll(|| processes().is_empty().then_some(())).is_some();
        assert!(gone, "processes are left: {:#?}", processes());
    }

    fn with_state(&self, program: &Path) -> Cmd {
        let driver = host::uses_systemd().then_some("--systemd-cgroup");
        Cmd::new(program)
            .arg("--root")
            .arg(self.root())
            .args(driver)
    }
}

impl Drop for Runtime {
    /// Removes what a failed test left running.
    fn drop(&mut self) {
        if !host::entries(&self.root()).is_empty() {
            for id in self.cmd(["list", "--quiet"]).run().stdout.lines() {
                self.cmd(["delete", "--force", id]).run();
            }
        }
    }
}
