//! The `process` object of `config.json`, which is also the file that `exec --process` takes.

objects! {
    pub struct Process {
        pub terminal: bool,
        pub console_size: Option<ConsoleSize>,
        pub user: User,
        pub args: Vec<String>,
        pub env: Vec<String>,
        pub cwd: String,
        pub capabilities: Option<Capabilities>,
        pub rlimits: Vec<Rlimit>,
        pub no_new_privileges: bool,
        pub apparmor_profile: String,
        pub selinux_label: String,
        pub oom_score_adj: Option<i32>,
        pub scheduler: Option<Scheduler>,
        pub io_priority: Option<IoPriority>,
        #[serde(rename = "execCPUAffinity")]
        pub exec_cpu_affinity: Option<CpuAffinity>,
    }

    #[derive(Copy)]
    pub struct ConsoleSize {
        pub height: u16,
        pub width: u16,
    }

    pub struct User {
        pub uid: u32,
        pub gid: u32,
        pub umask: Option<u32>,
        pub additional_gids: Vec<u32>,
    }

    pub struct Capabilities {
        pub bounding: Vec<String>,
        pub effective: Vec<String>,
        pub inheritable: Vec<String>,
        pub permitted: Vec<String>,
        pub ambient: Vec<String>,
    }

    pub struct Rlimit {
        #[serde(rename = "type")]
        pub kind: String,
        pub hard: u64,
        pub soft: u64,
    }

    pub struct Scheduler {
        pub policy: String,
        pub nice: i32,
        pub priority: u32,
        pub flags: Vec<String>,
        pub runtime: u64,
        pub deadline: u64,
        pub period: u64,
    }

    pub struct IoPriority {
        pub class: String,
        pub priority: i32,
    }

    pub struct CpuAffinity {
        pub initial: String,
        pub r#final: String,
    }
}

impl Process {
    /// The value of an environment variable. Of several, the last counts.
    pub fn var(&self, name: &str) -> Option<&str> {
        let mut entries = self.env.iter().rev();
        entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    pub fn set_var(&mut self, name: &str, value: &str) {
        self.env.retain(|it| it.split('=').next() != Some(name));
        self.env.push(format!("{name}={value}"));
    }
}

impl Capabilities {
    pub fn sets_mut(&mut self) -> [&mut Vec<String>; 5] {
        [
            &mut self.bounding,
            &mut self.effective,
            &mut self.inheritable,
            &mut self.permitted,
            &mut self.ambient,
        ]
    }
}
