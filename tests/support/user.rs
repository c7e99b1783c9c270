//! The binary in the hands of an ordinary user, with no option but what such a user would give.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};

use super::{Bundle, Cmd, Output, Value, host, json, poll, programs};

pub struct User {
    pub id: u32,
    pub home: PathBuf,
    pub runtime_folder: PathBuf,
    name: String,
    /// The v1 cgroups that are theirs, and in which their commands start.
    cgroups: Vec<PathBuf>,
}

impl User {
    /// One who has no systemd manager, and so no way to get a cgroup.
    pub fn without_manager() -> Self {
        Self::new(4321)
    }

    /// One who was handed cgroups on v1, where no manager is needed for that.
    pub fn with_cgroups() -> Self {
        let mut user = Self::new(4322);
        for controller in ["pids", "memory", "cpu"] {
            let folder = Path::new("/sys/fs/cgroup")
                .join(controller)
                .join(&user.name);
            fs::create_dir(&folder).unwrap();
            chown(&folder, Some(user.id), None).unwrap();
            user.cgroups.push(folder);
        }
        user
    }

    /// The test VM's user. As in a login session, their commands start outside their manager's cgroups.
    pub fn with_manager() -> Self {
        let user = Self::new(1000);
        // A runtime folder of their own keeps each test's state apart.
        std::os::unix::fs::symlink(
            "/run/user/1000/systemd",
            user.runtime_folder.join("systemd"),
        )
        .unwrap();
        user
    }

    fn new(id: u32) -> Self {
        let name = host::unique_name();
        let home = programs::scratch().join(&name);
        let runtime_folder = home.join("run");
        fs::create_dir_all(&runtime_folder).unwrap();
        for folder in [&home, &runtime_folder] {
            chown(folder, Some(id), Some(id)).unwrap();
        }
        Self {
            id,
            home,
            runtime_folder,
            name,
            cgroups: Vec::new(),
        }
    }

    pub fn cmd(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Cmd {
        self.does(Cmd::new(programs::stockade()).args(args))
    }

    /// Any program, as this user.
    pub fn does(&self, command: Cmd) -> Cmd {
        let id = self.id.to_string();
        let identity = Cmd::new("setpriv").args(["--reuid", &id, "--regid", &id, "--clear-groups"]);
        let command = command
            .env("HOME", &self.home)
            .env("XDG_RUNTIME_DIR", &self.runtime_folder)
            .env("XDG_STATE_HOME", self.home.join("state"))
            .under(identity);
        let enter = |command: Cmd, cgroup: &PathBuf| {
            command.after(&format!("echo 0 >{}/tasks", cgroup.display()))
        };
        self.cgroups.iter().fold(command, enter)
    }

    /// Makes `bundle` one that this user can run: theirs, with only their own id mapped.
    pub fn bundle(&self, bundle: Bundle) -> Bundle {
        let map = json!([{"containerID": 0, "hostID": self.id, "size": 1}]);
        bundle
            .user_namespace(self.id)
            .set("/linux/uidMappings", map.clone())
            .set("/linux/gidMappings", map)
            .set("/linux/cgroupsPath", Value::Null)
            .without_mount("/dev/pts")
            .mount("devpts", "/dev/pts", &["newinstance", "ptmxmode=0666"])
    }

    /// The id of this user's one container.
    pub fn container(&self) -> String {
        format!("{}c", self.name)
    }

    #[track_caller]
    pub fn run(&self, tier: &str, bundle: &Bundle) -> Output {
        self.launch(["--tier", tier, "run"], bundle)
    }

    /// Returns the container's id.
    #[track_caller]
    pub fn start(&self, tier: &str, bundle: &Bundle) -> String {
        self.launch(["--tier", tier, "run", "--detach"], bundle)
            .ok();
        self.container()
    }

    #[track_caller]
    pub fn launch(&self, args: impl IntoIterator<Item: AsRef<OsStr>>, bundle: &Bundle) -> Output {
        let id = self.container();
        self.cmd(args)
            .arg("--bundle")
            .arg(bundle.write(&id))
            .arg(id)
            .run()
    }

    /// A folder of theirs on the disk, since their home is in memory.
    pub fn data(&self) -> PathBuf {
        let folder = Path::new("/var/lib").join(&self.name);
        fs::create_dir_all(&folder).unwrap();
        chown(&folder, Some(self.id), Some(self.id)).unwrap();
        folder
    }

    pub fn state_root(&self) -> PathBuf {
        self.runtime_folder.join("stockade")
    }

    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert_eq!(host::entries(&self.state_root()), Vec::<PathBuf>::new());
        let left = || {
            (
                host::cgroups_named(&self.container()),
                host::processes_named(&self.container()),
            )
        };
        let gone = poll(|| (left() == Default::default()).then_some(())).is_some();
        assert!(gone, "left behind: {:#?}", left());
    }
}

impl Drop for User {
    /// Removes what a failed test left running.
    fn drop(&mut self) {
        if !host::entries(&self.state_root()).is_empty() {
            self.cmd(["delete", "--force", &self.container()]).run();
        }
    }
}
