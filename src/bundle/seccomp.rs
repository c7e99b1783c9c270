//! The `linux.seccomp` object of `config.json`.

use serde::{Deserialize, Deserializer};

objects! {
    pub struct Seccomp {
        pub default_action: String,
        pub default_errno_ret: Option<u32>,
        #[serde(deserialize_with = "list")]
        pub architectures: Vec<String>,
        pub flags: Option<Vec<String>>,
        pub listener_path: String,
        pub listener_metadata: String,
        #[serde(deserialize_with = "list")]
        pub syscalls: Vec<SyscallRule>,
    }

    pub struct SyscallRule {
        #[serde(deserialize_with = "list")]
        pub names: Vec<String>,
        pub action: String,
        pub errno_ret: Option<u32>,
        #[serde(deserialize_with = "list")]
        pub args: Vec<SyscallArg>,
    }

    pub struct SyscallArg {
        pub index: u32,
        pub value: u64,
        pub value_two: u64,
        pub op: String,
    }
}

impl Seccomp {
    /// An empty object asks for no filter, as it does in runc.
    pub fn is_empty(&self) -> bool {
        self.default_action.is_empty() && self.syscalls.is_empty()
    }
}

/// Go writes an empty list as `null`.
fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}
