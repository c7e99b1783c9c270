//! Every key of the policy file, and so the definition of the confined tiers. A new key goes here.
//!
//! `trusted` has no rules: it runs the bundle as it is. `table` explains the form of a line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::local::LocalAccess;
use super::order::*;
use super::table::{Section, table, tier_table, words};
use super::tier::{BackendKind, Tier};
use super::values::*;
use base::error::Result;
use base::units::show_size;
use bundle::ContainerPath;
use egress::secret::Grant;
use egress::{Host, Rule};

tier_table! {
    /// `[tiers.standard]` and `[tiers.untrusted]`.
    Rules {
        pids_max: u32 = 512 => 256, count, lower, raised(|count| count);
        memory_default: u64 = 2 << 30 => 1 << 30, size, lower, raised(show_size);
        memory_max: Option<u64> = None, some(size), lower_if_set;
        cpu_default: Option<f64> = None => Some(2.0), some(cpus), lower_if_set,
            raised(Option::<f64>::unwrap_or_default);
        #[serde(default)]
        disk_max: Option<u64> = None, some(disk), lower_if_set;
        max_lifetime: Option<Duration> = None, some(duration), lower_if_set;
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stopped_max_age: Option<Duration> = None, some(duration), lower_if_set;
        root_user: RootUser = RootUser::Remap, word,
            ranked([RootUser::Refuse, RootUser::Remap, RootUser::Contain, RootUser::Keep]),
            says_of(RootUser::Keep, "is \"keep\": the workload may run as root");
        #[serde(default)]
        private_ids: bool = false, switch, ranked([true, false]);
        #[serde(default)]
        owned_host_paths: Vec<PathBuf> = Vec::new(), list(host_path), within_both,
            each(|path: &PathBuf| format!("lets root act as the owner of the folders in {}", path.display()));
        /// The uid and gid that replace 0.
        user: (u32, u32) = (65532, 65532), user, unordered;
        keep_capabilities: Vec<String> = Vec::new(), list(capability), common,
            each(|name| format!("keeps {name}"));
        read_only_root: bool = false, switch, ranked([true, false]);
        writable_paths: Vec<ContainerPath> = ["/tmp", "/var/tmp", "/run"].map(ContainerPath::new).into(),
            list(container_folder), inside_both;
        allowed_devices: Vec<PathBuf> = Vec::new(), list(host_path), common,
            each(|path: &PathBuf| format!("allows {}", path.display()));
        allowed_host_paths: Vec<PathBuf> = Vec::new(), list(host_path), within_both,
            each(|path: &PathBuf| format!("allows {}", path.display()));
        /// A container from before this key never said that no lock matters, and keeps its volumes to itself.
        #[serde(default = "Lockless::usual")]
        lockless_volumes: Lockless = Lockless::usual(), word,
            ranked([Lockless::Refuse, Lockless::IfAsked, Lockless::Allow]),
            says(|_| "is \"allow\": containers that share no file locks may write one volume");
        service_account_token: Token = Token::Remove, word, ranked([Token::Remove, Token::Keep]),
            says(|_| "is \"keep\": the token stays mounted");
        landlock: LandlockRule = LandlockRule::Required, word,
            ranked([LandlockRule::Required, LandlockRule::IfAvailable, LandlockRule::Off]),
            says(|rule| if *rule == LandlockRule::Off { "is \"off\"" } else { "is \"if-available\"" });
        /// What all of these lists allow. With none, it is open.
        #[serde(default)]
        egress: Vec<Vec<Rule>> = Vec::new(), egress_list, either;
        #[serde(default)]
        egress_deny: Vec<Rule> = Vec::new(), rules, either;
        #[serde(default)]
        private_ranges: Vec<IpNet> = Vec::new(), list(range), ranges_in_both,
            each(|range| format!("lets a name lead to {range}"));
        #[serde(default)]
        local_access: LocalAccess = LocalAccess::default(), local_access, open_in_both,
            |_, to: &LocalAccess| Vec::from_iter(to.exceptions.iter().map(|it| format!("opens {it}")));
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        secrets: Vec<Grant> = Vec::new(), grants, hidden_in_either;
        /// Replaces the tier's built-in profile.
        seccomp_profile: Option<PathBuf> = None, some(host_path), unordered,
            each(|path: &PathBuf| format!("replaces the built-in profile with {}", path.display()));
    }
}

table! {
    /// The keys above the first table.
    Node {
        default_tier: Tier = Tier::Standard, tier;
        minimum_tier: Tier = Tier::Trusted, tier;
        /// For a handler that names neither a tier nor a profile.
        default_profile: Option<String> = None, some(text);
        /// The first of the ids to lease, and their number. systemd and the kubelet leave these alone.
        host_id_range: (u32, u32) = (0x7000_0000, FIRST_RESERVED_ID - 0x7000_0000), id_range;
        /// The only ones that images are pulled from. With none, any will do.
        registries: Option<Vec<String>> = None, some(list(text));
        audit_log: AuditLog = AuditLog::Default, |value| match value.as_str() {
            Some("off") => Ok(AuditLog::Off),
            _ => host_path(value).map(AuditLog::File),
        };
    }
}

table! {
    /// What only `[tiers.untrusted]` has.
    GuestChoice {
        backend: Option<BackendKind> = None, some(backend);
        /// How many guests wait, booted, for the containers of this table.
        spare_guests: u32 = 0, spare_guests;
    }
}

table! {
    /// `[runsc]`.
    RunscSettings {
        /// Without one, the usual system folders are searched, and never the caller's `PATH`.
        path: Option<PathBuf> = None, some(host_path);
        platform: Platform = Platform::Systrap, word;
        /// Whether gVisor itself holds what a sandbox writes in its root. That is faster, and lost if gVisor ends.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        holds_root: bool = false, switch;
        /// Whether gVisor's kernel opens the host's files itself, which is faster than asking the file server.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        direct_files: bool = false, switch;
    }
}

table! {
    /// `[microvm]`.
    MicrovmSettings {
        /// The folder with the guest's kernel and initramfs.
        image: PathBuf = "/var/lib/stockade/guest".into(), host_path;
        /// `tcg` is emulation, for tests. It is no security boundary.
        accelerator: Accelerator = Accelerator::Kvm, word;
        /// Without one, it depends on the accelerator.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        boot_timeout: Option<Duration> = None, some(duration);
    }
}

table! {
    /// `[gateway]`.
    GatewaySettings {
        /// An HTTP proxy, through which all that is public is reached.
        proxy: Option<(Host, u16)> = None, some(proxy);
        /// Trusted beside the node's, Docker's and the cluster's.
        resolvers: Vec<SocketAddr> = Vec::new(), list(resolver);
        /// Certificates that a secret's host may be signed by, beside the node's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ca_file: Option<PathBuf> = None, some(host_path);
    }
}

words! {
    RootUser { Remap, Refuse, Keep, Contain }
    Token { Remove, Keep }
    Lockless { IfAsked, Refuse, Allow }
    LandlockRule { Required, IfAvailable, Off }
    Platform { Systrap, Kvm, Ptrace }
    Accelerator { Kvm, Tcg }
}

impl Lockless {
    fn usual() -> Self {
        Self::IfAsked
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AuditLog {
    /// Under `/var/log`, or under an ordinary user's XDG state folder.
    Default,
    File(PathBuf),
    Off,
}

/// In a folder of `owned_host_paths`, a container's root acts as the folder's owner. The files of its other users
/// are stored under the ids from this one on.
pub const FIRST_RESERVED_ID: u32 = 0x7ffd_0000;
